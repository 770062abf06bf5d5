"""A map's answers belong to their labels, and a printed next step is one that can be taken."""

from pathlib import Path

import pytest

from tests.support.command import trimtab

MAP = ("map", "in.csv", "{text}")


@pytest.fixture(autouse=True)
def rows(server):
    Path("in.csv").write_text("text\na\nb\n")


def test_a_maps_runs_are_labelled_and_no_owner_gets_anothers_answers(server):
    trimtab(*MAP, "--label", "tenant=acme", "--label", "plan=pro")
    trimtab(*MAP, "--label", "plan=pro", "--label", "tenant=acme")
    assert len(server.requests) == 2
    trimtab(*MAP, "--label", "tenant=bolt")
    trimtab(*MAP)
    assert len(server.requests) == 6
    totals = trimtab("runs", "cost", "--per", "tenant", "--json").json()
    assert [(each["value"], each["runs"]) for each in totals] == [(None, 2), ("acme", 2), ("bolt", 2)]
    assert trimtab("runs", "delete", "--label", "tenant=acme", "--json").json() == {"deleted": 2}
    assert "2 from before" in trimtab(*MAP, "--label", "tenant=bolt").err


@pytest.mark.parametrize("more", [(), ("--dry-run",)])
def test_a_label_that_cannot_be_stored_is_refused_before_anything_is_asked(server, more):
    assert "200" in trimtab(*MAP, "--label", "tenant=" + "x" * 201, *more, code=2).err
    assert not server.requests
