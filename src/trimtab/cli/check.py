"""`trimtab check`: a few real calls that show whether a model works through its route."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, Literal

import click
from msgspec import Struct

from trimtab.cli import completion, options, output
from trimtab.cli.errors import Exit, message
from trimtab.client.client import Client, preparer_of
from trimtab.core.errors import ConfigurationError, TrimtabError
from trimtab.core.events import TextDelta
from trimtab.core.messages import Message
from trimtab.core.model_errors import AnswerError, ModelError
from trimtab.core.process import finish
from trimtab.core.response import Adjustment, Plan, Response, Usage, plus, total
from trimtab.fit.capabilities import EFFORTS
from trimtab.metadata.pricing import price
from trimtab.wire.replay import unseal

_PROMPT_TOKENS = 1500
"""More than any of these prompts takes, with the text that providers add for tools."""
_CODE = "7431"
_CONVERSATION = ("messages", "input", "contents", "stdin")


class Capital(Struct):
    city: str
    letters_in_name: int


def get_door_code(room: str) -> str:
    """Get the door code of a room."""
    return _CODE


class _Fault(Exception):
    """A reply came, and it is not what a working route gives."""


class Finding(Struct):
    """What one check showed of one model."""

    model: str
    check: str
    verdict: Literal["passed", "failed", "skipped"] = "skipped"
    detail: str = ""
    url: str | None = None
    sent: list[dict[str, Any]] = []
    """The body of each request. Of one that failed, it is the body of its first attempt."""
    adjustments: list[Adjustment] = []
    cost: Decimal | None = Decimal(0)


class _Probe(Struct):
    """One check of one model, ready to run."""

    client: Client
    finding: Finding
    judge: Callable[[_Probe], str]
    """Makes the calls. It returns what is worth saying of a pass, or raises `_Fault`."""
    prompt: str
    settings: dict[str, Any]
    streams: bool = False
    shown: str = ""
    """The text of a stream's deltas."""

    def plan(self, *later: Message) -> Plan:
        messages = [Message.user(self.prompt), *later]
        return self.client.plan(self.finding.model, messages, stream=self.streams, **self.settings)

    def ask(self, *later: Message) -> Response[Any]:
        found, messages = self.finding, [Message.user(self.prompt), *later]
        plan, spent, found.cost = self.plan(*later), found.cost, None
        try:
            if self.streams:
                with self.client.stream(found.model, messages, **self.settings) as stream:
                    self.shown = "".join([event.text for event in stream if type(event) is TextDelta])
                response = stream.response
            else:
                response = self.client.complete(found.model, messages, **self.settings)
            plan, found.cost = response.plan, plus(spent, response.cost)
        except AnswerError as error:
            plan, found.cost = error.response.plan, plus(spent, error.response.cost)
            raise
        finally:
            found.url = plan.url
            found.sent.append(plan.body)
            found.adjustments += [each for each in plan.adjustments if each not in found.adjustments]
        return response

    def run(self) -> None:
        try:
            self.finding.verdict, self.finding.detail = "passed", self.judge(self)
        except (TrimtabError, _Fault) as error:
            self.finding.verdict, self.finding.detail = "failed", message(error)


def _said(response: Response[Any]) -> str:
    return f"it wrote {output.one_line(response.text, 80)!r} and ended with {response.finish_reason}"


def _text(probe: _Probe) -> str:
    response = probe.ask()
    if response.finish_reason != "stop" or not response.text.strip():
        raise _Fault(f"The reply is not a whole text: {_said(response)}.")
    if probe.streams and probe.shown != response.text:
        raise _Fault("The stream's deltas do not add up to its reply.")
    return ""


def _tools(probe: _Probe) -> str:
    first = probe.ask()
    if first.finish_reason != "tool_calls" or {call.name for call in first.tool_calls} != {"get_door_code"}:
        raise _Fault(f"No call of the tool came back: {_said(first)}.")
    if not all('"room"' in call.arguments for call in first.tool_calls):
        raise _Fault("The call came back without its argument.")
    second = probe.ask(first.message, *[Message.tool_result(call.id, _CODE) for call in first.tool_calls])
    if _CODE not in second.text:
        raise _Fault(f"The tool's result, {_CODE}, is not in the answer: {_said(second)}.")
    if second.plan.adjustments != first.plan.adjustments:
        raise _Fault("The second turn went through only after a change to the request.")
    sealed = unseal(first.message)
    if sealed and sealed.opaque:
        return "Signed reasoning went back."
    return "There was no signed reasoning to send back."


def _typed_answer(probe: _Probe) -> str:
    # The prompt does not hint at the fields, so only the schema can bring them about.
    if probe.ask().plan.content != probe.plan().content:
        raise _Fault("The answer came only after a change to the request.")
    return ""


def _reasoning(probe: _Probe) -> str:
    response = probe.ask()
    tokens = response.usage.reasoning_tokens
    reasoned = bool(tokens or response.reasoning)
    can_stop = all(each.already_true for each in response.adjustments if each.field == "reasoning")
    if probe.settings["reasoning"] == "off" and can_stop and reasoned:
        raise _Fault("The model reasoned all the same.")
    if not response.text.strip() and response.finish_reason != "length":
        raise _Fault(f"There is no answer: {_said(response)}.")
    if tokens:
        return f"{output.count(tokens, 'reasoning token')}."
    return "" if reasoned else "No reasoning was seen."


def _checks(reasons: bool) -> Iterator[tuple[str, Callable[[_Probe], str], str, dict[str, Any]]]:
    """Each one's name, judge, prompt and settings. `reasons` says whether the model can."""
    yield "text", _text, "Name one colour.", {}
    yield "stream", _text, "Name one colour.", {}
    with_tool = {"tools": [get_door_code], "reasoning": "medium" if reasons else None}
    yield "tools", _tools, "What is the door code of the kitchen?", with_tool
    yield "typed answer", _typed_answer, "What is the capital of Peru?", {"answer": Capital}
    for effort in EFFORTS:
        yield f"reasoning {effort}", _reasoning, "What is 17 times 23? Answer briefly.", {"reasoning": effort}


def _prepare(
    client: Client, model: str, settings: dict[str, Any]
) -> tuple[list[_Probe], list[Finding], Decimal | None]:
    """The probes worth sending, a finding for every check, and the most that they should cost."""
    known = finish(preparer_of(client).prepare(model, None, {}, awaits=False)).setup.targets[0].capabilities
    probes, findings = [], []
    bodies: dict[bytes, str] = {}
    cap, most = settings["max_output_tokens"], None
    for name, judge, prompt, more in _checks(bool(known.efforts or known.budgets)):
        findings.append(found := Finding(model, name))
        probe = _Probe(client, found, judge, prompt, settings | more, streams=name == "stream")
        try:
            plan = probe.plan()
        except ModelError as error:  # The route is known not to carry this.
            found.detail = message(error)
            continue
        if (twin := bodies.setdefault(plan.content, name)) != name and judge is _reasoning:
            found.detail, found.adjustments = f"It is sent just as {twin} is.", list(plan.adjustments)
            continue
        probes.append(probe)
        if any(each.field == "max_output_tokens" and each.sent is None for each in plan.adjustments):
            cap = None
    if cap and (one := price(Usage(_PROMPT_TOKENS, cap), known)) is not None:
        # The tools' second turn also sends the first one's output back.
        most = one * (len(probes) + 2)
    return probes, findings, most


@click.command(short_help="Make a few real calls, to see whether models work from here.")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, shell_complete=completion.models)
@options.number(
    "--max-output-tokens", default=4096, show_default=True, help="The longest reply, which bounds the cost."
)
@click.option("--timeout", type=float, metavar="SECONDS", help="For each call.")
@click.option(
    "--record", type=click.Path(), metavar="FILE", help="Save the traffic, without keys, for a bug report."
)
@options.flag("-y", "--yes", help="On a terminal, do not ask before spending.")
@options.connection
@options.as_json
def check(models: Sequence[str], record: str | None, yes: bool, as_json: bool, **given: Any) -> Exit:
    """Call each MODEL for text, a stream, a tool over two turns, a typed answer and each reasoning level.

    It first says what that may cost. The exit code is 1 if any check fails.

    \b
      trimtab check anthropic:claude-opus-5 vertex:claude-opus-5
      trimtab check ollama:qwen3:4b --record report.json
    """
    models = list(dict.fromkeys(models))
    client = options.client(given, options.providers_of(models), transport=_recording(record))
    output.mute_adjustments()
    prepared = [_prepare(client, model, dict(options.settings(given))) for model in models]
    for model, (probes, _, most) in zip(models, prepared, strict=True):
        calls = output.count(len(probes) + sum(probe.judge is _tools for probe in probes), "call")
        output.note(f"{model}: {calls}, {'up to about ' if most else ''}{output.dollars(most)}")
    is_free = all(most == 0 for *_, most in prepared)
    if not (yes or is_free) and output.declined("Make these calls?"):
        output.note("Nothing was sent.")
        return Exit.FAILED

    for probes, _, _ in prepared:
        for probe in probes:
            output.note(f"{probe.finding.model}: {probe.finding.check}", dim=True)
            probe.run()
    by_check = list(zip(*[findings for _, findings, _ in prepared], strict=True))
    findings = [found for row in by_check for found in row]
    output.show_json(findings) if as_json else _show(models, by_check)
    if record and os.path.exists(record):
        output.note(f"The traffic is in {record}. It has no keys, but its addresses may name your account.")
    verdicts = {found.verdict for found in findings}
    return Exit.DONE if "passed" in verdicts and "failed" not in verdicts else Exit.FAILED


def _recording(record: str | None) -> Any:
    if record is None:
        return None
    from trimtab.testing.recording import Recording

    if os.path.lexists(record):  # A recording would replay it, and so prove nothing.
        raise ConfigurationError(f"{record} already exists. Delete it, or give --record another name.")
    return Recording(record)


def _show(models: Sequence[str], by_check: Sequence[Sequence[Finding]]) -> None:
    for row in by_check:
        output.line(row[0].check, bold=True)
        for found in row:
            output.line(f"  {found.model}: {found.verdict}. {output.one_line(found.detail)}".rstrip())
            for body in found.sent[:1]:
                settings = {name: value for name, value in body.items() if name not in _CONVERSATION}
                output.line(f"    sent {output.json_text(settings, 0)}", dim=True)
            for adjustment in found.adjustments:
                output.line(f"    {output.one_line(str(adjustment))}", fg="yellow")
    output.line()
    rows = [[row[0].check, *[found.verdict for found in row]] for row in by_check]
    costs = [total(found.cost for found in column) for column in zip(*by_check, strict=True)]
    output.table(("CHECK", *models), [*rows, ["cost", *map(output.dollars, costs)]])
