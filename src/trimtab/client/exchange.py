"""One call of a client, from its first attempt to its response."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trimtab.client.answers import Answered, Called, Invalid, Paused, Refused, Verdict, is_stall
from trimtab.client.call import Attempt, ModelCall
from trimtab.client.retry import Again, RetryState
from trimtab.core.events import StreamEvent
from trimtab.core.messages import Message
from trimtab.core.model_errors import AnswerError, ModelError
from trimtab.core.process import finish
from trimtab.core.response import Response, plus
from trimtab.providers.replies import unfinished

START = RetryState()


class Exchange(Struct, eq=False):
    """The one attempt loop behind `complete`, `acomplete`, `stream` and `astream`.

    It is an `AsyncReply`. Unless `_awaits`, its coroutines block and never suspend.
    """

    _call: ModelCall
    _messages: tuple[Message, ...]
    _stream: bool
    _awaits: bool
    _response: Response[Any] | None = None
    _attempt: Attempt | None = None
    _attempts: int = 0
    _shown: bool = False
    _is_closed: bool = False
    _deadline: float = 0.0
    _retry: RetryState = START
    _discarded: tuple[Response[Any], ...] = ()
    _failure: ModelError | None = None

    @property
    def response(self) -> Response[Any]:
        if self._response is None:
            raise unfinished()
        return self._response

    async def read(self) -> Sequence[StreamEvent] | None:
        """Go on until there are events to show or an attempt connects. None once there is a response."""
        while self._response is None and not self._is_closed:
            attempt = self._attempt or self._begin()
            if (events := await attempt.read()) is not None:
                self._shown = self._shown or bool(events)
                return events
            if not self._is_closed and (delay := self._settle(attempt)):
                await pause(delay) if self._awaits else time.sleep(delay)
        return None

    async def close(self) -> None:
        """Hang up, and make no further attempt. Another thread or task may be inside `read`."""
        self._is_closed = True
        if (attempt := self._attempt) is not None:
            await attempt.close()

    def _begin(self) -> Attempt:
        try:
            attempt = self._attempt = self._call.attempt(self._messages, self._retry, stream=self._stream)
        except ModelError as error:
            # When a fallback cannot take the request, the reason for needing it must not be lost.
            raise error from self._failure or error.__cause__
        self._deadline = self._deadline or time.monotonic() + attempt.call_seconds
        self._attempts += 1
        attempt.begin(self._deadline - time.monotonic(), self._awaits)
        return attempt

    def _settle(self, attempt: Attempt) -> float:
        """Set the response, or raise, or return the seconds to wait before the next attempt."""
        call, result, self._attempt = self._call, attempt.result, None
        if type(result) is Response and not (
            call.answer or call.setup.tools or attempt.fitted.request.output
        ):
            self._response = _with_spending(result, self._discarded)
            return 0.0  # Plain text was asked for, so there is nothing to judge.
        remaining = self._deadline - time.monotonic()
        step = call.judge(attempt, call.options.patience, remaining=remaining, shown=self._shown)
        if isinstance(step, Again):
            self._retry = step.retry
            if isinstance(result, ModelError):
                self._failure, result = result, result.billed
            self._discarded += () if result is None else (result,)
            return step.delay
        if isinstance(step, ModelError):
            raise self._annotated(step)
        assert isinstance(result, Response)
        response = _with_spending(result, self._discarded)
        if call.answer is None or isinstance(step, Called):
            self._response = response
        elif isinstance(step, Answered):
            self._response = replace(response, answer=step.value)
        else:
            raise _no_answer(attempt, step, response)
        return 0.0

    def _annotated(self, error: ModelError) -> ModelError:
        replies = self._discarded if error.partial is None else (*self._discarded, error.partial)
        if replies:
            error.partial = _with_spending(replies[-1], replies[:-1])
        if self._attempts > 1:
            error.add_note(f"This was the last of {self._attempts} attempts.")
        for adjustment in self._retry.adjustments:
            error.add_note(adjustment.reason)
        if error.retryable and error.retry_after:
            error.add_note(f"The provider asks for a wait of {error.retry_after:g} seconds.")
        return error


class BlockingExchange(Struct):
    """An exchange that never suspends, as a plain `Reply`."""

    _exchange: Exchange

    @property
    def response(self) -> Response[Any]:
        return self._exchange.response

    def read(self) -> Sequence[StreamEvent] | None:
        return finish(self._exchange.read())

    def close(self) -> None:
        finish(self._exchange.close())


async def pause(seconds: float) -> None:
    import asyncio  # Slow to import, and sync programs never need it.

    await asyncio.sleep(seconds)


def _with_spending(response: Response[Any], discarded: tuple[Response[Any], ...]) -> Response[Any]:
    """Add what the discarded replies used, since they were paid for too."""
    for reply in discarded:
        response = replace(response, usage=response.usage + reply.usage, cost=plus(response.cost, reply.cost))
    return response


def _no_answer(attempt: Attempt, verdict: Verdict, response: Response[Any]) -> AnswerError:
    name = attempt.target.name
    if isinstance(verdict, Invalid):
        return AnswerError(
            f"The reply of {name} is not a valid answer: {verdict.reason.rstrip('.')}. "
            "The reply is in this error's .response; an Agent would ask the model to correct it.",
            reason="invalid",
            response=response,
        )
    if isinstance(verdict, Refused):
        return AnswerError(
            f"{name} refused to answer: {str(response.refusal)!r}", reason="refusal", response=response
        )
    if isinstance(verdict, Paused):
        what = "paused before its answer. Add this error's .response.message to the prompt and call again"
    elif is_stall(response, attempt.fitted):
        what = "stalled, writing only whitespace. Call again with grammar='none'"
    else:
        what = "reached its output limit before the answer ended. Raise max_output_tokens, or lower reasoning"
    return AnswerError(f"{name} {what}.", reason="length", response=response)
