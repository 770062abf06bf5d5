"""The seam for tracing. With no tracer installed, it costs one attribute read."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from trimtab.core.request import Request
from trimtab.core.response import Plan, Response, Usage


class Span(Protocol):
    def current(self) -> AbstractContextManager[object]:
        """Make this the parent of spans that other code starts."""

    def end(self, result: Response[Any] | Usage | str | None = None, error: str | None = None) -> None:
        """`result` is a model call's response, a run's usage or a tool's text. `error` is a short class."""


class Tracer(Protocol):
    """A `parent` of None means whichever span is current."""

    def model(self, plan: Plan, request: Request, parent: Span | None) -> Span: ...
    def run(self, agent: str, run_id: str) -> Span: ...
    def tool(self, name: str, call_id: str, arguments: str, parent: Span | None) -> Span: ...


tracer: Tracer | None = None
