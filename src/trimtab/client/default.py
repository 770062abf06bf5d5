"""Calls on a shared client that takes its keys from the environment."""

from functools import cache
from typing import TYPE_CHECKING

from trimtab.client.client import Client


@cache
def default_client() -> Client:
    return Client()


if TYPE_CHECKING:
    # Checkers and editors see the methods' own signatures.
    _client = Client()
    resolve, plan = _client.resolve, _client.plan
    complete, acomplete = _client.complete, _client.acomplete
    stream, astream = _client.stream, _client.astream
else:

    def resolve(model):
        """`Client.resolve` on the default client."""
        return default_client().resolve(model)

    def plan(model, prompt, **settings):
        """`Client.plan` on the default client."""
        return default_client().plan(model, prompt, **settings)

    def complete(model, prompt, **settings):
        """`Client.complete` on the default client."""
        return default_client().complete(model, prompt, **settings)

    async def acomplete(model, prompt, **settings):
        """`Client.acomplete` on the default client."""
        return await default_client().acomplete(model, prompt, **settings)

    def stream(model, prompt, **settings):
        """`Client.stream` on the default client."""
        return default_client().stream(model, prompt, **settings)

    def astream(model, prompt, **settings):
        """`Client.astream` on the default client."""
        return default_client().astream(model, prompt, **settings)
