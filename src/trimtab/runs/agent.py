"""`Agent`: the public face of runs."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

from msgspec.structs import replace

from trimtab.client import Client, default_client
from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Message, Prompt
from trimtab.core.request import FunctionTool, JsonSchema, Settings
from trimtab.runs import log
from trimtab.runs.batch import Batch, MapProgress, Prompts, chunks, keyed
from trimtab.runs.definition import Definition, as_models, check_name
from trimtab.runs.driver import Scope
from trimtab.runs.limits import Limits
from trimtab.runs.opening import check_id, new_id, opening, resume, start
from trimtab.runs.policy import Policy
from trimtab.runs.run import Run, load
from trimtab.runs.store import RunStore
from trimtab.runs.streams import AsyncRunStream, RunStream
from trimtab.runs.tools import Approval, Tool, tool
from trimtab.runs.waiting import Blocking, Waiter, finish
from trimtab.schema.values import TypeCodec

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Model = str | Sequence[str]
Where = str | os.PathLike[str] | RunStore | None
Progress = bool | Callable[[MapProgress], object] | None
_Work = Callable[[Waiter], Coroutine[Any, Any, Run[T]]]
_TASK: JsonSchema = {
    "type": "object",
    "properties": {"task": {"type": "string", "description": "The whole task. The agent sees nothing else."}},
    "required": ["task"],
    "additionalProperties": False,
}


class AgentOptions(Settings, total=False):
    name: str
    """Runs belong to an agent by its name."""
    tools: Sequence[Callable[..., Any] | Agent[Any]]
    answer_attempts: int
    policy: Policy | None
    limits: Limits
    store: Where
    client: Client | None


class Agent(Generic[T_co]):
    """A model, its tools and the type of its answer. It holds no run's state, so share it freely."""

    @overload
    def __init__(
        self: Agent[str], model: Model, *, answer: None = None, **options: Unpack[AgentOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[T], model: Model, *, answer: TypeForm[T], **options: Unpack[AgentOptions]
    ) -> None: ...
    @overload
    def __init__(self: Agent[Any], model: Model, *, answer: Any, **options: Unpack[AgentOptions]) -> None: ...
    def __init__(self, model: Model, *, answer: Any = None, **options: Unpack[AgentOptions]) -> None:
        _check_options(options)
        tools = _by_name(options.pop("tools", ()) or ())
        self._where = _pinned(options.pop("store", None))
        self._definition = Definition(
            name=options.pop("name", "agent"),
            models=as_models(model),
            tools=tools,
            schemas=tuple(each.__trimtab_tool__ for each in tools.values()),
            answer=None if answer is None or answer is str else TypeCodec(answer),
            answer_attempts=options.pop("answer_attempts", 2),
            policy=options.pop("policy", None),
            limits=options.pop("limits", Limits()) or Limits(),
            client=options.pop("client", None) or default_client(),
            settings=options,
        )

    def __repr__(self) -> str:
        return f"Agent({', '.join(self._definition.models)}, name={self.name!r})"

    @property
    def name(self) -> str:
        return self._definition.name

    @property
    def models(self) -> tuple[str, ...]:
        return self._definition.models

    @property
    def client(self) -> Client:
        return self._definition.client

    @property
    def answer_schema(self) -> JsonSchema | None:
        return self._definition.answer_schema

    @property
    def store(self) -> RunStore:
        return store_at(self._where)

    def using(self, *, model: Model | None = None, client: Client | None = None, store: Where = None) -> Self:
        """The same agent with another model, client or store."""
        other, own = copy.copy(self), self._definition
        models = own.models if model is None else as_models(model)
        other._definition = replace(own, models=models, client=client or own.client, latest=None)
        other._where = self._where if store is None else _pinned(store)
        return other

    def as_tool(
        self, description: str | None = None, *, name: str | None = None, approval: Approval = False
    ) -> Tool[[str], T_co]:
        """This agent as another's tool. Each call is a run of its own, in the parent's store."""
        schema = FunctionTool(
            name or self.name, description or f"Hand a task to the {self.name} agent.", _TASK
        )

        def delegate(task: str) -> T_co:
            return self.run(task).answer

        made = tool(delegate, schema=schema, approval=approval)
        made.agent = self._definition
        return made

    def run(
        self, prompt: Prompt, *, id: str | None = None, history: Sequence[Message] = (), context: Any = None
    ) -> Run[T_co]:
        """Drive a run until it is finished or suspended. The same id and input is the same run."""
        return finish(self._starting(prompt, id, history, context)[1](Blocking()))

    async def arun(
        self, prompt: Prompt, *, id: str | None = None, history: Sequence[Message] = (), context: Any = None
    ) -> Run[T_co]:
        return await self._starting(prompt, id, history, context)[1](_awaiting())

    def stream(
        self, prompt: Prompt, *, id: str | None = None, history: Sequence[Message] = (), context: Any = None
    ) -> RunStream[T_co]:
        return RunStream(*self._starting(prompt, id, history, context), self.load)

    def astream(
        self, prompt: Prompt, *, id: str | None = None, history: Sequence[Message] = (), context: Any = None
    ) -> AsyncRunStream[T_co]:
        return AsyncRunStream(*self._starting(prompt, id, history, context), self.load)

    def resume(self, id: str, *, context: Any = None, model: Model | None = None) -> Run[T_co]:
        """Drive a stored run on, or try a failed one again. `model` switches it for good."""
        return finish(self._resuming(id, context, model)(Blocking()))

    async def aresume(self, id: str, *, context: Any = None, model: Model | None = None) -> Run[T_co]:
        return await self._resuming(id, context, model)(_awaiting())

    def stream_resume(self, id: str, *, context: Any = None, model: Model | None = None) -> RunStream[T_co]:
        return RunStream(id, self._resuming(id, context, model), self.load)

    def astream_resume(
        self, id: str, *, context: Any = None, model: Model | None = None
    ) -> AsyncRunStream[T_co]:
        return AsyncRunStream(id, self._resuming(id, context, model), self.load)

    async def advance(self, id: str, context: Any = None, stop: threading.Event | None = None) -> Run[T_co]:
        """`aresume` for workers: it leaves a failed run as it is, and drains once `stop` is set."""
        scope = Scope(self.store.backend, context, stop)
        return await resume(self._definition, id, scope, _awaiting(), reopen=False)

    def load(self, id: str) -> Run[T_co]:
        run = load(self.store.backend, check_id(id), self._definition.answer)
        check_name(self._definition, id, run.agent)
        return run

    def map(
        self,
        prompts: Prompts,
        *,
        id: str | None = None,
        concurrency: int = 8,
        context: Any = None,
        progress: Progress = None,
    ) -> list[Run[T_co]]:
        """One run for each prompt, named `id/key`, in input order. A rerun does only what is left."""
        return self._batch(prompts, id, concurrency, context).run(progress)

    async def amap(
        self,
        prompts: Prompts,
        *,
        id: str | None = None,
        concurrency: int = 8,
        context: Any = None,
        progress: Progress = None,
    ) -> list[Run[T_co]]:
        return await self._batch(prompts, id, concurrency, context).arun(progress)

    def start(self, prompt: Prompt, *, id: str | None = None, history: Sequence[Message] = ()) -> Run[T_co]:
        """Store a run for workers to drive, and return at once."""
        agent, store = self._definition, self.store.backend
        new = opening(agent, new_id() if id is None else check_id(id), prompt, history)
        store.submit([(new.run, [log.encode(new.created)])])
        if (stored := store.info(new.run.id)) is not None:
            new.check(agent, stored)
        return self.load(new.run.id)

    def start_map(self, prompts: Prompts, *, id: str | None = None) -> list[Run[T_co]]:
        agent, store, items = self._definition, self.store.backend, keyed(id or new_id(), prompts)
        for chunk in list(chunks(agent, store, items)):
            unfinished = [new for new, standing in chunk if standing in (None, "unattended")]
            store.submit([(new.run, [log.encode(new.created)]) for new in unfinished])
        return [self.load(run_id).slim() for run_id in items]

    def wait(self, id: str, timeout: float | None = None) -> Run[T_co]:
        """Follow a run that a worker drives, until it is finished or suspended."""
        return self.load(id).wait(timeout)

    async def await_run(self, id: str, timeout: float | None = None) -> Run[T_co]:
        import asyncio

        return await (await asyncio.to_thread(self.load, id)).await_(timeout)

    def _starting(
        self, prompt: Prompt, id: str | None, history: Sequence[Message], context: Any
    ) -> tuple[str, _Work[T_co]]:
        agent, scope = self._definition, Scope(self.store.backend, context)
        new = opening(agent, new_id() if id is None else check_id(id), prompt, history)
        return new.run.id, lambda waiter: start(agent, new, scope, waiter, known_new=id is None)

    def _resuming(self, id: str, context: Any, model: Model | None) -> _Work[T_co]:
        agent, scope = self._definition, Scope(self.store.backend, context)
        models = () if model is None else as_models(model)
        return lambda waiter: resume(agent, check_id(id), scope, waiter, reopen=True, models=models)

    def _batch(self, prompts: Prompts, id: str | None, concurrency: int, context: Any) -> Batch:
        items = keyed(new_id() if id is None else check_id(id), prompts)
        return Batch(self._definition, self.store.backend, items, context, concurrency)


def store_at(where: Where) -> RunStore:
    """Looked up for each run, so that the default follows `TRIMTAB_STORE` and a test can isolate it."""
    return where if isinstance(where, RunStore) else RunStore(where)


def _pinned(where: Where) -> Where:
    """Fix what would otherwise drift: a store in memory, and a path relative to the working folder."""
    return where if where is None else store_at(where)


def _awaiting() -> Waiter:
    from trimtab.runs.waiting_async import Awaiting

    return Awaiting()


def _by_name(functions: Sequence[Callable[..., Any] | Agent[Any]]) -> dict[str, Tool[..., Any]]:
    tools: dict[str, Tool[..., Any]] = {}
    for each in functions:
        made = each.as_tool() if isinstance(each, Agent) else each if isinstance(each, Tool) else tool(each)
        made.needs_approval  # noqa: B018 (it checks a method's predicate)
        if made.name in tools:
            raise ConfigurationError(
                f"Two tools are named {made.name!r}. Rename one with tool(..., name=...)."
            )
        tools[made.name] = made
    return tools


def _check_options(options: AgentOptions) -> None:
    if unknown := options.keys() - AgentOptions.__optional_keys__:
        import difflib

        known = [
            *AgentOptions.__optional_keys__,
            *(f"limits=Limits({name}=...)" for name in Limits.__struct_fields__),
        ]
        name = min(unknown)
        near = [k for k in known if f"({name}=" in k] or difflib.get_close_matches(name, known, 1, cutoff=0)
        raise ConfigurationError(f"Agent has no option {name!r}. Did you mean {near[0]}?")
    kinds: dict[str, Any] = {"limits": Limits, "client": Client, "tools": Collection, "policy": Callable}
    for option, kind in kinds.items():
        if (given := options.get(option)) is not None and not isinstance(given, kind):
            raise ConfigurationError(f"{option} must be a {kind.__name__}, not a {type(given).__name__}.")
    name, attempts = options.get("name", "agent"), options.get("answer_attempts", 2)
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 100:
        raise ConfigurationError(f"name={name!r} cannot name an agent. Use 1 to 100 printable characters.")
    if type(attempts) is not int or attempts < 1:
        raise ConfigurationError(f"answer_attempts={attempts!r} is not valid. Pass 1 or more.")
