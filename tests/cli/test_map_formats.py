"""Workbooks, Parquet, attachments and classes go through `trimtab map` with no value changed."""

import base64
import datetime
import json
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.command import answering, last_text, trimtab

PNG = b"\x89PNG\r\n\x1a\n"


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        page = book.create_sheet(name)
        for row in rows:
            page.append([cell[0] if type(cell) is tuple else cell for cell in row])
            for at, cell in enumerate(row, 1):
                if type(cell) is tuple:
                    page.cell(page.max_row, at).number_format = cell[1]
    book.save("in.xlsx")


def values(path):
    return [list(row) for row in openpyxl.load_workbook(path).active.values]


def prompts(server):
    return [last_text(request) for request in server.requests]


def test_a_workbooks_cells_are_asked_as_they_show_and_written_as_they_were(server):
    day = datetime.datetime(2026, 2, 1)
    cells = [
        "007",
        12,
        0.1 + 0.2,
        (123, "00000"),
        (0.15, "0%"),
        (day, "dd/mm/yyyy"),
        True,
        "a_x000D_\nb",
        1e-7,
    ]
    workbook(
        notes=[["Read me"]], data=[["Export 2026"], [], [None, "v", 2026], *([None, c, 1] for c in cells)]
    )
    trimtab("map", "in.xlsx", "{v}", "-j", 1, "-o", "out.xlsx")
    assert prompts(server) == ["007", "12", "0.3", "00123", "15%", "2026-02-01", "TRUE", "a\nb", "0.0000001"]
    header, *rows = values("out.xlsx")
    assert header == ["v", "2026", "answer", "error"]
    assert [row[0] for row in rows[:7]] == ["007", 12, pytest.approx(0.3), 123, 0.15, day, True]
    assert trimtab("map", "in.xlsx", "{v}", "--json").json()[3]["v"] == "00123"


def test_no_text_becomes_a_formula_or_changes(server):
    texts = ["=1+1", "#N/A", "{=A1}", "+1", "007", "http://a.example", "<r><t>x</t></r>", "a\x1bb", "_x000D_"]
    Path("in.jsonl").write_text("".join(json.dumps({"=h": text, "n": 2**62}) + "\n" for text in texts))
    server.handler = lambda request: answering(request, text=last_text(request))
    trimtab("map", "in.jsonl", "{=h}", "-o", "out.xlsx")
    assert b"<f" not in zipfile.ZipFile("out.xlsx").read("xl/worksheets/sheet1.xml")
    assert {cell.data_type for row in openpyxl.load_workbook("out.xlsx").active["A:C"] for cell in row} == {
        "s"
    }
    back = trimtab("map", "out.xlsx", "{n}", "--json").json()
    assert [(row["=h"], row["answer"], row["n"]) for row in back] == [(t, t, str(2**62)) for t in texts]


@pytest.mark.parametrize(
    ("sheets", "more", "says"),
    [
        ({"a": [["v"], [1]], "b": [["v"], [2]]}, (), "Choose one with --sheet"),
        ({"a": [["v"], [1]]}, ("--sheet", "b"), "Its sheets are 'a'"),
        ({"a": [["n", "v"], [1, "=A2*2"]]}, (), "Cell B2 of in.xlsx is a formula"),
        ({"a": [["v"], [1]]}, ("--in-place",), "would lose"),
        ({"a": [["v"], [1]]}, ("--format", "xlsx"), "needs a file"),
        ({"a": [["w"], [1]]}, (), "no such column"),
    ],
)
def test_what_would_be_misread_or_lost_is_refused(server, sheets, more, says):
    workbook(**sheets)
    assert says in trimtab("map", "in.xlsx", "{v}", *more, code=2).err and not server.requests


def test_a_sheet_can_be_named(server):
    workbook(a=[["v"], [1]], b=[["v"], [2]])
    assert trimtab("map", "in.xlsx", "{v}", "--sheet", "b").out == "v,answer,error\n2,re: 2,\n"


def test_a_cell_too_long_for_a_workbook_is_never_cut(server):
    Path("in.csv").write_text("v\n" + "x" * 32_767)
    assert "32,767" in trimtab("map", "in.csv", "{v}", "-o", "out.xlsx", code=2).err
    trimtab("map", "in.csv", "{v}", "-o", "out.parquet")
    assert len(server.requests) == 1 and not Path("out.xlsx").exists()


def test_parquet_keeps_its_types_and_answers_get_theirs(server):
    columns = {
        "id": [2**62 + 1, None],
        "x": pyarrow.array([0.1, float("inf")], "float32"),
        "price": [Decimal("1.10"), None],
        "day": [datetime.date(2026, 2, 1), None],
        "at": pyarrow.array([1, None], pyarrow.timestamp("ns")),
        "raw": [b"text", None],
        "tags": [["a"], []],
    }
    pyarrow.parquet.write_table(table := pyarrow.table(columns), "in.parquet")
    server.handler = lambda request: answering(request, text='{"n": 3, "ok": true, "t": ["a"], "s": "007"}')
    schema = ("--schema", "n int, ok bool, t str[], s")
    trimtab("map", "in.parquet", "{id} {x} {price} {day} {raw} {tags}{at}", *schema, "--in-place", "-j", 1)
    assert prompts(server) == [
        f'{2**62 + 1} 0.1 1.10 2026-02-01 text ["a"]1970-01-01 00:00:00.000000001',
        " Infinity    []",
    ]
    out = pyarrow.parquet.read_table("in.parquet")
    assert out.select(list(columns)).equals(table)
    assert out.drop(list(columns)).to_pylist()[0] == {
        "n": 3,
        "ok": True,
        "t": ["a"],
        "s": "007",
        "error": None,
    }


@pytest.mark.parametrize("out", ["out.xlsx", "out.parquet"])
def test_a_trial_replaces_only_a_smaller_file(out):
    Path("in.csv").write_text("v\na\nb\n")
    for more in ("-n", 1), ("-n", 1, "--stats"), ():
        trimtab("map", "in.csv", "{v}", "-o", out, *more)
    assert "holds more" in trimtab("map", "in.csv", "{v}", "-o", out, "-n", 1, code=2).err


def test_each_row_gets_its_file_and_a_changed_file_is_asked_again(server):
    server.handler = lambda request: answering(request, text="ok")
    Path("in.csv").write_text("id,path\n1,a.png\n2,b.txt\n3,\n")
    Path("a.png").write_bytes(PNG + b"1")
    command = ("map", "in.csv", "Describe it", "-a", "{path}", "-j", 1)
    assert "line 3" in trimtab(*command, code=2).err and not server.requests
    Path("b.txt").write_text("hello")
    assert "skipped" in trimtab(*command).out
    assert prompts(server)[1] == "b.txt:\nhello\n\nDescribe it"
    Path("a.png").write_bytes(PNG + b"2")
    trimtab(*command)
    assert len(server.requests) == 3 and base64.b64encode(PNG + b"2") in server.requests[2].body


def test_a_class_is_the_schema_and_its_validators_run(server):
    source = """
import pydantic
print("imported")
class Ticket(pydantic.BaseModel):
    team: str
    urgent: bool = False
    _shout = pydantic.field_validator("team")(lambda team: team.upper())
"""
    Path("models.py").write_text(source)
    Path("in.csv").write_text("v\na\n")
    server.handler = lambda request: answering(request, text='{"team": "web"}')
    for name in "models.py:Ticket", "models:Ticket":
        assert trimtab("map", "in.csv", "{v}", "--schema", name).out == "v,team,urgent,error\na,WEB,false,\n"
    assert len(server.requests) == 1
    assert trimtab("ask", "Hi", "--schema", "models.py:Ticket").json() == {"team": "WEB", "urgent": False}
    assert "no class 'Tiket'" in trimtab("ask", "Hi", "--schema", "models.py:Tiket", code=2).err
    trimtab("map", "in.csv", "{v}", "--schema", "models.py:Ticket", "-o", "models.py", code=2)


def test_a_trial_keeps_the_index_of_a_pandas_table():
    import pandas

    pandas.DataFrame({"text": list("abcdefg")})[2::2].to_parquet("in.parquet")
    trimtab("map", "in.parquet", "{text}", "-n", 2, "-o", "out.parquet")
    assert pandas.read_parquet("out.parquet")["answer"].to_dict() == {2: "re: c", 4: "re: e"}
