"""A table with its answers: which module serves each format, and which file the rows may go to."""

from __future__ import annotations

import importlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from tempfile import SpooledTemporaryFile
from typing import Any, cast

import msgspec
from msgspec import Raw, Struct

from trimtab.cli import files, output, sheets, tables
from trimtab.cli.answers import MapJob
from trimtab.cli.errors import message
from trimtab.cli.tables import Cell, Format, Table
from trimtab.core.errors import ConfigurationError, MissingExtraError
from trimtab.runs.map.results import STATS, answer_fields, answer_or_error, answer_values, stats
from trimtab.runs.run import Run

BINARY = ("xlsx", "parquet")
_OUR_ERROR = re.compile("[a-z_]+: ")
_FAILURES_SHOWN = 5
_RESULTS_KEPT = 2000
_SPOOL_BYTES = 16 << 20


def _library(format: Format) -> Any:
    """The module that reads and writes this one of `BINARY`."""
    try:
        return importlib.import_module(f"trimtab.cli.{format}")
    except ImportError as error:
        raise MissingExtraError.of("data", f"A .{format} file") from error


def load(
    data: bytes, path: str, fields: Sequence[str], encoding: str = "UTF-8", sheet: str | None = None
) -> Table:
    """The table in a file of any format. `fields` are the columns that are wanted."""
    source = files.label(path)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ConfigurationError(
            f"{source} is an old or locked workbook. Save it as .xlsx, with no password."
        )
    if data.startswith(b"PK\x03\x04"):
        return cast(Table, _library("xlsx").read(data, source, fields, sheet))
    if sheet is not None:
        raise ConfigurationError(f"--sheet is for a workbook, and {source} is none.")
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or tables.format_of(path) == "parquet"):
        return cast(Table, _library("parquet").read(data, source))
    return tables.read_table(data, path, fields, encoding)


def check_fits(table: Table, to: Format) -> None:
    """Refuse a table that could not be written so, before any work that costs money."""
    if to == "xlsx":
        _library(to).check_fits(table)
    elif to == "parquet":
        _library(to)


def answers_in(path: str, to: Format, table: Table, error: str = "error") -> float:
    """How many answers writing over this file would lose. Infinite if it is not this command's output."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        return 0
    try:
        (error,) = sheets.distinct([error], table.columns)
        found = load(files.read_bytes(path), f"{path}.{to}", [error])
        at = found.columns.index(error)
    except (ConfigurationError, OSError, ValueError):
        return math.inf
    # Any table may have a column of that name. Ours also has the input's columns, and our words in it.
    first = zip(table.columns, next(iter(table.rows())).cells, strict=True)
    if not {name for name, cell in first if cell is not None} <= set(found.columns):
        return math.inf
    errors = (tables.text_of(row.cells[at]) for row in found.rows())
    return sum(0 if _OUR_ERROR.match(text) else math.inf if text else 1 for text in errors)


class _Result(Struct, array_like=True):
    answer: Any
    error: str | None
    run_id: str | None = None
    stats: Sequence[Any] = (None,) * len(STATS)


_SKIPPED = _Result(None, "skipped: the template's columns are empty")
_NOT_REACHED = _Result(None, "stopped: the command ended before this row was answered")


class AnsweredRows:
    """A table's rows with their answers.

    The columns, and the file to write, are known only once every answer has been seen. So the answers are
    read from the store once, into a temporary file, and are written out from there.
    """

    def __init__(self, table: Table, job: MapJob, to: Format, with_stats: bool) -> None:
        self._table, self._job, self._to, self._with_stats = table, job, to, with_stats
        self._spool = SpooledTemporaryFile(_SPOOL_BYTES)
        self.count = self.missing = self.failed = 0
        self._failures: dict[int, _Result] = {}
        """The first few, by their place among the rows."""
        for at, result in enumerate(self._read()):
            self._spool.write(msgspec.json.encode(result) + b"\n")
            self.count += result.error is None
            self.missing += result.error is not None and result is not _SKIPPED
            if result.error is not None and result.run_id:
                self.failed += 1
                if self.failed <= _FAILURES_SHOWN:
                    self._failures[at] = result
        answers = (each.answer for each in self._results() if each.error is None)
        self._fields = answer_fields(job.schema, answers)
        self._names = [*(self._fields or ["answer"]), "error", *(STATS if with_stats else ())]
        self._added = sheets.distinct(self._names, table.columns)

    def _read(self) -> Iterator[_Result]:
        job, known = self._job, dict[str, _Result]()
        for at in range(0, len(job.keys), job.read_together):
            keys = job.keys[at : at + job.read_together]
            if len(known) > _RESULTS_KEPT:
                known.clear()
            for key, run in job.runs({key for key in keys if key and key not in known}).items():
                known[key] = self._result_of(run)
            yield from (known.get(key, _NOT_REACHED) if key else _SKIPPED for key in keys)

    def _result_of(self, run: Run[Any]) -> _Result:
        answer, error = answer_or_error(run)
        why = error and output.one_line(message(error))
        return _Result(answer, why, run.id, stats(run) if self._with_stats else ())

    def _results(self) -> Iterator[_Result]:
        self._spool.seek(0)
        return map(msgspec.json.Decoder(_Result).decode, self._spool)

    def show_failures(self) -> None:
        place = {"json": "Item", "xlsx": "Row", "parquet": "Row"}.get(self._table.format, "Line")
        for at, row in enumerate(self._table.head(max(self._failures, default=-1) + 1).rows()):
            if failed := self._failures.get(at):
                why = output.one_line(failed.error or "", 300)
                output.note(f"{place} {row.line}: {why} (run {failed.run_id})", fg="red")

    def _cells(self) -> Iterator[list[Cell]]:
        seen = set()
        for key, result in zip(self._job.keys, self._results(), strict=True):
            values = [*answer_values(result.answer, self._fields), result.error]
            if self._with_stats:
                # Rows with one prompt share one run. It counts once, so that the columns add up.
                values += [result.stats[0], 0, 0, 0.0, 0.0] if result.run_id and key in seen else result.stats
                seen.add(key)
            yield [
                each if each is None or isinstance(each, str) else Raw(msgspec.json.encode(each))
                for each in values
            ]

    def write_part(self, path: str, source: str) -> None:
        """Write rows that lack some answers: to `path` if that loses nothing, and otherwise beside it."""
        error = self._added[len(self._fields) or 1]

        def has_room(name: str) -> bool:
            is_input = files.same_file(source, name)
            return not is_input and answers_in(name, self._to, self._table, error) <= self.count

        if has_room(path):
            self.write(path)
        elif self.count:
            stem, extension = os.path.splitext(path)
            numbers = itertools.chain([""], itertools.count(2))
            beside = next(filter(has_room, (f"{stem}.partial{number}{extension}" for number in numbers)))
            self.write(beside, private=True)
            output.note(f"{path} is unchanged, since some rows have no answer. The rows are in {beside}.")
        else:
            output.note(f"{path} is unchanged, since no row has an answer.")

    def write(self, path: str | None, in_place: bool = False, private: bool = False) -> None:
        table, to, is_sheet = self._table, self._to, self._to in ("csv", "tsv")
        pieces = sheets.render(table, self._added, self._cells(), to, in_place)
        if path is None:
            for piece in pieces:
                output.write(piece)
        else:
            with files.replacing(path, private=private) as file:
                if to in BINARY:
                    _library(to).write(file, table, self._added, self._cells())
                else:
                    file.write(b"\xef\xbb\xbf" if table.bom and is_sheet else b"")
                    file.writelines(piece.encode() for piece in pieces)
        for name, free in zip(self._names, self._added, strict=True):
            if name != free:
                output.warn(f"There is already a column {name!r}, so the new one is {free!r}.")
        if is_sheet and not in_place and (guarded := sheets.guarded(table)):
            cells = output.count(guarded, "cell")
            output.warn(f"Put a ' before {cells} of yours that a spreadsheet could run as code.")
