"""Where a run stands: its record, its open calls, and the commands that move it on."""

from __future__ import annotations

import shlex
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from trimtab.cli import modules, output
from trimtab.cli.errors import Exit, message
from trimtab.core.errors import TrimtabError
from trimtab.runs.definition import UNNAMED
from trimtab.runs.journal import lineage
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.policy import Call
from trimtab.runs.machine.standing import Need
from trimtab.runs.machine.state import State
from trimtab.runs.run import Run, stored_answer
from trimtab.runs.store import RunStore
from trimtab.schema.jsontext import InvalidValue, parse

_ANY_AGENT = "MODULE:AGENT"
_EXITS = {"completed": Exit.DONE} | dict.fromkeys(
    ("answer_invalid", "refused", "output_limited"), Exit.NO_ANSWER
)


def exit_code(run: Run[Any]) -> Exit:
    return Exit.WAITING if run.outcome is None else _EXITS.get(run.outcome, Exit.FAILED)


def record(run: Run[Any]) -> dict[str, Any]:
    names = (
        "id agent status outcome text pending uncertain deferred turns dropped usage cost adjustments".split()
    )
    error = run.error and {"code": run.error.code, "message": str(run.error)}
    return {name: getattr(run, name) for name in names} | {
        "labels": dict(run.labels),
        "conversation": run.conversation,
        "answer": stored_answer(run),
        "error": error,
    }


def headline(run: Run[Any]) -> str:
    spent = output.spent(run.usage.input_tokens, run.usage.output_tokens, run.cost)
    turns = output.count(run.turns, "turn") + (f", {run.dropped:,} dropped" if run.dropped else "")
    return f"Run {run.id} · {run.outcome or run.status} · {turns} · {spent}"


def label_text(labels: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())


def open_calls(run: Run[Any], need: Need) -> list[tuple[str, State, CallState]]:
    """Each call with this need: its id, the state of the run or sub-agent that made it, and its own."""
    return [(prefix + call.id, owner.state, call) for prefix, owner, call in run._seen.calls(need)]


def questions(run: Run[Any]) -> dict[str, tuple[str, ...]]:
    """The choices of each deferred call that asks the user, by its id. With none, any answer will do."""
    return {id: call.choices for id, _, call in open_calls(run, "deferred") if call.choices is not None}


def call_text(call: Call) -> str:
    """All of it, with nothing hidden, since a person decides on what they see."""
    reason = f"\nReason: {output.one_line(call.reason)}" if call.reason else ""
    return output.revealed(f"{output.one_line(call.tool)} {output.json_text(call.arguments)}{reason}")


def command(store: RunStore, verb: str, *values: str, flags: str = "", name_store: bool = False) -> str:
    """A line to paste into a shell."""
    words = ["trimtab", "runs", verb]
    is_default = False
    if not name_store:
        with suppress(TrimtabError):
            is_default = RunStore().backend is store.backend
    if not is_default:
        words += ["--store", store.backend.location]
    if any(value.startswith("-") for value in values):
        return " ".join(filter(None, [shlex.join(words), flags, shlex.join(["--", *values])]))
    return f"{shlex.join([*words, *values])} {flags}".rstrip()


def show_next(
    run: Run[Any],
    store: RunStore,
    say: Callable[..., None],
    resume: str | None = None,
    spec: str | None = None,
) -> None:
    """What keeps the run from an answer, and the commands for it.

    `spec` names its agent, if that is known.
    """

    def with_result(verb: str, need: Need, call: Call, *values: str, flags: str = "") -> str:
        if any(
            id == call.id and state.config and state.config.redacts for id, state, _ in open_calls(run, need)
        ):
            flags = f"{flags} --agent {shlex.quote(spec or _spec(_root(run, store)))}".lstrip()
        return command(store, verb, run.id, call.id, *values, flags=flags)

    if run.error:
        say(message(run.error), fg="red")
    for call in run.uncertain:
        say(f"\nCall {call.id} may or may not have taken effect:", fg="yellow", bold=True)
        say(call_text(call))
        say(f"  If it did:  {with_result('settle', 'uncertain', call, flags='--result TEXT')}")
        if run.outcome in (None, "failed"):
            say(f"  If not:     {command(store, 'retry', run.id, call.id)}")
    for call in run.pending:
        say(f"\nCall {call.id} awaits approval:", fg="yellow", bold=True)
        say(call_text(call))
        say(f"  {command(store, 'approve', run.id, call.id)}")
        say(f"  {command(store, 'reject', run.id, call.id, flags='--reason TEXT')}")
    asked = questions(run)
    for call in run.deferred:
        until = (
            time.strftime(" until %Y-%m-%d %H:%M:%S", time.localtime(call.expires_at))
            if call.expires_at
            else ""
        )
        say(
            f"\nCall {call.id} waits for {'an answer' if call.id in asked else 'a value'}{until}:",
            fg="yellow",
            bold=True,
        )
        say(call_text(call))
        # The model's choices stay out of the command, since shells differ in how they quote.
        say(f"  {with_result('provide', 'deferred', call, 'ANSWER' if call.id in asked else 'VALUE')}")
    if run.outcome == "failed":
        say(f"Fix the cause, then: {resume or _how_to_resume(run, store, spec)}")
    elif run.status == "suspended" and run._state.batch:
        say(message(run.explain()))
    elif run.status in ("suspended", "unattended"):
        is_timed = any(call.expires_at for call in run.deferred)
        when = (
            "To go on" if run.status == "unattended" else "Then, or after that time" if is_timed else "Then"
        )
        say(f"{when}: {resume or _how_to_resume(run, store, spec)}")


def _root(run: Run[Any], store: RunStore) -> Run[Any]:
    """A sub-agent's run is driven through its first ancestor."""
    return store.load(lineage(store.backend, run.id)[-1]) if run._state.created.parent else run


def _spec(run: Run[Any]) -> str:
    """A log has its agent's name, but not where that is defined."""
    return (run.agent != UNNAMED and modules.spec_of(run.agent)) or _ANY_AGENT


def _how_to_resume(run: Run[Any], store: RunStore, spec: str | None) -> str:
    run = _root(run, store)
    if (spec := spec or _spec(run)) == _ANY_AGENT:
        # These two commands make their agent themselves, so it is in no module.
        if run.agent == "map" and run.id.startswith("map-"):
            return "run its `trimtab map` command again."
        if run.agent == "chat" and run.conversation:
            return f"run its `trimtab chat` command again, with --id {shlex.quote(run.conversation)}"
    line = command(store, "resume", spec, run.id)
    whose = "the run's agent" if run.agent == UNNAMED else f"the agent {run.agent!r}"
    return f"{line}\n{spec} is where {whose} is defined, as in shop.py:agent." if spec == _ANY_AGENT else line


def json_value(text: str, what: str) -> Any:
    """JSON that a person wrote. Its numbers keep every digit."""
    try:
        return parse(text)
    except InvalidValue as error:
        raise InvalidValue(f"""{what} is {error}. Write it as in {{"amount": 60}}.""") from None


def edits(text: str) -> dict[str, Any]:
    """The arguments that a person changes."""
    if not isinstance(found := json_value(text, "The edit"), dict):
        raise InvalidValue(
            'The edit is not a JSON object. Name each argument to change, as in {"amount": 60}.'
        )
    return found


def ask_person(question: str) -> str | None:
    """None at the end of input."""
    if sys.platform != "win32":
        import termios

        # Keys pressed before the question was shown are no answer to it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    output.note(question, end=" ", bold=True)
    if not (reply := sys.stdin.buffer.readline()):
        output.note()
        return None
    return reply.decode(sys.stdin.encoding, "replace").strip()


def confirmed(question: str) -> bool:
    return (ask_person(f"{question} [y/N]") or "").lower() in ("y", "yes")


def user_name() -> str | None:
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):  # As in a container, whose user may have no name.
        return None
