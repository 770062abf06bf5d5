"""A worker process: for each agent, a Temporal worker and a relay."""

from __future__ import annotations

import asyncio
import logging
import signal
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from trimtab.core.errors import ConfigurationError
from trimtab.core.process import off_loop
from trimtab.runs.agent import Agent
from trimtab.runs.stores.outbox import Outbox
from trimtab.runs.stores.postgres import PostgresStore
from trimtab.runs.worker import CONCURRENCY, ContextFactory, on_signals, run_to_end, served
from trimtab.temporal.activity import HEARTBEAT_SECONDS, Activity
from trimtab.temporal.relay import relay, sweep, task_queue
from trimtab.temporal.workflow import RunWorkflow

log = logging.getLogger("trimtab.temporal")


def run_worker(
    agents: Agent[Any] | Iterable[Agent[Any]],
    *,
    context: ContextFactory | None = None,
    concurrency: int = CONCURRENCY,
) -> None:
    """`serve` until SIGTERM or Ctrl-C, then drain and return. A second signal ends the process at once."""

    async def main() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        with on_signals([signal.SIGTERM, signal.SIGINT], lambda: loop.call_soon_threadsafe(stop.set)):
            await serve(agents, context=context, concurrency=concurrency, stop=stop)

    run_to_end(main)


async def serve(
    agents: Agent[Any] | Iterable[Agent[Any]],
    *,
    context: ContextFactory | None = None,
    concurrency: int = CONCURRENCY,
    client: Client | None = None,
    stop: asyncio.Event | None = None,
) -> None:
    """Drive the agents' submitted runs, up to `concurrency` at once for each agent.

    `context` makes a run's context for each drive. It takes the run's id or nothing, sync or async.
    `client` defaults to Temporal's standard configuration. When `stop` is set or this task is cancelled,
    running tools finish and their runs pass to other workers.
    """
    listed = list(served(agents, concurrency).values())
    outboxes = [_outbox(agent) for agent in listed]
    drivers = [Activity(agent, context) for agent in listed]
    store_ids = [await off_loop(outbox.store_id) for outbox in outboxes]
    client = client or await _connect()
    ending = asyncio.Event()
    workers, tasks = [], []
    for agent, driver, outbox, store_id in zip(listed, drivers, outboxes, store_ids, strict=True):
        queue = task_queue(store_id, agent.name)
        workers.append(_worker(client, queue, driver, concurrency))
        tasks.append(asyncio.create_task(workers[-1].run()))
        tasks.append(asyncio.create_task(relay(client, outbox, store_id, agent.name, ending)))
        tasks.append(asyncio.create_task(sweep(client, agent.store.backend, store_id, agent.name, ending)))
        log.info("Serving agent %r on task queue %r.", agent.name, queue)
    stopped = asyncio.create_task((stop or ending).wait())
    try:
        await asyncio.wait([stopped, *tasks], return_when=asyncio.FIRST_COMPLETED)
    finally:
        ending.set()
        stopped.cancel()
        for driver in drivers:
            driver.drain()
        shutdowns = [asyncio.create_task(worker.shutdown()) for worker in workers]
        await asyncio.wait(tasks)
        for shutdown in shutdowns:  # That of a worker which failed to start never ends.
            shutdown.cancel()
    for task in tasks:
        try:
            task.result()
        except RuntimeError as error:
            raise ConfigurationError(
                f"Temporal refused the worker: {error}. Check TEMPORAL_NAMESPACE and your credentials."
            ) from error


def _outbox(agent: Agent[Any]) -> Outbox:
    store = agent.store.backend
    if not isinstance(store, PostgresStore):
        raise ConfigurationError(
            f"Agent {agent.name!r} keeps its runs in {store.location}, but Temporal's workers need a "
            "store that they can share. For one host, use trimtab.Worker. Or set TRIMTAB_STORE, or the "
            "agent's store=, to a postgresql:// URL."
        )
    return store.outbox


async def _connect() -> Client:
    try:
        settings = ClientConfig.load_client_connect_config()
        settings.setdefault("target_host", "localhost:7233")
        return await Client.connect(**settings)
    except (RuntimeError, ValueError, OSError) as error:
        raise ConfigurationError(
            f"Cannot connect to Temporal: {error}. Check that its server is up, and TEMPORAL_ADDRESS "
            "(localhost:7233 unless set) or your temporal.toml."
        ) from error


def _worker(client: Client, queue: str, driver: Activity, concurrency: int) -> Worker:
    return Worker(
        client,
        task_queue=queue,
        workflows=[RunWorkflow],
        activities=[driver.advance],
        max_concurrent_activities=concurrency,
        # A frozen worker's open polls each swallow a task until it times out, so there are few of them,
        # and no workflow is tied to the worker that last saw it.
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        max_cached_workflows=0,
        max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
        graceful_shutdown_timeout=timedelta(days=1),
    )
