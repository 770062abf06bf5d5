"""All that Temporal knows of a run: its id, and whether it may have work.

Temporal replays this code against recorded histories, so a change to its steps needs `workflow.patched`.
"""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW = "TrimtabRun"
ADVANCE = "advance"
WAKE = "wake"
HEARTBEAT_TIMEOUT = timedelta(seconds=5)
ROUNDS = 20
"""After so many wake-ups the history starts afresh. Turns and retries add nothing to it."""

# No back-off: the attempt after a worker's death must come promptly, however many went before.
_RETRY = RetryPolicy(initial_interval=timedelta(seconds=1), backoff_coefficient=1)


@workflow.defn(name=WORKFLOW, sandboxed=False)
class RunWorkflow:
    """Ends as soon as nothing is due. The next wake-up starts it again."""

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, run_id: str) -> None:
        for _ in range(ROUNDS):
            self._woken = False
            due_in: float | None = await workflow.execute_activity(
                ADVANCE,
                run_id,
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=_RETRY,
            )
            if due_in is not None:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=due_in)
            elif not self._woken:
                return
        workflow.continue_as_new(run_id)
