"""The tool with which a model reads back what compaction has set aside. It reads only the log."""

from trimtab.core.errors import ToolError
from trimtab.core.messages import Attachment, Message, ToolResult
from trimtab.runs.journal import Journal, read_log
from trimtab.runs.machine import compaction, log
from trimtab.runs.machine.limits import Compact
from trimtab.runs.machine.phases import cut_off_effects, effect_line
from trimtab.runs.machine.state import finished_calls, fold
from trimtab.runs.machine.turns import page_bytes
from trimtab.runs.machine.view import LATE
from trimtab.runs.tools import ToolSpec, spec_of, tool


def reader(journal: Journal, compact: Compact | None) -> ToolSpec:
    """For one run, and the runs before it in its conversation."""
    store, created = journal.store, journal.state.created
    run_ids = [*(log.run_of(created.conversation, n) for n in range(1, created.number)), journal.run_id]

    def read(id: str, offset: int = 0, find: str | None = None) -> object:
        logs, limit = (read_log(store, each) for each in run_ids), page_bytes(journal.state, compact)
        if id == "effects":
            lines = [line for events in logs for line in _effects_in(events)]
            return compaction.page("\n".join(lines), offset, find, limit)
        said = (message for events in logs for message in fold(events, plain=True).transcript())
        for number, message in enumerate(said):
            if id == f"m{number}" and (result := _result_in(message)) is not None:
                page = compaction.page(result.content, offset, find, limit)
                return [page, *result.attachments] if result.attachments else page
        raise ToolError(f"There is no result with the id {id!r}. Use the id from its note, such as 'm12'.")

    return spec_of(tool(read, schema=compaction.READER_TOOL, read_only=True))


def _effects_in(events: list[log.Event]) -> list[str]:
    lines, last = [effect_line(call) for _, call in finished_calls(events)], fold(events, plain=True)
    cut_off = cut_off_effects(last.calls.values()) if last.closed else []
    return [*filter(None, lines), *[line for _, line in cut_off]]


def _result_in(message: Message) -> ToolResult | None:
    if message.role == "user" and message.text.startswith(LATE):
        files = tuple([part for part in message.parts if type(part) is Attachment])
        return ToolResult("", message.text, False, files)
    return next((part for part in message.parts if type(part) is ToolResult), None)
