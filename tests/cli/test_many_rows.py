"""Answers are read back in lots. Each must still reach its own row."""

import csv
import json
from pathlib import Path

import openpyxl

from tests.support.command import answering, last_text, trimtab


def test_rows_keep_their_answers_across_lots_with_repeats_gaps_and_failures(server):
    texts = ["" if n % 17 == 0 else f"r{n % 130}" for n in range(300)]
    Path("in.csv").write_text("n,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts)))
    echo, refusal = server.handler, (400, {}, b'{"error": {"message": "Bad row"}}')
    server.handler = lambda request: refusal if last_text(request) == "r120" else echo(request)
    done = trimtab("map", "in.csv", "{text}", "--stats", code=1)
    rows = list(csv.DictReader(done.out.splitlines()))
    assert [row["answer"] for row in rows] == ["" if t in ("", "r120") else f"re: {t}" for t in texts]
    assert sum(row["input_tokens"] not in ("", "0") for row in rows) == len(set(texts) - {"", "r120"})
    assert [line.partition(":")[0] for line in done.err.splitlines() if "Bad row" in line] == [
        "Line 122",
        "Line 252",
    ]


def test_a_field_that_only_the_last_answer_has_gets_a_column(server):
    Path("in.csv").write_text("text\n" + "".join(f"r{n}\n" for n in range(60)))
    late = {"a": 1, "b": "two\nlines"}
    server.handler = lambda r: answering(r, text=json.dumps(late if last_text(r) == "r59" else {"a": 0}))
    schema = json.dumps({"type": "object", "properties": {"a": {}}, "additionalProperties": True})
    rows = trimtab("map", "in.csv", "{text}", "--schema", schema, "--json").json()
    assert (rows[0]["b"], rows[-1]) == (None, {"text": "r59", **late, "error": None})


def test_text_that_looks_like_a_workbooks_error_stays_text():
    Path("in.csv").write_text("text\n#N/A\n")
    trimtab("map", "in.csv", "{text}", "-o", "out.xlsx")
    cell = openpyxl.load_workbook("out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("#N/A", "s")
