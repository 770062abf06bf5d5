"""The tool with which a model reads back what compaction has set aside. It reads only the log."""

from functools import lru_cache
from itertools import islice

from trimtab.core.errors import ToolError
from trimtab.core.messages import Attachment, Message, ToolResult
from trimtab.runs.journal import Journal, read_log
from trimtab.runs.machine import compaction, log
from trimtab.runs.machine.limits import Compact
from trimtab.runs.machine.state import effects_in, fold
from trimtab.runs.machine.turns import page_bytes
from trimtab.runs.machine.view import LATE
from trimtab.runs.tools import ToolSpec, spec_of, tool


def reader(journal: Journal, compact: Compact | None) -> ToolSpec:
    """For one run, and the runs before it in its conversation."""
    store, created = journal.store, journal.state.created
    run_ids = [*(log.run_of(created.conversation, n) for n in range(1, created.number)), journal.run_id]

    @lru_cache(maxsize=4)  # A model reads a long result page by page.
    def result_of(id: str) -> ToolResult:
        said = (
            message for each in run_ids for message in fold(read_log(store, each), plain=True).transcript()
        )
        # Any that follow are notes for the calls in hand, whose results will take their numbers.
        for number, message in enumerate(islice(said, journal.state.view.said)):
            if id == f"m{number}" and (result := _result_in(message)) is not None:
                return result
        raise ToolError(f"There is no result with the id {id!r}. Use the id from its note, such as 'm12'.")

    def read(id: str, offset: int = 0, find: str | None = None) -> object:
        limit = page_bytes(journal.state, compact)
        if id == "effects":
            lines = [line for each in run_ids for line in effects_in(read_log(store, each))]
            return compaction.page("\n".join(lines), offset, find, limit)
        result = result_of(id)
        page = compaction.page(result.content, offset, find, limit)
        return [page, *result.attachments] if result.attachments else page

    return spec_of(tool(read, schema=compaction.READER_TOOL, read_only=True))


def _result_in(message: Message) -> ToolResult | None:
    if message.role == "user" and message.text.startswith(LATE):
        files = tuple([part for part in message.parts if type(part) is Attachment])
        return ToolResult("", message.text, False, files)
    return next((part for part in message.parts if type(part) is ToolResult), None)
