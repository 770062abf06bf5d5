"""Workers for a fleet. Temporal schedules, heartbeats and fails over; the log stays in PostgreSQL."""

from trimtab.core.errors import MissingExtraError

try:
    from trimtab.temporal.worker import run_worker, serve
except ModuleNotFoundError as error:
    if (error.name or "").startswith("trimtab"):
        raise
    raise MissingExtraError.of("temporal", "A worker") from error

__all__ = ["run_worker", "serve"]
