"""The steps of a model call: attempt, interpret, decide.

`Client` and `Agent` each drive these with a loop of their own, so that a run can log and cancel between
attempts, while every decision is made here, once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from trimtab.client import recovery
from trimtab.client.attempt import Attempt
from trimtab.client.options import Options
from trimtab.client.replies import AsyncReply, Reply
from trimtab.client.route import Route
from trimtab.client.state import Again, Progress, Setup, Target
from trimtab.client.verdicts import (
    Answered,
    Calls,
    Cut,
    Invalid,
    Paused,
    Refused,
    Verdict,
    interpret,
    is_stall,
)
from trimtab.core.errors import ModelError
from trimtab.core.messages import Message
from trimtab.core.request import Deadlines
from trimtab.core.response import Plan, Response
from trimtab.fit import check_messages
from trimtab.fit.history import fit_history

if TYPE_CHECKING:
    from trimtab.schema.values import TypeCodec

__all__ = [
    "Again",
    "Answered",
    "AsyncReply",
    "Attempt",
    "Calls",
    "Cut",
    "Invalid",
    "Paused",
    "Prepared",
    "Progress",
    "Refused",
    "Reply",
    "Setup",
    "Target",
    "Verdict",
]


class Prepared(Struct, frozen=True, eq=False):
    """A `Setup` that is ready to send. It is safe to share, and cheaper the more it is used."""

    options: Options
    routes: tuple[Route, ...]
    answer: TypeCodec | None
    system: str | None
    timeout: float
    """Seconds for one call, over all its attempts."""
    deadlines: Deadlines
    """The limits of each attempt."""

    @classmethod
    def of(cls, options: Options, routes: tuple[Route, ...], answer: TypeCodec | None) -> Prepared:
        deadlines, first = options.deadlines or Deadlines(), routes[0]
        # By default, a model that hangs leaves time for the next.
        prepared = cls(options, routes, answer, None, deadlines.whole_call * len(routes), deadlines)
        return prepared.given(first.setup.system, first.target.intent.timeout)

    def given(self, system: str | None, timeout: float | None) -> Prepared:
        """The same preparation, and its caches, for a call with these two settings."""
        if timeout is None:
            return Prepared(self.options, self.routes, self.answer, system, self.timeout, self.deadlines)
        # Default limits must not cut a caller's timeout short.
        deadlines = self.options.deadlines or Deadlines(timeout)
        return Prepared(self.options, self.routes, self.answer, system, timeout, deadlines)

    def attempt(self, messages: Sequence[Message], progress: Progress, *, stream: bool = False) -> Attempt:
        """Build the next request, with no I/O."""
        if progress.target >= len(self.routes):
            # A run was resumed with a shorter list of models.
            progress = progress.next_turn()
        route = self.routes[progress.target]
        target, row = route.target, route.lm.provider
        if progress.stalled and target.name in progress.stalled:
            progress = replace(progress, fallback=replace(progress.fallback, no_format=True))
        stale = target.name in progress.stale_reasoning if progress.stale_reasoning else False
        binding = route.bind(self.system, progress.fallback, stream, stale)
        check_messages(messages, target.capabilities)
        messages, translated = fit_history(
            messages, provider=target.provider, model=target.model, dialect=row.dialect, quirks=row.quirks
        )
        adjustments = binding.fitted.adjustments + translated
        if adjustments or progress.adjustments:
            self.options.refuse_deviations(target, adjustments)
            adjustments = progress.adjustments + adjustments
            self.options.warn_once(target, adjustments)
        endpoint = binding.endpoint
        plan = Plan(route.resolution, endpoint.url, endpoint.encode(messages), adjustments)
        return Attempt(self, route, binding, progress, messages, plan)

    def decide(
        self, attempt: Attempt, result: Response[Any] | ModelError, *, remaining: float, shown: bool = False
    ) -> Again | Verdict | ModelError:
        """Say what follows an attempt. An `Again` after a response discards that response.

        `shown` means that some of the reply has reached a reader who cannot be told to forget it.
        """
        if isinstance(result, ModelError):
            return result if shown else self._recover(attempt, result, remaining)
        fitted, progress = attempt.binding.fitted, attempt.progress
        verdict = interpret(result, fitted, self.answer)
        if type(verdict) is Invalid and fitted.schema_held and not progress.fallback.release_schema:
            return Again(replace(progress, fallback=replace(progress.fallback, release_schema=True)))
        if type(verdict) is Cut and is_stall(result, fitted):
            if remaining > 0 and not (shown or self.options.strict or progress.fallback.no_format):
                return Again(replace(progress, stalled=(*progress.stalled, attempt.route.target.name)))
        return verdict

    def _recover(self, attempt: Attempt, error: ModelError, remaining: float) -> Again | ModelError:
        progress, request = attempt.progress, attempt.binding.request
        target = attempt.route.target
        rejected = recovery.is_rejection(error)
        if rejected and progress.fallback.no_format:
            return recovery.malformed(error)
        step: Again | ModelError
        if rejected and request.output is not None and not self.options.strict:
            step = Again(recovery.after_rejection(error, progress, request, target))
        elif (
            recovery.is_stale_reasoning(error)
            and attempt.route.lm.provider.dialect == "messages"
            and target.name not in progress.stale_reasoning
        ):
            step = Again(replace(progress, stale_reasoning=(*progress.stale_reasoning, target.name)))
        else:
            targets = [route.target for route in self.routes]
            step = recovery.after_failure(
                error, progress, targets, self.options.retries, recovery.draw_jitter()
            )
        return error if isinstance(step, Again) and step.delay >= remaining else step
