"""The events of a run's log, and their JSON.

Users' stores hold these for good: add events and fields with defaults, and never change a tag or a field.
"""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any, Literal, Union, cast

import msgspec
from msgspec import Struct, field

from trimtab.client.retry import RetryState
from trimtab.core.errors import RunError, StoreError, TrimtabError
from trimtab.core.messages import Attachment, Dialect, Message
from trimtab.core.model_errors import Cause, ContextOverflowError, Delivery, ErrorKind, ModelError
from trimtab.core.response import Adjustment, FinishReason, Usage
from trimtab.core.text import well_formed
from trimtab.runs.machine.view import View

FORMAT = 2
"""What a new log begins as."""
NEWEST_FORMAT = 3
"""A log moves to this only once it needs to, so that an older release can still read all the others."""
Outcome = Literal[
    "completed",
    "answer_invalid",
    "refused",
    "output_limited",
    "budget_exhausted",
    "budget_unverifiable",
    "cancelled",
    "failed",
]
Mode = Literal["steer", "join", "queue", "answer"]
Effect = Literal["default", "repeatable", "read_only", "agent"]
How = Literal[
    "returned",
    "failed",
    "invalid",
    "denied",
    "rejected",
    "expired",
    "settled",
    "late",
    "provided",
    "timed_out",
    "withdrawn",
    "under_way",
    "recorded",
]


class Failure(Struct, frozen=True, omit_defaults=True):
    """An error as data. It never holds the text of an exception from the user's code."""

    message: str
    code: str = RunError.code
    kind: ErrorKind | None = None
    delivery: Delivery = "not_sent"
    status: int | None = None
    retry_after: float | None = None
    provider: str | None = None
    provider_code: str | None = None
    cause: Cause | None = None

    @classmethod
    def of(cls, error: ModelError) -> "Failure":
        return cls(well_formed(str(error)), *[getattr(error, name) for name in cls.__struct_fields__[1:]])

    def error(self, run_id: str) -> TrimtabError:
        if self.kind is None:
            return RunError(self.message, run_id=run_id)
        kind = ContextOverflowError if self.code == ContextOverflowError.code else ModelError
        return kind(self.message, **{name: getattr(self, name) for name in self.__struct_fields__[2:]})


class Output(Struct, frozen=True, omit_defaults=True):
    """What a tool gave, or what was given in its place, as the model would read it."""

    content: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()


class Fork(Struct, frozen=True, omit_defaults=True):
    """Where a run was forked from. The sub-agents of a fork have one too."""

    run: str
    turn: int
    recorded: dict[str, tuple[Output, ...]] = {}
    """The original's results, by agent, tool and arguments."""
    view: View | None = None
    """What the original would have sent, with all its effects. None if the transcript says as much."""
    has_called: bool = False


def run_of(conversation: str | None, number: int) -> str:
    """The id of a conversation's run, counted from 1."""
    return f"{conversation}#{number}"


class Event(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    """One entry of a run's log."""

    at: float
    """Seconds since the epoch."""


class Created(Event, frozen=True, tag="created"):
    """The first event: what the run was asked."""

    format: int
    agent: str
    messages: tuple[Message, ...]
    nonce: str
    """The random root of idempotency keys, so that a reused run id never reuses one."""
    parent: str | None = None
    labels: dict[str, str] = {}
    conversation: str | None = None
    number: int = 0
    """Its place in the conversation, from 1."""
    after: int = 0
    """In a conversation, how many events of the run before this one it follows on from."""
    message_ids: dict[str, str] = {}
    """The ids that senders gave these messages, each with a digest of its message."""
    carried: int = 0
    """How many of the messages were first posted to the run before."""
    fork: Fork | None = None

    @property
    def run(self) -> str:
        """The id of a conversation's run."""
        return run_of(self.conversation, self.number)


class Configured(Event, frozen=True, tag="configured"):
    """Everything but the messages that decides a request's bytes."""

    models: tuple[str, ...]
    """What the agent declares."""
    setup: msgspec.Raw
    switched_to: tuple[str, ...] = ()
    """What `resume(model=)` put in its place."""
    result_bytes: int = 1 << 20
    """The agent's limit on a tool's result, for those who give one without having the agent."""
    sets_aside: bool = False
    """A larger result is kept whole, and the model is shown its start."""
    redacts: bool = False
    rows: tuple[tuple[str, Dialect, msgspec.Raw], ...] = ()
    """The name, dialect and quirks of each provider that the user defined, for building a request again."""


class Upgraded(Event, frozen=True, tag="upgraded"):
    """What follows would be misread by a release that knows only an older format, so that must refuse it.

    In format 3, a sub-agent's call can be left under way, an answer is passed down to sub-agents, a late
    result can be set aside, and a ceiling can be for one turn. A run that begins in it also lists, as
    effects, the calls that the end of the run before it cut off.
    """

    format: int


class Resumed(Event, frozen=True, tag="resumed"):
    """A driver took the run up again. This reopens a failed run."""


class Reopened(Event, frozen=True, tag="reopened"):
    """A run that ended with no answer gets another go, because what stopped it has changed."""


class ClockStepped(Event, frozen=True, tag="clock_stepped"):
    """The system's clock was set. The jump is not time that the run has worked or waited."""

    seconds: float


class Faulted(Event, frozen=True, tag="faulted"):
    """The run must fail. It first lets its running tools end, so that none becomes uncertain."""

    failure: Failure


class Asking(Event, frozen=True, tag="asking"):
    """Committed before a request is sent, so that one which a crash cuts off is still counted."""

    stream: bool = False


class Batched(Event, frozen=True, tag="batched"):
    """The announced request goes in a batch. It is logged before that is sent, and again as more is known."""

    label: str
    item: str
    lead: str
    """The run whose log decides whether the batch is sent or called off."""
    sender: str
    """The process that is to send it."""
    since: float
    """When it was gathered, and then when its submit began."""
    sent: int
    """The CRC-32 of the request's body."""
    is_lead: bool = False
    account: str = ""
    """A short digest that shows whether the same key is used to look for it."""
    count: int | None = None
    """How many items it has. The lead logs this just before the submit."""
    until: float | None = None
    """When a submit of unknown outcome had stopped."""
    id: str | None = None
    """The provider's."""
    is_uncertain: bool = False
    """It may have been paid for, and cannot be found."""


class Dropped(Event, frozen=True, tag="dropped"):
    """The request was given up before its reply was whole. With no usage, it was never sent."""

    usage: Usage | None = None
    """An estimate, since the provider may bill it and never said how much."""
    cost: Decimal | None = None


class Replied(Event, frozen=True, tag="replied"):
    """The model gave a whole reply."""

    message: Message
    finish: FinishReason
    usage: Usage
    seconds: float
    cost: Decimal | None = None
    adjustments: tuple[Adjustment, ...] = ()
    """Those that the run had not seen before."""
    arguments: tuple[str | None, ...] = ()
    """One for each call to be run: None, or its text once the schema's projection is undone."""
    discarded: bool = False
    """Paid for, but asked again, and so not part of the conversation."""
    retry: RetryState = field(default=RetryState(), name="progress")
    sent: int | None = None
    """The CRC-32 of the request's body."""


class AttemptFailed(Event, frozen=True, tag="attemptfailed"):
    """A request to the model failed."""

    failure: Failure
    retry: RetryState = field(default=RetryState(), name="progress")
    delay: float = 0
    usage: Usage | None = None
    """What the provider counted, if it said."""
    cost: Decimal | None = None
    ceiling: int | None = None
    """After an overflow: our estimate of the tokens that proved too many."""
    for_one_turn: bool = False
    """The ceiling says nothing of later turns: it is a fallback's, or rests on a guess at a file's size."""


class Corrected(Event, frozen=True, tag="corrected"):
    """The model is told what was wrong with its reply, and asked again."""

    message: Message
    slip: bool = False
    """It was a broken tool call or an empty reply, and so does not use up one of `answer_attempts`."""


class Proposed(Event, frozen=True, tag="proposed"):
    """The last reply is a valid answer, and the agent's `check` has yet to rule on it."""

    answer: str | None = None


class Posted(Event, frozen=True, tag="posted"):
    """A message came for the conversation while this run was open."""

    message: Message
    id: str
    digest: str | None = None
    """Set if the sender chose the id, which must then be remembered."""
    mode: Mode = "steer"
    """The first two join the run at its next turn, and `steer` also withdraws the calls not yet started.
    `queue` waits for the next run. `answer` is like `steer`, but is the result of an open question."""


class Joined(Event, frozen=True, tag="joined"):
    """The messages that were posted so far are added to what the model is sent."""


class Superseded(Event, frozen=True, tag="superseded"):
    """Another run follows on from this one, which can therefore never be reopened."""

    handed_over: bool = False
    """That run has the messages which this one left unanswered."""


class Delivered(Event, frozen=True, tag="delivered"):
    """The result of a call that was left under way has been posted to the conversation.

    For a sub-agent, the results of all that it left under way have been.
    """

    call: str


class SetAside(Event, frozen=True, tag="set_aside"):
    """In the first `upto` messages that are sent, each large result gives way to a note on how to read it."""

    upto: int
    late: bool = False
    """It is the results that came as messages that go, and not those of tools."""


class Summarised(Event, frozen=True, tag="summarised"):
    """The first `upto` messages that are sent, less the task, give way to this summary."""

    upto: int
    message: Message
    usage: Usage
    cost: Decimal | None = None
    offers_reader: bool = False
    keeps_task: bool = True


class Checkpoint(Event, frozen=True, tag="checkpoint"):
    """A copy of the state, so that a long log need not be read from its start. It adds no fact."""

    index: int
    version: int
    """A reader that does not know it folds the whole log."""
    state: msgspec.Raw


class Ended(Event, frozen=True, tag="ended"):
    """The run has its outcome."""

    outcome: Outcome
    answer: str | None = None
    """A typed answer's own JSON. A plain answer is the last reply's text."""
    failure: Failure | None = None
    by: str | None = None


class CallEvent(Event, frozen=True):
    """Something happened to one tool call."""

    call: str


class Asked(CallEvent, frozen=True, tag="asked"):
    """The call waits for a person's approval."""

    reason: str | None = None
    expires_at: float | None = None
    shown: str | None = None
    """The arguments as they will run, if the tool's types made them differ from the model's."""


class Approved(CallEvent, frozen=True, tag="approved"):
    """A person let the call run."""

    by: str | None = None
    arguments: str | None = None
    """All of them, if that person changed any."""
    shown: str | None = None


class Started(CallEvent, frozen=True, tag="started"):
    """Committed before the tool's body runs."""

    effect: Effect
    child: str | None = None


class Finished(CallEvent, frozen=True, tag="finished"):
    """The call has the result that the model will read, whether or not it ran."""

    how: How
    content: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()
    by: str | None = None
    key: str | None = None
    """In a fork, which of the original's calls it matched."""


class Doubted(CallEvent, frozen=True, tag="doubted"):
    """The call is uncertain: it began, gave no result, and may have had its effect."""

    reason: str
    running_in: str | None = None
    """The process in which the body may still be running."""


class Requeued(CallEvent, frozen=True, tag="requeued"):
    """The call may be started again."""

    reason: str
    by: str | None = None
    delay: float = 0
    unstarted: bool = False
    """Its driver left between saving the start and running the body."""


class Parked(CallEvent, frozen=True, tag="blocked"):
    """The call waits for something outside its driver, and holds no thread meanwhile."""

    waiting: int = 0
    """How many of its sub-agent's calls wait for a person."""
    until: float | None = None
    """When a deferred call stops waiting for a value."""
    default: Output | None = None
    choices: tuple[str, ...] | None = None
    """Set if it is a question to the user. Empty if any answer will do."""


class Provided(CallEvent, frozen=True, tag="provided"):
    """A value is kept: until its call's body defers, or until it is posted to the conversation."""

    output: Output
    by: str | None = None


class ChildSpent(CallEvent, frozen=True, tag="childspent"):
    """A sub-agent's running totals."""

    usage: Usage
    cost: Decimal | None = None


_KINDS = {*Event.__subclasses__(), *CallEvent.__subclasses__()} - {CallEvent}
_decode = msgspec.json.Decoder(cast(Any, Union[*_KINDS])).decode
encode = msgspec.json.Encoder().encode


def decode(run_id: str, records: Iterable[bytes]) -> list[Event]:
    """Raises `StoreError` for a log that is damaged, or that a newer Trimtab wrote."""
    try:
        events: list[Event] = [_decode(record) for record in records]
        for event in events:
            if isinstance(event, (Created, Upgraded)) and event.format > NEWEST_FORMAT:
                raise ValueError(
                    f"it has format {event.format}, and this Trimtab reads up to {NEWEST_FORMAT}"
                )
    except ValueError as error:
        raise StoreError(
            f"Cannot read the log of run {run_id!r}: {error}. If a newer Trimtab wrote it, upgrade; "
            "otherwise restore the store from a backup."
        ) from None
    return events
