"""One attempt's reply, read as it arrives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trimtab.core import lm
from trimtab.core.events import StreamEvent
from trimtab.core.response import Response

if TYPE_CHECKING:
    from trimtab.client.attempt import Attempt
    from trimtab.client.forming import FormingAnswer


class _Reading:
    response: Response[Any]
    """Set by the time that `read` returns None."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._over = False
        self._answer: FormingAnswer | None = None
        if attempt.prepared.answer is not None or attempt.binding.request.output is not None:
            from trimtab.client import forming

            self._answer = forming.FormingAnswer(attempt.binding.fitted, attempt.prepared.answer)

    def _take(
        self, deltas: Sequence[StreamEvent] | None, source: lm.Reply | lm.AsyncReply
    ) -> Sequence[StreamEvent] | None:
        answer = self._answer
        if deltas is None:
            self._finish(source.response)
            return None if answer is None else answer.finish(self.response)
        if answer is None:
            return deltas
        events = answer.feed(deltas)
        if answer.stalled:
            self._finish(answer.cut_response())
        return events

    def _finish(self, response: Response[Any]) -> None:
        self.response = self._attempt.succeed(response)
        self._over = True

    def _abandon(self, error: BaseException | None) -> None:
        if not self._over:
            self._over = True
            self._attempt.fail(error)


class Reply(_Reading):
    """Always close it."""

    def __init__(self, attempt: Attempt, source: lm.Reply) -> None:
        super().__init__(attempt)
        self._source = source

    def read(self) -> Sequence[StreamEvent] | None:
        """Wait for more events, of which there may be none to show. None at the end."""
        if self._over:
            return None
        try:
            return self._take(self._source.read(), self._source)
        except BaseException as error:
            self._abandon(error)
            raise

    def close(self) -> None:
        self._abandon(None)
        self._source.close()


class AsyncReply(_Reading):
    def __init__(self, attempt: Attempt, source: lm.AsyncReply) -> None:
        super().__init__(attempt)
        self._source = source

    async def read(self) -> Sequence[StreamEvent] | None:
        if self._over:
            return None
        try:
            return self._take(await self._source.read(), self._source)
        except BaseException as error:
            self._abandon(error)
            raise

    async def close(self) -> None:
        self._abandon(None)
        await self._source.close()
