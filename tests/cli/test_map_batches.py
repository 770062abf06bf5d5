"""`trimtab map --batch` can be left and run again, and pays for each row once."""

import csv
from collections import Counter
from pathlib import Path

import pytest

import trimtab as tt
from tests.support.batches import KEY, BatchServer
from tests.support.command import trimtab

MAP = ("map", "in.csv", "{text}", "-o", "out.csv", "-m", "openai:gpt-4.1")


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with BatchServer() as server:
        monkeypatch.setenv("TRIMTAB_BASE_URL", f"openai={server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        Path("in.csv").write_text("text\na\nb\na\n")
        yield server


def answers():
    return [row["answer"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())]


@pytest.mark.parametrize("flags", [(), ("--fresh",), ("--max-cost", 1)])
def test_the_same_command_fetches_what_it_left(server, flags):
    command, server.held = (*MAP, "--batch", "--no-wait", *flags), True
    for _ in range(2):
        assert "2 prompts in batches" in trimtab(*command, code=3).err
    assert "0 to ask" in trimtab(*command, "--dry-run").out
    server.held = False
    trimtab(*command)
    assert answers() == ["re: a", "re: b", "re: a"] and server.billed == Counter("ab")


def test_a_dry_run_halves_the_price(server):
    half, whole = (trimtab(*MAP, "--dry-run", "--json", *flags).json()["cost"] for flags in (["--batch"], []))
    assert 2 * half == whole > 0 and not server.requests


def test_a_lost_batch_goes_again_only_with_resend(server):
    trimtab(*MAP, "--batch", "--no-wait", code=3)
    id = tt.RunStore().list()[0].id
    assert "waits for the batch batch_1" in trimtab("runs", "show", id).out
    server.batches.clear()
    assert "--resend" in trimtab(*MAP, code=3).err and server.billed == Counter("ab")
    trimtab(*MAP, "--batch", "--resend")
    assert answers() == ["re: a", "re: b", "re: a"] and server.billed == Counter("abab")


def test_a_batch_that_fresh_has_replaced_is_no_longer_waited_for(server):
    trimtab(*MAP, "--batch", "--no-wait", code=3)
    assert "run the same command again later" in trimtab(*MAP, "--fresh", "--batch").err
    assert [info.outcome for info in tt.RunStore().list()] == ["completed"] * 2
