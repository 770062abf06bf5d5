"""Reading the rows of a CSV or JSON Lines file, as spreadsheets and people save them."""

from __future__ import annotations

import codecs
import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from trimtab.cli import files, output
from trimtab.cli.template import folded
from trimtab.core.errors import ConfigurationError

Format = Literal["csv", "tsv", "jsonl", "json"]
Cell = str | Raw | None
"""Text, JSON exactly as it was written, or nothing."""

_EXTENSIONS: dict[str, Format] = {
    "csv": "csv",
    "tsv": "tsv",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
MAX_CELLS = 200_000_000


class Row(Struct):
    line: int
    cells: list[Cell]


class Table(Struct):
    format: Format
    columns: list[str]
    rows: list[Row]
    delimiter: str = ","
    newline: str = "\n"
    bom: bool = False
    left_out: list[int] = []
    """The lines that hold something but are not rows: titles, and repeats of the header."""


def format_of(path: str) -> Format | None:
    return _EXTENSIONS.get(path.rpartition(".")[2].lower())


def text_of(cell: Cell) -> str:
    if not isinstance(cell, Raw):
        return cell or ""
    text = msgspec.json.format(bytes(cell), indent=0).decode()
    return msgspec.json.decode(text, type=str) if text.startswith('"') else "" if text == "null" else text


def read_table(data: bytes, path: str, fields: Sequence[str], encoding: str = "UTF-8") -> Table:
    """`fields` are the columns that are wanted. They tell the header from a title, and the delimiter too."""
    source = files.label(path)
    if data.startswith(_WORKBOOKS):
        raise ConfigurationError(f"{source} is a workbook or an archive. Save the sheet as CSV UTF-8.")
    advice = "Save it as CSV UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
    text = files.decode(data, path, advice, encoding)
    if not text.strip():
        raise ConfigurationError(f"{source} is empty.")
    named = format_of(path)
    if named in ("json", "jsonl") or (named is None and text.lstrip().startswith(("{", "["))):
        return _read_json(text, source)
    table = _read_csv(text, source, fields)
    # Output is always UTF-8. Where that is a change, Excel needs the mark to notice it.
    table.bom = data.startswith(codecs.BOM_UTF8) or codecs.lookup(encoding).name != "utf-8"
    return table


def _read_json(text: str, source: str) -> Table:
    is_array = text.lstrip().startswith("[")
    records: list[tuple[int, dict[str, Raw]]] = []
    place = source
    try:
        if is_array:
            records = list(enumerate(msgspec.json.decode(text, type=list[dict[str, Raw]]), 1))
        else:
            for number, line in enumerate(io.StringIO(text, newline=None), 1):
                place = f"Line {number} of {source}"
                if line := line.strip().removeprefix("\ufeff"):
                    records.append((number, msgspec.json.decode(line, type=dict[str, Raw])))
        for number, record in records:
            place = f"{'Item' if is_array else 'Line'} {number} of {source}"
            for value in record.values():
                text_of(value)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(
            f"{place} cannot be read: {error}. Give one whole JSON object on each line, or one array "
            "of them. JSON has no NaN, Infinity or comments."
        ) from None
    columns = list(dict.fromkeys(name for _, record in records for name in record))
    _check_size(len(records), len(columns), source)
    rows = [Row(number, [record.get(name) for name in columns]) for number, record in records]
    return Table("json" if is_array else "jsonl", columns, rows)


def _check_size(rows: int, columns: int, source: str) -> None:
    """Short rows are padded, so a small file can make a vast table."""
    if rows * columns > MAX_CELLS:
        raise ConfigurationError(
            f"{source} has {rows:,} rows and {columns:,} columns, which is over {MAX_CELLS:,} cells. "
            "Split it, or leave columns out."
        )


class _Header(Struct):
    line: int
    cells: list[str]
    delimiter: str
    has_fields: bool

    @property
    def width(self) -> int:
        return _filled(self.cells)


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _records(
    text: str, delimiter: str, *, strict: bool = False, spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, strict=strict, skipinitialspace=spaced
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the row at line {line} has a quote that is not closed, or text after its closing quote "
            f"({error}). Put the whole cell in quotes, and write each quote inside it twice"
        ) from None


def _find_header(text: str, delimiter: str, wanted: set[str]) -> _Header:
    """The first row that has the wanted columns, with only titles above it. Failing that, the likeliest."""
    head = islice(_records(text, delimiter, spaced=True), _HEADER_WITHIN)
    rows = [
        _Header(line, cells, delimiter, wanted <= {folded(cell[:500]) for cell in cells})
        for line, cells in head
    ]
    found: _Header | None = None
    widest, after_gap = 0, False
    for row in rows:
        # A cell can equal a column's name, so a header must stand out from what is above it.
        if row.has_fields and (row.width > widest or (after_gap and found is None)):
            if found is None or found.width == 1:  # A title, too, can be a column's name.
                found = row
        widest, after_gap = max(widest, row.width), not row.width
    return found or max(rows, key=lambda row: min(row.width, 2))


def _read_csv(text: str, source: str, fields: Sequence[str]) -> Table:
    csv.field_size_limit(files.MAX_BYTES)
    wanted = set(map(folded, fields))
    headers = [_find_header(text, delimiter, wanted) for delimiter in _DELIMITERS]
    best = max((header.has_fields, header.width) for header in headers)
    problem = None
    # Only a file of one column leaves a choice: its delimiter is then one that splits no row.
    for header in headers:
        if (header.has_fields, header.width) == best:
            try:
                return _rows_under(header, text)
            except ValueError as error:
                problem = problem or error
    raise ConfigurationError(f"In {source}, {problem}.")


def _rows_under(header: _Header, text: str) -> Table:
    plain = next(cells for line, cells in _records(text, header.delimiter) if line >= header.line)
    spaced = len(plain) > 1 and all(cell.startswith(" ") for cell in plain[1:])
    columns = [cell.strip() for cell in header.cells]
    table = Table("tsv" if header.delimiter == "\t" else "csv", columns, [], header.delimiter)
    table.newline = "\r\n" if text.partition("\n")[0].endswith("\r") else "\n"
    if not header.has_fields:
        return table  # The template will say which column it misses.
    records = list(_records(text, header.delimiter, strict=True, spaced=spaced))
    _check_size(len(records), len(columns), "The file")
    for line, cells in records:
        if line == header.line or not _filled(cells):
            continue
        if line < header.line or (header.width > 1 and [c.strip(" \ufeff") for c in cells] == columns):
            table.left_out.append(line)
        elif _filled(cells[len(columns) :]):
            raise ValueError(
                f"the row at line {line} has {len(cells)} cells, and the header at line {header.line} has "
                f"{output.count(len(columns), 'column')}. Put quotes around a cell that holds "
                f"{header.delimiter!r}, or name every column"
            )
        else:
            table.rows.append(Row(line, [*cells[: len(columns)], *[""] * (len(columns) - len(cells))]))
    # Spreadsheets save the empty columns that someone once touched.
    used = [at for at, name in enumerate(columns) if name or any(row.cells[at] for row in table.rows)]
    table.columns = [columns[at] for at in used]
    for row in table.rows:
        row.cells = [row.cells[at] for at in used]
    return table
