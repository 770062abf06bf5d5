"""`trimtab runs`: look at stored runs, and tidy up."""

from __future__ import annotations

import re
import shlex
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any, get_args

import click
import msgspec

from trimtab.cli import drive, files, options, output, standing, timeline
from trimtab.cli.decide import COMMANDS, common, open_existing
from trimtab.cli.errors import message
from trimtab.cli.replay import replay
from trimtab.core.errors import ConfigurationError, RequestChangedError, RunConflictError, UnknownRunError
from trimtab.core.response import total
from trimtab.runs.machine.log import Outcome
from trimtab.runs.machine.standing import Status
from trimtab.runs.run import Run
from trimtab.runs.store import MapInfo, RunStore
from trimtab.runs.stores.copy import copy_runs
from trimtab.runs.stores.protocol import RunInfo

_SCREENFUL = 30

_agents_only = click.option("--agent", metavar="NAME", help="Only this agent's.")
_labelled = options.labels(help="Only those with this label. Can be repeated.")
_selection = options.several(_labelled, click.option("--conversation", metavar="ID", help="Only its runs."))


@click.group(short_help="List, inspect, decide, resume and tidy stored runs.")
@options.store
def runs(store: str | None) -> None:
    """Work with stored runs. A decision is only recorded: `resume`, or a worker, then acts on it.

    \b
      trimtab runs list --waiting
      trimtab runs show ticket-7
      trimtab runs approve ticket-7 c2
      trimtab runs resume shop:agent ticket-7
    """
    if store is not None:
        click.get_current_context().default_map = {name: {"store": store} for name in runs.commands}


for command in (*COMMANDS, drive.resume, drive.fork, replay):
    runs.add_command(command)


@runs.command("list")
@_agents_only
@_selection
@click.option("--status", type=click.Choice(get_args(Status)))
@click.option("--outcome", type=click.Choice(get_args(Outcome)), metavar="OUTCOME", help="Such as failed.")
@options.flag("--waiting", help="Only those that need a person or a value.")
@click.option("--prefix", help="Only ids that start so.")
@click.option("--map", metavar="ID", help="The items of this map.")
@click.option("--parent", metavar="RUN", help="The runs of this run's sub-agents.")
@options.number("-n", "--limit", help="Default: 30 on a terminal, else all.")
@common
def list_runs(store: str | None, as_json: bool, limit: int | None, **filters: Any) -> None:
    """List runs, newest first. A map is one row, which `show` opens. With --json, each item is listed.

    \b
      trimtab runs list --waiting --label tenant=acme
      trimtab runs list --outcome failed --json | jq -r '.[].id'
    """
    opened = open_existing(store)
    is_page = limit is None and output.on_terminal() and not as_json
    if as_json:
        return output.show_json(opened.list(limit=limit, **filters))
    if not (found := opened.overview(limit=_SCREENFUL + 1 if is_page else limit, **filters)):
        output.note(f"No runs{' like that' if any(filters.values()) else ''} in {opened.backend.location}.")
    else:
        _show_table(found[:_SCREENFUL] if is_page else found)
        if is_page and len(found) > _SCREENFUL:
            output.note(f"These are the newest {_SCREENFUL}. For more, pass --limit.", dim=True)


def _show_table(found: Sequence[RunInfo | MapInfo]) -> None:
    rows = []
    for info in found:
        if isinstance(info, MapInfo):
            status, waits, about = f"map of {info.items:,}", "", _counts(info)
        else:
            status, waits, about = info.outcome or info.status, str(info.waiting or ""), info.title
        cost = "-" if info.cost is None else output.dollars(info.cost)
        rows.append((info.id, info.agent, status, waits, cost, _age(info.updated_at), about))
    output.table(("ID", "AGENT", "STATUS", "WAITS", "COST", "AGE", "PROMPT"), rows, cut=True)


def _counts(info: MapInfo) -> str:
    return ", ".join(f"{number:,} {word}" for word, number in info.counts.items())


def _age(then: float) -> str:
    seconds = int(time.time() - then)
    return next(
        (f"{seconds // size}{unit}" for unit, size in options.SECONDS.items() if seconds >= size), "0s"
    )


@runs.command()
@_agents_only
@_selection
@click.option("--per", metavar="NAME", help="A total for each value of this label.")
@common
def cost(per: str | None, store: str | None, as_json: bool, **filters: Any) -> None:
    """Total what runs have cost, with their sub-agents.

    \b
      trimtab runs cost --label tenant=acme
      trimtab runs cost --per tenant --json
    """
    groups: dict[str | None, list[Decimal | None]] = {} if per else {None: []}
    for info in open_existing(store).list(**filters):
        groups.setdefault(info.labels.get(per) if per else None, []).append(info.cost)
    records, rows = [], []
    for value, costs in sorted(groups.items(), key=lambda group: group[0] or ""):
        known, unpriced = total(filter(None, costs)), costs.count(None)
        record = {"runs": len(costs), "cost": total(costs), "known_cost": known, "unpriced": unpriced}
        records.append({"value": value} | record)
        rest = f", and {output.count(unpriced, 'run')} of unknown cost" if unpriced else ""
        rows.append((value or ("-" if per else "all"), f"{len(costs):,}", output.dollars(known) + rest))
    if as_json:
        return output.show_json(records if per else record)
    output.table(((per or "").upper(), "RUNS", "COST"), rows)


def _turns(ctx: click.Context, param: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    if match := re.fullmatch(r"([1-9][0-9]{0,8})(-([1-9][0-9]{0,8})?)?", text):
        if turns := range(int(match[1]), int(match[3] or (sys.maxsize - 1 if match[2] else match[1])) + 1):
            return turns
    raise click.BadParameter(f"{text!r} is not a range of turns. Write it as 7, 7-9 or 7-.")


@runs.command()
@options.run_id("id")
@click.option("--turns", metavar="RANGE", callback=_turns, help="Only these, as in 7, 7-9 or 7-.")
@click.option("--request", type=int, metavar="TURN", help="Print that turn's request, as it was sent.")
@options.flag("--full", help="Shorten nothing, and show reasoning.")
@common
def show(
    id: str, turns: range | None, request: int | None, full: bool, store: str | None, as_json: bool
) -> None:
    """Show a run's timeline and what it waits for, or a map's counts and failures.

    \b
      trimtab runs show ticket-7 --turns 3-5
      trimtab runs show ticket-7 --request 4 | jq .messages
      trimtab runs show ticket-7 --json | jq .pending
    """
    if turns and (as_json or request is not None):
        raise click.UsageError("--turns shortens the timeline, so it does not go with --json or --request.")
    opened = open_existing(store)
    try:
        run = opened.load(id)
    except UnknownRunError:
        if turns or request is not None or (found := opened.map(id)) is None:
            raise
        return output.show_json(found) if as_json else _show_map(found, opened)
    if request is not None:
        return _show_request(run, request, as_json)
    if as_json:
        return output.show_json(standing.record(run) | {"messages": run.messages})
    if turns and turns.start > run.turns:
        raise ConfigurationError(
            f"Run {id!r} has no turn {turns.start}. It has {output.count(run.turns, 'turn')}."
        )
    timeline.show(run.events, full, turns)
    output.line(f"\n{standing.headline(run)}", bold=True)
    if run.labels:
        output.line("Labels: " + " ".join(f"{name}={value}" for name, value in run.labels.items()))
    standing.show_next(run, opened, output.line)


def _show_request(run: Run[Any], turn: int, as_json: bool) -> None:
    try:
        plan = run.request(turn)
    except RequestChangedError as error:
        output.show_json(msgspec.Raw(error.plan.content))
        raise
    # The address is left out, since a log holds none.
    body = msgspec.Raw(plan.content)
    if as_json:
        return output.show_json(
            {"resolution": plan.resolution, "body": body, "adjustments": plan.adjustments}
        )
    output.show_json(body) if output.on_terminal() else output.write(plan.content.decode())
    output.show_adjustments(plan.adjustments)


def _show_map(info: MapInfo, store: RunStore) -> None:
    output.line(
        f"Map {info.id} · {output.count(info.items, 'item')} · {output.dollars(info.cost)}", bold=True
    )
    output.line(_counts(info))
    if info.failures:
        rows = [(f"{a.count:,}", a.outcome or "", a.example, message(a.reason or "")) for a in info.failures]
        output.line()
        output.table(("ITEMS", "OUTCOME", "SUCH AS", "REASON"), rows)
    output.line(f"\nIts items: {standing.command(store, 'list', flags=shlex.join(['--map', info.id]))}")


@runs.command()
@options.run_ids
@options.output(help="Write a file that only you can read.")
@options.flag("--json", expose_value=False, help="The output is JSON Lines in any case.")
@_selection
@options.store
def export(ids: tuple[str, ...], path: str | None, store: str | None, **filters: Any) -> None:
    """Print runs with their whole logs, as JSON Lines.

    With no RUN and no filter, all of them.

    \b
      trimtab runs export ticket-7 | jq .messages
      trimtab runs export --label tenant=acme -o runs.jsonl
    """
    opened = open_existing(store)
    lines = opened.export(_selected(opened, ids, filters))
    if path is None:
        for line in lines:
            output.line(line)
        return
    if files.same_file(opened.backend.location, path):
        raise ConfigurationError(f"{path} is the store itself. Name another file.")
    files.check_writable(path)
    with files.replacing(path, private=True) as file:
        file.writelines(f"{line}\n".encode() for line in lines)


def _selected(store: RunStore, ids: Sequence[str], filters: options.Options) -> Sequence[str] | None:
    """The runs that are named, or else those that the filters find. None if there is neither."""
    if all(value is None for value in filters.values()):
        return ids or None
    if ids:
        raise click.UsageError("Name runs, or pass --label or --conversation, but not both.")
    return [info.id for info in store.list(**filters)]


def _may_delete(store: RunStore, number: int, yes: bool) -> bool:
    question = f"Delete {output.count(number, 'run')} from {store.backend.location}?"
    return yes or not number or not output.declined(question)


def _counted(done: str, number: int, as_json: bool) -> None:
    if as_json:
        output.show_json({done: number})
    else:
        output.note(f"{done.capitalize()} {output.count(number, 'run')}.")


@runs.command()
@options.run_ids
@options.flag("-f", "--force", help="Also a run that is unfinished or has an uncertain call.")
@_selection
@options.yes
@common
def delete(
    ids: tuple[str, ...], force: bool, yes: bool, store: str | None, as_json: bool, **filters: Any
) -> None:
    """Remove runs for good.

    A removed id can start a new run, which repeats its effects.

    \b
      trimtab runs delete ticket-7 ticket-8
      trimtab runs delete --label tenant=acme
    """
    opened = open_existing(store)
    if (chosen := _selected(opened, ids, filters)) is None:
        raise click.UsageError("Name the runs to delete, or pass --label or --conversation.")
    # A run that has ended and waits for nothing needs no look at its log.
    done = {id for id, info in opened.backend.infos(chosen).items() if info.outcome and not info.waits}
    for run in (opened.load(id) for id in chosen if id not in done):
        if not force and (run.status != "finished" or run.uncertain):
            why = "has an uncertain call" if run.uncertain else f"is {run.status}"
            raise RunConflictError(
                f"Run {run.id!r} {why}, so nothing was deleted. Pass --force if you are sure."
            )
    if ids:
        number = opened.delete(*ids)
    else:  # An owner's data must leave no copy in the store's files.
        number = opened.backend.delete(chosen, thorough=True) if _may_delete(opened, len(chosen), yes) else 0
    _counted("deleted", number, as_json)


@runs.command()
@options.age("--older-than", required=True, help="Such as 12h or 30d.")
@_agents_only
@_labelled
@options.flag("--dry-run", help="List them, and remove nothing.")
@options.yes
@common
def prune(older_than: timedelta, agent: str | None, dry_run: bool, yes: bool, **given: Any) -> None:
    """Remove old finished runs.

    Those that failed or have an uncertain call are kept.

    \b
      trimtab runs prune --older-than 30d --dry-run
      trimtab runs prune --older-than 1w --agent map
    """
    opened = open_existing(given["store"])
    labels, before = (given["labels"] or {}).items(), time.time() - older_than.total_seconds()
    found = [info for info in opened.prunable(older_than, agent=agent) if labels <= info.labels.items()]
    if dry_run:
        return output.show_json(found) if given["as_json"] else _show_table(found)
    if not _may_delete(opened, len(found), yes):
        found = []
    # Just those that were confirmed, less any that has changed since.
    _counted("deleted", opened.backend.delete([info.id for info in found], before=before), given["as_json"])


@runs.command()
@click.argument("source", type=click.Path(readable=False))
@click.argument("target", type=click.Path(readable=False))
@options.as_json
def copy(source: str, target: str, as_json: bool) -> None:
    """Copy every run to another store.

    It can be repeated. Stop using SOURCE afterwards: a run resumed in both stores does its work twice.

    \b
      trimtab runs copy runs.db postgresql://db.example/trimtab
    """
    _counted("copied", copy_runs(open_existing(source).backend, RunStore(target).backend), as_json)
