"""A whole program that makes one call: `python -m benchmarks.cold MODULE URL DIALECT MODE`."""

import sys

from benchmarks.scripts import QUESTION

module, url, dialect, mode = sys.argv[1:]
Calls = __import__(module, fromlist=["Calls"]).Calls


async def ask():
    calls = Calls(url, dialect, True)
    return await calls.acomplete([calls.message("user", QUESTION)])


if mode == "async":
    import asyncio

    print(asyncio.run(ask()))
else:
    calls = Calls(url, dialect)
    print(calls.complete([calls.message("user", QUESTION)]))
