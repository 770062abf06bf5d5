"""`trimtab embed` keeps each vector with its text, and loses none that was paid for."""

import json
from pathlib import Path

import openpyxl
import pytest

from tests.support.command import trimtab
from tests.support.embeddings import embedded, vector

EMBED = ("embed", "-m", "groq:mock")


@pytest.fixture(autouse=True)
def embedding(server):
    server.handler = lambda request: embedded(request.path, request.json)


def records(text):
    return [json.loads(line) for line in text.split("\n") if line]


def test_each_line_is_a_text():
    done = trimtab(*EMBED, "--dimensions", 2, stdin="\ufeff7\r\n\r\na\u2028b\x9b\n")
    assert records(done.out) == [
        {"text": text, "embedding": vector(text, 2)} for text in ("7", "a\u2028b\x9b")
    ]
    assert "2 vectors · 4 tokens" in done.err


def test_a_row_keeps_its_columns_and_its_place():
    Path("in.csv").write_text('id,name\n007,"a\nb"\n2,\n3,12\n')
    trimtab(*EMBED, "in.csv", "{name}", "-o", "out.jsonl")
    assert records(Path("out.jsonl").read_text()) == [
        {"id": "007", "name": "a\nb", "embedding": vector("a\nb")},
        {"id": "2", "name": "", "embedding": None},
        {"id": "3", "name": "12", "embedding": vector("12")},
    ]
    Path("in.json").write_text(json.dumps([{"tags": [1, 2], "name": "5"}], indent=1))
    assert records(trimtab(*EMBED, "in.json", "{name}").out) == [
        {"tags": [1, 2], "name": "5", "embedding": vector("5")}
    ]


def test_a_failure_names_the_line_and_keeps_both_old_and_new_vectors(server):
    server.handler = lambda r: (413, {}, b"{}") if "long" in r.json["input"] else embedded(r.path, r.json)
    Path("out.jsonl").write_text("old")
    done = trimtab(*EMBED, "-o", "out.jsonl", stdin="1\n\n2\nlong\n3\n", code=1)
    assert "Line 4 of Standard input is too long" in done.err and Path("out.jsonl").read_text() == "old"
    assert [each["text"] for each in records(Path("out.jsonl.partial").read_text())] == ["1", "2"]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["in.csv"], "Say which columns"),
        (["in.csv", "{name}", "-o", "in.csv"], "is the input"),
        (["in.csv", "{name}", "-o", "out.csv"], "JSON Lines"),
        (["in.csv", "{name}"], "two fields named 'embedding'"),
        ([], "no text"),
    ],
)
def test_a_mistake_costs_nothing(server, args, said):
    Path("in.csv").write_text("name,embedding\na,b\n")
    assert said in trimtab(*EMBED, *args, code=2).err and not server.requests


def test_a_table_is_read_as_map_reads_it():
    book = openpyxl.Workbook()
    for page, text in (book.active, "1"), (book.create_sheet("later"), "2"):
        page.append(["name"])
        page.append([text])
    book.save("in.xlsx")
    assert records(trimtab(*EMBED, "in.xlsx", "{name}", "--sheet", "later").out)[0]["name"] == "2"
    Path("in.csv").write_text('id,name\n1,"a\n2,b\n3,c"\n')
    assert "A quote at line 2" in trimtab(*EMBED, "in.csv", "{name}").err
