"""`trimtab map`: one prompt for each row of a file."""

from __future__ import annotations

import hashlib
import signal
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

import click

from trimtab.cli import files, options, output, saving, sheets, tables
from trimtab.cli.answers import MapJob, key_of
from trimtab.cli.errors import Exit, message
from trimtab.cli.prompts import read_attached
from trimtab.cli.saving import BINARY, AnsweredRows
from trimtab.cli.tables import Format, Row, Table
from trimtab.cli.template import Template
from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Attachment, Message
from trimtab.runs.map.driving import MAX_CONCURRENCY
from trimtab.runs.map.results import answer_fields
from trimtab.runs.store import RunStore


@click.command(short_help="Ask about each row of a CSV, JSON, Excel or Parquet file.")
@click.argument("file", type=click.Path(allow_dash=True))
@click.argument("template", required=False)
@click.option("-t", "--template-file", type=click.Path(), help="Read the template from a file.")
@click.option(
    "-a", "--attach", multiple=True, metavar="PATH|URL", help="A file for each row, as in 'scans/{name}.pdf'."
)
@options.output(help="Where to write. Default: standard output.")
@options.flag("--in-place", help="Add the columns to FILE itself, once every row is answered.")
@click.option(
    "--format",
    "to",
    type=click.Choice(get_args(Format)),
    help="Of the output. Default: by its extension, else as FILE.",
)
@options.encoding(help="Of FILE, if it has no byte-order mark. Default: UTF-8.")
@options.sheet
@options.number("-n", "--limit", help="Only the first N rows, as a trial.")
@options.number(
    "-j",
    "--concurrency",
    type=click.IntRange(1, MAX_CONCURRENCY),
    default=8,
    help="Rows at once. Default: 8.",
)
@options.flag("--fresh", help="Ask again, and replace earlier answers to these rows.")
@options.flag("--dry-run", help="Ask nothing: show what is left, and its likely cost.")
@click.option(
    "--max-cost",
    type=click.FloatRange(0, min_open=True),
    metavar="DOLLARS",
    help="Stop once these rows have cost this much, counting earlier runs.",
)
@options.flag("--batch", help="Use the provider's batch API: half the price, in up to a day.")
@options.flag("--no-wait", help="Leave once batches are sent. The same command fetches them.")
@options.flag("--resend", help="Pay again for a batch that cannot be found.")
@options.flag("--stats", help="Add each row's model, tokens, cost and seconds.")
@options.labels(help="Say whose answers these are. Other labels get answers of their own. Can be repeated.")
@options.request
@options.store
@options.quiet
@options.as_json
def map(file: str, **given: Any) -> Exit:
    """Fill TEMPLATE from each row of FILE, ask a model, and write the rows with their answers.

    {name} in TEMPLATE is that column's value. Each field of --schema becomes a column, and `error` says why
    a row has no answer. Run the same command again, and only what is missing or changed is asked.

    \b
      trimtab map reviews.csv 'Summarise: {text}' --limit 5
      trimtab map reviews.csv 'Rate: {text}' --schema 'mood good|bad, stars int' -o rated.csv
      trimtab map tickets.jsonl -t triage.txt --schema triage.json --max-cost 5 -o out.xlsx
    """
    asking, path = _Asking(given), _destination(file, given)
    data = files.read_bytes(file)
    table = saving.load(data, file, asking.fields, given["encoding"], given["sheet"])
    asking.find_columns(table, files.label(file))
    size, table = table.size, table.head(given["limit"] or table.size)
    if not size:
        raise ConfigurationError(f"{files.label(file)} has no rows.")
    to = _format(table, path, given)
    job = MapJob([asking.key(row) for row in table.rows()], given)
    answered = partial(AnsweredRows, table, job, to, given["stats"])
    saving.check_fits(table, to)
    if given["in_place"]:
        _check_in_place(file, table, answer_fields(job.schema, ()) or ["answer"])
    if table.size < size and path and saving.answers_in(path, to, table) > table.size:
        raise ConfigurationError(f"{path} holds more than this trial would. Name another file, or remove it.")
    _show_doubts(table, job, given["fresh"])
    prompters = (partial(asking.prompt, row) for row in table.rows())
    if given["dry_run"]:
        estimate = job.estimate(prompters)
        output.line(output.json_text(estimate) if given["as_json"] else str(estimate))
        return Exit.DONE

    def save(rows: AnsweredRows) -> None:
        if path is not None and (rows.missing or table.size < size):
            return rows.write_part(path, file)
        if given["in_place"] and not _holds(file, data):
            raise ConfigurationError(
                f"{file} changed meanwhile, so it was left alone. Run the same command again."
            )
        rows.write(path, in_place=given["in_place"])

    def again() -> str:
        pays_again = given["fresh"] and not job.half_renewed
        return "the command again without --fresh" if pays_again else "the same command again"

    if (given["batch"] or job.in_batches) and not (given["quiet"] or given["no_wait"]):
        output.note(
            "A batch can take a day. You can stop this, and run the same command again later.", dim=True
        )
    _exit_on_signals()
    try:
        job.ask(prompters, False if given["quiet"] else None)
    except BaseException:
        if (rows := answered()).count:
            save(rows)
        output.note(
            f"Stopped with {rows.count:,} of {rows.count + rows.missing:,} answered. Run {again()} to go on."
        )
        raise
    save(rows := answered())
    if not given["quiet"]:
        output.note(_summary(rows, job), dim=True)
    rows.show_failures()
    if rows.missing and job.in_batches:
        waiting = output.count(len(job.in_batches), "prompt")
        output.warn(f"{waiting} in batches, such as this one. {message(job.batch_advice())}")
        return Exit.WAITING
    if rows.missing and job.cap and job.cap.is_reached:
        output.error(
            f"Stopped at --max-cost with {output.dollars(job.cap.spent)} spent, and no answer for "
            f"{output.count(rows.missing, 'row')}. To go on, run {again()} with a higher --max-cost."
        )
    elif rows.missing:
        output.error(f"{output.count(rows.missing, 'row')} got no answer. Run {again()} to retry.")
    return Exit.FAILED if rows.missing else Exit.DONE


class _Asking:
    """The templates of the prompt and of its attachments."""

    def __init__(self, given: options.Options) -> None:
        text, path = given["template"], given["template_file"]
        if (text is None) == (path is None):
            raise click.UsageError("Give either a TEMPLATE, such as 'Summarise: {text}', or --template-file.")
        self._files = [Template(each, needs_column=False) for each in given["attach"]]
        varies = any(each.fields for each in self._files)
        self._text = Template(text if path is None else files.read_text(path), needs_column=not varies)
        self.fields = [field for each in (self._text, *self._files) for field in each.fields]
        self._positions: dict[str, int] = {}

    def find_columns(self, table: Table, source: str) -> None:
        for each in self._text, *self._files:
            self._positions |= each.positions(table.columns, source)

    def key(self, row: Row) -> str | None:
        """None where there is nothing to ask about, as a model would make an answer up."""
        return key_of(self._filled(row, values)) if any((values := self._values(row)).values()) else None

    def prompt(self, row: Row) -> str | Message:
        return self._filled(row, self._values(row))

    def _filled(self, row: Row, values: dict[str, str]) -> str | Message:
        if not self._files:
            return self._text.fill(values)
        wanted = (each for each in self._files if not each.fields or any(values[n] for n in each.fields))
        names = [each.fill(values) for each in wanted]
        try:
            attached = [read_attached("./-" if name == "-" else name) for name in names]
        except (OSError, ValueError, ConfigurationError) as error:
            raise ConfigurationError(
                f"The row at line {row.line} cannot have its attachment: {error}"
            ) from None
        text = "\n\n".join([*(each for each in attached if isinstance(each, str)), self._text.fill(values)])
        media = [each for each in attached if isinstance(each, Attachment)]
        return Message.user(text, *media) if media else text

    def _values(self, row: Row) -> dict[str, str]:
        cells = row.cells
        return {
            name: tables.text_of(cells[at]).replace("\r\n", "\n").strip()
            for name, at in self._positions.items()
        }


def _holds(path: str, data: bytes) -> bool:
    """True if the file still has these bytes. No second copy of them is made."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == hashlib.sha256(data).digest()


def _exit_on_signals() -> None:
    """Turn `kill` and a closed terminal into an exception, so that the answered rows are still written."""
    for number in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` has asked to go on.
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))


def _destination(file: str, given: options.Options) -> str | None:
    path: str | None = None if given["path"] == "-" else given["path"]
    if given["in_place"]:
        if file == "-" or any(given[name] for name in ("path", "limit", "to", "as_json")):
            raise click.UsageError("--in-place needs a file, and no --output, --limit, --format or --json.")
        path = file
    elif path is not None:
        if files.same_file(file, path):
            raise ConfigurationError(f"{path} is the input. Name another file, or pass --in-place alone.")
        if _is_read(path, given):
            raise ConfigurationError(f"This command reads {path}. Name another file for the output.")
        if path.lower().endswith((".xls", ".xlsm", ".xlsb", ".ods")):
            raise ConfigurationError(f"Cannot write {path}. Name a .csv, .xlsx, .parquet or .jsonl file.")
    if path is not None:
        files.check_writable(path)
    return path


def _is_read(path: str, given: options.Options) -> bool:
    """True if this is the command's template, profile, store or schema."""
    schema = click.get_current_context().meta.get("schema", "")
    names = [given["template_file"], given["profile"], RunStore(given["store"]).backend.location]
    names += [schema, schema.rpartition(":")[0], *given["attach"]]
    return any(name and files.same_file(name, path) for name in names)


def _format(table: Table, path: str | None, given: options.Options) -> Format:
    if given["in_place"]:
        return table.format
    to: Format | None = given["to"] or ("json" if given["as_json"] else tables.format_of(path or ""))
    if to in BINARY and path is None:
        raise click.UsageError(f"--format {to} needs a file, as in -o out.{to}.")
    return to or ("csv" if table.format in BINARY else table.format)


def _check_in_place(file: str, table: Table, added: Sequence[str]) -> None:
    if table.format == "xlsx":
        raise ConfigurationError(f"--in-place would lose the formulas and layout of {file}. Use --output.")
    if table.left_out:
        raise ConfigurationError(
            f"--in-place would lose {tables.line_list(table.left_out)} of {file}. Use --output."
        )
    for name, free in zip(added, sheets.distinct(added, table.columns), strict=True):
        if name != free:
            raise ConfigurationError(f"{file} already has a column {name!r}. Remove it, or use --output.")


def _show_doubts(table: Table, job: MapJob, fresh: bool) -> None:
    tables.show_doubts(table)
    if job.half_renewed:
        then = "This goes on with it." if fresh else "Some answers are older: --fresh replaces those."
        output.warn(f"An earlier --fresh did not replace every answer. {then}")


def _summary(rows: AnsweredRows, job: MapJob) -> str:
    parts = {"answered": max(rows.count - job.reused, 0), "from before": job.reused, "failed": rows.failed}
    parts |= {
        "to come" if job.in_batches else "not asked": rows.missing - rows.failed,
        "empty and skipped": job.keys.count(None),
    }
    counts = ", ".join(f"{number:,} {word}" for word, number in parts.items() if number)
    return f"{output.count(len(job.keys), 'row')}: {counts} · {output.dollars(job.cost)}"
