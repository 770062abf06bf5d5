"""Excel workbooks. Cells are read as text, and no cell that is written is a formula."""

from __future__ import annotations

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.read_only import ReadOnlyCell

from trimtab.cli import files, tables
from trimtab.cli.tables import Cell, Table, text_of
from trimtab.core.errors import ConfigurationError

_MOST_ROWS, _MOST_COLUMNS, _LONGEST_CELL = 1_048_576, 16_384, 32_767
# A workbook writes a character that XML cannot hold as _x000D_, and so must escape text that looks like that.
_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f]|005[Ff]|FFF[EF])_")
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_NUMBER = re.compile(r"-?[0-9.]+([eE][-+]?[0-9]{1,2})?")
Grid = list[tuple[int, list[str]]]


class _Shown(str):
    """The text of a number, date or truth value, which goes into another workbook as what it was."""

    __slots__ = ("value", "format")
    value: Any
    format: str  # type: ignore[assignment]


def read(data: bytes, source: str, fields: Sequence[str], sheet: str | None) -> Table:
    """The named sheet, or else the one visible sheet that has the wanted columns."""
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and such, which are not read.
            return _read(data, source, fields, sheet)
    except ConfigurationError:
        raise
    except Exception as error:  # A damaged file can fail in any layer: zip, XML or the library's own.
        raise ConfigurationError(
            f"{source} cannot be read as a workbook: {error}. Save it as .xlsx or as CSV UTF-8."
        ) from None


def _read(data: bytes, source: str, fields: Sequence[str], sheet: str | None) -> Table:
    if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > 2 * files.MAX_BYTES:
        raise ConfigurationError(f"{source} unpacks to over 1 GB. Save the sheet as CSV UTF-8.")
    pages = _pages(data, values=True)
    names = ", ".join(map(repr, pages))
    headers = {}
    for name, page in pages.items():
        if name == sheet or (sheet is None and page.sheet_state == "visible"):
            top = _grid(page.iter_rows(max_row=tables.HEADER_WITHIN), set())
            if any(cells for _, cells in top):
                headers[name] = tables.find_header(((line, cells, cells) for line, cells in top), fields)
    if not headers:
        what = "is empty" if sheet is None else f"has no rows in a sheet {sheet!r}. Its sheets are {names}"
        raise ConfigurationError(f"{source} {what}.")
    fitting = [name for name, header in headers.items() if header.has_fields] or [*headers][:1]
    if fitting[1:]:
        raise ConfigurationError(
            f"The sheets {' and '.join(map(repr, fitting))} of {source} have the template's columns. "
            "Choose one with --sheet."
        )
    name, header = fitting[0], headers[fitting[0]]
    blanks: set[tuple[int, int]] = set()
    grid = _grid(pages[name].iter_rows(), blanks)
    for row in _pages(data, values=False)[name].iter_rows() if blanks else ():
        for cell in row:
            if cell.data_type == "f" and (cell.row, cell.column) in blanks:
                raise ConfigurationError(
                    f"Cell {cell.coordinate} of {source} is a formula that was never calculated. "
                    "Open the workbook in a spreadsheet program, and save it."
                )
    width = max(len(cells) for _, cells in grid)
    tables.check_size(len(grid), width, source)
    for _, cells in grid:
        cells += [""] * (width - len(cells)) if cells else []
    table = tables.rows_under(header, dict(grid)[header.line], lambda: grid, fields, source)
    table.format, table.bom = "xlsx", True  # Excel needs the mark to read a CSV file as UTF-8.
    table.columns = list(map(str, table.columns))
    return table


def _pages(data: bytes, values: bool) -> dict[str, Any]:
    book: Any = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=values, keep_links=False)
    for page in book.worksheets:
        page.reset_dimensions()  # Some programs state a size that is too small.
    return {page.title: page for page in book.worksheets}


def _grid(rows: Iterable[Sequence[Any]], blanks: set[tuple[int, int]]) -> Grid:
    """`blanks` gets the places of cells that are stored with no value, as uncalculated formulas are."""
    grid = []
    for line, row in enumerate(rows, 1):
        cells = [_text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        stored = (cell for cell in row if isinstance(cell, ReadOnlyCell))
        blanks.update((line, cell.column) for cell in stored if cell.value is None and cell.data_type == "n")
        grid.append((line, cells))
    return grid


def _text(cell: Any) -> str:
    """Dates are ISO, and numbers keep their digits. Of a format, only what changes the meaning applies."""
    value = cell.value
    if value is None or isinstance(value, str):
        return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), value or "")
    form = re.sub(r'"[^"]*"|\\.', "", cell.number_format)
    if isinstance(value, bool):
        text = str(value).upper()
    elif isinstance(value, int | float):
        # Spreadsheets show 15 digits, past which a sum such as 0.1 + 0.2 has only noise.
        number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
        text = f"{(number * 100).normalize():f}%" if "%" in form else f"{number:f}"
        text = text.zfill(len(form)) if set(form) == {"0"} and text.isdigit() else text
    elif isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in form.lower():
        text = value.date().isoformat()
    else:
        text = str(value)
    shown = _Shown(text)
    shown.value, shown.format = value, cell.number_format
    return shown


def check_fits(table: Table) -> None:
    if table.size >= _MOST_ROWS or len(table.columns) >= _MOST_COLUMNS:
        raise ConfigurationError("A sheet cannot hold this many rows or columns. Write .csv or .parquet.")
    for row in table.rows():
        for cell in row.cells:
            _storable(text_of(cell), row.line)


def _storable(text: str, line: int) -> str:
    text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    if len(text.encode("utf-16-le")) > 2 * _LONGEST_CELL:
        raise ConfigurationError(
            f"The row at line {line} has a cell of over {_LONGEST_CELL:,} characters, which a workbook "
            "cannot hold. Write .csv or .parquet: no row that has an answer is asked again."
        )
    return text


def write(file: BinaryIO, table: Table, added: Sequence[str], answers: Iterable[Sequence[Cell]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    page = book.create_sheet("answers")

    def made(cell: Cell, line: int) -> Any:
        if isinstance(cell, _Shown):
            if cell.format == "General" and isinstance(cell.value, int | float):
                return cell.value  # The library is far quicker with a plain value than with a cell.
            kept = WriteOnlyCell(page, cell.value)
            kept.number_format = cell.format
            return kept
        text = text_of(cell)
        if not tables.is_text(cell):
            if text in ("true", "false"):
                return text == "true"
            # A number that a spreadsheet would round stays text.
            if _NUMBER.fullmatch(text) and len(Decimal(text).as_tuple().digits) <= 15:
                return float(text)
        if not (text := _storable(text, line)).startswith(("=", "#")):
            return text or None
        written = WriteOnlyCell(page, text)
        written.data_type = "s"  # Left to itself, the library makes a formula of =A1, and an error of #N/A.
        return written

    rows = ((row.line, [*row.cells, *cells]) for row, cells in zip(table.rows(), answers, strict=True))
    try:
        page.append([made(name, 1) for name in (*table.columns, *added)])
        for line, cells in rows:
            page.append([made(cell, line) for cell in cells])
    except BaseException:
        page.close()
        raise
    book.save(file)
