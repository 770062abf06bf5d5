"""An agent as its author declared it, and how that meets what a stored run was begun with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from trimtab.client import Client
from trimtab.client.steps import Prepared, Setup
from trimtab.core.errors import RunConflictError
from trimtab.core.request import FunctionTool, JsonSchema, Settings
from trimtab.fit import ModelCapabilities
from trimtab.runs import log
from trimtab.runs.decisions import is_lost
from trimtab.runs.limits import Limits
from trimtab.runs.policy import Policy
from trimtab.runs.results import check_call
from trimtab.runs.state import State
from trimtab.runs.tools import Tool
from trimtab.schema.values import TypeCodec


class Ready(Struct, frozen=True):
    """A setup, in each form that runs need it."""

    setup: Setup
    prepared: Prepared
    unforced: Prepared
    """For the turns after the first call. Forced to call on every turn, a model could only repeat itself."""
    event: log.Configured
    record: bytes


class Definition(Struct):
    name: str
    models: tuple[str, ...]
    tools: dict[str, Tool[..., Any]]
    schemas: tuple[FunctionTool, ...]
    answer: TypeCodec | None
    answer_attempts: int
    policy: Policy | None
    limits: Limits
    client: Client
    settings: Settings
    latest: Ready | None = None

    @property
    def answer_schema(self) -> JsonSchema | None:
        return self.answer.schema if self.answer else None

    def ready(self, setup: Setup, switched_to: tuple[str, ...] = ()) -> Ready:
        ready = self.latest
        if ready is None or ready.event.switched_to != switched_to or ready.setup != setup:
            event = log.Configured(
                0, tuple(map(str, self.models)), msgspec.Raw(log.encode(setup)), tuple(map(str, switched_to))
            )
            prepared, unforced = self.client.prepare(setup, self.answer), _unforced(setup)
            later = prepared if unforced is None else self.client.prepare(unforced, self.answer)
            ready = self.latest = Ready(setup, prepared, later, event, log.encode(event))
        return ready


def with_caching(setup: Setup) -> Setup:
    """Each turn of a run repeats the one before, so marking the prompt cache pays unless someone said no."""
    return _with_intent(setup, cache_by_default=True)


def _unforced(setup: Setup) -> Setup | None:
    forced = setup.targets[0].intent.tool_choice not in (None, "auto", "none")
    return _with_intent(setup, tool_choice=None) if forced else None


def _with_intent(setup: Setup, **changes: object) -> Setup:
    targets = [replace(each, intent=replace(each.intent, **changes)) for each in setup.targets]
    return replace(setup, targets=tuple(targets))


def _same(a: Setup, b: Setup) -> bool:
    return log.encode(a) == log.encode(b)


def switch_in_force(agent: Definition, state: State) -> tuple[str, ...]:
    """A switch of model lasts until the agent itself names another."""
    config = state.config
    return config.switched_to if config and config.models == agent.models else ()


def setup_in_force(fresh: Setup, state: State) -> Setup:
    """A run keeps its first capabilities, so that refreshed metadata cannot change its requests."""
    if state.config is None or state.end is not None or bytes(state.config.setup) == log.encode(fresh):
        return fresh
    logged = msgspec.json.decode(state.config.setup, type=Setup)
    if len(logged.targets) != len(fresh.targets):
        return fresh
    pairs = list(zip(logged.targets, fresh.targets, strict=True))
    if any(_knows_more(new.capabilities, old.capabilities) for old, new in pairs):
        return fresh
    refreshed = tuple(replace(old, capabilities=new.capabilities) for old, new in pairs)
    return logged if _same(replace(logged, targets=refreshed), fresh) else fresh


def _knows_more(new: ModelCapabilities, old: ModelCapabilities) -> bool:
    """The run began while the model's metadata could not be had."""
    learnt_window = old.context_window is None and new.context_window is not None
    return (old.source == "unknown" and new.source != "unknown") or (old.cuts_prompt and learnt_window)


def check_name(agent: Definition, run_id: str, stored: str) -> None:
    if stored != agent.name:
        raise RunConflictError(
            f"Run {run_id!r} belongs to the agent {stored!r}, and this agent is {agent.name!r}. "
            "Use that agent, or another id.",
            run_id=run_id,
        )


def check_open_calls(agent: Definition, run_id: str, state: State) -> None:
    """Any other change to an agent is fine: the history is translated, and the change is logged."""
    problems = []
    for call in state.calls.values():
        if call.phase == "done" or call.phase == "uncertain":
            continue
        if is_lost(call):
            continue  # It will become uncertain, and not run.
        checked = check_call(call, agent.tools)
        if isinstance(checked, str):
            problems.append(f"call {call.id}: {checked}")
        elif call.attempts and (call.effect == "agent") != (agent.tools[call.tool].agent is not None):
            problems.append(f"call {call.id}: {call.tool} has changed between a function and a sub-agent.")
    if problems:
        raise RunConflictError(
            f"Run {run_id!r} has open calls that no longer fit the agent {agent.name!r}:\n"
            + "".join(f"  {problem}\n" for problem in problems)
            + "Resume it with the earlier tools, reject those calls if they await approval, or cancel it.",
            run_id=run_id,
        )


def as_models(model: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(model) if isinstance(model, list | tuple) else (model,)  # type: ignore[return-value]
