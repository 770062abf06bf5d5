"""Parquet files. From one to another, the user's columns keep their types."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, BinaryIO

import msgspec
import pyarrow
import pyarrow.parquet
from msgspec import Raw
from pyarrow import types

from trimtab.cli import sheets, tables
from trimtab.cli.tables import Cell, Row, Table, text_of
from trimtab.core.errors import ConfigurationError

_BATCH = 10_000
_encode = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode


def read(data: bytes, source: str) -> Table:
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        tables.check_size(file.metadata.num_rows, file.metadata.num_columns, source)
        typed = file.read()
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigurationError(f"{source} cannot be read as Parquet: {error}") from None

    def rows() -> Iterator[Row]:
        batches = (zip(*map(_cells, batch.columns), strict=True) for batch in typed.to_batches(_BATCH))
        return (Row(line, list(cells)) for line, cells in enumerate(chain.from_iterable(batches), 1))

    return Table("parquet", typed.column_names, rows, typed.num_rows, typed=typed)


def _cells(column: Any) -> list[Cell]:
    kind = column.type
    if types.is_float32(kind):  # Widened as it is, 0.1 would read 0.10000000149.
        column = column.cast("string").cast("float64")
    elif types.is_duration(kind):
        column = column.cast(pyarrow.duration("us"), safe=False)  # Python's own has no nanoseconds.
    elif (
        types.is_binary(kind)
        or types.is_large_binary(kind)
        or types.is_timestamp(kind)
        or types.is_time(kind)
    ):
        # Some programs store text as bytes. Other bytes become base64.
        with suppress(pyarrow.ArrowException):
            column = column.cast("string")
    try:
        return [_cell(each) for each in column.to_pylist()]
    except (ValueError, OverflowError) as error:
        raise ConfigurationError(f"A Parquet column of {kind} cannot be read as text: {error}") from None


def _cell(value: object) -> Cell:
    if value is None or isinstance(value, str):
        return value
    # Unlike msgspec, `json` can write Infinity.
    return Raw(json.dumps(value).encode() if isinstance(value, float) else _encode(value))


def write(file: BinaryIO, table: Table, added: Sequence[str], answers: Iterable[Sequence[Cell]]) -> None:
    names, rows = list(added), iter(answers)
    if table.typed is None:
        names = [*sheets.unique_columns(table, added), *added]
        rows = ([*row.cells, *cells] for row, cells in zip(table.rows(), answers, strict=True))
    # Columns are gathered as text, which is compact, and get their types once all their values are known.
    chunks: list[list[Any]] = [[] for _ in names]
    has_text = [False] * len(names)
    while batch := list(islice(rows, _BATCH)):
        for at, cells in enumerate(zip(*batch, strict=True)):
            has_text[at] |= any(map(tables.is_text, cells))
            texts = [text_of(cell) or ("" if tables.is_text(cell) else None) for cell in cells]
            chunks[at].append(pyarrow.array(texts, "string"))
    columns = [pyarrow.chunked_array(each) for each in chunks]
    columns = [column if text else _typed(column) for column, text in zip(columns, has_text, strict=True)]
    if table.typed is None:
        whole = pyarrow.table(columns, names)
    else:
        whole = _head(table.typed, table.size)
        for name, column in zip(names, columns, strict=True):
            whole = whole.append_column(name, column)
    pyarrow.parquet.write_table(whole, file)


def _head(typed: Any, size: int) -> Any:
    """The first rows. pandas stores an even index as a range, and renumbers the rows if that is too long."""
    if size < typed.num_rows and (about := typed.schema.pandas_metadata):
        for index in about.get("index_columns", ()):
            if isinstance(index, dict):
                index["stop"] = index["start"] + size * index["step"]
        typed = typed.replace_schema_metadata(typed.schema.metadata | {b"pandas": json.dumps(about)})
    return typed.slice(0, size)


def _typed(texts: Any) -> Any:
    """JSON values as numbers, truth values or lists. Objects, and values of mixed kinds, stay JSON text."""
    values = [text and json.loads(text) for text in texts.to_pylist()]
    items = chain.from_iterable(value if type(value) is list else [value] for value in values)
    kinds = {type(each) for each in items if each is not None}
    if texts.null_count < len(texts) and (kinds <= {int, float} or kinds in ({bool}, {str})):
        with suppress(pyarrow.ArrowException, OverflowError):
            return pyarrow.array(values)
    return texts
