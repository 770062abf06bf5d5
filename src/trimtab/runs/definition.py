"""An agent as its author declared it. `Agent` is the public face of one, and drivers work from it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from types import MappingProxyType
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from trimtab.client.call import ModelCall
from trimtab.client.client import Client, preparer_of
from trimtab.client.setup import Setup, Target, checked_system, checked_tools, split_tools
from trimtab.core.context import Context
from trimtab.core.errors import RunConflictError
from trimtab.core.messages import Message, Text, ToolResult
from trimtab.core.process import warn
from trimtab.core.request import Settings
from trimtab.core.text import well_formed
from trimtab.runs.machine import calls, log
from trimtab.runs.machine.limits import Compact, Limits
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.policy import Policy
from trimtab.runs.machine.state import State
from trimtab.runs.tools import ToolSpec, specs_by_name
from trimtab.schema.values import InvalidValue, TypeCodec

UNNAMED = "agent"


class HookError(Exception):
    """One of the agent's functions raised. The traceback is logged, and this message is safe to store."""


class Hooks(Struct, frozen=True):
    """An agent's functions of the context. The first three stand in for plain values."""

    system: Callable[[Context], Any] | None = None
    tools: Callable[[Context], Any] | None = None
    client: Callable[[Context], Any] | None = None
    check: Callable[[Context, Any], object] | None = None
    redact: Callable[[Context, str], str] | None = None


def context_of(run_id: str, labels: Mapping[str, str], context: Any) -> Context:
    """What an agent's own functions are given."""
    return Context(run_id, "", "", 1, context, MappingProxyType(labels))


class Definition(Struct):
    """Everything about an agent but where its runs are stored."""

    name: str
    models: tuple[str, ...]
    tools: dict[str, ToolSpec]
    answer: TypeCodec | None
    answer_attempts: int
    policy: Policy | None
    limits: Limits
    client: Client | None
    """With none of its own, it takes its parent's or the default one."""
    settings: Settings
    """Its `tools` are the provider's own, which never become calls."""
    hooks: Hooks
    compact: Compact | None
    above: Definition | None = None
    """For a sub-agent with a `redact` of its own, the nearest agent above it that has another."""

    @property
    def is_dynamic(self) -> bool:
        return bool(self.hooks.system or self.hooks.tools or self.hooks.client)

    async def bound(
        self, context: Context, logged: Setup | None, awaited: Callable[[Any], Awaitable[Any]]
    ) -> Definition:
        """This agent with plain values in place of its functions, for one run. Raises `HookError`.

        A system prompt is asked for once and then read from the log. Tools and clients are live objects, so
        each driver asks for them anew.
        """
        hooks, agent, name = self.hooks, replace(self), "system"
        try:
            if hooks.system is not None:
                system = logged.system if logged else checked_system(await awaited(hooks.system(context)))
                agent.settings = {**self.settings, "system": system}
            if hooks.tools is not None:
                name = "tools"
                functions, built_in = split_tools(checked_tools(await awaited(hooks.tools(context))))
                agent.tools = specs_by_name(functions)
                agent.settings = cast(Settings, {**agent.settings, "tools": built_in})
            if hooks.client is not None:
                name, agent.client = "client", None
                if not isinstance(client := await awaited(hooks.client(context)), Client):
                    raise TypeError(f"client= must return a Client, not a {type(client).__name__}.")
                agent.client = client
        except Exception as error:
            warn("The %s= function of the agent %r raised", name, self.name, error=error)
            raise HookError(calls.raised(f"The agent's {name}= function", error)) from error
        return agent

    def subagent(self, tool: str) -> Definition | None:
        """The agent behind one of its tools. With no `redact` of its own, it gets this agent's."""
        child: Definition | None = self.tools[tool].agent if tool in self.tools else None
        if child is None or not self.hooks.redact:
            return child
        if child.hooks.redact not in (None, self.hooks.redact):
            return replace(child, above=self)
        return replace(child, hooks=replace(child.hooks, redact=self.hooks.redact), above=self.above)

    def redacted(self, context: Context, message: Message) -> Message:
        """A user's or a tool's message as it may be stored."""
        if self.hooks.redact is None or message.role not in ("user", "tool"):
            return message
        parts = list(message.parts)
        for at, part in enumerate(parts):
            if type(part) is Text:
                parts[at] = Text(self._redact(context, part.text))
            elif type(part) is ToolResult:
                parts[at] = replace(part, content=self._redact(context, part.content))
        return replace(message, parts=tuple(parts))

    def passed_down(self, above: Definition, context: Context, posted: log.Posted) -> log.Posted:
        """A message that the agent above has had, as this sub-agent may store it."""
        if self.hooks.redact is above.hooks.redact:
            return posted
        return replace(posted, message=self.redacted(context, posted.message))

    def redacted_output(self, context: Context, output: log.Output) -> log.Output:
        return replace(output, content=self._redact(context, output.content)) if self.hooks.redact else output

    def _redact(self, context: Context, text: str) -> str:
        assert self.hooks.redact is not None
        if not isinstance(redacted := self.hooks.redact(context, text), str):
            raise TypeError(
                f"redact= must be a plain function that returns a str, not a {type(redacted).__name__}."
            )
        return well_formed(redacted)

    async def prepare(
        self, client: Client, models: tuple[str, ...], awaits: bool, need_key: bool = True
    ) -> ModelCall:
        """The agent's model call. A missing key is found here, before any run is stored."""
        settings: dict[str, Any] = dict(self.settings)
        settings["tools"] = [*[tool.derivation.tool for tool in self.tools.values()], *settings["tools"]]
        call = await preparer_of(client).prepare(
            models, self.answer, settings, awaits=awaits, need_key=need_key, for_run=True
        )
        for lm, _ in call.routes if need_key else ():
            lm.check_credentials()
        return call

    def targets(self, client: Client, models: tuple[str, ...]) -> list[Target]:
        """Its models with their settings, to compare with a run's. This needs no key and does no I/O."""
        return preparer_of(client).targets(models, {**self.settings, "timeout": None}, for_run=True)

    def decode(self, call: CallState) -> dict[str, Any] | str:
        """The call's typed arguments, or why it cannot be run."""
        tool = self.tools.get(call.tool)
        if tool is None:
            return f"There is no tool named {call.tool!r}. The tools are: {', '.join(self.tools) or 'none'}."
        try:
            return tool.derivation.decode(call.arguments)
        except InvalidValue as error:
            return f"Invalid arguments for {call.tool}: {error}"

    def check_open_calls(self, run_id: str, state: State) -> None:
        """Refuse a run with a call that this agent could not carry on. Any other change to it is fine."""
        problems = []
        for call in state.calls.values():
            is_deferred = call.phase == "parked" and call.child is None
            is_in_doubt = call.phase == "uncertain" or (call.phase == "running" and call.effect == "default")
            if is_deferred or is_in_doubt or call.is_edited or call.phase == "done":
                continue  # It will not run again by itself.
            if isinstance(problem := self.decode(call), str):
                problems.append(f"call {call.id}: {problem}")
            elif call.attempts and (call.effect == "agent") != (self.tools[call.tool].effect == "agent"):
                problems.append(
                    f"call {call.id}: {call.tool} has changed between a function and a sub-agent."
                )
        if problems:
            raise RunConflictError(
                f"Run {run_id!r} has open calls that no longer fit the agent {self.name!r}:\n"
                + "".join(f"  {problem}\n" for problem in problems)
                + "Resume it with the earlier tools, reject those calls if they await approval, or "
                "cancel it.",
                run_id=run_id,
            )
