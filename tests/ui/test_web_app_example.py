import json
from decimal import Decimal

import pytest
from starlette.testclient import TestClient

from examples import web_app
from trimtab.testing import ScriptedModel, call

STAFF = {"authorization": "Bearer made-up"}
REFUND = call(web_app.refund, order_id="A1042", amount="49.90")


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setenv("STAFF_TOKEN", "made-up")
    web_app.PAYMENTS.clear()
    with TestClient(web_app.app) as client:
        yield client


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    frames = [frame.split("\n") for frame in response.text.strip().split("\n\n")]
    return [(name.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for name, data in frames]


def open_ticket(client):
    seen = events(client.post("/tickets", json={"text": "Order A1042 arrived broken."}))
    assert [name for name, _ in seen] == ["RunStarted", "ApprovalNeeded", "RunStopped"]
    return seen[0][1]["run_id"]


def test_a_refund_waits_for_staff_and_is_paid_once(client):
    with ScriptedModel(REFUND, "It is paid.\n\nevent: forged").standing_in(web_app.agent):
        id = open_ticket(client)
        [waiting] = client.get("/inbox", headers=STAFF).json()[id]
        assert waiting["arguments"] == {"order_id": "A1042", "amount": "49.90"}
        url = f"/tickets/{id}/calls/{waiting['id']}"
        assert client.post(url, json={"approve": True}).status_code == 401
        assert client.get("/inbox").status_code == 401
        assert events(client.post(f"/tickets/{id}/resume"))[-1][1]["status"] == "suspended"
        assert client.post(url, json={"approve": True}, headers=STAFF).status_code == 200
        assert client.post(url, json={"approve": True}, headers=STAFF).status_code == 409
        assert not web_app.PAYMENTS

        seen = events(client.post(f"/tickets/{id}/resume"))
        client.post(f"/tickets/{id}/resume")
    assert (
        "".join(data["text"] for name, data in seen if name == "TextDelta") == "It is paid.\n\nevent: forged"
    )
    assert seen[-1][1]["outcome"] == "completed"
    assert list(web_app.PAYMENTS.values()) == [("A1042", Decimal("49.90"))]


def test_the_model_reads_why_a_refund_was_rejected(client):
    with ScriptedModel(REFUND, "Sorry.").standing_in(web_app.agent) as model:
        id = open_ticket(client)
        client.post(f"/tickets/{id}/calls/c1", json={"approve": False, "reason": "Too late."}, headers=STAFF)
        client.post(f"/tickets/{id}/resume")
    assert "Too late." in model.requests[-1]["messages"][-1]["content"] and not web_app.PAYMENTS


def test_an_unknown_ticket_is_a_404_and_no_stream(client):
    response = client.post("/tickets/nope/resume")
    assert (response.status_code, response.json()) == (404, {"error": "unknown_run"})
