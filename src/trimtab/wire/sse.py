"""Server-sent events, reduced to their data: every dialect repeats an event's name inside it."""

import re

from trimtab.wire import limits

# From an event's first data line to its last line. In a bytes pattern a dot stops at LF alone.
_EVENT = re.compile(rb"\ndata: ?(.*(?:\n.+)*+)")
_LF, _CR = b"\n\r"


class EventParser:
    """Works on bytes, so a read may end anywhere, and U+2028 is no line break."""

    def __init__(self) -> None:
        self._unfinished = bytearray(b"\n")
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The data of each event that these bytes complete."""
        if self._after_cr or _CR in data:
            data = self._with_lf(data)
        buffer = self._unfinished
        searched = len(buffer) - 1
        buffer += data
        end = buffer.rfind(b"\n\n", searched)
        events: list[bytes] = []
        if end >= 0:
            events = [_joined(event) if _LF in event else event for event in _EVENT.findall(buffer, 0, end)]
            del buffer[: end + 1]
        limit = limits.MAX_EVENT_BYTES
        if len(buffer) > limit or (end > limit and any(len(event) > limit for event in events)):
            raise limits.too_large("an event", limit)
        return events

    def _with_lf(self, data: bytes) -> bytes:
        rest = data.removeprefix(b"\n") if self._after_cr else data
        if data:
            self._after_cr = data[-1] == _CR
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _joined(event: bytes) -> bytes:
    first, *others = event.split(b"\n")
    fields = [line.partition(b":") for line in others]
    return b"\n".join([first, *[value.removeprefix(b" ") for name, _, value in fields if name == b"data"]])
