"""Where a run stands: its record, its open calls, and the commands that move it on."""

from __future__ import annotations

import getpass
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trimtab.cli import output
from trimtab.cli.errors import Exit, message
from trimtab.core.errors import TrimtabError
from trimtab.runs.definition import UNNAMED
from trimtab.runs.journal import lineage
from trimtab.runs.machine.policy import Call
from trimtab.runs.machine.standing import Need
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
    names = "id agent status outcome text pending uncertain deferred turns dropped usage cost adjustments"
    error = run.error and {"code": run.error.code, "message": str(run.error)}
    return {name: getattr(run, name) for name in names.split()} | {
        "labels": dict(run.labels),
        "conversation": run.conversation,
        "answer": stored_answer(run),
        "error": error,
    }


def headline(run: Run[Any]) -> str:
    spent = output.spent(run.usage, run.cost)
    turns = output.count(run.turns, "turn") + (f", {run.dropped:,} dropped" if run.dropped else "")
    return f"Run {run.id} · {run.outcome or run.status} · {turns} · {spent}"


def questions(run: Run[Any]) -> list[Call]:
    """The deferred calls that ask the user."""
    return [call for call in run.deferred if call.choices is not None]


def call_text(call: Call) -> str:
    """All of it, with nothing hidden, since a person decides on what they see."""
    reason = f"\nReason: {output.one_line(call.reason)}" if call.reason else ""
    return output.revealed(f"{output.one_line(call.tool)} {output.json_text(call.arguments)}{reason}")


def show_call(call: Call, what: str, say: Callable[..., None]) -> None:
    say(f"\nCall {call.id} {what}:", fg="yellow", bold=True)
    say(call_text(call))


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
    """Say what keeps the run from an answer, and the commands for it. `spec` names its agent, if known."""

    def giving(verb: str, need: Need, call: Call, *values: str, flags: str = "") -> str:
        """A command that gives a result. That must pass through the `redact=` of an agent that has one."""
        for prefix, owner, each in run._seen.calls(need):
            if prefix + each.id == call.id and owner.state.config and owner.state.config.redacts:
                flags = f"{flags} --agent {shlex.quote(spec or _ANY_AGENT)}".lstrip()
        return command(store, verb, run.id, call.id, *values, flags=flags)

    if run.error:
        say(message(run.error), fg="red")
    for call in run.uncertain:
        show_call(call, "may or may not have taken effect", say)
        say(f"  If it did:  {giving('settle', 'uncertain', call, flags='--result TEXT')}")
        if run.outcome in (None, "failed"):
            say(f"  If not:     {command(store, 'retry', run.id, call.id)}")
    for call in run.pending:
        show_call(call, "awaits approval", say)
        say(f"  {command(store, 'approve', run.id, call.id)}")
        say(f"  {command(store, 'reject', run.id, call.id, flags='--reason TEXT')}")
    for call in run.deferred:
        what = "waits for a value" if call.choices is None else "waits for an answer"
        if call.expires_at:
            what += time.strftime(" until %Y-%m-%d %H:%M:%S", time.localtime(call.expires_at))
        show_call(call, what, say)
        # The model's choices stay out of the command, since shells differ in how they quote.
        say(f"  {giving('provide', 'deferred', call, 'VALUE' if call.choices is None else 'ANSWER')}")
    if run.outcome == "failed":
        say(f"Fix the cause, then: {resume or _how_to_resume(run, store, spec)}")
    elif run.status == "suspended" and run._state.batch:
        say(message(run.explain()))
    elif run.status in ("suspended", "unattended"):
        then = "Then, or after that time" if any(call.expires_at for call in run.deferred) else "Then"
        when = "To go on" if run.status == "unattended" else then
        say(f"{when}: {resume or _how_to_resume(run, store, spec)}")


def _how_to_resume(run: Run[Any], store: RunStore, spec: str | None) -> str:
    if run._state.created.parent:  # A sub-agent's run is driven through its first ancestor.
        run = store.load(lineage(store.backend, run.id)[-1])
    if spec is not None:
        return command(store, "resume", spec, run.id)
    # These two commands make their agent themselves, so it is in no module.
    if run.agent == "map" and run.id.startswith("map-"):
        return "run its `trimtab map` command again."
    if run.agent == "chat" and run.conversation:
        return f"run its `trimtab chat` command again, with --id {shlex.quote(run.conversation)}"
    # A log has its agent's name, but not where that is defined.
    whose = "the run's agent" if run.agent == UNNAMED else f"the agent {run.agent!r}"
    line = command(store, "resume", _ANY_AGENT, run.id)
    return f"{line}\n{_ANY_AGENT} is where {whose} is defined, as in shop.py:agent."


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


def user_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # As in a container, whose user may have no name.
        return None
