"""`trimtab embed`."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import click
import msgspec

from trimtab.cli import files, options, output, saving, tables
from trimtab.cli.errors import Exit
from trimtab.cli.template import Template
from trimtab.core.errors import ConfigurationError
from trimtab.core.model_errors import ContextOverflowError, ModelError
from trimtab.core.vectors import Embeddings

_Record = dict[str, Any]


@click.command(short_help="Turn lines of text, or the rows of a file, into vectors.")
@click.argument("file", type=click.Path(allow_dash=True), default="-")
@click.argument("template", required=False)
@click.option("-m", "--model", required=True, metavar="MODEL", help="An embedding model, as provider:model.")
@options.output(help="Where to write. Default: standard output.")
@options.number("--dimensions", help="Shorter vectors, if the model can.")
@options.encoding(help="Of FILE. Default: UTF-8.")
@options.sheet
@options.extra
@options.address
@options.retries
@options.quiet
def embed(file: str, template: str | None, model: str, path: str | None, **given: Any) -> Exit:
    """Embed each line of FILE, or with TEMPLATE each row of a table, and write JSON Lines.

    Each line of the output has the text or the row's columns, and `embedding`. FILE is standard input by
    default.

    \b
      echo 'A red bicycle' | trimtab embed -m openai:text-embedding-3-small
      trimtab embed products.csv '{name}: {description}' -m ollama:all-minilm -o vectors.jsonl
    """
    path = None if path == "-" else path
    if path is not None:
        if files.same_file(file, path):
            raise ConfigurationError(f"{path} is the input. Name another file.")
        if tables.format_of(path) not in (None, "jsonl") or path.lower().endswith(".npy"):
            raise ConfigurationError(f"Cannot write {path}, as the output is JSON Lines. Name a .jsonl file.")
        files.check_writable(path)
    client = options.client(given, options.providers_of([model]))
    rows = _lines(file, given["encoding"]) if template is None else _rows(file, template, given)
    if not (filled := [(line, text) for line, text, _ in rows if text]):
        raise ConfigurationError(f"{files.label(file)} has no text to embed.")
    try:
        done = client.embed(
            model, [text for _, text in filled], dimensions=given["dimensions"], extra=given["extra"]
        )
    except ModelError as error:
        error.__notes__ = []  # They speak of Python.
        if isinstance(error, ContextOverflowError) and error.index is not None:
            output.warn(f"Line {filled[error.index][0]} of {files.label(file)} is too long.")
        if error.embedded and error.embedded.vectors:  # They have been paid for.
            part = path and f"{path}.partial"
            _write(rows, error.embedded, part)
            count = output.count(len(error.embedded.vectors), "vector")
            output.warn(f"Wrote the first {count}{f' to {part}' if part else ''}.")
        raise
    _write(rows, done, path)
    if not given["quiet"]:
        used = done.usage.input_tokens
        tokens = "tokens unknown" if used is None else output.count(used, "token")
        output.note(
            f"{output.count(len(filled), 'vector')} · {tokens} · {output.dollars(done.cost)}", dim=True
        )
    return Exit.DONE


def _lines(file: str, encoding: str) -> list[tuple[int, str, _Record]]:
    """Each line that is not blank: its number, its text, and what is written beside its vector."""
    if tables.format_of(file):
        raise click.UsageError(f"{file} is a table. Say which columns to embed, as in '{{text}}'.")
    text = files.decode(files.read_bytes(file), file, "Name its encoding, as in --encoding cp1252.", encoding)
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [(at, line, {"text": line}) for at, line in enumerate(lines, 1) if line.strip()]


def _rows(file: str, text: str, given: options.Options) -> list[tuple[int, str, _Record]]:
    """The same for a table. A row whose columns are empty has no text, and keeps its place."""
    template = Template(text)
    table = saving.load(files.read_bytes(file), file, template.fields, given["encoding"], given["sheet"])
    positions = template.positions(table.columns, files.label(file))
    names = [*table.columns, "embedding"]
    if twice := [name for at, name in enumerate(names) if name in names[:at]]:
        raise ConfigurationError(f"The output would have two fields named {twice[0]!r}. Rename that column.")
    tables.show_doubts(table)
    rows = []
    for row in table.rows():
        values = {name: tables.text_of(row.cells[at]).strip() for name, at in positions.items()}
        record = dict(zip(table.columns, row.cells, strict=False))
        rows.append((row.line, template.fill(values) if any(values.values()) else "", record))
    return rows


def _write(rows: Sequence[tuple[int, str, _Record]], done: Embeddings, path: str | None) -> None:
    vectors = iter(done.vectors)
    with nullcontext() if path is None else files.replacing(path) as file:
        for _, text, record in rows:
            if (vector := next(vectors, None) if text else None) is None and text:
                break
            # A cell of a JSON file is kept as it was written, which may be on several lines.
            line = msgspec.json.encode(record | {"embedding": vector}, enc_hook=str).translate(None, b"\r\n")
            file.write(line + b"\n") if file else output.write(f"{line.decode()}\n")
