"""A map's progress, on standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console

if TYPE_CHECKING:
    from trimtab.runs.batch import MapProgress


@contextmanager
def progress_bar(first: MapProgress) -> Iterator[Callable[[MapProgress], object]]:
    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}"),
    )
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=first.total)

        def report(progress: MapProgress) -> None:
            cost = "cost unknown" if progress.cost is None else f"${progress.cost:.4f}"
            missing = f", {progress.without_answer} without an answer" if progress.without_answer else ""
            bar.update(task, completed=progress.done, description=cost + missing)

        yield report
