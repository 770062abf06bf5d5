"""In a server, followers, senders, deletions and workers overlap, and none ever starts afresh."""

import pytest

import trimtab as tt
from tests.support.agents import Model, calls, until
from trimtab.runs import chain, journal


@pytest.mark.parametrize(("name", "tenant"), [("desk", "other"), ("other", "acme")])
def test_an_early_follower_is_not_shown_another_owners_conversation(name, tenant):
    model = Model("Hello.")
    events = model.agent(name="desk").conversation("c", labels={"tenant": "acme"}).follow(wait=False)
    model.agent(name=name).conversation("c", labels={"tenant": tenant}).send("A secret")
    with pytest.raises(tt.RunConflictError):
        next(events)


def test_a_deletion_during_a_post_leaves_the_id_usable(store_url, monkeypatch):
    agent = Model("Hello.").agent(name="desk", store=store_url)
    chat, kind = agent.conversation("c"), type(agent.store.backend)
    chat.post("One")
    with monkeypatch.context() as patch, pytest.raises(tt.UnknownRunError):
        submit = kind.submit
        patch.setattr(kind, "submit", lambda store, runs: (chat.delete(), submit(store, runs)))
        chat.post("Two")
    assert agent.store.list() == []
    assert chat.send("Three").answer == "Hello."


def test_a_worker_forgets_the_problems_of_runs_that_are_no_longer_due():
    agent = Model("Hello.").agent(name="desk")
    runs = [agent.start("go", id=id) for id in ("cancelled", "deleted", "left")]
    with tt.Worker(agent, context=lambda id: 1 / 0) as worker:
        until(lambda: len(worker.problems) == 3)
        runs[0].cancel()
        agent.store.delete("deleted")
        until(lambda: list(worker.problems) == ["left"])


def deleting_after(monkeypatch, chat, name):
    """Delete the conversation just after the store's next call of this method, as another process might."""
    kind = type(chat._store)
    method = getattr(kind, name)

    def once(*args, **options):
        monkeypatch.setattr(kind, name, method)
        found = method(*args, **options)
        chat.delete()
        return found

    monkeypatch.setattr(kind, name, once)
    monkeypatch.setattr(journal, "_kept", {})


@pytest.mark.parametrize("before", [["One"], ["One", "Two"]])
def test_a_message_that_meets_a_deletion_begins_the_conversation_again(before, monkeypatch):
    chat = Model("Hello.").agent(name="desk").conversation("c")
    for text in before:
        chat.send(text)
    deleting_after(monkeypatch, chat, "find")
    chat.send("Three")
    assert [message.text for message in chat.messages] == ["Three", "Hello."]


def test_a_reader_that_meets_a_deletion_is_not_told_of_damage(monkeypatch):
    agent = Model("Hello.").agent(name="desk")
    chat = agent.conversation("c")
    chat.send("One"), chat.send("Two")
    deleting_after(monkeypatch, chat, "info")
    with pytest.raises(tt.UnknownRunError):
        agent.load("c#2")


@pytest.mark.parametrize("next_owner", [None, "other"])
def test_a_late_result_does_not_outlive_its_conversation(next_owner, monkeypatch):
    export = tt.tool(lambda: tt.Defer(), name="export")
    agent = Model(calls(("export", {})), "Noted.").agent(name="desk", tools=[export])
    chat, place = agent.conversation("c", labels={"tenant": "acme"}), chain.place
    chat.send("Export")
    run = chat.send("Well?")

    def too_late(*args):
        monkeypatch.setattr(chain, "place", place)
        chat.delete()
        if next_owner:
            agent.conversation("c", labels={"tenant": next_owner}).post("Hi")
        return place(*args)

    monkeypatch.setattr(chain, "place", too_late)
    with pytest.raises((tt.UnknownRunError, tt.RunConflictError)):
        run.provide("c1", "Private rows")
    assert [message.text for message in agent.conversation("c").messages] == ["Hi"] * bool(next_owner)


def test_a_driver_does_not_carry_a_deleted_run_into_a_new_one_of_its_id(monkeypatch):
    model = Model("Hello.")
    agent = model.agent(name="desk")
    chat, kind = agent.conversation("c"), type(agent.store.backend)
    chat.post("A secret")

    def too_late(store, id, claim=kind.claim):
        monkeypatch.setattr(kind, "claim", claim)
        chat.delete()
        chat.post("Hi")
        return claim(store, id)

    monkeypatch.setattr(kind, "claim", too_late)
    with pytest.raises(tt.UnknownRunError):
        agent.resume("c#1")
    assert agent.resume("c#1").answer == "Hello." and b"secret" not in b"".join(model.sent)
