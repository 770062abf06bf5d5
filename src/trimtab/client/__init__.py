"""Model calls that are fitted, retried, validated, priced and traced."""

from trimtab.client.client import Client
from trimtab.client.default import acomplete, astream, complete, default_client, plan, resolve, stream
from trimtab.client.streams import AsyncStream, Stream

__all__ = [
    "AsyncStream",
    "Client",
    "Stream",
    "acomplete",
    "astream",
    "complete",
    "default_client",
    "plan",
    "resolve",
    "stream",
]
