"""A map's items: the run that each names, and what the store already holds of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trimtab.client.setup import Setup, checked_system
from trimtab.core.errors import ConfigurationError, RunConflictError
from trimtab.core.messages import Message, Prompt, as_messages
from trimtab.runs.definition import Definition
from trimtab.runs.driver.env import Env
from trimtab.runs.identity import ID_LENGTH, Opening, check_id, new_id
from trimtab.runs.journal import Snapshot
from trimtab.runs.machine import log, turns
from trimtab.runs.store import current
from trimtab.runs.stores.protocol import RunInfo, Store

Prompts = Iterable[Prompt] | Mapping[Any, Prompt]
CHUNK = 1000


class Items(Struct, frozen=True):
    """The prompts of one map."""

    id: str
    keys: dict[str, Any]
    """Each item's key, by the id of its run."""
    prompt: Callable[[Any], Prompt]
    """From a key. It may read files, so no more prompts are held than are in use."""
    labels: Mapping[str, str] | None = None

    @classmethod
    def of(
        cls, id: str | None, prompts: Any, labels: Mapping[str, str] | None = None, needs_id: bool = False
    ) -> Items:
        """From a user's prompts. Anything that would be misread is refused."""
        if id is None and needs_id:
            raise ConfigurationError("wait=False needs an id=, by which a later map can fetch the replies.")
        id, kind = new_id() if id is None else check_id(id), type(prompts).__name__
        if hasattr(prompts, "columns") or hasattr(prompts, "column_names"):
            raise ConfigurationError(
                f"map takes prompts, and a {kind} is a table. Pass one column, such as df['text']."
            )
        if isinstance(prompts, str | Message | Set) or not isinstance(prompts, Iterable):
            raise ConfigurationError(
                f"map takes a list of prompts, or a mapping of keys to prompts, not a {kind}."
            )
        keys: dict[str, Any] = {}
        by_key: dict[str, Prompt] = {}
        # A pandas Series is no Mapping, but has `items`, which gives its index.
        for key, prompt in prompts.items() if hasattr(prompts, "items") else enumerate(prompts):
            run_id = f"{id}/{key}"
            is_id = run_id.isprintable() and len(run_id) <= ID_LENGTH
            if not is_id or run_id in keys or type(key).__repr__ is object.__repr__:
                raise ConfigurationError(
                    f"The key {key!r:.80} cannot be part of a run's id. Use distinct numbers, or short "
                    "printable strings. In pandas, reset_index(drop=True) numbers the rows."
                )
            if not isinstance(prompt, str | Message | list | tuple):
                raise ConfigurationError(
                    f"Item {key!r} is {prompt!r:.80} ({type(prompt).__name__}). A prompt is a string or "
                    "messages. Leave out missing values, with dropna() in pandas or drop_nulls() in polars."
                )
            keys[run_id], by_key[f"{key}"] = key, prompt
        return cls(id, keys, lambda key: by_key[f"{key}"], labels)

    def only(self, run_ids: Iterable[str]) -> Items:
        return replace(self, keys={id: self.keys[id] for id in run_ids})

    def opening(self, agent: Definition, run_id: str) -> Opening:
        prompt = self.prompt(self.keys[run_id])
        if prompt and not isinstance(prompt, str):
            # A message keeps its encoded form, attachments and all. A copy lets that go when the run ends.
            prompt = [replace(message) for message in as_messages(prompt)]
        new = Opening.of(agent.name, run_id, prompt, labels=self.labels)
        return replace(new, run=replace(new.run, map=self.id))

    def survey(
        self, agent: Definition, env: Env
    ) -> Iterator[tuple[Opening, RunInfo | None, Snapshot | None]]:
        """Each item, what is stored of it, and its run if that is settled or in a batch.

        A changed prompt, or an answer to another question, is refused here, before anything starts.
        """
        store, ids, question = env.store, list(self.keys), _Question(agent, env)
        for at in range(0, len(ids), CHUNK):
            infos = store.infos(ids[at : at + CHUNK])
            for id in ids[at : at + CHUNK]:
                new, info = self.opening(agent, id), infos.get(id)
                new.follow_on(store) if info is None else new.check(info)
                is_asked = info and (info.outcome not in (None, "failed") or is_in_batch(info))
                found = Snapshot.load(store, id, info=info) if is_asked else None
                if found and not (found.state.closed or found.state.batch):
                    found = None  # Someone else has just taken it further.
                yield new, info, found if found and question.is_settled_by(found) else None


def is_in_batch(info: RunInfo) -> bool:
    return any(wait.kind == "batch" for wait in info.waits)


def stored_runs(store: Store, agent: str, id: str, start: str = "") -> list[RunInfo]:
    """The runs that the map of this id has made, for the keys that begin with `start`."""
    return current(store, store.find(agent=agent, prefix=f"{id}/{start}"))


class _Question:
    """What an agent asks of each item, less the prompt.

    A stored answer counts only if it answers the same.
    """

    def __init__(self, agent: Definition, env: Env) -> None:
        self._agent = agent
        self._client = env.client_for(agent)
        self._setup: Setup | None = None
        self._checked: set[bytes] = set()

    def is_settled_by(self, run: Snapshot) -> bool:
        """Whether a run that has ended is to be kept as it is. Raises if it was asked something else."""
        agent, config = self._agent, run.state.config
        if config is None:
            return True
        if self._setup is None:
            targets = agent.targets(self._client, agent.models)
            system = checked_system(agent.settings.get("system"))
            tools = tuple(tool.derivation.tool for tool in agent.tools.values())
            self._setup = Setup(tuple(targets), system, tools, agent.answer.schema if agent.answer else None)
        if turns.deserves_another_go(run.state, self._setup.targets, agent.answer_attempts):
            return False
        if run.state.may_reopen and run.standing.outcome == "budget_exhausted":
            return False
        if (key := log.encode(replace(config, at=0))) not in self._checked:
            # What a function of the context gives may differ from run to run.
            free = {"system prompt": agent.hooks.system, "set of tools": agent.hooks.tools}
            if differences := [
                name for name in turns.differences(config, agent.models, self._setup) if not free.get(name)
            ]:
                raise RunConflictError(
                    f"Run {run.id!r} was {'asked' if run.state.batch else 'answered'} with another "
                    f"{' and '.join(differences)}, so its result is no answer from this agent. Give the map "
                    "a new id, or leave out the items that are done.",
                    run_id=run.id,
                )
            self._checked.add(key)
        return True
