"""Random crashes, decisions, cancellations and takeovers, between two drivers that compete for one run.

`Chats` does the same to a conversation, with messages, values, timers and compaction.
"""

import contextlib
import itertools
import sys
import time
from collections import Counter
from unittest import mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from msgspec.structs import replace

import trimtab as tt
from tests.support.agents import MODEL, Model
from tests.support.crashes import (
    EFFECTS,
    WAITS,
    clerk,
    desk,
    look_up,
    resolve,
    see_through,
    seen_by,
    start_after_the_body,
)
from trimtab.runs.driver import jobs
from trimtab.runs.journal import Journal
from trimtab.runs.machine import log
from trimtab.runs.machine.state import fold
from trimtab.runs.stores.memory import MemoryStore
from trimtab.runs.timeline import timeline

STREAMED = b'"stream":true,"stream_options":{"include_usage":true},'
SIDES = st.sampled_from([0, 1])


class Died(BaseException):
    pass


class Process:
    """A view of the store from a process that can die at any commit, or lose its claims and live on."""

    def __init__(self, store, acknowledged):
        self._store, self._acknowledged = store, acknowledged
        self.claims, self.fuse, self.dead = [], None, False
        self.at_fuse = None
        """What happens there in place of its death. It comes just before a write."""

    def __getattr__(self, name):
        return getattr(self._store, name)

    def lose_claims(self):
        while self.claims:
            self._store.release(*self.claims.pop())

    def _tick(self, is_before=True):
        if self.fuse is not None and (is_before or not self.at_fuse):
            self.fuse -= 1
        if self.fuse == 0 and self.at_fuse:
            self.fuse = None
            self.at_fuse()
        if self.dead or self.fuse == 0:
            self.dead = True
            self.lose_claims()
            raise Died

    def _claimed(self, id, epoch):
        if epoch:
            self.claims.append((id, epoch))
        self._tick(False)
        return epoch

    def create(self, run, events):
        self._tick()
        return self._claimed(run.id, self._store.create(run, events))

    def claim(self, id):
        self._tick()
        return self._claimed(id, self._store.claim(id))

    def append(self, commit):
        self._tick()
        if written := self._store.append(commit):
            self._acknowledged.append(commit)
        self._tick(False)
        return written

    def submit(self, runs):
        self._tick()
        self._store.submit(runs)
        self._tick(False)


class Runs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store, self.effects, self.requests, self.acknowledged = MemoryStore(), [], [], []
        self.operator = desk(MODEL, tt.RunStore(self.store), self.effects, self.requests)
        self.drivers, self.approved, self.rejected = {}, set(), False
        self.effects_at_cancel = None

    def driver(self, side):
        if side not in self.drivers:
            process = Process(self.store, self.acknowledged)
            agent = self.operator.using(store=tt.RunStore(process))
            self.drivers[side] = process, agent.stream("go", id="r")
        return self.drivers[side]

    def run(self):
        return self.operator.load("r") if self.store.info("r") else None

    @rule(side=SIDES, events=st.integers(1, 30))
    def drive(self, side, events):
        process, stream = self.driver(side)
        try:
            for _ in range(events):
                next(stream)
        except (StopIteration, Died, tt.RunBusyError):
            del self.drivers[side]

    @rule(side=SIDES, moments=st.integers(1, 8))
    def crash(self, side, moments):
        self.driver(side)[0].fuse = moments
        self.drive(side, 1000)

    @rule(side=SIDES)
    def freeze_until_the_lease_ends(self, side):
        self.driver(side)[0].lose_claims()

    @rule(last=st.booleans(), verdict=st.sampled_from(["approve"] * 4 + ["reject"]))
    def decide(self, last, verdict):
        if (run := self.run()) and run.pending:
            call = run.pending[-last]
            getattr(run, verdict)(call.id)
            self.approved |= {call.tool} if verdict == "approve" else set()
            self.rejected |= verdict == "reject"
            with pytest.raises(tt.StaleDecisionError):
                run.approve(call.id)

    @rule()
    def look_into_what_is_uncertain(self):
        if (run := self.run()) and run.uncertain and not run.outcome:
            with contextlib.suppress(tt.RunBusyError):
                resolve(run, run.uncertain[0], self.effects)

    @rule(really=st.integers(0, 5))
    def cancel(self, really):
        if really == 5 and (run := self.run()) and not run.outcome:
            run.cancel()
            self.effects_at_cancel = list(self.effects)

    @invariant()
    def nothing_is_done_twice_unapproved_or_after_a_cancellation(self):
        assert len(self.effects) == len(set(self.effects)), "an effect was repeated"
        assert {line.split()[1] for line in self.effects} & {"refund", "credit"} <= self.approved
        assert self.effects_at_cancel in (None, self.effects)

    @rule(really=st.integers(0, 5))
    def look_a_month_ahead(self, really):
        if really == 5:
            with mock.patch("time.time", return_value=time.time() + 30 * 86400):
                self.a_listing_and_its_run_agree()

    @invariant()
    def a_listing_and_its_run_agree(self):
        store = self.operator.store
        for parent in (None, "r"):
            for info in store.list(parent=parent):
                run = store.load(info.id)
                waiting = len(run.pending) + len(run.uncertain)
                assert (info.status, info.outcome, info.waiting) == (run.status, run.outcome, waiting)
                assert (info.turns, info.tokens, info.cost) == (run.turns, run.usage.total_tokens, run.cost)
                assert (info.id in [each.id for each in store.list(parent=parent, waiting=True)]) == bool(
                    waiting
                )
                for status in ("working", "unattended", "suspended", "finished"):
                    listed = [each.id for each in store.list(parent=parent, status=status)]
                    assert (info.id in listed) == (status == run.status)

    @invariant()
    def the_history_can_be_sent(self):
        if run := self.run():
            Model().client.plan(MODEL, [*run.messages, tt.Message.user("and?")])

    def teardown(self):
        for process, stream in self.drivers.values():
            process.dead = True
            with contextlib.suppress(Died):
                stream.close()
            process.lose_claims()
        run = see_through(self.operator, self.effects)
        assert len(self.effects) == len(set(self.effects)), "an effect was repeated"
        for commit in self.acknowledged:
            assert self.store.read(commit.run_id, commit.after)[: len(commit.events)] == commit.events
        assert run.outcome == ("completed" if self.effects_at_cancel is None else "cancelled")
        if run.outcome == "completed" and not self.rejected:
            unbroken = []
            see_through(desk(MODEL, ":memory:", [], unbroken), [])
            assert {body.replace(STREAMED, b"") for body in self.requests} == set(unbroken)
            assert sorted(line.split()[1] for line in self.effects) == EFFECTS


TOOLS = [*WAITS.split(), "later", "read"]
ASKS = st.lists(st.sampled_from([*TOOLS, *[f"helper:{tool}" for tool in TOOLS]]), max_size=4, unique=True)
ACTS = st.one_of(
    st.tuples(st.just("post"), ASKS, st.sampled_from([False, False, True])),
    st.tuples(st.just("give"), st.integers(0, 3)),
    st.tuples(st.sampled_from(["approve", "look_up", "wait_an_hour", "work", "cancel"]), st.integers(0, 3)),
)


class Effects(list):
    """Notes each effect of a call that the model asked for before the latest steering message."""

    def __init__(self, machine):
        self.machine, self.overtaken = machine, []

    def append(self, line):
        super().append(line)
        if int(line.split()[3]) < self.machine.steered():
            self.overtaken.append(line)


class Chats(RuleBasedStateMachine):
    """Runs are driven only when `store.due` names them, as by a worker that hears of nothing."""

    def __init__(self):
        super().__init__()
        self.store, self.effects, self.requests, self.acknowledged = MemoryStore(), Effects(self), [], []
        self.operator = clerk(tt.RunStore(self.store), self.effects, self.requests, nap=600)
        self.numbers, self.posted, self.steering, self.given = itertools.count(1), [], {}, []
        self.ahead, real = 0, time.time
        self.clock = mock.patch("time.time", lambda: real() + self.ahead)
        self.clock.start()

    def infos(self):
        return [self.store.info(id) for id in list(self.store._runs)]

    def runs(self, agent):
        return [agent.load(info.id) for info in self.infos() if info.conversation]

    def stored(self, text):
        return any(f'"{text}"'.encode() in each for info in self.infos() for each in self.store.read(info.id))

    def steered(self):
        return max([n for n, text in self.steering.items() if self.stored(text)], default=0)

    def nth(self, agent, need, n):
        found = [
            (run, call) for run in self.runs(agent) for call in getattr(run, need) if call.tool != "timer"
        ]
        return [found[n % len(found)]] if found else []

    # What people and workers do. Each takes the agent of the process that does it.

    def post(self, agent, asks, queue):
        text = f"m{(n := next(self.numbers))} " + " ".join(asks)
        self.steering |= {} if queue else {n: text}
        self.posted.append(text)
        agent.conversation("c").post(text, id=str(n), queue=queue)

    def give(self, agent, n):
        for run, call in self.nth(agent, "deferred", n):
            run.provide(call.id, value := f"<value {next(self.numbers)}>")
            self.given.append((run.id, value))

    def approve(self, agent, n):
        for run, call in self.nth(agent, "pending", n):
            run.approve(call.id, arguments={"amount": 60})

    def look_up(self, agent, n):
        for run, call in self.nth(agent, "uncertain", n):
            look_up(run, call, self.effects)

    def wait_an_hour(self, agent, n):
        self.ahead += 3600

    def cancel(self, agent, n):
        for info in [info for info in self.infos() if not info.outcome][n : n + 1]:
            agent.store.load(info.id).cancel()

    def work(self, agent, n=0):
        for info in self.store.due(["clerk"], time.time(), 10):
            agent.resume(info.id)

    def do(self, act, process=None):
        agent = self.operator.using(store=tt.RunStore(process)) if process else self.operator
        with contextlib.suppress(Died, tt.RunBusyError, tt.StaleDecisionError):
            getattr(self, act[0])(agent, *act[1:])

    @initialize(asks=ASKS)
    def begin(self, asks):
        self.post(self.operator, asks, False)

    @rule(act=ACTS, then_work=st.booleans())
    def act(self, act, then_work):
        self.do(act)
        if then_work:
            self.work_off()

    @rule(act=ACTS | st.just(("work",)), moments=st.integers(1, 4) | st.integers(1, 14))
    def crash(self, act, moments):
        process = Process(self.store, self.acknowledged)
        process.fuse = moments
        self.do(act, process)

    @rule(
        act=ACTS | st.just(("work",)),
        others=st.lists(ACTS, min_size=1, max_size=2),
        writes=st.integers(1, 7),
        is_frozen=st.booleans(),
    )
    def overtake(self, act, others, writes, is_frozen):
        """Others act just before one of a process's writes. If it has lost its claims, they may drive too."""

        def meanwhile():
            if is_frozen:
                process.lose_claims()
            for other in others:
                self.do(other)

        if act[0] == "post":  # So that messages are stored in the order of their numbers.
            others = [other for other in others if other[0] != "post"]
        process = Process(self.store, self.acknowledged)
        process.fuse, process.at_fuse = writes, meanwhile
        self.do(act, process)

    def work_off(self):
        """Once nothing is due, nothing can go on."""
        for _ in range(20):
            self.work(self.operator)
        assert not self.store.due(["clerk"], time.time(), 10), "a run is due for ever"
        for run in self.runs(self.operator):
            assert run.status in ("suspended", "finished"), "a run that can go on is not due"
            held = [*run.pending, *[call for call in run.deferred if call.tool == "ask_user"]]
            # With nothing uncertain, only a call that was asked for since can keep a message waiting.
            if run.status == "suspended" and not run.uncertain and self.steered():
                waiting = [*run.pending, *run.deferred]
                assert max(map(seen_by, waiting)) >= self.steered(), "a message is held up"
            assert all(seen_by(call) >= self.steered() for call in held), "a message is held up"

    @invariant()
    def nothing_is_done_twice_unedited_or_after_a_later_message(self):
        assert len(self.effects) == len({tuple(line.split()[:2]) for line in self.effects})
        assert all(line.endswith(" 60") for line in self.effects if " pay " in line)
        assert not self.effects.overtaken, "a call was overtaken"
        assert all(info.conversation == "c" or info.parent for info in self.infos())

    @invariant()
    def a_listing_and_its_run_agree(self):
        for info in self.operator.store.list():
            run = self.operator.load(info.id)
            waiting = len(run.pending) + len(run.uncertain) + len(run.deferred)
            assert (info.status, info.waiting, info.tokens) == (run.status, waiting, run.usage.total_tokens)

    def each_state_is_the_fold_of_its_whole_log(self):
        before = []
        for info in self.infos():
            events = log.decode(info.id, self.store.read(info.id))
            start = fold(before[0][: events[0].after], before[1]) if info.conversation and before else None
            before = (events, start) if info.conversation else before
            whole = fold(events, start)
            assert timeline(events)[0].events == whole.events  # Whatever is stored can be shown.
            # A new view of the store has kept no state, and so begins at a checkpoint.
            for store in (self.store, Process(self.store, [])):
                assert replace(Journal.read(store, info.id).state, created=whole.created) == whole

    def teardown(self):
        try:
            if sys.exception() is None:
                self.see_through()
        finally:
            self.clock.stop()

    def see_through(self):
        self.work_off()
        while waiting := [r for r in self.runs(self.operator) if r.pending or r.uncertain or r.deferred]:
            for act in ("look_up", "approve", "give", "wait_an_hour"):
                getattr(self, act)(self.operator, 0)
            self.work_off()
            assert self.ahead < 3600 * 200, f"a run waits for ever: {waiting[0].explain()}"
        self.nothing_is_done_twice_unedited_or_after_a_later_message()
        self.each_state_is_the_fold_of_its_whole_log()
        for commit in self.acknowledged:
            assert self.store.read(commit.run_id, commit.after)[: len(commit.events)] == commit.events

        runs = [self.operator.store.load(info.id) for info in self.infos()]
        cancelled = {run.id.partition("~")[0] for run in runs if run.outcome == "cancelled"}
        assert {run.outcome for run in runs if run.conversation} <= {"completed", "cancelled"}
        messages = self.operator.conversation("c").messages
        assert cancelled or not messages or messages[-1].role == "assistant"
        said = [message.text for message in messages if message.role == "user"]
        answers = [message.parts[0].content for message in messages if message.role == "tool"]
        for text in filter(self.stored, self.posted):
            assert (said.count(text) or answers.count(text)) == 1, f"{text} was lost or repeated"

        everything = str([messages, *[run.messages for run in runs if not run.conversation]])
        for id, value in self.given:
            assert everything.count(value) == 1 or id in cancelled, f"{value} was lost or repeated"
        if not cancelled:
            kept = {
                (run.id, event.call): event.output if type(event) is log.Provided else event.default
                for run in runs
                for event in run.events
                if type(event) is log.Provided or (type(event) is log.Parked and event.default)
            }
            for value, count in Counter(output.content for output in kept.values()).items():
                assert everything.count(value) >= count, f"{value} was lost"


@pytest.fixture(autouse=True)
def tools_run_inline(monkeypatch):
    """So that a seed decides the whole interleaving."""

    def inline(work):
        with contextlib.suppress(Died):
            (work() or (lambda: None))()

    monkeypatch.setattr(jobs, "in_thread", inline)


SEARCH = settings(
    max_examples=150, stateful_step_count=30, phases=[Phase.generate], report_multiple_bugs=False
)


def test_the_promises_hold_in_any_order():
    run_state_machine_as_test(Runs, settings=SEARCH)


def test_no_message_value_or_timer_is_lost_or_overtaken_in_any_order():
    run_state_machine_as_test(Chats, settings=settings(SEARCH, stateful_step_count=20))


def test_that_test_catches_a_start_saved_after_the_body(monkeypatch):
    start_after_the_body(monkeypatch)
    with pytest.raises(AssertionError, match="an effect was repeated"):
        run_state_machine_as_test(Runs, settings=SEARCH)


def test_that_test_catches_a_message_that_is_not_passed_down(monkeypatch):
    monkeypatch.setattr("trimtab.runs.chain.tell", lambda *_: None)
    with pytest.raises(AssertionError, match="a message is held up|a call was overtaken"):
        run_state_machine_as_test(Chats, settings=SEARCH)
