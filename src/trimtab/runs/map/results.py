"""What a map returns: its runs, and each of them as a flat record for a table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from trimtab.core.errors import NoAnswerError
from trimtab.core.request import JsonSchema
from trimtab.runs.identity import Opening
from trimtab.runs.journal import Journal, Snapshot
from trimtab.runs.machine import log
from trimtab.runs.machine.state import fold
from trimtab.runs.run import Run
from trimtab.runs.stores.protocol import Store
from trimtab.schema.values import TypeCodec, encode_result

T_co = TypeVar("T_co", covariant=True)
STATS = ("model", "input_tokens", "output_tokens", "cost", "seconds")


class Runs(list[Run[T_co]]):
    """A map's runs, in the order of its prompts."""

    def __init__(self, keys: Mapping[str, Any], runs: Iterable[Run[T_co]], codec: TypeCodec | None) -> None:
        super().__init__(runs)
        self._keys, self._schema = keys, codec.schema if codec else None

    def records(self) -> list[dict[str, Any]]:
        """A dict of plain values for each run, all with the same names, as `pandas.DataFrame` takes them.

        They are `key`, the answer's fields (or `answer`), `error`, `model`, `input_tokens`, `output_tokens`,
        `cost` and `seconds`. A field that has one of those names gets `answer_` before it.
        """
        results = [answer_or_error(run) for run in self]
        fields = answer_fields(self._schema, (answer for answer, error in results if error is None))
        names, ours = list(fields), ("key", "error", *STATS)
        for at, field in enumerate(fields):
            while field in ours and names[at] in (*ours, *fields):
                names[at] = f"answer_{names[at]}"
        return [
            {"key": self._keys.get(run.id, run.id)}
            | dict(zip(names or ["answer"], answer_values(answer, fields), strict=True))
            | {"error": error}
            | dict(zip(STATS, stats(run), strict=True))
            for run, (answer, error) in zip(self, results, strict=True)
        ]


class Unasked(Run[Any]):
    """An item that the cap left out. It is not stored, since a worker would then drive it."""

    __slots__ = ("_created", "_why")

    def __init__(self, store: Store, new: Opening, why: str) -> None:
        super().__init__(Snapshot.of(Journal(store, new.run.id, fold([new.created]))), None, slim=True)
        self._created, self._why = new.created, why

    @property
    def events(self) -> list[log.Event]:
        """The log that it would begin with."""
        return [self._created]

    def explain(self) -> str:
        """Why it was not asked, and how to go on."""
        return f"It was not asked. {self._why}"


def answer_or_error(run: Run[Any]) -> tuple[Any, str | None]:
    """The answer as JSON values, after its type's validators and defaults. Or why there is none."""
    if run.outcome != "completed":
        word = "stopped" if isinstance(run, Unasked) else run.outcome or run.status
        return None, f"{word}: {run.error or run.explain()}"
    try:
        answer = run.answer
    except NoAnswerError as error:
        return None, f"answer_invalid: {error}"
    return answer if type(answer) is str else msgspec.json.decode(encode_result([answer]))[0], None


def answer_fields(schema: JsonSchema | None, answers: Iterable[Any]) -> list[str]:
    """The fields that become columns. With none, the whole answer is one column."""
    if schema is None:
        return []
    fields = dict.fromkeys(schema.get("properties", ()))
    for answer in answers:
        if not isinstance(answer, dict):
            return []
        fields.update(dict.fromkeys(answer))
    return list(fields)


def answer_values(answer: Any, fields: Sequence[str]) -> list[Any]:
    """The cells under those columns."""
    return [(answer or {}).get(name) for name in fields] if fields else [answer]


def stats(run: Run[Any]) -> list[Any]:
    """The values of `STATS`. The model is the one that gave the last reply, which may be a fallback."""
    cost = None if run.cost is None else float(run.cost)
    return [run._model, run.usage.input_tokens, run.usage.output_tokens, cost, round(float(run._seconds), 3)]
