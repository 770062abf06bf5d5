"""How runs and events become the rows of a SQL store, and come back."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from hashlib import sha256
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
from trimtab.runs.stores.protocol import NewRun, RunInfo

Row = tuple[Any, ...]
SUMMARY_COLUMNS = "phase, outcome, may_wait, turns, tokens, cost, waits, checkpoint, reason, due_at"
RUN_COLUMNS = f"id, agent, fingerprint, title, parent, events, labels, conversation, map, {SUMMARY_COLUMNS}"

_COST, _WAITS, _LABELS = map(RunInfo.__struct_fields__.index, ("cost", "waits", "labels"))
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
    names = run.id, run.agent, run.fingerprint, title, run.parent
    return (*names, len(events), labels, run.conversation, run.map, *summary_row(run.summary))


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
        of.checkpoint,
        of.reason,
        of.due_at,
    )


def set_summary(value: str) -> str:
    """An assignment for each of `SUMMARY_COLUMNS`. A `{}` in `value` stands for the column's name."""
    return ", ".join(f"{name} = {value.format(name)}" for name in SUMMARY_COLUMNS.split(", "))


def to_info(row: Row) -> RunInfo:
    """From a row of `RunInfo`'s fields, three of which are stored as text."""
    fields = list(row)
    fields[_COST] = row[_COST] and Decimal(row[_COST])
    fields[_WAITS] = _decode_waits(row[_WAITS]) if row[_WAITS] else ()
    fields[_LABELS] = msgspec.json.decode(row[_LABELS]) if row[_LABELS] else {}
    return RunInfo(*fields)


def summarise_again(execute: Callable[..., Iterable[Row]], bodies: str, mark: str) -> None:
    """After a migration, work out from its log the summary of each run that has not completed.

    `bodies` selects the events of the run with a given `key`, and `mark` is the database's placeholder.
    """
    outdated = "SELECT key, id FROM trimtab_runs WHERE outcome IS NULL OR outcome <> 'completed'"
    for key, run_id in list(execute(outdated)):
        # A damaged log must not stop the migration.
        with suppress(StoreError, LookupError, ValueError, AssertionError):
            events = log.decode(run_id, [body for (body,) in execute(bodies, {"key": key})])
            row = summary_row(summary(fold(events, plain=True)))
            execute(f"UPDATE trimtab_runs SET {set_summary(mark)} WHERE key = {mark}", [*row, key])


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


def verified(rows: Sequence[Row], after: int, location: str) -> list[bytes]:
    """Check that none of a run's events past the first `after` is missing or altered, and return them.

    Each row is (run's id, its count of events, checksum, body). With no events, there is one row with no
    body.
    """
    run_id, expected = rows[0][0], max(rows[0][1], after)
    events: list[bytes] = []
    for _, _, stored, body in rows:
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


def newer_format(location: str, found: int, known: int) -> StoreError:
    return StoreError(
        f"The store at {location} has format {found}, from a newer Trimtab; this one reads up to format "
        f"{known}. It was left untouched. Upgrade Trimtab to open it."
    )
