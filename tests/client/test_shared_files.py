"""Prompts and results that share a file do not each keep a copy of it once they are sent."""

import os
import tracemalloc

import pytest

import trimtab as tt
from tests.support.agents import MODELS, Model, calls

IMAGE = tt.Attachment("image/png", b"\x89PNG\r\n\x1a\n" + os.urandom(500_000))


@pytest.mark.parametrize("model", MODELS.values())
def test_runs_that_share_a_file_hold_it_once(model):
    mock = Model(calls(("look", {})), "done")
    agent = mock.agent(model, tools=[tt.tool(lambda: IMAGE, name="look")])
    agent.run("Warm up.")
    tracemalloc.start()
    try:
        runs = [agent.run(f"Look {n}") for n in range(10)]
        prompts = [tt.Message.user(f"Question {n}", IMAGE) for n in range(10)]
        plans = {len(mock.client.plan(model, prompt).content) for prompt in prompts}
        mock.sent.clear()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert {run.answer for run in runs} == {"done"} and min(plans) > 600_000
    assert held < 4 * len(IMAGE.data)


def test_a_file_that_is_sent_again_and_again_is_the_same_bytes():
    client, prompt = Model().client, tt.Message.user("Look", IMAGE)
    assert len({client.plan(MODELS["chat"], prompt).content for _ in range(4)}) == 1
