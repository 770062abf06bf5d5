"""The `trimtab runs` commands that record a decision on a run or one of its calls. None runs anything."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import click

from trimtab.cli import agents, options, output, standing
from trimtab.core.errors import ConfigurationError, StaleDecisionError, ToolError
from trimtab.runs.machine.policy import Call
from trimtab.runs.machine.standing import Need
from trimtab.runs.run import Run
from trimtab.runs.store import RunStore
from trimtab.schema.jsontext import dump

common = options.several(options.store, options.as_json)
_by = click.option(
    "--by", default=standing.user_name, metavar="NAME", help="Who decides. Default: your login."
)
_decision = options.several(options.run_id("id"), click.argument("call", required=False), _by, common)
_owner = click.option(
    "--agent",
    "spec",
    metavar="MODULE:AGENT",
    help="The run's agent, whose store, types and redact= then apply. Needed for a result if it has redact=.",
)


def open_existing(where: str | None) -> RunStore:
    """Open a store, which must exist if it is named. A mistyped path would look like an empty store."""
    store = RunStore(where)
    location = store.backend.location
    if where is not None and os.path.isabs(location) and not os.path.exists(location):
        raise ConfigurationError(f"There is no store at {location}. Check the path.")
    return store


def _chosen(run: Run[Any], call: str | None, calls: Sequence[Call], verb: str) -> str:
    """The call that was named, or else shown and confirmed. Nobody may decide on one they have not seen."""
    if call is not None:
        return call
    if not calls:
        raise StaleDecisionError(f"Run {run.id!r} has no call to {verb}. It is {run.outcome or run.status}.")
    if len(calls) > 1 or not output.can_ask():
        listed = "".join(f"\n{each.id}: {standing.call_text(each)}" for each in calls)
        raise ConfigurationError(f"Name the call to {verb}, after the run's id:{listed}")
    output.note(standing.call_text(calls[0]))
    if output.declined(f"{verb.capitalize()} call {calls[0].id}?"):
        raise StaleDecisionError("Nothing was decided.")
    return calls[0].id


def _decide(
    verb: str, need: Need, done: str, given: options.Options, decide: Callable[[Run[Any], str], Run[Any]]
) -> None:
    """Load the run, have `decide` act on one of its calls, and say what comes next."""
    output.divert_prints()
    spec = given.get("spec")
    agent = agents.load_agent(spec, given["store"]) if spec else None
    store = agent.store if agent else open_existing(given["store"])
    run = (agent or store).load(given["id"])
    call = _chosen(run, given["call"], getattr(run, need), verb)
    _report(f"{done} call {call} of", decide(run, call), store, given)


def _report(done: str, run: Run[Any], store: RunStore, given: options.Options) -> None:
    if given["as_json"]:
        return output.show_json(standing.record(run))
    output.note(f"{done} run {run.id}.", fg="green")
    if run.outcome != "cancelled" or run.uncertain:
        standing.show_next(run, store, output.note, spec=given.get("spec"))


@click.command()
@click.option("--arguments", metavar="JSON", help="Replace these arguments, and keep the rest.")
@_owner
@_decision
def approve(arguments: str | None, by: str | None, **given: Any) -> None:
    """Let a pending call run.

    On a terminal, CALL can be left out: you are shown the call and asked.

    \b
      trimtab runs approve ticket-7 c2
      trimtab runs approve ticket-7 c2/c1 --arguments '{"amount": 60}'
    """
    edits = None if arguments is None else standing.edits(arguments)
    _decide("approve", "pending", "Approved", given, lambda run, call: run.approve(call, by, arguments=edits))


@click.command()
@click.option("--reason", default="", help="The model reads this.")
@_decision
def reject(reason: str, by: str | None, **given: Any) -> None:
    """Refuse a pending call.

    \b
      trimtab runs reject ticket-7 c2 --reason 'Over the limit'
    """
    _decide("reject", "pending", "Rejected", given, lambda run, call: run.reject(call, reason, by))


@click.command()
@options.run_id("id")
@click.argument("call")
@click.argument("text", metavar="[VALUE]", required=False)
@click.option("--data", metavar="JSON", help="Or a value in JSON, which is checked to be that.")
@click.option("--error", metavar="TEXT", help="Or why there will be none.")
@_owner
@_by
@common
def provide(text: str | None, data: str | None, error: str | None, by: str | None, **given: Any) -> None:
    """Give a deferred call its value, or answer a question.

    The same value can be given again.

    \b
      trimtab runs provide ticket-7 c2 'The blue one'
      trimtab runs provide ticket-7 c2/c1 --data '{"rows": 120}' --agent shop:agent
      trimtab runs provide ticket-7 c2 --error 'The export failed'
    """
    if [text, data, error].count(None) != 2:
        raise click.UsageError("Give one of VALUE, --data and --error.")

    def give(run: Run[Any], call: str) -> Run[Any]:
        if data is None:
            return run.provide(call, text if error is None else ToolError(error), by)
        value = standing.json_value(data, "--data")
        # Written out here, since a tool's `Decimal` would reach the model as a string.
        is_whole = isinstance(value, str) or any(each.id == call for each in standing.questions(run))
        return run.provide(call, value if is_whole else dump(value), by)

    _decide("answer", "deferred", "Answered", given, give)


@click.command()
@click.option("--result", help="What the call returned. The model reads this.")
@click.option("--error", help="Or why it failed for good.")
@_owner
@_decision
def settle(result: str | None, error: str | None, by: str | None, **given: Any) -> None:
    """Say what an uncertain call did, once you have checked.

    \b
      trimtab runs settle ticket-7 c2 --result 'Refund re_81 was paid'
      trimtab runs settle ticket-7 c2 --error 'The card has expired'
    """
    if (result is None) == (error is None):
        raise click.UsageError("Give either --result or --error.")
    value = result if error is None else ToolError(error)
    _decide("settle", "uncertain", "Settled", given, lambda run, call: run.settle(call, value, by))


@click.command()
@_decision
def retry(by: str | None, **given: Any) -> None:
    """Say that an uncertain call had no effect, so it may run again.

    \b
      trimtab runs retry ticket-7 c2
    """
    _decide("retry", "uncertain", "Queued", given, lambda run, call: run.retry(call, by))


@click.command()
@options.run_id("id")
@_by
@common
def cancel(id: str, by: str | None, **given: Any) -> None:
    """End a run and its sub-agents.

    \b
      trimtab runs cancel ticket-7
    """
    store = open_existing(given["store"])
    _report("Cancelled", store.load(id).cancel(by=by), store, given)


COMMANDS = (approve, reject, provide, settle, retry, cancel)
