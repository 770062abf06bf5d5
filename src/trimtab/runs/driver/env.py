"""The live things around a run."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import Struct

from trimtab.client.client import Client, default_client
from trimtab.runs.definition import Definition
from trimtab.runs.driver.gathering import Gathering
from trimtab.runs.driver.pace import Pace
from trimtab.runs.driver.subagents import Family
from trimtab.runs.stores.protocol import Store


class Env(Struct, frozen=True):
    """What a run is driven with, and its sub-agents inherit. None of it is stored."""

    store: Store
    context: Any = None
    client: Client | None = None
    """Used in place of every agent's own."""
    stop: threading.Event | None = None
    """Once it is set nothing new starts, and the driver leaves when its running tools have ended."""
    make_context: Callable[[str], Awaitable[Any]] | None = None
    """Gives the context from the run's id, once the run is claimed."""
    is_worker: bool = False
    """The run will be taken up again when it is due. So it never gives up on an outage, nor waits one out."""
    is_live: bool = False
    """Replies are streamed even with no reader here, so that followers see them form."""
    labels: Mapping[str, str] = {}
    """Those of a map, for what is worked out once for all its items."""
    pace: Pace | None = None
    gathering: Gathering | None = None
    """A map's batches. Sub-agents have no part in them."""
    busy: set[object] | None = None
    """Kept up to date with the drivers that are not waiting for a model, and so may be running a tool."""
    parent: Family | None = None
    parents_client: Client | None = None

    def client_for(self, agent: Definition) -> Client:
        return self.client or agent.client or self.parents_client or default_client()

    @property
    def stopped(self) -> bool:
        if self.parent is not None:
            return self.parent.gone or self.parent.draining()
        return self.stop is not None and self.stop.is_set()
