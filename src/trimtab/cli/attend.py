"""Driving a run in front of a person: its progress, its answer, and its approvals and questions."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.cli import options, output, standing
from trimtab.cli.errors import message
from trimtab.core.errors import RunBusyError, StaleDecisionError
from trimtab.core.events import TextDelta
from trimtab.core.messages import Message
from trimtab.runs import events
from trimtab.runs.agent import Agent
from trimtab.runs.machine.policy import Call
from trimtab.runs.run import Run, stored_answer
from trimtab.runs.streams import RunStream
from trimtab.schema.jsontext import InvalidValue

_BRIEF = 200


class Watcher:
    """Drives one agent's runs, and streams them if a terminal is there to show it."""

    def __init__(
        self, agent: Agent[Any], context: object, given: options.Options, models: Sequence[str] = ()
    ) -> None:
        self._agent, self._context, self._models = agent, context, models or None
        self._quiet = given["quiet"]
        self._watched = sys.stderr.isatty() and not self._quiet
        self._live_text = output.on_terminal() and not given.get("as_json") and agent.answer_schema is None
        self._streamed: str | None = None
        """The run whose answer has been shown as it came."""

    def start(self, prompt: Message | tuple[str, int], id: str, labels: Mapping[str, str] | None) -> Run[Any]:
        """Begin with a prompt, or from a turn of another run."""
        agent = self._agent.using(model=self._models)
        if isinstance(prompt, tuple):
            return agent.fork(prompt[0], turn=prompt[1], id=id, context=self._context)
        if self._watched:
            return self.follow(agent.stream(prompt, id=id, labels=labels, context=self._context))
        return agent.run(prompt, id=id, labels=labels, context=self._context)

    def resume(self, id: str) -> Run[Any]:
        self._streamed = None
        if self._watched:
            return self.follow(self._agent.stream_resume(id, context=self._context, model=self._models))
        return self._agent.resume(id, context=self._context, model=self._models)

    def attend(self, run: Run[Any]) -> Run[Any]:
        """Put its approvals and questions to the person, if there is one, and drive it on."""
        while output.can_ask() and (run.pending or standing.questions(run)):
            if not _ask(run):
                return run.reload()
            try:
                run = self.resume(run.id)
            except RunBusyError:  # A worker saw the decision first.
                run = run.wait()
        return run

    def follow(self, stream: RunStream[Any]) -> Run[Any]:
        flow, is_shown = output.Flow(), False
        with stream:
            for event in stream:
                if isinstance(event, TextDelta) and self._live_text:
                    flow.text(event.text)
                    is_shown = True
                elif isinstance(event, events.TurnFinished):
                    flow.end()
                elif remark := _remark(event):
                    flow.end()
                    if self._watched:
                        output.note(output.one_line(remark, _BRIEF), dim=True)
                    is_shown = False
        flow.end()
        self._streamed = stream.run.id if is_shown else None
        return stream.run

    def show_answer(self, run: Run[Any], end: str = "") -> None:
        """Print it, unless it has been streamed. `end` follows a text."""
        answer = stored_answer(run)
        if isinstance(answer, str) and run.id != self._streamed:
            flow = output.Flow()
            flow.text(answer + end)
            flow.end()
        elif answer is not None and not isinstance(answer, str):
            output.show_json(answer)

    def show_standing(self, run: Run[Any], again: str, spec: str | None) -> None:
        """Say how the run stopped, and what moves it on. `again` is how to resume it."""
        if not self._quiet:
            output.note(standing.headline(run), dim=True)
        standing.show_next(run, self._agent.store, output.note, again, spec)


def _remark(event: events.RunEvent) -> str | None:
    match event:
        case events.ToolStarted(call):
            return f"→ {call.tool} {output.json_text(call.arguments, 0)}"
        case events.ToolFinished(call, content, is_error):
            return f"{'✗' if is_error else '←'} {call.tool}: {content}"
        case events.Restarted(reason):
            return f"Asking again: {reason}"
    return None


def _ask(run: Run[Any]) -> bool:
    """Record what the person says of each call. False if one is left for later."""
    for call in run.pending + standing.questions(run):
        try:
            if not (_approve(run, call) if call.choices is None else _answer(run, call, call.choices)):
                return False
        except StaleDecisionError as error:  # Someone else decided while the question stood.
            output.warn(message(error))
    return True


def _approve(run: Run[Any], call: Call) -> bool:
    standing.show_call(call, "awaits approval", output.note)
    while (reply := output.ask_person("Run it? [y]es, [n]o, [e]dit, [l]ater:")) is not None:
        match reply.lower():
            case "y" | "yes":
                run.approve(call.id, by=standing.user_name())
                return True
            case "n" | "no":
                reason = output.ask_person("Tell the model why (optional):") or ""
                run.reject(call.id, reason, by=standing.user_name())
                return True
            case "e" | "edit" if text := output.ask_person("Run it with these arguments changed (JSON):"):
                try:
                    run.approve(call.id, by=standing.user_name(), arguments=standing.edits(text))
                    return True
                except InvalidValue as error:
                    output.error(message(error))
            case "l" | "later":
                break
    return False


def _answer(run: Run[Any], call: Call, choices: Sequence[str]) -> bool:
    question = call.arguments.get("question") or standing.call_text(call)
    # Indented, so that the model's text cannot pass for the command's own.
    output.note("\nThe agent asks:", fg="yellow", bold=True)
    for line in output.harmless(str(question)).splitlines():
        output.note(f"  {line}")
    numbered = {str(number): choice for number, choice in enumerate(choices, 1)}
    for number, choice in numbered.items():
        output.note(f"  {number}. {output.one_line(choice)}")
    while reply := output.ask_person("Your answer (empty for later):"):
        try:
            # A choice that is itself a number beats the number of another.
            run.provide(
                call.id, reply if reply in choices else numbered.get(reply, reply), standing.user_name()
            )
            return True
        except InvalidValue as error:
            output.error(message(error))
    return False
