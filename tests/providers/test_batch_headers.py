"""A caller's headers go to a batch API as they go with an ordinary call, and stay out of its errors."""

import traceback

import pytest
from msgspec.structs import replace

import trimtab as tt
from tests.support.batches import MODELS, BatchServer

CLAUDE = MODELS[2]
SECRET = "hush-0123456789-hush-0123456789"


def test_they_replace_the_rows_own_and_betas_add_up(tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.runs.map.batches.FIRST_PAUSE", 0.005)
    row = replace(tt.PROVIDERS["anthropic"], headers=(("anthropic-beta", "old"), ("x-team", "search")))
    with BatchServer() as server:
        client, headers = (
            tt.Client(providers=[row], **server.options),
            {"anthropic-beta": "new", "x-team": "data"},
        )
        client.complete(CLAUDE, "a", headers=headers)
        tt.Agent(CLAUDE, client=client, headers=headers, store=tmp_path / "runs.db").map(["b"], batch=True)
    sent = {(request.headers["anthropic-beta"], request.headers["x-team"]) for request in server.requests}
    assert sent == {("old,new", "data")}


@pytest.mark.parametrize("model", MODELS)
def test_no_frame_of_a_failure_shows_one(model, tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.runs.map.batches.FIRST_PAUSE", 0.001)
    with BatchServer() as server, pytest.raises(tt.ModelError) as caught:
        server.creates = ["429"] * 100
        client = tt.Client(**server.options)
        tt.Agent(model, client=client, headers={"x-token": SECRET}, store=tmp_path / "runs.db").map(
            ["a"], batch=True
        )
    frames = [frame for frame, _ in traceback.walk_tb(caught.value.__traceback__.tb_next)]
    assert [frame.f_code.co_name for frame in frames if SECRET in repr(frame.f_locals)] == []
