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


@pytest.mark.parametrize("awaits", [False, True])
def test_no_attempt_follows_a_close_that_came_before_the_reply_began(awaits):
    def busy(request):
        if awaits:
            asyncio.run_coroutine_threadsafe(stream.aclose(), loop).result()
        else:
            stream.close()
        return 503, {"retry-after": "0"}, b"{}"

    async def main():
        nonlocal loop
        loop = asyncio.get_running_loop()
        return [event async for event in stream]

    loop = None
    with scripted(busy, busy, busy) as (client, server):
        stream = (client.astream if awaits else client.stream)(CHAT, "Hi")
        assert (asyncio.run(main()) if awaits else list(stream), len(server.calls)) == ([], 1)


def test_an_agents_stream_from_another_task():
    async def read(stream):
        return [event async for event in stream]

    async def main():
        async with tt.Agent(CHAT, client=client).astream("Hi") as stream:
            reader = asyncio.create_task(read(stream))
            await asyncio.to_thread(until, lambda: server.calls)
            await stream.aclose()
            await asyncio.wait_for(reader, 10)
        return stream.run

    with scripted(silent_after()) as (client, server):
        assert asyncio.run(main()).status == "unattended"


def test_an_agents_stream_from_another_thread():
    def talk(request):
        stream.close()
        return 200, {}, iter([delta("Hello"), delta("again")])

    with scripted(talk) as (client, server):
        with tt.Agent(CHAT, client=client).stream("Hi") as stream:
            assert not [event for event in stream if isinstance(event, tt.TextDelta)]
        assert (stream.run.status, len(server.calls)) == ("unattended", 1)
