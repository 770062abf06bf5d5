import pytest
from starlette.testclient import TestClient

from tests.support.inspector import ORIGIN, Shop, Visitor

PATHS = ["", "inbox", "run?id=r", "entry?id=r&n=0", "static/live.js", "nope"]


@pytest.fixture
def visitor():
    Shop().agent.run("A private prompt", id="r")
    return Visitor()


def test_nothing_is_served_without_the_token(visitor):
    stranger, base = TestClient(visitor.gate, base_url=ORIGIN), visitor.gate.base
    for url in ["/", "/?token=", "/?token=wrong", "/?token=é", *[f"{base}/{path}" for path in PATHS]]:
        response = stranger.get(url)
        assert response.status_code == 403 and "set-cookie" not in response.headers
        assert base not in response.text and "private" not in response.text
    [form] = visitor.get("inbox").offers("approve")
    assert stranger.post(f"{base}/decide", data=form, headers={"origin": ORIGIN}).status_code == 403
    assert visitor.store.load("r").pending


def test_the_cookie_is_confined_to_a_secret_path_and_no_page_holds_the_token(visitor):
    [cookie] = visitor.client.cookies.jar
    assert cookie.path == visitor.gate.base + "/" != Visitor().gate.base + "/"
    assert cookie.has_nonstandard_attr("HttpOnly") and cookie.value != visitor.gate.token
    assert visitor.gate.token not in visitor.get().html


def test_the_token_on_a_browsers_command_line_works_once(visitor):
    token = visitor.gate.single_use_token()
    tries = [TestClient(visitor.gate, base_url=ORIGIN).get("/", params={"token": token}) for _ in range(2)]
    assert [response.status_code for response in tries] == [200, 403]


@pytest.mark.parametrize(
    "host", ["other.example:8123", "127.0.0.1.other.example", "localhost:1@x.example", ""]
)
def test_another_host_name_is_refused_even_with_the_token(visitor, host):
    for url in (f"/?token={visitor.gate.token}", visitor.gate.base + "/"):
        assert visitor.client.get(url, headers={"host": host}, follow_redirects=False).status_code == 403


@pytest.mark.parametrize("origin", [None, "null", "http://127.0.0.1:8124", "https://other.example"])
def test_a_decision_from_another_origin_is_refused(visitor, origin):
    [form] = visitor.get("inbox").offers("approve")
    url = f"{visitor.gate.base}/decide"
    assert (
        visitor.client.post(url, data=form, headers={"origin": origin} if origin else {}).status_code == 403
    )
    assert visitor.client.get(url, params=form).status_code == 405
    assert visitor.store.load("r").pending


def test_every_response_forbids_frames_inline_code_and_caching(visitor):
    for url in ["/", *[f"{visitor.gate.base}/{path}" for path in PATHS]]:
        headers = visitor.client.get(url).headers
        policy = headers["content-security-policy"]
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )
        assert (headers["x-frame-options"], headers["cache-control"]) == ("DENY", "no-store")
