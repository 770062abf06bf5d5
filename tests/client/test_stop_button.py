"""A stream is closed while another thread or task waits on it, as by a stop button."""

import asyncio
import json
import threading

import pytest

import trimtab as tt
from tests.client.test_stream_lifetime import delta
from tests.support.agents import until
from tests.support.calls import CHAT, scripted
from trimtab.transport.httpx import HttpxTransport


def silent_after(*said):
    def handle(request):
        def chunks():
            yield from [b": open\n\n", *map(delta, said)]
            request.socket.recv(1)  # Returns when the client hangs up.

        return 200, {}, chunks()

    return handle


every_case = pytest.mark.parametrize(
    ("said", "transport"), [([], None), (["Hello"], None), (["Hello"], HttpxTransport())]
)


@every_case
def test_from_another_thread(said, transport, tmp_path):
    seen = []
    with scripted(silent_after(*said), transport=transport, trace_dir=tmp_path) as (client, server):
        with client.stream([CHAT, CHAT], "Hi") as stream:
            assert [next(stream).text for _ in said] == said
            reader = threading.Thread(target=lambda: seen.extend([*stream, "end"]), daemon=True)
            reader.start()
            reader.join(0.2)
            stream.close()
            until(lambda: seen)
        assert server.wait_until_open(0)
    assert (seen, len(server.calls)) == (["end"], 1)
    lines = (tmp_path / "call-trace.jsonl").read_text().splitlines()
    assert [json.loads(line)["error"] for line in lines] == ["cancelled"]
    with pytest.raises(tt.TrimtabError, match="not read to its end"):
        _ = stream.response


@every_case
def test_from_another_task(said, transport):
    async def read(stream):
        return [event async for event in stream]

    async def main():
        async with client.astream([CHAT, CHAT], "Hi") as stream:
            assert [(await anext(stream)).text for _ in said] == said
            reader = asyncio.create_task(read(stream))
            await asyncio.wait([reader], timeout=0.2)
            await stream.aclose()
            assert await asyncio.wait_for(reader, 10) == []
        assert await asyncio.to_thread(server.wait_until_open, 0)

    with scripted(silent_after(*said), transport=transport) as (client, server):
        asyncio.run(main())
    assert len(server.calls) == 1


def test_a_stream_that_is_closed_first_sends_nothing():
    with scripted() as (client, server):
        stream = client.stream(CHAT, "Hi")
        stream.close()
        assert (list(stream), server.calls) == ([], [])
