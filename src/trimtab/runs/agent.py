"""`Agent`: the public face of runs."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, cast, overload

from msgspec.structs import replace

from trimtab.client.client import Client, default_client
from trimtab.client.setup import (
    Models,
    check_names,
    checked_models,
    checked_system,
    checked_timeout,
    checked_tools,
    hide_headers,
    split_tools,
)
from trimtab.core.context import Context
from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Message, Prompt
from trimtab.core.process import finish, off_loop
from trimtab.core.request import FunctionTool, JsonSchema, ProviderTool, Settings, SharedSettings
from trimtab.core.tracebacks import hides_locals
from trimtab.fit import resolve_intent
from trimtab.runs.conversation import Conversation
from trimtab.runs.decide import with_subagents
from trimtab.runs.definition import UNNAMED, Definition, Hooks
from trimtab.runs.driver.driver import awaiting, drive
from trimtab.runs.driver.env import Env
from trimtab.runs.driver.sync import Blocking, Waiter
from trimtab.runs.identity import ANY_ID_LENGTH, Opening, check_agent, check_id
from trimtab.runs.journal import Snapshot
from trimtab.runs.machine.limits import Compact, Limits
from trimtab.runs.machine.policy import Policy
from trimtab.runs.map.driving import Map
from trimtab.runs.map.items import Items, Prompts
from trimtab.runs.map.money import Estimate, estimate_items
from trimtab.runs.map.progress import Progress
from trimtab.runs.map.results import Runs
from trimtab.runs.run import Run, await_stop
from trimtab.runs.store import RunStore
from trimtab.runs.streams import AsyncRunStream, RunStream
from trimtab.runs.tools import Approval, Tool, spec_of, specs_by_name
from trimtab.schema.values import TypeCodec

if TYPE_CHECKING:
    import threading
    from decimal import Decimal

    from typing_extensions import TypeForm

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Where = str | os.PathLike[str] | RunStore | None
Labels = Mapping[str, str] | None
_Work = Callable[[Waiter], Coroutine[Any, Any, Run[T]]]
_TASK: JsonSchema = {
    "type": "object",
    "properties": {"task": {"type": "string", "description": "The whole task. The agent sees nothing else."}},
    "required": ["task"],
    "additionalProperties": False,
}
_LIMIT_ADVICE = {name: f"Did you mean limits=Limits({name}=...)?" for name in Limits.__struct_fields__}


class AgentOptions(SharedSettings, total=False):
    """The keywords of `Agent`: the settings of a call, and these."""

    name: str
    system: str | Callable[[Context], Any] | None
    tools: Sequence[Callable[..., Any] | Agent[Any] | ProviderTool] | Callable[[Context], Any]
    answer_attempts: int
    policy: Policy | None
    limits: Limits
    store: Where
    client: Client | Callable[[Context], Any] | None
    check: Callable[[Context, Any], object] | None
    redact: Callable[[Context, str], str] | None
    compact: bool | Compact


class Agent(Generic[T_co]):
    """A model, its tools and the type of its answer. It holds no run's state, so share it freely.

    Args:
        model: A model string, or a list of them to fall back through.
        answer: The answer's type, or a JSON Schema. Left out, or `str`, the answer is the reply's text.
        name: Runs belong to an agent by its name.
        tools: Functions, `@tool` functions, other agents, and the provider's own tools.
        answer_attempts: An invalid answer gets a corrective turn until this many have failed.
        policy: Rules on every call.
        limits: Budgets and bounds.
        store: A path, ":memory:" or a postgresql:// URL. Left out, it is the default store.
        client: Keys, addresses and retries. Left out, it is its parent's client or the default one.
        check: Given the context and a valid answer. It raises `ToolError` to have the model correct that.
        redact: Given the context and each prompt or result, before that is stored or sent.
        compact: When to shorten what is sent. With False, a run that outgrows its window fails.

    `system`, `tools` and `client` can also be functions of the context.
    """

    @overload
    def __init__(
        self: Agent[str], model: Models, *, answer: None = None, **options: Unpack[AgentOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[T], model: Models, *, answer: TypeForm[T], **options: Unpack[AgentOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any], model: Models, *, answer: Any, **options: Unpack[AgentOptions]
    ) -> None: ...
    @hides_locals
    def __init__(self, model: Models, *, answer: Any = None, **options: Unpack[AgentOptions]) -> None:
        given: dict[str, Any] = dict(hide_headers(options))
        hooks = _hooks(given)
        _check_options(given)
        compact = given.pop("compact", True)
        functions, given["tools"] = split_tools(checked_tools(given.get("tools")))
        self._store = _pinned(given.pop("store", None))
        self._override: Client | None = None
        """The client that `using` put in place of its own and its sub-agents'."""
        self._definition = Definition(
            name=given.pop("name", UNNAMED),
            models=checked_models(model),
            tools=specs_by_name(functions),
            answer=None if answer is None or answer is str else TypeCodec(answer),
            answer_attempts=given.pop("answer_attempts", 2),
            policy=given.pop("policy", None),
            limits=given.pop("limits", Limits()) or Limits(),
            client=given.pop("client", None),
            settings=cast(Settings, given),
            hooks=hooks,
            compact=Compact() if compact is True else compact or None,
        )
        # A call's own checks, so that a bad setting shows now and not at the first run.
        checked_system(given.get("system"))
        checked_timeout(given.get("timeout"))
        resolve_intent(self._definition.settings, None, "", "")

    def __repr__(self) -> str:
        return f"Agent({', '.join(self._definition.models)}, name={self.name!r})"

    @property
    def name(self) -> str:
        """The name that its runs belong to."""
        return self._definition.name

    @property
    def models(self) -> tuple[str, ...]:
        """Its model, followed by any fallbacks."""
        return self._definition.models

    @property
    def client(self) -> Client:
        """The client that its own runs use."""
        return self._override or self._definition.client or default_client()

    @property
    def answer_schema(self) -> JsonSchema | None:
        """The JSON Schema of a typed answer."""
        return self._definition.answer.schema if self._definition.answer else None

    @property
    def store(self) -> RunStore:
        """Where its runs are kept. The default is looked up each time, so it follows `TRIMTAB_STORE`."""
        return self._store or RunStore()

    @hides_locals
    def using(
        self, *, model: Models | None = None, client: Client | None = None, store: Where = None
    ) -> Self:
        """A copy of this agent with another model, client or store. Its sub-agents get that client too."""
        other = copy.copy(self)
        models = self.models if model is None else checked_models(model)
        other._definition = replace(
            self._definition,
            models=models,
            client=client or self._definition.client,
            hooks=replace(self._definition.hooks, client=None) if client else self._definition.hooks,
        )
        other._override = client or self._override
        other._store = _pinned(store) or self._store
        return other

    def as_tool(
        self, description: str | None = None, *, name: str | None = None, approval: Approval = False
    ) -> Tool[[str], T_co]:
        """This agent as another's tool. Each call is a run of its own, in the parent's store."""
        description = description or f"Hand a task to the {self.name} agent."
        schema = FunctionTool(name or self.name, description, _TASK)

        def delegate(task: str) -> T_co:
            return self.run(task).answer

        made = Tool(delegate, {"schema": schema, "approval": approval}, self._definition)
        spec_of(made)  # Checks the name and the predicate.
        return made

    def run(
        self,
        prompt: Prompt,
        *,
        id: str | None = None,
        history: Sequence[Message] = (),
        labels: Labels = None,
        context: Any = None,
    ) -> Run[T_co]:
        """Drive a run until it is finished or suspended. The same id and input is the same run."""
        new = Opening.of(self.name, id, prompt, history, labels=labels)
        return finish(self._work(new, context)(Blocking()))

    async def arun(
        self,
        prompt: Prompt,
        *,
        id: str | None = None,
        history: Sequence[Message] = (),
        labels: Labels = None,
        context: Any = None,
    ) -> Run[T_co]:
        """`run`, for asyncio."""
        new = Opening.of(self.name, id, prompt, history, labels=labels)
        return await self._work(new, context)(awaiting())

    def stream(
        self,
        prompt: Prompt,
        *,
        id: str | None = None,
        history: Sequence[Message] = (),
        labels: Labels = None,
        context: Any = None,
    ) -> RunStream[T_co]:
        """`run`, with events as they happen."""
        new = Opening.of(self.name, id, prompt, history, labels=labels)
        return RunStream(new.run.id, self._work(new, context), self.load)

    def astream(
        self,
        prompt: Prompt,
        *,
        id: str | None = None,
        history: Sequence[Message] = (),
        labels: Labels = None,
        context: Any = None,
    ) -> AsyncRunStream[T_co]:
        """`stream`, for asyncio."""
        new = Opening.of(self.name, id, prompt, history, labels=labels)
        return AsyncRunStream(new.run.id, self._work(new, context), self.load)

    def resume(self, id: str, *, context: Any = None, model: Models | None = None) -> Run[T_co]:
        """Drive a stored run on, or try again one that ended with no answer. `model` switches it for good."""
        return finish(self._work(check_id(id), context, model)(Blocking()))

    async def aresume(self, id: str, *, context: Any = None, model: Models | None = None) -> Run[T_co]:
        """`resume`, for asyncio."""
        return await self._work(check_id(id), context, model)(awaiting())

    def stream_resume(self, id: str, *, context: Any = None, model: Models | None = None) -> RunStream[T_co]:
        """`resume`, with events as they happen."""
        return RunStream(id, self._work(check_id(id), context, model), self.load)

    def astream_resume(
        self, id: str, *, context: Any = None, model: Models | None = None
    ) -> AsyncRunStream[T_co]:
        """`stream_resume`, for asyncio."""
        return AsyncRunStream(id, self._work(check_id(id), context, model), self.load)

    def fork(self, run_id: str, *, turn: int, id: str | None = None, context: Any = None) -> Run[T_co]:
        """Drive a new run from just before a turn of a stored one, with this agent's set-up.

        A call that the original also made gets its recorded result. Otherwise a read-only tool runs, and any
        other waits for approval.
        """
        return finish(self._work(self._forked(run_id, turn, id), context)(Blocking()))

    async def afork(self, run_id: str, *, turn: int, id: str | None = None, context: Any = None) -> Run[T_co]:
        """`fork`, for asyncio."""
        return await self._work(await off_loop(lambda: self._forked(run_id, turn, id)), context)(awaiting())

    def _forked(self, run_id: str, turn: int, id: str | None) -> Opening:
        from trimtab.runs import past

        return past.fork(self.store.backend, check_id(run_id, ANY_ID_LENGTH), turn, self.name, id)

    def load(self, id: str) -> Run[T_co]:
        """A snapshot of one of this agent's runs. Nothing is driven."""
        found = Snapshot.load(self.store.backend, check_id(id, ANY_ID_LENGTH))
        return Run(found, self._owner(found))

    def _owner(self, run: Snapshot) -> Definition | None:
        """This agent, or for a run that one of its tools was given, that sub-agent."""
        if (parent := run.state.created.parent) is None or run.state.created.agent == self.name:
            check_agent(self.name, run.id, run.state.created.agent)
            return self._definition
        above = self._owner(Snapshot.load(run.store, parent))
        above = above and with_subagents(above, run.store, run.id)
        found = [above.subagent(name) for name in above.tools] if above else []
        return next((each for each in found if each and each.name == run.state.created.agent), None)

    def conversation(self, id: str, *, labels: Labels = None) -> Conversation[T_co]:
        """The conversation of this id, which begins with its first message. Its labels are fixed then."""
        return Conversation(*parts(self), id, labels)

    def map(
        self,
        prompts: Prompts,
        *,
        id: str | None = None,
        concurrency: int = 8,
        max_cost: Decimal | float | None = None,
        batch: bool = False,
        wait: bool = True,
        resend: bool = False,
        labels: Labels = None,
        context: Any = None,
        progress: Progress = None,
    ) -> Runs[T_co]:
        """One run for each prompt, named `id/key`, in input order. A rerun does only what is left.

        `max_cost` is in US dollars, for all runs of this `id`. Items that it leaves out have no outcome.
        `batch` uses the provider's batch API, at half the price and in up to a day. With `wait=False` items
        in a batch come back suspended. `resend` pays again for a batch that cannot be found.
        """
        return Map(
            *parts(self, context, labels=labels), concurrency, max_cost, batch=batch, wait=wait, resend=resend
        ).run(Items.of(id, prompts, labels, needs_id=not wait), progress)

    async def amap(
        self,
        prompts: Prompts,
        *,
        id: str | None = None,
        concurrency: int = 8,
        max_cost: Decimal | float | None = None,
        batch: bool = False,
        wait: bool = True,
        resend: bool = False,
        labels: Labels = None,
        context: Any = None,
        progress: Progress = None,
    ) -> Runs[T_co]:
        """`map`, for asyncio."""
        return await Map(
            *parts(self, context, labels=labels), concurrency, max_cost, batch=batch, wait=wait, resend=resend
        ).arun(Items.of(id, prompts, labels, needs_id=not wait), progress)

    def estimate(
        self, prompts: Prompts, *, id: str | None = None, labels: Labels = None, batch: bool = False
    ) -> Estimate:
        """What `map` has left to ask, and its likely cost. No model is called, and no key is needed."""
        return estimate_items(*parts(self, labels=labels), Items.of(id, prompts, labels), batch)

    async def aestimate(
        self, prompts: Prompts, *, id: str | None = None, labels: Labels = None, batch: bool = False
    ) -> Estimate:
        """`estimate`, for asyncio."""
        return await off_loop(lambda: self.estimate(prompts, id=id, labels=labels, batch=batch))

    def start(
        self, prompt: Prompt, *, id: str | None = None, history: Sequence[Message] = (), labels: Labels = None
    ) -> Run[T_co]:
        """Store a run for workers to drive, and return at once."""
        new, store = Opening.of(self.name, id, prompt, history, labels=labels), self.store.backend
        if new.open_notes and store.info(new.run.id) is None:
            new.follow_on(store)
        store.submit([new.redacted(self._definition, None).as_submitted()])
        if (stored := store.info(new.run.id)) is not None:
            new.check(stored)
        return self.load(new.run.id)

    def start_map(self, prompts: Prompts, *, id: str | None = None, labels: Labels = None) -> Runs[T_co]:
        """Store one run for each prompt, named as by `map`, for workers to drive."""
        return Map(*parts(self)).submit(Items.of(id, prompts, labels))

    def wait(self, id: str, timeout: float | None = None) -> Run[T_co]:
        """Follow a run that a worker drives, until it is finished or suspended."""
        return self.load(id).wait(timeout)

    async def await_run(self, id: str | Run[Any], timeout: float | None = None) -> Run[T_co]:
        """`wait`, for asyncio. It takes a run or its id."""
        return await await_stop(id if isinstance(id, Run) else await off_loop(lambda: self.load(id)), timeout)

    def _work(self, run: Opening | str, context: Any, model: Models | None = None) -> _Work[T_co]:
        agent, env = parts(self, context)
        models = () if model is None else checked_models(model)

        async def work(waiter: Waiter) -> Run[T_co]:
            left = await drive(agent, run, env, waiter, reopen=isinstance(run, str), models=models)
            return Run(left, agent)

        return work


def parts(
    agent: Agent[Any], context: Any = None, stop: threading.Event | None = None, labels: Labels = None
) -> tuple[Definition, Env]:
    """What `drive` needs of an agent. Workers, the inspector and the test kit come in this way."""
    return agent._definition, Env(agent.store.backend, context, agent._override, stop, labels=labels or {})


@contextmanager
def standing_in(agent: Agent[Any], model: str, client: Client) -> Iterator[None]:
    """Give an agent another model for a while, also in the parents that already hold it. For the test kit."""
    shared = agent._definition
    before = shared.models, shared.client, shared.hooks, agent._override
    shared.models, shared.client, agent._override = (model,), client, None
    shared.hooks = replace(shared.hooks, client=None)
    try:
        yield
    finally:
        shared.models, shared.client, shared.hooks, agent._override = before


def by_name(agents: Sequence[Agent[Any]]) -> dict[str, Agent[Any]]:
    """Agents that are given runs by name alone, which is safe only if each name was chosen for one agent."""
    named: dict[str, Agent[Any]] = {}
    for agent in agents:
        if agent.name == UNNAMED:
            raise ConfigurationError(
                f"{agent!r} has the default name, so it would also be given the runs of every other unnamed "
                "agent in its store, and run them with its own tools. Give it a name= of its own."
            )
        if named.setdefault(agent.name, agent) is not agent:
            raise ConfigurationError(
                f"Two agents are named {agent.name!r}, so a run could be driven by the wrong one. "
                "Give them distinct names."
            )
    return named


def _pinned(where: Where) -> RunStore | None:
    """Open a store that is named now, since a relative path or ":memory:" would mean another one later."""
    return where if where is None or isinstance(where, RunStore) else RunStore(where)


def _hooks(given: dict[str, Any]) -> Hooks:
    """Take the functions of the context out of an agent's options."""
    hooks = {name: given.pop(name) for name in Hooks.__struct_fields__ if callable(given.get(name))}
    for name, function in hooks.items():
        try:
            inspect.signature(function).bind(*[None] * (2 if name in ("check", "redact") else 1))
            is_a_tool = isinstance(function, Tool)
        except TypeError:
            is_a_tool = True
        if is_a_tool and name == "tools":
            checked_tools(function)  # One tool, where a list was meant.
        if is_a_tool:
            takes = {"check": "(ctx, answer)", "redact": "(ctx, text)"}.get(name, "(ctx)")
            raise ConfigurationError(f"The function for {name}= must take {takes}.")
    return Hooks(**hooks)


def _check_options(given: dict[str, Any]) -> None:
    check_names(given, AgentOptions.__optional_keys__, _LIMIT_ADVICE)
    kinds: dict[str, Any] = {"limits": Limits, "client": Client, "compact": Compact}
    kinds |= dict.fromkeys(["policy", "check", "redact"], Callable)
    for option, kind in kinds.items():
        value = given.get(option)
        if not (value is None or isinstance(value, kind) or (kind is Compact and type(value) is bool)):
            raise ConfigurationError(f"{option} must be a {kind.__name__}, not a {type(value).__name__}.")
    for option in ("check", "redact"):
        given.pop(option, None)
    name, attempts = given.get("name", UNNAMED), given.get("answer_attempts", 2)
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 100:
        raise ConfigurationError(f"name={name!r} cannot name an agent. Use 1 to 100 printable characters.")
    if type(attempts) is not int or attempts < 1:
        raise ConfigurationError(f"answer_attempts={attempts!r} is not valid. Pass 1 or more.")
