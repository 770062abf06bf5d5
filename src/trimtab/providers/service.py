"""Sending to a provider's APIs beside chat, with the same key, address and errors. Nothing here retries."""

import re
from collections.abc import Generator
from contextlib import closing

from trimtab import transport as transports
from trimtab.core.model_errors import ModelError
from trimtab.core.request import Deadlines
from trimtab.providers.key import Key, scrub_headers
from trimtab.providers.lm import ProviderLM, _signed, body_of
from trimtab.providers.replies import MAX_ERROR_BYTES, failure
from trimtab.transport.curl import CurlTransport
from trimtab.transport.protocol import HttpRequest
from trimtab.wire.limits import MAX_REPLY_BYTES
from trimtab.wire.service import ServiceRequest, unusable

_MAX_DOWNLOAD_BYTES = 2**40


def url_of(request: ServiceRequest, base_url: str) -> str:
    return (re.sub(r"(?<!/)/v1\w*$", "", base_url) if request.unversioned else base_url) + request.path


async def send(lm: ProviderLM, request: ServiceRequest, timeout: float, awaits: bool) -> bytes:
    """The body of a successful reply. Unless `awaits`, this blocks and never suspends."""
    key, left = await lm.asign(Deadlines(timeout)) if awaits else (lm.sign(), Deadlines(timeout))
    transport, signed = lm._transport or transports.default_transport(), _addressed(lm, request, key)
    try:
        reply = await transport.asend(signed, left.whole_call) if awaits else transport.send(signed, timeout)
        return body_of(reply, lm.provider.name)
    except ModelError as error:
        _label(error, lm, request, key)
        raise


def download(lm: ProviderLM, request: ServiceRequest, patience: float) -> Generator[bytes, None, None]:
    """The lines of a file of any size, as they arrive. `patience` is the longest silence, in seconds."""
    key, name = lm.sign(), lm.provider.name
    transport = lm._transport or transports.default_transport()
    if lm._transport is None and isinstance(transport, CurlTransport):
        transport = CurlTransport(max_reply_bytes=_MAX_DOWNLOAD_BYTES)
    try:
        with closing(transport.open(_addressed(lm, request, key), patience)) as stream:
            held = bytearray()
            if not 200 <= stream.status < 300:
                while len(held) < MAX_ERROR_BYTES and (data := stream.read(patience)):
                    held += data
                raise failure(name, stream.status, stream.headers, bytes(held))
            while data := stream.read(patience):
                held += data
                if b"\n" in data:
                    *lines, held = held.split(b"\n")
                    yield from (bytes(line) for line in lines if line.strip())
                if len(held) > MAX_REPLY_BYTES:
                    raise unusable(name, f"a line is over the limit of {MAX_REPLY_BYTES >> 20} MiB")
            if held.strip():
                yield bytes(held)
    except ModelError as error:
        _label(error, lm, request, key)
        raise


def _addressed(lm: ProviderLM, request: ServiceRequest, key: Key) -> HttpRequest:
    headers = lm._headers(request.headers)
    if request.callers:
        headers = lm._with_callers(headers, request.callers)
    return _signed(key, request.method, url_of(request, key.base_url), headers, request.body)


def _label(error: ModelError, lm: ProviderLM, request: ServiceRequest, key: Key) -> None:
    error.provider = error.provider or lm.provider.name
    scrub_headers(key.scrub(error), request.callers)
