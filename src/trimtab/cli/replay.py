"""`trimtab runs replay`: try stored runs again, with no effect, and report what differs."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from trimtab.cli import agents, options, output, standing
from trimtab.cli.errors import Exit
from trimtab.core.errors import ConfigurationError
from trimtab.core.response import total
from trimtab.runs.agent import Agent, by_name, parts
from trimtab.runs.store import RunStore
from trimtab.runs.stores import default_path

if TYPE_CHECKING:
    from trimtab.runs.replay import Comparison


@click.command(short_help="See what a change would do to past runs.")
@options.agent_spec("spec")
@options.run_ids
@options.labels(help="Only runs with this label. Can be repeated.")
@options.age("--since", help="Only runs begun within this time, such as 7d.")
@options.number("-n", "--limit", help="Only the newest N.")
@options.model(help="Use this model in place of the agent's.")
@click.option("-s", "--system", help="Use this system prompt in place of the agent's.")
@click.option("--fail-on", type=click.Choice(["answer", "calls"]), default="answer", help="Default: answer.")
@click.option("--id", "name", help="Go on with the replay of this name.")
@click.option(
    "--into", metavar="PATH", help="The store for the forks. Default: replays.db in your data folder."
)
@click.option("--concurrency", type=click.IntRange(1, 2000), default=8, metavar="N")
@options.context
@options.flag("--dry-run", help="Only say what it would cost.")
@options.yes
@options.several(options.store, options.connection, options.as_json)
def replay(spec: str, ids: tuple[str, ...], name: str | None, **given: Any) -> Exit:
    """Replay the agent's finished runs with today's code, and report what differs. No tool has an effect.

    The exit code is 1 if any replay makes other calls, ends otherwise, or (unless --fail-on calls) gives
    another answer.

    \b
      trimtab runs replay shop:agent --label tenant=acme --since 7d -m claude-sonnet-5-6
    """
    from trimtab.runs import replay as replays
    from trimtab.runs.worker import run_to_end

    output.divert_prints()
    name = name or f"replay-{os.urandom(4).hex()}"
    (agent,) = options.named_agents([spec], given)
    chosen, source = _chosen(agent, ids, given), agent.store.backend
    into = RunStore(given["into"] or default_path("replays.db"))
    if into.backend is source:
        raise ConfigurationError("--into names the store of the runs themselves. Give another one.")
    definition, env = parts(agent.using(model=given["model"] or None, store=into))
    if given["system"] is not None:
        settings = {**definition.settings, "system": given["system"]}
        definition = replace(definition, settings=settings, hooks=replace(definition.hooks, system=None))
    left, cost = replays.estimate(definition, source, env, name, chosen)
    done = f", {len(chosen) - left:,} done" * (left < len(chosen))
    output.note(f"{output.count(left, 'run')} to replay{done}. At the same tokens: {output.dollars(cost)}")
    if given["dry_run"]:
        return Exit.DONE
    if left and not given["yes"] and output.declined("Go on?"):
        return Exit.FAILED
    output.note(f"If this is stopped, run it again with --id {name}", dim=True)
    results: list[Comparison] = []

    def env_for(run_id: str) -> Any:
        return replace(env, context=agents.make_context(given["context"], run_id))

    async def main() -> None:
        results.extend(await replays.replay(definition, source, env_for, name, chosen, given["concurrency"]))

    run_to_end(main)
    output.show_json(results) if given["as_json"] else _report(results, into)
    acts_otherwise = any(each.difference or each.original.outcome != each.replay.outcome for each in results)
    answers_otherwise = given["fail_on"] == "answer" and not all(each.is_same_answer for each in results)
    return Exit.FAILED if acts_otherwise or answers_otherwise else Exit.DONE


def _chosen(agent: Agent[Any], ids: Sequence[str], given: options.Options) -> list[str]:
    """The runs to replay. None is an error, so that a mistyped label cannot pass a check."""
    since: timedelta | None = given["since"]
    if ids and (given["labels"] or since or given["limit"]):
        raise click.UsageError("Give either runs by id, or --label, --since and --limit.")
    if ids:
        return [agent.store.load(id).id for id in dict.fromkeys(ids)]
    by_name([agent])
    found = agent.store.list(
        agent=agent.name, status="finished", labels=given["labels"], limit=given["limit"]
    )
    oldest = time.time() - since.total_seconds() if since else 0
    if not (chosen := [info.id for info in found if info.created_at >= oldest and info.turns]):
        raise ConfigurationError(
            f"The agent {agent.name!r} has no such finished run in {agent.store.backend.location}. "
            "See what there is with: trimtab runs list"
        )
    return chosen


def _report(results: Sequence[Comparison], into: RunStore) -> None:
    rows = []
    for each in results:
        old, new = each.original, each.replay
        otherwise = "changed" if new.outcome == "completed" else new.outcome or "none"
        answer, cost = "same" if each.is_same_answer else otherwise, _change([old.cost], [new.cost])
        rows.append(
            [old.id, answer, cost, f"{new.seconds - old.seconds:+.1f} s", each.difference or new.error or ""]
        )
    output.table(["RUN", "ANSWER", "COST", "TIME", "FIRST DIFFERENCE"], rows, cut=True)
    calls, answers = sum(bool(e.difference) for e in results), sum(not e.is_same_answer for e in results)
    cost = _change([each.original.cost for each in results], [each.replay.cost for each in results])
    output.note(
        f"Of {len(results):,}: {calls:,} made other calls, {answers:,} answered otherwise. Cost: {cost}"
    )
    if shown := next((each for each in results if each.difference or not each.is_same_answer), None):
        output.note(f"To see one: {standing.command(into, 'show', shown.replay.id)}", dim=True)


def _change(old: Sequence[Decimal | None], new: Sequence[Decimal | None]) -> str:
    before, after = total(old), total(new)
    if before is None or after is None:
        return "unknown"
    return f"{'-' if after < before else '+'}{output.dollars(abs(after - before))}"
