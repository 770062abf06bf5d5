"""A provider's refusal may quote the key. The reply that holds it must be in no frame of the error."""

import asyncio

import pytest

import trimtab as tt
from tests.providers.test_secrets_in_tracebacks import SECRET, everything_in
from tests.support.calls import CHAT, failure
from tests.support.server import MockServer

EMBEDDER = "openai-chat:text-embedding-3-small"
CALLS = {
    "complete": lambda client: client.complete(CHAT, "Hi"),
    "acomplete": lambda client: asyncio.run(client.acomplete(CHAT, "Hi")),
    "stream": lambda client: client.stream(CHAT, "Hi").response,
    "embed": lambda client: client.embed(EMBEDDER, "Hi"),
    "aembed": lambda client: asyncio.run(client.aembed(EMBEDDER, "Hi")),
    "list_models": lambda client: client.router.list_models("openai-chat"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_refusal_that_quotes_the_key(call):
    with MockServer(lambda request: failure(401, f"Incorrect API key: {SECRET}")) as server:
        client = tt.Client({"openai-chat": SECRET}, {"openai-chat": server.url}, {})
        with pytest.raises(tt.ModelError, match="Incorrect API key") as caught:
            call(client)
    assert SECRET not in everything_in(caught.value)
