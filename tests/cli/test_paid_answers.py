"""An answer that `map` has paid for is written out, and is neither lost nor paid for again."""

import csv
import signal
import subprocess
import threading
from pathlib import Path

import pytest

import trimtab as tt
from tests.support.command import COMMAND, answering, last_text, trimtab
from trimtab.cli.answers import job_id

MAP = ("map", "in.csv", "{text}", "-j", "1", "-o", "out.csv")
NO_CREDIT = 402, {}, b'{"error": {"message": "No credit"}}'
BAD_ROW = 400, {}, b'{"error": {"message": "Bad row"}}'


@pytest.fixture(autouse=True)
def rows(server):
    Path("in.csv").write_text("id,text\n1,a\n2,b\n3,c\n4,d\n")


def serve(server, word, only="abcd", others=NO_CREDIT):
    server.requests.clear()
    server.handler = lambda request: answering(request, text=word) if last_text(request) in only else others


def column(name="answer", path="out.csv"):
    with open(path, newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def asked(server):
    return "".join(sorted(map(last_text, server.requests)))


def test_each_time_credit_runs_out_the_answered_rows_are_written(server):
    serve(server, "x", "ab")
    assert "2 of 4" in trimtab(*MAP, code=1).err
    assert column() == ["x", "x", "", ""]
    assert [error.partition(":")[0] for error in column("error")] == ["", "", "failed", "stopped"]
    assert trimtab(*MAP[:-2], code=1).out.splitlines()[1:3] == ["1,a,x,", "2,b,x,"]
    Path("in.csv").write_text("id,text\n1,a\n2,b\n5,e\n6,f\n")
    serve(server, "y", "e")
    trimtab(*MAP, code=1)
    assert column() == ["x", "x", "y", ""]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_leaves_the_answered_rows(server, name):
    reached = threading.Event()

    def handler(request):
        if last_text(request) == "c":
            reached.set()
            server.stopping.wait()
        return answering(request, text="x")

    server.handler = handler
    number = getattr(signal, name)
    with subprocess.Popen([*COMMAND, *MAP], preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as run:
        assert reached.wait(60)
        run.send_signal(number)
    assert run.returncode in (-number, 128 + number)
    assert column() == ["x", "x", "", ""]


def test_a_stop_in_place_writes_beside_the_input(server):
    before = Path("in.csv").read_text()
    Path("in.partial.csv").write_text("mine")
    serve(server, "x", "ab")
    assert "in.partial2.csv" in trimtab(*MAP[:-2], "--in-place", code=1).err
    assert (Path("in.csv").read_text(), Path("in.partial.csv").read_text()) == (before, "mine")
    assert column(path="in.partial2.csv") == ["x", "x", "", ""]


def test_fresh_with_no_credit_loses_nothing(server):
    serve(server, "old")
    trimtab(*MAP)
    serve(server, "new", "")
    trimtab(*MAP, "--fresh", code=1)
    assert column() == ["old"] * 4
    serve(server, "new")
    trimtab(*MAP[:-1], "again.csv")
    assert (column(path="again.csv"), asked(server)) == (["old"] * 4, "")


def test_a_fresh_that_stopped_goes_on_and_the_next_begins_again(server):
    serve(server, "old")
    trimtab(*MAP)
    serve(server, "new", "ab")
    trimtab(*MAP, "--fresh", code=1)
    assert (column(), column(path="out.partial.csv")) == (["old"] * 4, ["new", "new", "", ""])
    assert "Some answers are older" in trimtab(*MAP).err
    assert column() == ["new", "new", "old", "old"]
    serve(server, "new")
    trimtab(*MAP, "--fresh")
    assert (column(), asked(server)) == (["new"] * 4, "cd")
    serve(server, "newer")
    trimtab(*MAP, "--fresh")
    trimtab(*MAP)
    assert (column(), asked(server)) == (["newer"] * 4, "abcd")
    assert len(trimtab("runs", "list", "--json").json()) == 4


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_fewer_answers_never_replace_a_finished_file(server, out):
    command = (*MAP[:-1], out)
    trimtab(*command)
    finished = Path(out).read_text()
    serve(server, "x", "", BAD_ROW)
    assert "holds more" in trimtab(*command, "-s", "Other", "-n", 3, code=2).err
    assert asked(server) == ""
    trimtab(*command, "-s", "Other", code=1)
    serve(server, "x", "a", BAD_ROW)
    assert "out.partial" in trimtab(*command, "-s", "Other", code=1).err
    assert Path(out).read_text() == finished


def test_a_trial_replaces_a_trial(server):
    trimtab(*MAP, "-n", 2)
    serve(server, "x")
    trimtab(*MAP, "-n", 2, "-s", "Other")
    assert column() == ["x", "x"]


@pytest.mark.parametrize(
    "advice", [("--max-output-tokens", 900), ("-m", "groq:mock", "-m", "groq:spare"), ("--profile", "p.toml")]
)
def test_a_higher_cap_or_a_fallback_asks_only_the_row_that_was_cut(server, advice):
    Path("p.toml").write_text("[default]\nmax_output_tokens = 900")
    server.handler = lambda r: answering(r, text="x", finish="length" if last_text(r) == "c" else "stop")
    assert "--max-output-tokens" in trimtab(*MAP, "--max-output-tokens", 9, code=1).err
    serve(server, "y")
    trimtab(*MAP, *advice)
    assert (column(), asked(server)) == (["x", "x", "y", "x"], "c")


def test_a_job_has_the_name_that_the_first_release_gave_it():
    client = tt.Client(base_urls={"groq": "http://127.0.0.1:1"})
    given = {"schema": {"type": "string"}, "system": "Be brief", "temperature": 0.5}
    assert job_id(client, ["groq:mock"], given) == "map-ff5dc43d6e89"


def test_the_output_is_no_file_that_the_command_reads(server, monkeypatch):
    Path("s.json").write_text('{"type": "string"}')
    Path("p.toml").write_text("")
    monkeypatch.setenv("TRIMTAB_STORE", "runs.db")
    trimtab(*MAP)
    for name in "s.json", "p.toml", "runs.db":
        assert "reads" in trimtab(*MAP[:-1], name, "--schema", "s.json", "--profile", "p.toml", code=2).err


def test_a_fresh_that_reached_its_cap_goes_on(server, monkeypatch):
    monkeypatch.setenv("TRIMTAB_BASE_URL", f"openai={server.url}")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key-0123456789")
    command = (*MAP, "-m", "openai:gpt-4.1")
    server.handler = lambda request: answering(request, text=str(len(server.requests)), usage=(1000, 1000))
    trimtab(*command)
    assert "the same command again" in trimtab(*command, "--fresh", "--max-cost", 0.015, code=1).err
    assert "Some answers are older" in trimtab(*command).err
    trimtab(*command, "--fresh", "--max-cost", 1)
    assert column() == ["5", "6", "7", "8"]


@pytest.mark.parametrize("mine", ["day,error\nMonday,\n", "id,text,error\n1,a,Wrong team\n"])
def test_a_column_named_error_does_not_make_a_file_one_of_maps(server, mine):
    Path("out.csv").write_text(mine)
    trimtab(*MAP, "-n", 2, code=2)
    serve(server, "x", "ab")
    trimtab(*MAP, code=1)
    assert Path("out.csv").read_text() == mine
