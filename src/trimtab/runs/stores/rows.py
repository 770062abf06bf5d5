"""What the two SQL stores share: how runs and events become rows, and come back."""

import os
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from hashlib import sha256
from itertools import groupby
from typing import Any
from zlib import crc32

import msgspec

from trimtab.core.errors import StoreError
from trimtab.core.text import well_formed
from trimtab.runs.machine import log
from trimtab.runs.machine.phases import Wait
from trimtab.runs.machine.standing import Summary, summary
from trimtab.runs.machine.state import fold
from trimtab.runs.stores import shared
from trimtab.runs.stores.protocol import Alike, Filters, NewRun, RunInfo, page

Row = tuple[Any, ...]
SUMMARY_COLUMNS = ", ".join(Summary.__struct_fields__)
RUN_COLUMNS = f"id, agent, fingerprint, title, parent, events, labels, conversation, map, {SUMMARY_COLUMNS}"
OUTDATED = "SELECT key, id FROM trimtab_runs WHERE outcome IS NULL OR outcome <> 'completed'"
"""The runs whose summary a migration works out again."""

_decode_slices = msgspec.msgpack.Decoder(list[bytes]).decode
_decode_waits = msgspec.json.Decoder(tuple[Wait, ...]).decode


def new_claim() -> int:
    """A random number that names one claim, process or write. A process id could be reused."""
    return int.from_bytes(os.urandom(8)) >> 2


def is_token(text: str) -> bool:
    return text.isdecimal() and int(text) < 2**62


def storable(text: str) -> bool:
    return "\0" not in text and well_formed(text) == text


def run_row(run: NewRun | RunInfo, events: Sequence[bytes]) -> Row:
    """The values of `RUN_COLUMNS`."""
    if not all(map(storable, (run.id, run.agent, run.parent or ""))):
        raise StoreError(
            f"Run {run.id!r} of agent {run.agent!r} cannot be stored, because a name holds NUL or a lone "
            "surrogate. Choose another name."
        )
    title = well_formed(run.title).replace("\0", "\ufffd")
    labels = msgspec.json.encode(run.labels).decode() if run.labels else None
    so_far = run.summary if isinstance(run, RunInfo) else Summary(due_at=run.due_at)
    return (
        run.id,
        run.agent,
        run.fingerprint,
        title,
        run.parent,
        len(events),
        labels,
        run.conversation,
        run.map,
        *summary_row(so_far),
    )


def summary_row(of: Summary) -> Row:
    """The values of `SUMMARY_COLUMNS`."""
    # A count that no column can hold is a provider's nonsense, and must not fail a shared transaction.
    tokens = of.tokens if of.tokens is None or abs(of.tokens) < 2**63 else None
    cost = None if of.cost is None else str(of.cost)
    waits = msgspec.json.encode(of.waits).decode() if of.waits else None
    return (
        of.phase,
        of.outcome,
        of.may_wait,
        of.turns,
        tokens,
        cost,
        waits,
        of.due_at,
        of.checkpoint,
        of.reason,
    )


def set_summary(mark: str) -> str:
    return ", ".join(f"{name} = {mark.format(name)}" for name in Summary.__struct_fields__)


def summarised(run_id: str, bodies: Iterable[Row]) -> Row | None:
    """A summary's row, from a run's stored events.

    None for a damaged log, which must not stop a migration.
    """
    try:
        return summary_row(summary(fold(log.decode(run_id, [body for (body,) in bodies]), plain=True)))
    except (StoreError, LookupError, ValueError, AssertionError):
        return None


def checksum(run_id: str, number: int, event: bytes) -> int:
    """A CRC of the event with its run and position, so that one that was moved is caught too."""
    return crc32(event, crc32(run_id.encode()) ^ number)


def event_row(run_id: str, number: int, event: bytes) -> tuple[int, bytes, dict[bytes, bytes]]:
    """An event's checksum and body, and what was cut out of it to be shared, by digest.

    If anything was, the checksum is inverted, and so negative. The body is then a MessagePack list of the
    event's slices, with a digest for each shared one.
    """
    crc, slices = checksum(run_id, number, event), shared.cut(event)
    if len(slices) == 1:
        return crc, event, {}
    cut_out = slices[1::2]
    slices[1::2] = digests = [sha256(each).digest() for each in cut_out]
    return ~crc, msgspec.msgpack.encode(slices), dict(zip(digests, cut_out, strict=True))


def whole(read: Callable[[], list[Row]], look_up: Callable[[bytes], list[Row]]) -> list[Row]:
    """The rows of `read`, which end in a checksum and a body, with what `event_row` cut out put back.

    A row that cannot be made whole is left for `verified` to report.
    """
    known: dict[bytes, bytes] = {}
    for _ in range(2):  # A run can be deleted between the queries, and then the second reading lacks it.
        found, is_whole = read(), True
        for at, row in enumerate(found):
            if type(row[-2]) is int and row[-2] < 0:
                try:
                    slices = _decode_slices(row[-1])
                    for digest in set(slices[1::2]) - known.keys():
                        [(known[digest],)] = look_up(digest)
                except ValueError:
                    is_whole = False
                    continue
                slices[1::2] = [known[digest] for digest in slices[1::2]]
                found[at] = (*row[:-2], ~row[-2], b"".join(slices))
        if is_whole:
            break
    return found


def verified(run_id: str, after: int, rows: Sequence[Row], location: str) -> list[bytes]:
    """Check that no event is missing or altered, and return them.

    Each row is (the run's count of events, checksum, body). A run with no events gives one row with no body.
    """
    expected = max(rows[0][0], after) if rows else after
    events: list[bytes] = []
    for _, stored, body in rows:
        if body is not None and stored == checksum(run_id, after + len(events), body):
            events.append(body)
        elif body is not None:
            break
    else:
        if after + len(events) == expected:
            return events
    raise StoreError(
        f"Run {run_id!r} in {location} is damaged: event {min(after + len(events), expected) + 1} is "
        "missing or was altered. Restore the store from a backup, or delete the run."
    )


def status_sql(driven: str) -> str:
    return f"CASE WHEN phase <> 'open' THEN phase WHEN {driven} THEN 'working' ELSE 'unattended' END"


def select_infos(status: str) -> str:
    return (
        f"SELECT id, agent, {status}, outcome, may_wait, turns, tokens, cost, title, parent, "
        "created_at, updated_at, events, fingerprint, due_at, waits, checkpoint, labels, "
        "conversation, strikes, map, reason FROM trimtab_runs"
    )


def to_infos(rows: Iterable[Row]) -> list[RunInfo]:
    infos = []
    for row in rows:
        fields = list(row)
        fields[7] = fields[7] and Decimal(fields[7])
        fields[15] = _decode_waits(fields[15]) if fields[15] else ()
        fields[17] = msgspec.json.decode(fields[17]) if fields[17] else {}
        infos.append(RunInfo(*fields))
    return infos


def to_counts(rows: Iterable[Row]) -> list[Alike]:
    # SQLite sums in floating point, so its last digits are noise.
    return [
        Alike(
            *row[:9],
            None if tokens is None else int(tokens),
            None if cost is None else Decimal(f"{cost:.11g}"),
        )  # type: ignore[call-arg]
        for *row, tokens, cost in rows
    ]


def verified_logs(found: Iterable[Row], location: str) -> dict[str, list[bytes]]:
    """Whole logs, from rows of a run's id followed by what `verified` takes."""
    runs = groupby(found, key=lambda row: row[0])
    return {id: verified(id, 0, [row[1:] for row in each], location) for id, each in runs}


def find_sql(
    status: str, mark: str, filters: Filters, *, counted: bool = False
) -> tuple[str, dict[str, Any]]:
    """The query for `Store.find`, or else `count_items`, and its values. It is "" if nothing can match.

    `mark` makes a placeholder.
    """
    values: dict[str, Any] = {**filters, "labels": None}
    tests = {
        "parent": "parent = {}",
        "agent": "agent = {}",
        "agent_has": "replace(lower(agent), lower({}), '') <> lower(agent)",
        "conversation": "conversation = {}",
        "status": status + " = {}",
        "outcome": "outcome = {}",
        "reason": "reason = {}",
        "map": "map = {}" if filters.get("map") else "coalesce(map, '') = {}",
        "prefix": "substr(id, 1, length({0})) = {0}",
        "updated_before": "updated_at < {}",
    }
    where = [test.format(mark.format(name)) for name, test in tests.items() if values.get(name) is not None]
    for n, pair in enumerate((filters.get("labels") or {}).items()):
        values[f"name{n}"], values[f"value{n}"] = pair
        name, value = mark.format(f"name{n}"), mark.format(f"value{n}")
        where.append(f"key IN (SELECT run FROM trimtab_labels WHERE name = {name} AND value = {value})")
    if filters.get("parent") is None:
        # The odd form keeps the planner from the index of all runs by age, when a narrower one serves.
        is_narrow = counted or any(map(filters.get, ("map", "labels", "conversation")))
        where.append("coalesce(parent, '') = ''" if is_narrow else "parent IS NULL")
    if filters.get("waiting"):
        where.append("may_wait > 0")
    if filters.get("unfinished"):
        where.append("phase <> 'finished'")
    limit, offset = page(filters)
    order = "created_at DESC, key DESC" if filters.get("conversation") is None else "key DESC"
    sql = f"{select_infos(status)} WHERE {' AND '.join(where)} ORDER BY {order}"
    sql += f" LIMIT {limit:d} OFFSET {offset:d}"
    if counted:
        sql = f"""SELECT map, agent, {status}, outcome, reason, count(*), min(id), min(created_at),
            max(updated_at), CASE WHEN count(tokens) = count(*) THEN sum(CAST(tokens AS float8)) END,
            CASE WHEN count(cost) = count(*) THEN sum(CAST(cost AS numeric)) END
            FROM trimtab_runs WHERE map > '' AND {" AND ".join(where)} GROUP BY 1, 2, 3, 4, 5"""
    return sql if all(storable(value) for value in values.values() if isinstance(value, str)) else "", values


def due_sql(
    driven: str, mark: str, agents: Sequence[str], limit: int, also: str = ""
) -> tuple[str, dict[str, Any]]:
    """The query for `Store.due`, and its values but for `now`. Each part reads only a stretch of an index."""
    values = {f"agent{n}": name for n, name in enumerate(agents)}
    free, now = f"NOT coalesce({driven}, false)", mark.format("now")
    infos = select_infos(status_sql("false"))
    parts = [
        f"""{infos} WHERE id IN (
            WITH RECURSIVE up(id, has_ended) AS (
                SELECT parent, phase = 'finished' FROM trimtab_runs
                WHERE parent IS NOT NULL AND due_at <= {now} AND {free}
                UNION SELECT r.parent, has_ended FROM trimtab_runs r JOIN up ON r.id = up.id
                WHERE r.parent IS NOT NULL)
            SELECT up.id FROM up JOIN trimtab_runs r ON r.id = up.id WHERE has_ended OR r.phase = 'suspended')
        AND coalesce(parent, '') = ''
        AND agent IN ({", ".join(map(mark.format, values))}) AND {free} {also}"""
    ]
    for when in (f"due_at > 0 AND due_at <= {now}", "due_at = 0"):
        for name in values:
            where = f"parent IS NULL AND agent = {mark.format(name)} AND {when} AND {free} {also}"
            parts.append(f"{infos} WHERE {where} ORDER BY due_at, key LIMIT {limit:d}")
    return " UNION ALL ".join(f"SELECT * FROM ({part}) AS part{n}" for n, part in enumerate(parts)), values


def unchanged_sql(chosen: str, before: str) -> str:
    """The ids of the chosen runs, less those of which the run or its conversation has changed since then."""
    theirs = f"SELECT conversation FROM trimtab_runs WHERE {chosen}"
    return f"""SELECT id FROM trimtab_runs WHERE {chosen} AND updated_at < {before}
        AND (conversation IS NULL OR conversation NOT IN (
            SELECT conversation FROM trimtab_runs
            WHERE conversation IN ({theirs}) AND updated_at >= {before}))"""


def left_part_sql(chosen: str) -> str:
    """A conversation that has some runs among the chosen, and some not."""
    theirs = f"SELECT conversation FROM trimtab_runs WHERE {chosen}"
    return (
        f"SELECT conversation FROM trimtab_runs WHERE conversation IN ({theirs}) AND NOT ({chosen}) LIMIT 1"
    )


def family_sql(chosen: str) -> str:
    """The ids of the runs that meet a condition, and of their descendants."""
    return (
        f"WITH RECURSIVE family(id) AS (SELECT id FROM trimtab_runs WHERE {chosen} UNION "
        "SELECT r.id FROM trimtab_runs r JOIN family ON r.parent = family.id) SELECT id FROM family"
    )


def newer_format(location: str, found: int, known: int) -> StoreError:
    return StoreError(
        f"The store at {location} has format {found}, from a newer Trimtab; this one reads up to format "
        f"{known}. It was left untouched. Upgrade Trimtab to open it."
    )
