"""`trimtab run`, `runs resume` and `runs fork`: drive an agent, with whoever is at the terminal."""

from __future__ import annotations

import shlex
from typing import Any

import click

from trimtab.cli import agents, attend, options, output, prompts, standing
from trimtab.cli.errors import Exit
from trimtab.core.messages import Message
from trimtab.runs.identity import new_id

_driving = options.several(
    options.model(help="Use this model in place of the agent's."),
    options.context,
    options.flag("--no-input", help="Suspend for approvals and questions, even on a terminal."),
    options.store,
    options.connection,
    options.quiet,
    options.as_json,
)


@click.command(short_help="Run an agent, and ask for its approvals.")
@options.agent_spec("spec")
@prompts.arguments
@click.option("--id", help="Name the run. The same id and prompt is the same run, never started twice.")
@options.labels(help="Say whose run it is. Can be repeated.")
@_driving
def run(spec: str, id: str | None, **given: Any) -> Exit:
    """Run an agent until it answers. Only the answer goes to standard output.

    On a terminal you are asked about each approval and question. Otherwise the run is suspended, with
    exit code 3 and the commands that go on with it.

    \b
      trimtab run shop:agent 'Refund order A1'
      trimtab run agents/shop.py:agent --id ticket-7 --json < ticket.txt
    """
    prompt = prompts.read_prompt(given["words"], given["attach"])
    return _drive(spec, id, prompt, given)


@click.command(short_help="Drive a run on, or try a failed one again.")
@options.agent_spec("spec")
@options.run_id("id", required=False)
@_driving
def resume(spec: str, id: str | None, **given: Any) -> Exit:
    """Drive RUN on after a decision or a crash, or try it again after a failure.

    \b
      trimtab runs resume shop:agent ticket-7
      trimtab runs resume shop:agent ticket-7 -m anthropic:claude-sonnet-5-6
    """
    if id is None:  # click would say that RUN is missing, to someone who gave only RUN.
        raise click.UsageError(
            "Give both the agent and the run, as in: trimtab runs resume shop.py:agent ticket-7. "
            "The store has the run, but not its tools' code."
        )
    return _drive(spec, id, None, given)


@click.command(short_help="Try a run again from one of its turns.")
@options.agent_spec("spec")
@options.run_id("original")
@options.number("--turn", default=1, help="Begin just before this turn.")
@click.option("--id", help="Name the fork.")
@_driving
def fork(spec: str, original: str, turn: int, id: str | None, **given: Any) -> Exit:
    """Drive a new run from just before a turn of RUN, with this agent's set-up.

    A call that RUN also made gets its recorded result. Otherwise a read-only tool runs, and any other waits
    for approval.

    \b
      trimtab runs fork shop:agent ticket-7 --turn 3 -m claude-sonnet-5-6
    """
    return _drive(spec, id, (original, turn), given)


def _drive(
    spec: str, id: str | None, prompt: Message | tuple[str, int] | None, given: options.Options
) -> Exit:
    """Start a run from a prompt or from another run's turn, or with neither resume it."""
    output.divert_prints()
    id = new_id() if id is None else id
    (agent,) = options.named_agents([spec], given)
    watcher = attend.Watcher(agent, agents.make_context(given["context"], id), given, given["model"])
    flags = _flags_to_repeat(given)
    again = standing.command(agent.store, "resume", spec, id, flags=flags, name_store=bool(given["store"]))
    try:
        result = watcher.resume(id) if prompt is None else watcher.start(prompt, id, given.get("labels"))
        result = result if given["no_input"] else watcher.attend(result)
    except KeyboardInterrupt:
        if agent.store.backend.info(id) is not None:
            output.note(f"\nInterrupted. To go on: {again}", end="")
        raise
    output.show_json(standing.record(result)) if given["as_json"] else watcher.show_answer(result)
    watcher.show_standing(result, again, spec)
    return standing.exit_code(result)


def _flags_to_repeat(given: options.Options) -> str:
    """The options that `resume` needs again, or the run would go to another model or address."""
    words = [word for name in given["model"] for word in ("--model", name)]
    words += [word for url in given["base_url"] for word in ("--base-url", url)]
    for name in ("context", "profile"):
        words += [f"--{name}", given[name]] if given[name] else []
    words += [flag for flag in ("--allow-http", "--strict") if given[flag[2:].replace("-", "_")]]
    return shlex.join(words)
