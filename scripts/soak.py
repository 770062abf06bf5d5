"""Kill workers at random while they drive runs in one store, then check that nothing was repeated or lost.

python -m scripts.soak [KILLS]
"""

import collections
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import trimtab as tt
from tests.support.agents import MODELS
from tests.support.crashes import EFFECTS, Ledger, desk, see_through

WORKERS, THREADS, AT_A_TIME = 3, 4, 8


def open_desk(folder, id):
    """Each run has a ledger of its own, so that looking an effect up stays quick."""
    effects = Ledger(folder / "effects" / id)
    model = list(MODELS.values())[int(id) % len(MODELS)]
    return desk(model, folder / "runs.db", effects, collections.deque(maxlen=1)), effects


def work(folder):
    """Drive the oldest unfinished runs, in competition with every other worker."""
    store = tt.RunStore(folder / "runs.db")
    while True:
        done = {int(info.id) for info in store.list(status="finished")}
        unfinished = (n for n in itertools.count() if n not in done)
        id = str(random.choice(list(itertools.islice(unfinished, AT_A_TIME))))
        try:
            see_through(*open_desk(folder, id), id)
        except (tt.RunBusyError, tt.StaleDecisionError):
            time.sleep(0.005)


def spawn(folder):
    if pid := os.fork():
        return pid
    threading.excepthook = lambda failure: (traceback.print_exception(failure.exc_value), os._exit(1))
    for _ in range(THREADS):
        threading.Thread(target=work, args=(folder,)).start()
    time.sleep(60)
    os._exit(1)


def main(kills):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "effects").mkdir()
        see_through(*open_desk(folder, "0"), "0")
        workers = [spawn(folder) for _ in range(WORKERS)]
        for left in reversed(range(kills)):
            time.sleep(random.uniform(0, 0.08))
            pid = workers.pop(random.randrange(len(workers)))
            os.kill(pid, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL, "a worker failed"
            if left >= WORKERS:
                workers.append(spawn(folder))

        stored = {info.id for info in tt.RunStore(folder / "runs.db").list()}
        lost = [
            path.name
            for path in (folder / "effects").iterdir()
            if path.stat().st_size and path.name not in stored
        ]
        wrong, doubted = [], 0
        for id in stored:
            agent, effects = open_desk(folder, id)
            run = see_through(agent, effects, id)
            doubted += sum(type(event).__name__ == "Doubted" for event in run.events)
            if run.answer != [1, 2] or sorted(line.split()[1] for line in effects) != EFFECTS:
                wrong.append(id)
        print(f"{kills} kills, {len(stored)} runs, {doubted} calls left uncertain and then looked up")
        print(f"{len(wrong)} runs with a repeated or missing effect, {len(lost)} runs lost")
        return 1 if wrong or lost else 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000))
