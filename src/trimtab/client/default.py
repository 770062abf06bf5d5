"""Calls on a shared client that takes its keys from the environment."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Unpack

from trimtab.client.arguments import Models
from trimtab.client.client import Client
from trimtab.client.streams import AsyncStream, Stream
from trimtab.core.messages import Prompt
from trimtab.core.request import CallSettings, JsonSchema
from trimtab.core.response import Plan, Response
from trimtab.core.routes import Resolution

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from trimtab.client.client import T


@cache
def default_client() -> Client:
    return Client()


def resolve(model: str) -> Resolution:
    """`Client.resolve` on the default client."""
    return default_client().resolve(model)


def plan(
    model: Models,
    prompt: Prompt,
    *,
    answer: object = None,
    stream: bool = False,
    **settings: Unpack[CallSettings],
) -> Plan:
    """`Client.plan` on the default client."""
    return default_client().plan(model, prompt, answer=answer, stream=stream, **settings)


def complete(
    model: Models,
    prompt: Prompt,
    *,
    answer: TypeForm[T] | JsonSchema | None = None,
    **settings: Unpack[CallSettings],
) -> Response[T]:
    """`Client.complete` on the default client."""
    return default_client().complete(model, prompt, answer=answer, **settings)


async def acomplete(
    model: Models,
    prompt: Prompt,
    *,
    answer: TypeForm[T] | JsonSchema | None = None,
    **settings: Unpack[CallSettings],
) -> Response[T]:
    """`Client.acomplete` on the default client."""
    return await default_client().acomplete(model, prompt, answer=answer, **settings)


def stream(
    model: Models,
    prompt: Prompt,
    *,
    answer: TypeForm[T] | JsonSchema | None = None,
    **settings: Unpack[CallSettings],
) -> Stream[T]:
    """`Client.stream` on the default client."""
    return default_client().stream(model, prompt, answer=answer, **settings)


def astream(
    model: Models,
    prompt: Prompt,
    *,
    answer: TypeForm[T] | JsonSchema | None = None,
    **settings: Unpack[CallSettings],
) -> AsyncStream[T]:
    """`Client.astream` on the default client."""
    return default_client().astream(model, prompt, answer=answer, **settings)
