"""Writing rows with their answers, as CSV that is safe to open in a spreadsheet, or as JSON."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from trimtab.cli import output
from trimtab.cli.tables import Cell, Format, Table, text_of
from trimtab.cli.template import folded

# Some spreadsheets skip blanks before the sign, and some take its full-width form.
_FORMULA = re.compile("[\\s\x00-\x1f\u200b\ufeff]*[-+=@－＋＝＠]")
_NUMBER = re.compile(
    r"""(?x) [ ]* [-+] [$€£¥]? (?: [0-9]+ (?: [.,][0-9]+ | ['\u0020\u00a0\u202f][0-9]{3} )* \.? | [.,][0-9]+ )
    (?: [eE][-+]?[0-9]+ )? (?: [\u0020\u00a0]? [%$€£¥] )? [ ]* | -"""
)


def inert(text: str) -> str:
    """A leading apostrophe is how spreadsheets mark text. A signed number is no formula, and stays one."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with a number added to any that is taken, so that no column hides another."""
    seen, result = set(map(folded, taken)), []
    for name in names:
        free, number = name, 1
        while folded(free) in seen:
            number += 1
            free = f"{name}_{number}"
        seen.add(folded(free))
        result.append(free)
    return result


def render(
    table: Table, added: Sequence[str], answers: Iterable[Sequence[Cell]], to: Format
) -> Iterator[str]:
    """The table's rows, each followed by its `answers` under the `added` columns."""
    pairs = zip(table.rows, answers, strict=True)
    if to in ("csv", "tsv"):
        delimiter = "\t" if to == "tsv" else "," if table.delimiter == "\t" else table.delimiter
        yield _csv_line([*table.columns, *added], delimiter) + table.newline
        for row, cells in pairs:
            yield _csv_line([*row.cells, *cells], delimiter) + table.newline
        return
    keys = table.columns
    if len(set(keys)) < len(keys):
        keys = distinct(keys, added)
    lines = (
        output.json_text(
            {key: cell for key, cell in zip(keys, row.cells, strict=True) if cell is not None}
            | dict(zip(added, cells, strict=True)),
            indent=0,
        )
        for row, cells in pairs
    )
    if to == "jsonl":
        yield from (f"{line}\n" for line in lines)
    else:
        yield "[\n" + ",\n".join(lines) + "\n]\n"


def _csv_line(cells: Iterable[Cell], delimiter: str) -> str:
    line = io.StringIO()
    # Only with both characters in the line's ending does `csv` quote a cell that holds either.
    csv.writer(line, delimiter=delimiter, lineterminator="\r\n").writerow([inert(text_of(c)) for c in cells])
    return line.getvalue()[:-2]
