"""What a client applies to all of its calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from trimtab.client.cache import remember
from trimtab.client.state import Target
from trimtab.core.errors import ModelError
from trimtab.core.request import Deadlines
from trimtab.core.response import Adjustment
from trimtab.fit import is_deviation

if TYPE_CHECKING:
    from trimtab.client.trace import TraceFiles

_WARNINGS_KEPT = 10_000


class Options(Struct, frozen=True):
    strict: bool
    retries: int
    deadlines: Deadlines | None
    trace: TraceFiles | None
    warned: dict[tuple[str | None, str, str, str], object] = {}

    def refuse_deviations(self, target: Target, adjustments: Sequence[Adjustment]) -> None:
        if self.strict and (changes := "; ".join([str(a) for a in adjustments if is_deviation(a)])):
            raise ModelError(
                f"{target.name} cannot take this request as it is, and the client is strict. {changes}. "
                "Change the request, or leave out strict=True to have it adjusted.",
                kind="invalid_request",
                provider=target.provider,
            )

    def warn_once(self, target: Target, adjustments: Sequence[Adjustment]) -> None:
        operation = target.intent.operation
        for adjustment in adjustments:
            key = (operation, target.provider, target.model, adjustment.field)
            if key in self.warned:
                continue
            # Of the threads that race here, only the one whose mark is kept speaks.
            mark = object()
            if remember(self.warned, key, mark, _WARNINGS_KEPT) is mark:
                warn("%s%s: %s", target.name, f" ({operation})" if operation else "", adjustment)


def warn(message: str, *values: object) -> None:
    import logging

    logging.getLogger("trimtab").warning(message, *values)
