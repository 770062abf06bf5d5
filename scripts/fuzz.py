"""Fuzz the SSE parser and the four decoders: `python scripts/fuzz.py [seconds]`. Needs atheris.

Any bytes must give a response or a `ModelError`, the same however they are split. A response must also
survive saving, and encode as valid JSON for its own dialect and for another.
"""

import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["trimtab.wire", "trimtab.fit.history"]):
    from tests.support.hostile import check_reply, mutated, seeds
    from tests.support.wire import ROWS, bind

    for dialect in ROWS:
        bind(dialect)

DIALECTS = list(ROWS)


def one_input(data):
    if len(data) > 2:
        check_reply(DIALECTS[data[0] % 4], data[2:], size=data[1] + 1)


def mutate(data, max_size, seed):
    """Byte mutations rarely leave JSON valid, so most of the time change its values instead."""
    if seed % 3 == 0:
        return atheris.Mutate(data, max_size)
    return (data[:2] + mutated(data[2:], seed))[:max_size]


def main():
    seconds = int(sys.argv[1]) if len(sys.argv) > 1 else 600
    with tempfile.TemporaryDirectory() as folder:
        for number, (dialect, body) in enumerate(seeds()):
            Path(folder, str(number)).write_bytes(bytes([DIALECTS.index(dialect), 40]) + body)
        options = [f"-max_total_time={seconds}", "-max_len=8192", "-timeout=5", "-print_final_stats=1"]
        atheris.Setup([sys.argv[0], folder, *options], one_input, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
