"""Crash reporters show each frame's local variables, and follow an exception's chain."""

import traceback

import pytest

import trimtab as tt
from tests.support.server import MockServer
from tests.support.ways import Caller

SECRET = "hush-0123456789-hush-0123456789"
KEYS = {"api_keys": {"groq": SECRET}, "env": {"OPENAI_API_KEY": SECRET}}
LOGIN = f"https://ana:{SECRET}@gate.example"


def everything_in(error):
    texts = []
    while error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        texts += [repr(frame.f_locals) for frame in frames if "/tests/" not in frame.f_code.co_filename]
        texts += [repr(error.args), repr(vars(error))]
        error = error.__cause__ or error.__context__
    return "\n".join(texts)


@pytest.mark.parametrize(
    "make",
    [
        tt.LMRouter,
        tt.AsyncLMRouter,
        tt.Client,
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {"base_urls": {"groq": LOGIN}},
        {"base_urls": {"groq": f"https://gate.example/?key={SECRET}"}},
        {"base_urls": {"groq": f"https://ana:{SECRET}/x@gate.example"}},
        {"base_urls": LOGIN},
        {"api_keys": SECRET},
        {"api_keys": {SECRET: "groq"}},
        {"api_keys": {"grok": SECRET}},
        {"providers": [tt.Provider("own", "chat", LOGIN)]},
        {"providers": [tt.Provider("own", "chat", None, headers=(("x-key", SECRET + "\n"),))]},
        {"rules": ["gpt-"]},
    ],
)
def test_a_refused_argument(make, options):
    with pytest.raises(tt.ConfigurationError) as caught:
        make(**KEYS | options)
    assert SECRET not in everything_in(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"env": {"GROQ_BASE_URL": LOGIN}},
        {"env": {"TRIMTAB_BASE_URL": LOGIN}},
        {"env": {"TRIMTAB_BASE_URL": f"groq={LOGIN}"}},
        {"env": {"TRIMTAB_BASE_URL": f"grok={LOGIN}"}},
        {"base_urls": {"groq": "http://gate.example"}},
        {"api_keys": {"groq": f"'{SECRET}'"}},
        {"api_keys": {"groq": SECRET.encode()}},
        {"api_keys": {"groq": lambda: f"{SECRET}\n{SECRET}"}},
    ],
)
def test_what_is_refused_at_the_call(options):
    with pytest.raises(tt.ConfigurationError) as caught:
        tt.Client(**KEYS | options, transport=object()).complete("groq:m", "Hi")
    assert SECRET not in everything_in(caught.value)


@pytest.mark.parametrize("make", [tt.LMRouter, tt.Client])
def test_a_mistyped_argument(make):
    with pytest.raises(TypeError) as caught:
        make(api_key=SECRET)
    assert SECRET not in everything_in(caught.value)


def test_the_callers_own_exception_keeps_its_locals():
    def fail(kept="kept"):
        raise KeyError

    try:
        fail()
    except KeyError as own:
        with pytest.raises(tt.ConfigurationError):
            tt.LMRouter(api_keys="x")
        assert own.__traceback__.tb_next.tb_frame.f_locals == {"kept": "kept"}


def gateway(url):
    return tt.Provider("own", "chat", url, headers=(("Gate-Auth", f"Bearer {SECRET}"), ("x-team", "search")))


def test_a_secret_in_a_rows_headers_is_guarded_like_a_key():
    with MockServer(lambda r: (401, {}, f"search may not use {r.headers['gate-auth']}".encode())) as server:
        with pytest.raises(tt.ModelError, match="search may not use") as caught:
            Caller("sync", providers=[gateway(server.url)])("own:m")
    assert SECRET not in everything_in(caught.value) + repr(gateway(server.url))
    with pytest.raises(tt.NotConfiguredError, match="unencrypted"):
        Caller("sync", providers=[gateway("http://gate.example")], transport=object())("own:m")


def test_a_rows_headers_go_only_to_its_own_host():
    with MockServer(lambda request: b"{}") as own, MockServer(lambda request: b"{}") as other:
        lm = tt.LMRouter(providers=[gateway(own.url)]).lm_for("own")
        for server in (own, other):
            lm.fetch("GET", server.url + "/models", timeout=20)
    assert "gate-auth" in own.requests[0].headers and "gate-auth" not in other.requests[0].headers


def test_a_list_of_models_that_echoes_the_key():
    with MockServer(lambda _: f'{{"error": "No such key: {SECRET}"}}'.encode()) as server:
        with pytest.raises(tt.ModelError, match="list of models") as caught:
            tt.LMRouter(**KEYS, base_urls={"groq": server.url}).list_models("groq")
    assert SECRET not in everything_in(caught.value)
