"""Blocking code that runs on a thread may raise StopIteration, which a future cannot hold."""

import asyncio

import pytest

import trimtab as tt


class Exhausted(tt.ModelAdapter):
    def reply(self, request, timeout):
        return next(iter([]))


def test_the_call_fails_and_does_not_hang():
    client = tt.Client(providers=[tt.Provider("own", "chat", None, factory=Exhausted)])
    with pytest.raises(RuntimeError, match="StopIteration") as caught:
        asyncio.run(asyncio.wait_for(client.acomplete("own:m", "Hi"), 10))
    assert type(caught.value.__cause__) is StopIteration
