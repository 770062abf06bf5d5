"""Runs on Temporal: wall time a turn beside pydantic-ai, and many runs on one and two workers.

    python -m benchmarks.cluster

It installs and starts its own servers on loopback. Both libraries call the same mock model over HTTP,
and a tool that returns 2 KB. Each figure is checked: every run must end with the scripted answer.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from benchmarks.cluster.worker import make_agent
from tests.support.cluster import Postgres, Temporal
from tests.support.replies import reply
from tests.support.server import MockServer

ROOT = Path(__file__).parents[2]
PEER = "pydantic-ai-slim[openai,temporal]==2.85.0"
PEER_VENV = ROOT / ".venv-cluster-peer"


class Model(MockServer):
    """Calls the tool as many times as the prompt says, then answers."""

    def __init__(self):
        super().__init__(self._answer)

    def _answer(self, request):
        self.requests.clear()
        messages = request.json["messages"]
        done = sum(message["role"] == "tool" for message in messages)
        if done == int(messages[0]["content"]):
            return reply("chat", text=f"done {done}")
        return reply("chat", calls=[(f"c{done}", "fetch", {"page": done})])


@contextlib.contextmanager
def fleet(count, postgres, model, environment):
    """An agent on a new database, served by workers that have all started."""
    url = postgres.new_database()
    agent = make_agent(url, model.url)
    with contextlib.ExitStack() as stack:
        stack.callback(agent.store.backend.close)
        for _ in range(count):
            command = [sys.executable, "-m", "benchmarks.cluster.worker", url, model.url]
            worker = stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
            stack.callback(worker.terminate)
            assert worker.stdout.readline().startswith(b"Serving")
        yield agent


def time_one(agent, turns):
    began = time.perf_counter()
    run = agent.start(str(turns)).wait(600)
    seconds = time.perf_counter() - began
    assert run.answer == f"done {turns}"
    return seconds


def time_many(agent, runs, turns):
    began = time.perf_counter()
    started = agent.start_map([str(turns)] * runs)
    answers = {run.wait(3600).answer for run in started}
    seconds = time.perf_counter() - began
    assert answers == {f"done {turns}"}
    return seconds


def time_peer(model, turns, repeats, environment):
    command = [PEER_VENV / "bin" / "python", "-m", "benchmarks.cluster.peer", str(turns), str(repeats + 1)]
    output = subprocess.check_output(command, env={**environment, "MODEL_URL": model.url})
    return json.loads(output.splitlines()[-1])[1:]


def install():
    subprocess.run([ROOT / "scripts" / "install_cluster.sh"], check=True)
    if not (marker := PEER_VENV / "installed").exists() or marker.read_text() != PEER:
        venv.create(PEER_VENV, clear=True, with_pip=True, symlinks=True)
        subprocess.run([PEER_VENV / "bin" / "pip", "install", "--quiet", PEER], check=True)
        marker.write_text(PEER)


def spread(values):
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__.split("\n")[0])
    parser.add_argument("--turns", type=int, nargs="+", default=[20, 100], help="lengths of the single runs")
    parser.add_argument("--repeats", type=int, default=5, help="timed single runs, after one to warm up")
    parser.add_argument("--runs", type=int, default=2000, help="runs in the batch, of 3 tool turns each")
    options = parser.parse_args()
    install()
    with (
        Postgres() as postgres,
        Temporal() as temporal,
        Model() as model,
        tempfile.TemporaryDirectory() as home,
    ):
        environment = {
            "HOME": home,
            "PYTHONPATH": str(ROOT),
            "TEMPORAL_ADDRESS": temporal.address,
            "PYDANTIC_AI_NO_BANNER": "1",
        }
        print(f"\n{os.cpu_count()} cores, Python {sys.version.split()[0]}, {PEER}")
        print(f"\nWall ms a tool turn, submission to answer: median (range) of {options.repeats}\n")
        print("| turns | Trimtab | pydantic-ai | ratio |\n|---|---|---|---|")
        for turns in options.turns:
            with fleet(1, postgres, model, environment) as agent:
                ours = [time_one(agent, turns) for _ in range(options.repeats + 1)][1:]
            theirs = time_peer(model, turns, options.repeats, environment)
            cells = [spread([1000 * seconds / turns for seconds in times]) for times in (ours, theirs)]
            ratio = statistics.median(theirs) / statistics.median(ours)
            print(f"| {turns} | {cells[0]} | {cells[1]} | {ratio:.1f}x |", flush=True)

        print(
            f"\n{options.runs} runs of 3 tool turns\n\n| workers | seconds | runs a second |\n|---|---|---|"
        )
        for count in 1, 2:
            with fleet(count, postgres, model, environment) as agent:
                seconds = time_many(agent, options.runs, 3)
            print(f"| {count} | {seconds:.1f} | {options.runs / seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
