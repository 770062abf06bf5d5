import json
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest

import trimtab as tt
from tests.cli.test_ask import delta
from tests.cli.test_waits import until
from tests.support import desk
from tests.support.command import ESCAPES, Terminal, answering, is_harmless, last_text, trimtab
from tests.support.desk import call, offered, written

REFUND = call("refund", order="A1", amount=90)
PROMPT = "\n> "


@pytest.fixture(autouse=True)
def agents(server, monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    desk.set_up(server)


def sent(server):
    return [message["content"] for message in server.requests[-1].json["messages"]]


def leave(terminal):
    terminal.expect(PROMPT)
    terminal.type("\x04")
    return terminal.wait()


def test_each_piped_line_is_a_message_and_an_id_keeps_the_model_and_system(server):
    first = trimtab("chat", "-m", "groq:other", "-s", "Be brief", stdin="One\n\nTwo\r\n")
    assert first.out == "re: One\nre: Two\n"
    trimtab("chat", "--id", id := offered(first, "chat")[2], stdin="Three")
    assert sent(server) == ["Be brief", "One", "re: One", "Two", "re: Two", "Three"]
    assert server.requests[-1].json["model"] == "other"
    assert trimtab("runs", "delete", "--conversation", id, "--json").json() == {"deleted": 3}


def test_a_pipe_answers_a_question_but_never_approves():
    lines = f"{call('ask_user', question='Which?')}\nBlue\n{REFUND}\ny\n"
    first = trimtab("chat", "desk:agent", "--label", "tenant=acme", stdin=lines, code=3)
    assert first.out == "re: Blue\n" and not written("paid")
    trimtab(*offered(first, "chat"), stdin="y\n", code=3)
    trimtab(*offered(first, "approve"))
    assert trimtab(*offered(first, "chat"), stdin="Thanks").out == "re: paid\nre: Thanks\n"
    assert written("paid") == "A1:90;" and len(tt.RunStore().list(labels={"tenant": "acme"})) == 3


def test_a_terminal_edits_an_approval_pastes_lines_and_gets_only_text(server):
    with Terminal("chat", "desk:agent") as terminal:
        terminal.answer(PROMPT, REFUND)
        terminal.answer("[l]ater:", "e")
        terminal.answer("(JSON):", '{"amount": 5}')
        terminal.answer(PROMPT, call("ask_user", question=ESCAPES))
        terminal.answer("for later):", "Blue")
        terminal.expect("re: Blue")
        server.handler = lambda request: answering(request, text=ESCAPES)
        terminal.answer(PROMPT, "first\nsecond")
        assert leave(terminal) == 0
    assert written("paid") == "A1:5;" and sent(server)[-1] == "first\nsecond"
    assert is_harmless(terminal.shown) and "[bold red]bc\n" in terminal.shown


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(server):
    stopped, usual = threading.Event(), server.handler

    def body():
        yield delta("so far")
        stopped.wait(60)

    server.handler = lambda request: (200, {}, body()) if last_text(request) == "Long" else usual(request)
    with Terminal("chat", "--id", "c") as terminal:
        terminal.answer(PROMPT, "Long")
        terminal.expect("so far")
        terminal.process.send_signal(signal.SIGINT)
        terminal.answer(PROMPT, "Short")
        stopped.set()
        terminal.expect("re: Short")
        assert leave(terminal) == 0
    assert [info.outcome for info in tt.RunStore().list()] == ["completed", "cancelled"]
    assert "1 dropped" in trimtab("runs", "show", "c#1").out


def test_ctrl_c_in_a_tool_holds_the_chat_until_that_call_has_a_result():
    with Terminal("chat", "desk:agent", "--id", "c") as terminal:
        terminal.answer(PROMPT, call("slow"))
        until(lambda: written("began"))
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("may or may not have taken effect")
        terminal.answer(PROMPT, "Next")
        terminal.expect("may or may not have taken effect")
        Path("go").touch()
        until(lambda: not tt.RunStore().load("c#1").uncertain)
        terminal.answer(PROMPT, "")
        terminal.expect("re: Next")
        assert leave(terminal) == 0
    assert written("began") == "x"


def test_enter_shows_what_a_worker_answered_and_delivers_a_timer(server):
    with Terminal("chat", "desk:agent", "--id", "c") as terminal:
        terminal.answer(PROMPT, call("export"))
        terminal.expect("press Enter")
        tt.RunStore().load("c#1").provide("c1", "the file")
        trimtab("runs", "resume", "desk:agent", "c#1")
        terminal.answer(PROMPT, "")
        terminal.answer(PROMPT, call("nap", seconds=1))
        terminal.answer(PROMPT, "Meanwhile")
        terminal.expect("re: Meanwhile")
        until(lambda: not tt.RunStore().load("c#2").deferred)
        terminal.answer(PROMPT, "")
        assert leave(terminal) == 0
    assert [terminal.shown.count(each) for each in ("re: the file", "re: Meanwhile", "awake")] == [1, 1, 1]


def test_an_agent_refuses_settings_that_would_be_ignored():
    assert "system" in trimtab("chat", "desk:agent", "-s", "Be brief", code=2).err


@pytest.fixture
def saved(home):
    trimtab("ask", "One")
    return next(home.rglob("conversation.json"))


def test_a_file_of_an_earlier_release_moves_into_the_conversation_once_and_whole(server, saved):
    shutil.copy(Path(__file__).with_name("fixtures") / "conversation.json", saved)
    planned = trimtab("plan", "-c", "--base-url", server.url, "Three").json()
    trimtab("ask", "-c", "--base-url", server.url, "Three")
    assert server.requests[-1].json == planned and planned["model"] == "old"
    before = sent(server)
    assert before[0] == "Be brief" and before[1][1]["image_url"] and before[3:] == ["Two", "re: Two", "Three"]
    assert "Two" not in saved.read_text()
    trimtab("ask", "-c", "--json", "Four")
    assert trimtab("ask", "-c", "Five").out == "re: Five"
    assert sent(server) == [*before, "re: Three", "Four", "re: Four", "Five"]
    store = saved.with_suffix(".db")
    assert len({info.conversation for info in tt.RunStore(store).list()}) == 1
    assert store.stat().st_mode & 0o077 == 0 and not tt.RunStore().list()


def test_a_new_ask_leaves_nothing_of_the_last_conversation(saved):
    trimtab("ask", "-c", "Private")
    trimtab("ask", "Other")
    assert not any(b"Private" in file.read_bytes() for file in saved.parent.iterdir() if file.is_file())


def test_a_prompt_that_fails_or_breaks_off_is_not_sent_again(server, saved):
    usual = server.handler
    trimtab("ask", "-c", "Two")
    server.handler = lambda request: (400, {}, b'{"error": {"message": "no"}}')
    trimtab("ask", "-c", "Bad", code=1)
    server.handler = lambda request: (200, {}, [delta("Half")])
    assert trimtab("ask", "-c", "Broken", code=1).out == "Half"
    server.handler = lambda request: answering(request, text="Cut", finish="length")
    assert "--continue" in trimtab("ask", "-c", "Three", code=4).err
    server.handler = usual
    trimtab("ask", "-c", "Four")
    assert sent(server) == ["One", "re: One", "Two", "re: Two", "Three", "Cut", "Four"]


def test_a_continued_conversation_outlasts_its_window(server, saved):
    file = json.loads(saved.read_text())
    saved.write_text(json.dumps(file | {"messages": file["messages"] * 20}).replace("One", "word " * 200))
    full = (400, {}, b'{"error": {"message": "Too long", "code": "context_length_exceeded"}}')
    server.handler = lambda request: (
        full if len(request.json["messages"]) > 30 else answering(request, text="Fine")
    )
    done = trimtab("ask", "-c", "Two")
    assert done.out == "Fine" and "history" in done.err


def test_show_numbers_turns_and_prints_the_bytes_of_a_request(server):
    trimtab("run", "desk:agent", REFUND, "--id", "7", "--label", "tenant=acme", code=3)
    trimtab("runs", "approve", "7", "c1", "--arguments", '{"amount": 60}')
    trimtab("runs", "resume", "desk:agent", "7")
    first, second = (trimtab("runs", "show", "7", "--turns", turns).out for turns in ("1", "2-"))
    assert "turn 1 ·" in first and '"amount":60' in first and "turn 2" not in first and "tenant=acme" in first
    assert "turn 2 ·" in second and "turn 1" not in second and "c1 " not in second
    assert trimtab("runs", "show", "7", "--request", 2).stdout == server.requests[1].body
    for mistake in (["--turns", "3"], ["--turns", "2-1"], ["--request", "0"]):
        assert "turn" in trimtab("runs", "show", "7", *mistake, code=2).err


def test_a_map_is_one_row_that_opens_on_its_failures(server):
    refusal, usual = (400, {}, b'{"error": {"message": "No"}}'), server.handler
    server.handler = lambda request: refusal if "bad" in last_text(request) else usual(request)
    tt.Agent("groq:mock", client=tt.Client()).map(["a", "b", "c", "bad 1", "bad 2"], id="jan")
    (row,) = trimtab("runs", "list").out.splitlines()[1:]
    assert row.startswith("jan ") and "3 completed, 2 failed" in row
    shown = trimtab("runs", "show", "jan")
    assert re.search(r"\n2 +failed +jan/3 +rejected \(HTTP 400\)\n", shown.out)
    assert len(trimtab(*offered(shown, "list")).out.splitlines()) == 6
