"""One call of a client, from its first attempt to its response."""

from __future__ import annotations

import time
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trimtab.client.attempt import Attempt
from trimtab.client.state import Again, Progress
from trimtab.client.steps import Prepared
from trimtab.client.verdicts import Answered, Calls, Invalid, Paused, Refused, Verdict, is_stall
from trimtab.core.errors import AnswerError, ModelError
from trimtab.core.messages import Message
from trimtab.core.response import Response, plus

START = Progress()


class Call(Struct, eq=False):
    _prepared: Prepared
    _messages: tuple[Message, ...]
    response: Response[Any] | None = None
    _deadline: float = 0.0
    _progress: Progress = START
    _attempts: int = 0
    _discarded: tuple[Response[Any], ...] = ()
    _failure: ModelError | None = None

    def complete(self) -> Response[Any]:
        while self.response is None:
            attempt = self.attempt(False)
            result: Response[Any] | ModelError
            try:
                result = attempt.send(self.remaining())
            except ModelError as error:
                result = error
            if delay := self.settle(attempt, result):
                time.sleep(delay)
        return self.response

    async def acomplete(self) -> Response[Any]:
        while self.response is None:
            attempt = self.attempt(False)
            result: Response[Any] | ModelError
            try:
                result = await attempt.asend(self.remaining())
            except ModelError as error:
                result = error
            if delay := self.settle(attempt, result):
                await pause(delay)
        return self.response

    def remaining(self) -> float:
        return self._deadline - time.monotonic()

    def attempt(self, stream: bool) -> Attempt:
        if not self._attempts:
            self._deadline = time.monotonic() + self._prepared.timeout
        self._attempts += 1
        try:
            return self._prepared.attempt(self._messages, self._progress, stream=stream)
        except ModelError as error:
            # When a fallback cannot take the request, the reason for needing it must not be lost.
            if self._failure is not None:
                raise error from self._failure
            raise

    def settle(self, attempt: Attempt, result: Response[Any] | ModelError, shown: bool = False) -> float:
        """Set `response`, or raise, or return the seconds to wait before the next attempt."""
        step = self._prepared.decide(attempt, result, remaining=self.remaining(), shown=shown)
        if isinstance(step, Again):
            self._progress = step.progress
            self._discard(result)
            return step.delay
        if isinstance(step, ModelError):
            raise self._reported(step)
        assert isinstance(result, Response)
        response = _with_spending(result, self._discarded) if self._discarded else result
        if self._prepared.answer is None or isinstance(step, Calls):
            self.response = response
        elif isinstance(step, Answered):
            self.response = replace(response, answer=step.value)
        else:
            raise _no_answer(attempt, step, response)
        return 0.0

    def _discard(self, result: Response[Any] | ModelError) -> None:
        if isinstance(result, Response):
            self._discarded += (result,)
            return
        self._failure = result
        if result.partial is not None and result.partial.usage.total_tokens is not None:
            self._discarded += (result.partial,)

    def _reported(self, error: ModelError) -> ModelError:
        replies = self._discarded if error.partial is None else (*self._discarded, error.partial)
        if replies:
            error.partial = _with_spending(replies[-1], replies[:-1])
        if self._attempts > 1:
            error.add_note(f"This was the last of {self._attempts} attempts.")
        for adjustment in self._progress.adjustments:
            error.add_note(adjustment.reason)
        if error.retryable and error.retry_after:
            error.add_note(f"The provider asks for a wait of {error.retry_after:g} seconds.")
        return error


async def pause(seconds: float) -> None:
    import asyncio

    await asyncio.sleep(seconds)


def _with_spending(response: Response[Any], discarded: tuple[Response[Any], ...]) -> Response[Any]:
    """A discarded reply was still paid for."""
    usage, cost = response.usage, response.cost
    for reply in discarded:
        usage, cost = usage + reply.usage, plus(cost, reply.cost)
    return replace(response, usage=usage, cost=cost)


def _no_answer(attempt: Attempt, verdict: Verdict, response: Response[Any]) -> AnswerError:
    name = attempt.route.target.name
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
    elif is_stall(response, attempt.binding.fitted):
        what = "stalled, writing only whitespace. Call again with grammar='none'"
    else:
        what = "reached its output limit before the answer ended. Raise max_output_tokens, or lower reasoning"
    return AnswerError(f"{name} {what}.", reason="length", response=response)
