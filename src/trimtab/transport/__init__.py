"""HTTP: the `Transport` protocol, and its implementations on libcurl and httpx."""

from trimtab.transport.protocol import Transport


def default_transport() -> Transport:
    """The libcurl transport. All of its instances share their connections."""
    from trimtab.transport.curl import CurlTransport

    return CurlTransport()
