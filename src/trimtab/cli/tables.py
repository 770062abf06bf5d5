"""Reading the rows of a file, as spreadsheets and people save them.

A CSV file is kept as its bytes and parsed again for each pass, since its cells would take ten times the room.
"""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Literal, get_args

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from trimtab.cli import files, output
from trimtab.cli.template import folded
from trimtab.core.errors import ConfigurationError

Format = Literal["csv", "tsv", "jsonl", "json", "xlsx", "parquet"]
Cell = str | Raw | None
"""Text, JSON exactly as it was written, or nothing."""
Records = Callable[[], Iterable[tuple[int, list[str]]]]
"""Gives the lines of a grid with their numbers, from the start each time."""

_EXTENSIONS: dict[str, Format] = {name: name for name in get_args(Format)} | {"ndjson": "jsonl"}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # No character at all, so it splits no row.
_DECLARED = re.compile(r'(?i)"?sep=([^"\r\n])"?[,;\t ]*(?=[\r\n])')
_LABEL_OR_YEAR = re.compile(r":|^#\s*\w|\b(?:19|20)\d\d\b")
HEADER_WITHIN = 50
MAX_CELLS = 200_000_000


class Row(Struct):
    line: int
    cells: list[Cell]


class Table(Struct):
    format: Format
    columns: list[str]
    rows: Callable[[], Iterable[Row]] = tuple
    size: int = 0
    """How many rows there are."""
    delimiter: str = ","
    newline: str = "\n"
    bom: bool = False
    left_out: list[int] = []
    """The lines that hold something but are not rows: titles, a code fence, and repeats of the header."""
    joined: list[int] = []
    """The lines at which a quoted cell begins that holds what look like further rows."""
    header: list[str] = []
    """The columns' names as they were written, padding and all."""
    declares_delimiter: bool = False
    """True if the first line is Excel's `sep=`."""
    typed: Any = None
    """Of a Parquet file: the columns with their own types, to be written back as they are."""

    def head(self, size: int) -> Table:
        return replace(self, rows=lambda: islice(self.rows(), size), size=min(size, self.size))


def format_of(path: str) -> Format | None:
    return _EXTENSIONS.get(path.rpartition(".")[2].lower())


def is_text(cell: Cell) -> bool:
    """True for text and for a JSON string. A number that is written in quotes must not become a number."""
    return bytes(cell).startswith(b'"') if isinstance(cell, Raw) else cell is not None


def text_of(cell: Cell) -> str:
    """A cell as a prompt or a CSV file shows it. Null and NaN, which stand for no value, are empty."""
    if not isinstance(cell, Raw):
        return cell or ""
    data = bytes(cell)
    if data.startswith(b'"'):
        return msgspec.json.decode(data, type=str)
    with suppress(msgspec.DecodeError):  # It holds NaN or Infinity, and is on one line already.
        data = msgspec.json.format(data, indent=0)
    return "" if data in (b"null", b"NaN") else data.decode()


def line_list(numbers: Sequence[int]) -> str:
    listed = ", ".join(str(number) for number in numbers[:10]) + (" and more" if numbers[10:] else "")
    return f"line{'s' if numbers[1:] else ''} {listed}"


def show_doubts(table: Table) -> None:
    """Warn of lines that may have been meant as rows."""
    if table.left_out:
        output.warn(f"Left out {line_list(table.left_out)}: a title, a fence, or the header again.")
    if table.joined:
        output.warn(f"A quote at {line_list(table.joined)} makes several lines one cell.")


def read_table(data: bytes, path: str, fields: Sequence[str], encoding: str = "UTF-8") -> Table:
    """CSV or JSON. `fields` are the wanted columns, by which the header and the delimiter are found."""
    source = files.label(path)
    advice = "Save it as CSV UTF-8, or name its encoding, as in --encoding cp1252."
    text, fence = files.as_utf8(data, path, advice, encoding), []
    if next(_lines(text), "").startswith("```") and text.rstrip().endswith(b"\n```"):  # Copied from a chat.
        fence = [1, text.rstrip().count(b"\n") + 1]
        text = text[len(text.partition(b"\n")[0].rstrip()) :].rstrip().removesuffix(b"```")
    first = next((line.lstrip() for line in _lines(text) if line.strip()), None)
    if first is None:
        raise ConfigurationError(f"{source} is empty.")
    named = format_of(path)
    if named in ("json", "jsonl") or (named is None and first.startswith(("{", "["))):
        table = _read_json(text.decode("utf-8-sig"), source, named)
    else:
        table = _read_csv(text, source, fields, named)
    table.left_out = sorted(table.left_out + fence)
    # Output is always UTF-8. Where that is a change, Excel needs the mark to notice it.
    table.bom = bool(files.declared_encoding(data)) or codecs.lookup(encoding).name != "utf-8"
    return table


def _lines(text: bytes, newline: str | None = "") -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8-sig", newline=newline)


def _parse(text: str, shape: Any) -> Any:
    """JSON with its numbers as written. Python writes NaN and Infinity, which only its own parser reads."""
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        value = json.loads(text, parse_int=Raw, parse_float=Raw, parse_constant=Raw)

    def record(each: object) -> dict[str, Raw]:
        if not isinstance(each, dict):
            raise ValueError("a row is not an object")
        return {name: Raw(msgspec.json.encode(cell)) for name, cell in each.items()}

    return [record(each) for each in value] if isinstance(value, list) else record(value)


def _is_whole_table(record: dict[str, Raw], named: Format | None) -> bool:
    """True if a file's only object holds the rows inside it, as most of pandas' layouts do."""
    openers = [bytes(value)[:1] for value in record.values()]
    one_list_in_a_line = named == "jsonl" and openers == [b"["]
    return bool(openers) and set(openers) <= {b"{", b"["} and not one_list_in_a_line


def _read_json(text: str, source: str, named: Format | None) -> Table:
    is_array = text.lstrip().startswith("[")
    records: list[tuple[int, dict[str, Raw]]] = []
    place = source
    try:
        if is_array:
            records = list(enumerate(_parse(text, list[dict[str, Raw]]), 1))
        else:
            with suppress(ValueError):  # One object may take many lines.
                records = [(1, _parse(text, dict[str, Raw]))]
            for number, line in enumerate(() if records else io.StringIO(text, newline=None), 1):
                place = f"Line {number} of {source}"
                if line := line.strip().removeprefix("\ufeff"):
                    records.append((number, _parse(line, dict[str, Raw])))
        for number, record in records:
            place = f"{'Item' if is_array else 'Line'} {number} of {source}"
            for value in record.values():
                text_of(value)
    except (ValueError, RecursionError) as error:
        why = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ConfigurationError(
            f"{place} cannot be read: {error if is_array else why}. Give one whole JSON object on each "
            "line, or one array of them, with no comments or trailing commas."
        ) from None
    if not is_array and len(records) == 1 and _is_whole_table(records[0][1], named):
        raise ConfigurationError(
            f"{source} is one object that holds columns or lists, and not an object for each row. From "
            'pandas, write it with to_json(orient="records"). If it is one row, put it between [ and ].'
        )
    columns = list(dict.fromkeys(name for _, record in records for name in record))
    check_size(len(records), len(columns), source)
    rows = [Row(number, [record.get(name) for name in columns]) for number, record in records]
    return Table("json" if is_array else "jsonl", columns, lambda: rows, len(rows))


def check_size(rows: int, columns: int, source: str) -> None:
    """Short rows are padded, so a small file can make a vast table."""
    if rows * columns > MAX_CELLS:
        raise ConfigurationError(
            f"{source} has {rows:,} rows and {columns:,} columns, which is over {MAX_CELLS:,} cells. "
            "Split it, or leave columns out."
        )


class Header(Struct):
    """A line that may be the header, as one delimiter splits it."""

    line: int
    cells: list[str]
    delimiter: str
    has_fields: bool
    """True if it has every wanted column."""

    @property
    def width(self) -> int:
        return _filled(self.cells)

    @property
    def reach(self) -> int:
        """The number of the last column that holds anything."""
        return max((at for at, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _records(
    text: bytes, delimiter: str, *, strict: bool = False, spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts."""
    reader = csv.reader(_lines(text), delimiter=delimiter, strict=strict, skipinitialspace=spaced)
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


def _header_in(text: bytes, delimiter: str, fields: Sequence[str]) -> Header:
    readings = zip(_records(text, delimiter), _records(text, delimiter, spaced=True), strict=False)
    return find_header(((line, cells, names) for (line, cells), (_, names) in readings), fields, delimiter)


def find_header(
    records: Iterable[tuple[int, list[str], list[str]]], fields: Sequence[str], delimiter: str = ","
) -> Header:
    """The first row that has the wanted columns, with only titles above it. Failing that, the likeliest.

    A record is its line, its cells, and the names that those could stand for.
    """
    wanted = set(map(folded, fields))
    rows = [
        Header(line, cells, delimiter, wanted <= {folded(name[:500]) for name in names})
        for line, cells, names in islice(records, HEADER_WITHIN)
    ]
    found: Header | None = None
    for at, row in enumerate(rows):
        # A title, too, can be a column's name, so a lone cell gives way to a wider header.
        if (found is None or found.width == 1 < row.width) and row.has_fields and _heads(rows, at):
            found = row
    if found is None:
        found = max(rows, key=lambda row: min(row.reach, 2))
        found.has_fields = False
    return found


def _heads(rows: Sequence[Header], at: int) -> bool:
    """True if all that is above this row can be titles.

    If not, it may be data that equals a column's name.
    """
    header = rows[at]
    above, below = ([row for row in part if row.width] for part in (rows[:at], rows[at + 1 :]))
    if not above:
        return True
    if header.width > 1 and 2 * sum(len(row.cells) > 1 for row in below) < max(len(below), 1):
        return False  # The delimiter is only punctuation in this row.

    def reads_as_title(row: Header) -> bool:
        phrase = len(above) == row.width == 1 and " " in "".join(row.cells).strip()
        sentence = _is_spaced(row.cells[: row.reach]) and not _is_spaced(header.cells)
        return phrase or sentence or any(_LABEL_OR_YEAR.search(cell) for cell in row.cells)

    def is_as_wide(row: Header) -> bool:
        unnamed_index = not row.cells[0] and bool(header.cells[0])  # As pandas writes a header.
        return row.width + unnamed_index >= header.width and not row.cells[0].startswith("# ")

    as_wide = list(filter(is_as_wide, above))
    return not as_wide or (not rows[at - 1].width and all(map(reads_as_title, as_wide)))


def _is_spaced(cells: Sequence[str]) -> bool:
    """True if a space follows each delimiter."""
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _read_csv(text: bytes, source: str, fields: Sequence[str], named: Format | None) -> Table:
    csv.field_size_limit(files.MAX_BYTES)
    first = next(_lines(text))
    if declared := _DECLARED.match(first):
        text = text.removeprefix(codecs.BOM_UTF8)[len(declared[0].encode()) :]
    delimiters = declared[1] if declared else "\t" + _DELIMITERS if named == "tsv" else _DELIMITERS
    # In a file of one column, every delimiter is as good as another, and the first is taken.
    header = max(
        (_header_in(text, delimiter, fields) for delimiter in delimiters),
        key=lambda each: (each.has_fields, each.width, len(each.cells)),
    )
    try:
        names = _records(text, header.delimiter, spaced=_is_spaced(header.cells))
        written = next(cells for line, cells in names if line >= header.line)
        records, joined = _body(header, len(written), text) if header.has_fields else (tuple, [])
        table = rows_under(header, written, records, fields, source)
    except ValueError as error:
        raise ConfigurationError(f"In {source}, {error}.") from None
    table.format, table.delimiter = "tsv" if header.delimiter == "\t" else "csv", header.delimiter
    table.newline = "\r\n" if first.endswith("\r\n") else "\n"
    table.joined, table.declares_delimiter = joined, declared is not None
    return table


def _body(header: Header, width: int, text: bytes) -> tuple[Records, list[int]]:
    """Every record of the file, and the lines at which a stray quote may have joined several.

    TSV is written both with CSV's quoting and with none. Where only one reading fits, it is taken.
    """
    tabbed = header.delimiter == "\t"
    delimiter = header.delimiter if width > 1 else _NO_DELIMITER
    quoted = partial(_records, text, delimiter, strict=True, spaced=_is_spaced(header.cells))

    def unquoted() -> Iterator[tuple[int, list[str]]]:
        lines = enumerate(_lines(text, None), 1)
        return ((number, line.removesuffix("\n").split(delimiter)) for number, line in lines)

    def widths() -> set[int]:
        return {len(cells) for line, cells in unquoted() if line >= header.line and _filled(cells)}

    def holds_rows(cell: str) -> bool:
        lines = cell.replace("\r", "\n").split("\n")
        # A tab that only indents a line is no sign of a row.
        return len(lines) > 1 and (width == 1 or any(delimiter in line.lstrip() for line in lines))

    try:
        joined = [line for line, cells in quoted() if any(map(holds_rows, cells))]
    except ValueError:
        if tabbed and widths() == {width} and (header.line, header.cells) in unquoted():
            return unquoted, []
        raise
    if joined and tabbed and max(widths()) <= width:
        raise ValueError(
            f"the quote at line {joined[0]} could be text, or begin a cell of several lines. If it is text, "
            "put its cell in quotes and write that quote twice. If not, save the file as CSV"
        )
    return quoted, joined if joined and width > 1 and widths() == {width} else []


def rows_under(
    header: Header, written: list[str], records: Records, fields: Sequence[str], source: str
) -> Table:
    """The table that a grid of text holds. `written` are the header's cells, less any quoting."""
    columns, left_out, size = [cell.strip() for cell in written], [], 0
    if not header.has_fields:
        if set(map(folded, fields)) <= set(map(folded, columns)):
            raise ConfigurationError(
                f"In {source}, line {header.line} could be the header or a row. If it is the header, remove "
                "the lines above it. If not, check the template's columns against the first line."
            )
        return Table("csv", columns)  # The template will say which column it misses.
    # Spreadsheets save the empty columns that someone once touched.
    unused, can_repeat = {at for at, name in enumerate(columns) if not name}, header.width > 1
    for line, cells in records():
        if line == header.line or not any(map(str.strip, cells)):
            continue
        if line < header.line or (can_repeat and [c.strip(" \ufeff") for c in cells] == columns):
            left_out.append(line)
        elif _filled(cells[len(columns) :]):
            raise ValueError(
                f"the row at line {line} has {len(cells)} cells, and the header at line {header.line} has "
                f"{output.count(len(columns), 'column')}. Put quotes around a cell that holds "
                f"{header.delimiter!r}, or name every column"
            )
        else:
            size += 1
            unused -= {at for at, cell in enumerate(cells) if cell} if unused else unused
    check_size(size, len(columns), source)
    used, no_rows = [at for at in range(len(columns)) if at not in unused], {header.line, *left_out}

    def rows() -> Iterator[Row]:
        for line, cells in records():
            if line not in no_rows and any(map(str.strip, cells)):
                yield Row(line, [cells[at] if at < len(cells) else "" for at in used])

    names = [columns[at] for at in used]
    return Table("csv", names, rows, size, left_out=left_out, header=[written[at] for at in used])
