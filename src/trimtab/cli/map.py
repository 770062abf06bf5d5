"""`trimtab map`: one prompt for each row of a file.

A row's run is named by a digest of everything that decides its answer. So the same command finds its
earlier answers wherever the rows have moved, and a changed one cannot find them at all.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, get_args

import click
import msgspec
from msgspec import Raw
from msgspec.structs import replace

from trimtab.cli import files, options, output, sheets, tables
from trimtab.cli.errors import Exit, message
from trimtab.cli.tables import Cell, Format, Table
from trimtab.cli.template import Template
from trimtab.client import Client
from trimtab.core.errors import ConfigurationError
from trimtab.core.request import JsonSchema
from trimtab.core.response import plus
from trimtab.runs.agent import Agent
from trimtab.runs.batch import MAX_CONCURRENCY
from trimtab.runs.run import Run

_FAILURES_SHOWN = 5
_SKIPPED = "skipped: the template's columns are empty"


@click.command(short_help="Ask about each row of a CSV or JSON Lines file.")
@click.argument("file", type=click.Path(allow_dash=True))
@click.argument("template", required=False)
@click.option("-t", "--template-file", type=click.Path(), help="Read the template from a file.")
@click.option("-o", "--output", "path", type=click.Path(), help="Where to write. Default: standard output.")
@click.option("--in-place", is_flag=True, help="Add the columns to FILE itself, once every row is answered.")
@click.option(
    "--format",
    "to",
    type=click.Choice(get_args(Format)),
    help="Of the output. Default: by its extension, else as FILE.",
)
@click.option("--encoding", default="UTF-8", metavar="NAME", help="Of FILE. Default: UTF-8.")
@click.option("-n", "--limit", type=click.IntRange(1), metavar="N", help="Only the first N rows, as a trial.")
@click.option(
    "-j",
    "--concurrency",
    type=click.IntRange(1, MAX_CONCURRENCY),
    default=8,
    metavar="N",
    help="Rows at once. Default: 8.",
)
@click.option("--fresh", is_flag=True, help="Forget earlier answers to these rows, and ask again.")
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
      trimtab map tickets.jsonl -t triage.txt --schema triage.json -j 32 -o out.jsonl
    """
    template, path = _template(given), _destination(file, given)
    data = files.read_bytes(file)
    table = tables.read_table(data, file, template.fields, given["encoding"])
    positions = template.positions(table.columns, files.label(file))
    table.rows = table.rows[: given["limit"]]
    if not table.rows:
        raise ConfigurationError(f"{files.label(file)} has a header and no rows.")
    if given["in_place"]:
        _check_in_place(file, table, _answer_columns(given["schema"], ()) or ["answer"])
    if table.left_out:
        output.note(f"Left out {_lines(table.left_out)}: a title, or the header again.", fg="yellow")

    prompts = [_prompt(template, positions, row.cells) for row in table.rows]
    runs, reused = _ask(prompts, given)
    row_runs = [None if prompt is None else runs[prompt] for prompt in prompts]
    failed = [(row.line, run) for row, run in zip(table.rows, row_runs, strict=True) if run and run.error]

    if given["in_place"] and failed:
        output.note(f"{file} is unchanged, since some rows have no answer.")
    elif given["in_place"] and files.read_bytes(file) != data:
        raise ConfigurationError(
            f"{file} changed meanwhile, so it was left alone. Run the same command again."
        )
    else:
        _write(table, row_runs, path, given)
    if not given["quiet"]:
        output.note(_summary(row_runs, reused), dim=True)
    _show_failures(failed, "Item" if table.format == "json" else "Line")
    return Exit.FAILED if failed else Exit.DONE


def _template(given: options.Options) -> Template:
    text, path = given["template"], given["template_file"]
    if (text is None) == (path is None):
        raise click.UsageError("Give either a TEMPLATE, such as 'Summarise: {text}', or --template-file.")
    return Template(text if path is None else files.read_text(path))


def _destination(file: str, given: options.Options) -> str | None:
    path: str | None = None if given["path"] == "-" else given["path"]
    if given["in_place"]:
        if file == "-" or any(given[name] for name in ("path", "limit", "to", "as_json")):
            raise click.UsageError("--in-place needs a file, and no --output, --limit, --format or --json.")
        path = file
    elif path is not None:
        if files.same_file(file, path):
            raise ConfigurationError(f"{path} is the input. Name another file, or pass --in-place alone.")
        if any(given[name] and files.same_file(given[name], path) for name in ("template_file", "store")):
            raise ConfigurationError(f"This command reads {path}. Name another file for the output.")
        if path.lower().endswith((".xlsx", ".xls", ".ods", ".parquet")):
            raise ConfigurationError(f"Cannot write {path}. Name a .csv, .tsv, .jsonl or .json file.")
    if path is not None:
        files.check_writable(path)
    return path


def _check_in_place(file: str, table: Table, added: Sequence[str]) -> None:
    if table.left_out:
        raise ConfigurationError(f"--in-place would lose {_lines(table.left_out)} of {file}. Use --output.")
    for name, free in zip(added, sheets.distinct(added, table.columns), strict=True):
        if name != free:
            raise ConfigurationError(f"{file} already has a column {name!r}. Remove it, or use --output.")


def _lines(numbers: Sequence[int]) -> str:
    listed = ", ".join(str(number) for number in numbers[:10]) + (" and more" if numbers[10:] else "")
    return f"line{'s' if numbers[1:] else ''} {listed}"


def _prompt(template: Template, positions: Mapping[str, int], cells: Sequence[Cell]) -> str | None:
    """None where there is nothing to ask about, as a model would make an answer up."""
    values = {name: tables.text_of(cells[at]).replace("\r\n", "\n").strip() for name, at in positions.items()}
    return template.fill(values) if any(values.values()) else None


def _digest(data: bytes, length: int) -> str:
    return hashlib.sha256(data).hexdigest()[:length]


def _map_id(client: Client, models: Sequence[str], given: options.Options) -> str:
    """Covers all but the prompt. The intent has the profile's settings in it."""
    setup = client.setup(models, options.settings(given), (), given["schema"])
    targets = [
        (target.name, client.router.lm_for(target.provider).base_url, replace(target.intent, timeout=None))
        for target in setup.targets
    ]
    return "map-" + _digest(msgspec.json.encode((targets, setup.system, setup.answer_schema)), 12)


def _ask(prompts: Sequence[str | None], given: options.Options) -> tuple[dict[str, Run[Any]], set[str]]:
    """A run for each distinct prompt, and the ids of those that had been answered before."""
    models = options.models(given)
    client = options.client(given, options.providers_of(models))
    agent: Agent[Any] = Agent(
        models,
        name="map",
        answer=given["schema"],
        client=client,
        store=given["store"],
        **options.settings(given),
    )
    id = _map_id(client, models, given)
    keyed = {_digest(p.encode(errors="backslashreplace"), 16): p for p in prompts if p is not None}
    ids = [f"{id}/{key}" for key in keyed]

    def answered() -> set[str]:
        return {i.id for i in agent.store.backend.infos(ids).values() if i.outcome == "completed"}

    # `map` would take a refusal or an invalid answer as final. These runs have no effects to repeat.
    finished = [info for info in agent.store.backend.infos(ids).values() if info.outcome is not None]
    agent.store.delete(
        *[i.id for i in finished if given["fresh"] or i.outcome not in ("completed", "failed")]
    )
    reused = set() if given["fresh"] else {i.id for i in finished if i.outcome == "completed"}
    try:
        progress = False if given["quiet"] else None
        runs = agent.map(keyed, id=id, concurrency=given["concurrency"], progress=progress)
    except KeyboardInterrupt:
        again = "the command again without --fresh" if given["fresh"] else "the same command again"
        output.note(
            f"Stopped with {len(answered()):,} of {len(ids):,} answered. Run {again} to go on.", end=""
        )
        raise
    return dict(zip(keyed.values(), runs, strict=True)), reused


def _answer_columns(schema: JsonSchema | None, answers: Sequence[Any]) -> list[str]:
    """The fields that become columns. With none, the whole answer is one column."""
    if schema is None or not all(isinstance(answer, dict) for answer in answers):
        return []
    return list(dict.fromkeys([*schema.get("properties", ()), *(key for each in answers for key in each)]))


def _cell(value: object) -> Cell:
    return value if value is None or isinstance(value, str) else Raw(msgspec.json.encode(value))


def _write(table: Table, runs: Sequence[Run[Any] | None], path: str | None, given: options.Options) -> None:
    fields = _answer_columns(given["schema"], [run.answer for run in runs if run and not run.error])
    names = [*(fields or ["answer"]), "error"]
    added = sheets.distinct(names, table.columns)
    for name, free in zip(names, added, strict=True):
        if name != free:
            output.note(f"There is already a column {name!r}, so the new one is {free!r}.", fg="yellow")

    def cells(run: Run[Any] | None) -> list[Cell]:
        if run is None or run.error:
            return [*[None] * (len(names) - 1), _SKIPPED if run is None else _why(run)]
        values = [run.answer.get(name) for name in fields] if fields else [run.answer]
        return [*(_cell(value) for value in values), None]

    by_name = None if given["in_place"] else tables.format_of(path or "")
    to = given["to"] or ("json" if given["as_json"] else by_name or table.format)
    pieces = sheets.render(table, added, (cells(run) for run in runs), to)
    if path is None:
        for piece in pieces:
            output.write(piece)
        return
    with files.replacing(path) as file:
        file.write(b"\xef\xbb\xbf" if table.bom and to in ("csv", "tsv") else b"")
        file.writelines(piece.encode() for piece in pieces)


def _why(run: Run[Any]) -> str:
    assert run.error is not None
    return f"{run.outcome}: {output.one_line(message(run.error))}"


def _summary(runs: Sequence[Run[Any] | None], reused: set[str]) -> str:
    asked = [run for run in runs if run is not None]
    earlier, failed = sum(run.id in reused for run in asked), sum(run.error is not None for run in asked)
    parts = {"answered": len(asked) - earlier - failed, "from before": earlier, "failed": failed}
    parts["empty and skipped"] = len(runs) - len(asked)
    cost: Decimal | None = Decimal(0)
    for run in {run.id: run for run in asked if run.id not in reused}.values():
        cost = plus(cost, run.cost)
    counts = ", ".join(f"{number:,} {word}" for word, number in parts.items() if number)
    return f"{output.count(len(runs), 'row')}: {counts} · {output.dollars(cost)}"


def _show_failures(failed: Sequence[tuple[int, Run[Any]]], place: str) -> None:
    for line, run in failed[:_FAILURES_SHOWN]:
        output.note(f"{place} {line}: {output.one_line(_why(run), 300)} (run {run.id})", fg="red")
    if failed:
        output.error(f"{output.count(len(failed), 'row')} got no answer. Run the same command to try again.")
