"""A company's authority may be in a folder, or in the system's own store. `tests/windows` tries Schannel."""

import hashlib

import pycurl
import pytest
from cryptography import x509

from tests.support.server import MockServer
from tests.support.transports import caller, post
from trimtab.transport.transfer import tls_options


def hashed_name(pem):
    """The name that `openssl rehash` gives a certificate, from a digest of its subject in lower case."""
    subject = x509.load_pem_x509_certificate(pem).subject
    der = x509.Name([x509.NameAttribute(each.oid, each.value.lower()) for each in subject]).public_bytes()
    return hashlib.sha1(der[2:]).digest()[3::-1].hex() + ".0"  # Less the two bytes that open the sequence.


@pytest.mark.parametrize("kind", ["curl", "curl-async"])
def test_a_folder_of_authorities(kind, monkeypatch, tmp_path):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    with MockServer(lambda request: b"ok", tls=True) as server, caller(kind) as http:
        server.ca.cert_pem.write_to_path(tmp_path / hashed_name(server.ca.cert_pem.bytes()))
        assert http.send(post(server.url)).body == b"ok"


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_the_systems_store_counts_unless_a_file_is_named(platform, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    assert tls_options(platform)[pycurl.SSL_OPTIONS] & pycurl.SSLOPT_NATIVE_CA
    monkeypatch.setenv("SSL_CERT_FILE", "mine.pem")
    options = tls_options(platform)
    assert (options[pycurl.CAINFO], options[pycurl.SSL_OPTIONS]) == (
        b"mine.pem",
        pycurl.SSLOPT_REVOKE_BEST_EFFORT,
    )


def test_windows_is_given_no_folder_and_no_file_of_ours(monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", "certs")
    options = tls_options("win32")
    assert options[pycurl.CAINFO] is None and not {pycurl.CAPATH, pycurl.PROXY_CAPATH} & set(options)
