"""Calls as people and policies see them, and what a policy or a tool may say of one."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import UNSET, Struct

from trimtab.core.errors import ConfigurationError


class Call(Struct, frozen=True, repr_omit_defaults=True):
    """A tool call that the model asked for."""

    id: str
    """Unique in the run. A sub-agent's call is named through its parent's, as in `c2/c1`."""
    tool: str
    arguments: Mapping[str, Any]
    """For a policy, the typed values that the tool would get. On a `Run`, those values as plain JSON."""
    reason: str | None = None
    """Why it waits for approval, or why it is uncertain."""
    expires_at: float | None = None
    """When its approval lapses, or it stops waiting for a value."""
    attempts: int = 0
    choices: tuple[str, ...] | None = None
    """Set while it is a question that waits for the user. Empty if any answer will do."""


class Allow(Struct, frozen=True):
    """No objection. A tool that asks for approval still does."""


class Deny(Struct, frozen=True):
    """The call must not run."""

    reason: str
    """The model reads this."""


class Ask(Struct, frozen=True):
    """The call must wait for a person's approval."""

    reason: str | None = None
    """The approver reads this."""


class Defer(Struct, frozen=True):
    """Return this from a tool whose result will come later, through `run.provide`.

    Its body is not run again.
    """

    seconds: float | None = None
    """How long to wait. None is for ever."""
    default: Any = UNSET
    """The result if none comes in that time, which makes this a timer. Left out, the model reads an error."""

    def __post_init__(self) -> None:
        seconds = self.seconds
        if seconds is not None and not (isinstance(seconds, int | float) and 0 <= seconds < 1e10):
            raise ConfigurationError(f"Defer(seconds={seconds!r}) is not valid. Pass 0 or more, or None.")


class AskUser(Defer, frozen=True):
    """What `ask_user` returns."""

    choices: tuple[str, ...] = ()


Ruling = Allow | Deny | Ask | type[Allow] | type[Ask]
Policy = Callable[[Any, Call], Ruling | Awaitable[Ruling]]
