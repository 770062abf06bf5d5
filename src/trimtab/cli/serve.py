"""`trimtab ui` and `trimtab worker`: commands that run until they are stopped."""

import logging
import os
from typing import Any

import click

from trimtab.cli import agents, options
from trimtab.core.errors import ConfigurationError
from trimtab.runs.store import RunStore


@click.command(short_help="Open a local page of runs and approvals.")
@options.agent_spec("specs", metavar="[MODULE:AGENT]...", nargs=-1)
@options.store
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Default: any free one.")
@options.flag("--no-open", help="Print the address, and open no browser.")
@click.option("--context", metavar="MODULE:FUNCTION", help="Makes one context, for all runs' tools.")
@options.connection
def ui(specs: tuple[str, ...], port: int, no_open: bool, **given: Any) -> None:
    """Serve a page of runs on this machine, with an inbox of what waits for a person.

    It drives every run that is due of the agents that you name. It needs the `ui` extra.

    \b
      trimtab ui
      trimtab ui shop:agent --store runs.db --port 8000 --no-open
    """
    from trimtab.ui import serve

    loaded = options.named_agents(specs, given)
    stores = [agent.store for agent in loaded] or [RunStore(given["store"])]
    if any(each.backend is not stores[0].backend for each in stores):
        raise ConfigurationError("These agents keep their runs in different stores. Choose one with --store.")
    context = agents.make_context(given["context"])
    serve(stores[0], port=port, open_browser=not no_open, agents=loaded, context=context)


@click.command(short_help="Drive every run that is due, until stopped.")
@options.agent_spec("specs", metavar="MODULE:AGENT...", nargs=-1, required=True)
@options.context
@options.number("--concurrency", help="Runs at once, for each agent.")
@options.store
@options.connection
def worker(specs: tuple[str, ...], context: str | None, concurrency: int | None, **given: Any) -> None:
    """Drive runs that are submitted, decided, timed out or left by a dead process.

    SIGTERM or Ctrl-C lets running tools finish first. On SQLite it needs nothing else. On PostgreSQL it is
    one of a fleet, and needs the `temporal` extra and Temporal at TEMPORAL_ADDRESS.

    \b
      trimtab worker shop:agent
      trimtab worker shop:agent --store postgresql://db.example/trimtab
      trimtab worker shop:agent --context shop:open_services --concurrency 200
    """
    from trimtab.runs.worker import CONCURRENCY, Worker

    loaded = options.named_agents(specs, given)
    make = agents.load_function(context) if context else None
    if not logging.root.handlers and logging.lastResort:
        logging.lastResort.setLevel(logging.INFO)
        logging.lastResort.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logging.getLogger("trimtab").setLevel(logging.INFO)
    places = {agent.store.backend.location for agent in loaded}
    if any(place.startswith("postgres") for place in places):
        from trimtab.temporal import run_worker

        return run_worker(loaded, context=make, concurrency=concurrency or CONCURRENCY)
    if not all(map(os.path.isabs, places)):
        raise ConfigurationError(
            "No other process can give runs to a store in memory. Name a file with --store."
        )
    embedded = Worker(loaded, context=make, concurrency=concurrency or CONCURRENCY)
    names = ", ".join(agent.name for agent in loaded)
    logging.getLogger("trimtab").info("Driving the runs of %s in %s", names, ", ".join(sorted(places)))
    embedded.run()
