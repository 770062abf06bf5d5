"""What a map is likely to cost, and the cap that keeps it to a sum."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial

from msgspec import Struct

from trimtab.client.call import ModelCall
from trimtab.client.setup import Target
from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Attachment, Message, Text
from trimtab.core.process import finish
from trimtab.core.response import BATCH, Usage, plus
from trimtab.metadata.pricing import price
from trimtab.runs.definition import Definition, context_of
from trimtab.runs.driver.env import Env
from trimtab.runs.driver.sync import Blocking, awaited
from trimtab.runs.machine import log
from trimtab.runs.machine.phases import FREE
from trimtab.runs.map.items import Items

_USUAL_REPLY = 300
_LONG_REPLY = 8000
_FILE_TOKENS = 1500
_FEW = 3


class Estimate(Struct, frozen=True):
    """What a map has left to ask. Tokens are guessed, and `assumptions` says how."""

    items: int
    input_tokens: int
    output_tokens: int
    cost: Decimal | None
    """US dollars, or None if the model has no price."""
    done: int
    """Items that earlier runs of the map have finished. They are in none of the other numbers."""
    first_prompt: str | None
    assumptions: tuple[str, ...]

    def __str__(self) -> str:
        cost = "cost unknown" if self.cost is None else f"about ${self.cost:,.{2 if self.cost >= 1 else 4}f}"
        lines = [
            f"{self.items:,} to ask, {self.done:,} done: {cost}, for about "
            f"{self.input_tokens:,} tokens in and {self.output_tokens:,} out.",
            *(f"- {each}" for each in self.assumptions),
        ]
        return "\n".join(lines if self.first_prompt is None else [*lines, "First prompt:", self.first_prompt])


def _tokens(text: str) -> int:
    """Four ASCII characters make a token, and other scripts take more: about one for a Chinese character."""
    return (2 * len(text.encode(errors="replace")) - len(text) + 3) // 4


def _prepared(agent: Definition, env: Env) -> ModelCall:
    if agent.is_dynamic:
        context = context_of("", env.labels, env.context)
        agent = finish(agent.bound(context, None, partial(awaited, Blocking())))
    return finish(agent.prepare(env.client_for(agent), agent.models, False, need_key=False))


def check_batchable(agent: Definition, env: Env) -> None:
    """Refuse an agent with a model or a fallback whose provider takes no batches."""
    from trimtab.providers.batches import check_batches

    for lm, _ in _prepared(agent, env).routes:
        check_batches(lm.provider)


def _cost(target: Target, input_tokens: int, output_tokens: int, batch: bool = False) -> Decimal | None:
    usage = Usage(input_tokens, output_tokens, special_rate=BATCH if batch else None)
    return price(usage, target.capabilities)


class Prices:
    """Guesses at the size and cost of an agent's requests to its first model."""

    def __init__(self, agent: Definition, env: Env) -> None:
        setup = _prepared(agent, env).setup
        self.target = setup.targets[0]
        shapes = [each for each in (setup.tools, setup.answer_schema) if each]
        self._shared = _tokens((setup.system or "") + "".join(log.encode(each).decode() for each in shapes))

    def input_tokens(self, messages: Sequence[Message]) -> int:
        count = self._shared + 6 * len(messages)  # Each turn is framed by a few tokens.
        for part in (part for message in messages for part in message.parts):
            if isinstance(part, Attachment):
                is_pdf = part.data and part.media_type == "application/pdf"
                pages = len(re.findall(rb"/Type\s*/Page\b", part.data or b"")) if is_pdf else 1
                count += _FILE_TOKENS * max(pages, 1)
            else:
                count += _tokens(part.text if isinstance(part, Text) else log.encode(part).decode())
        return count

    def reply_tokens(self, wanted: int) -> int:
        """`wanted`, with any budget for reasoning, as far as the output limit allows."""
        intent = self.target.intent
        wanted += intent.reasoning_budget or 0
        return min(wanted, intent.max_output_tokens or wanted)


class Estimator:
    """Adds up a map's items. Those that are done show what the others will use."""

    def __init__(self, agent: Definition, env: Env, batch: bool) -> None:
        if batch:
            check_batchable(agent, env)
        self._prices, self._has_tools, self._batch = Prices(agent, env), bool(agent.tools), batch
        self._left: Counter[int] = Counter()
        """How many items there are of each size, since long prompts may have a price of their own."""
        self._first: str | None = None
        self._has_files = False
        self._samples = self._guessed = self._read = self._written = 0

    def add_left(self, messages: Sequence[Message]) -> None:
        self._left[self._prices.input_tokens(messages)] += 1
        self._first = messages[-1].text if self._first is None else self._first
        self._has_files |= any(isinstance(part, Attachment) for each in messages for part in each.parts)

    def add_done(self, messages: Sequence[Message], usage: Usage) -> None:
        if usage.input_tokens and usage.output_tokens is not None:
            self._samples += 1
            self._guessed += self._prices.input_tokens(messages)
            self._read += usage.input_tokens
            self._written += usage.output_tokens

    def result(self, done: int, in_batches: int) -> Estimate:
        target = self._prices.target
        if self._samples:
            scale, reply = self._read / self._guessed, round(self._written / self._samples)
            notes = [
                f"Tokens follow {self._samples:,} finished items, whose replies took {reply:,} on average."
            ]
        else:
            scale, reply = 1.0, self._prices.reply_tokens(_USUAL_REPLY)
            notes = ["A token is about 4 characters of English."]
            if self._has_files:
                notes.append(f"An image, a PDF's page or another file is {_FILE_TOKENS:,} tokens.")
            if self._has_tools:
                notes.append("An item takes one turn. Each round of tools would cost as much again.")
            notes.append(
                f"A reply is {reply:,} tokens, with any reasoning. Map a few items first to measure that."
            )
        if _cost(target, 1, 1) is None:
            notes.append(f"{target.name} has no known price.")
        else:
            share = "half of " if self._batch else ""
            notes.append(f"The price is {share}{target.name}'s, with no discount for caching.")
        if in_batches:
            notes.append(f"{in_batches:,} items are in batches already, and are not counted.")
        tokens = 0
        cost: Decimal | None = FREE
        for size, count in self._left.items():
            each = _cost(target, round(size * scale), reply, self._batch)
            tokens, cost = tokens + round(size * scale) * count, plus(cost, each and each * count)
        items = self._left.total()
        return Estimate(items, tokens, reply * items, cost, done, self._first, tuple(notes))


def estimate_items(agent: Definition, env: Env, items: Items, batch: bool) -> Estimate:
    estimator, done, in_batches = Estimator(agent, env, batch), 0, 0
    for new, _, settled in items.survey(agent, env):
        if settled is None:
            estimator.add_left(new.created.messages)
        elif not settled.state.closed:
            in_batches += 1
        else:
            done += 1
            estimator.add_done(new.created.messages, settled.usage)
    return estimator.result(done, in_batches)


class Cap:
    """Keeps a map's spending to a sum, by deciding when an item may start. A started item is never cut short.

    Each item in flight holds what a long reply would cost, or what the dearest item did if that is more. So
    items that suddenly cost more do not overrun the cap. Near it, a few at a time use up what is left.
    """

    def __init__(self, limit: Decimal | float, batch: bool) -> None:
        is_number = isinstance(limit, int | float | Decimal) and not isinstance(limit, bool)
        if not is_number or not Decimal(str(limit)).is_finite() or limit <= 0:
            raise ConfigurationError(f"max_cost={limit!r} is not valid. Pass US dollars, above zero.")
        self.limit = Decimal(str(limit))
        self.spent, self._batch = FREE, batch
        self._held: dict[str, tuple[Decimal, Decimal | None]] = {}
        self._all_held = FREE
        self._dearest: Decimal | None = None
        self._first_reply = _LONG_REPLY
        self.elsewhere = self._recount_at = FREE
        """How much of `spent` other maps of this id have spent since `open`."""

    def open(
        self,
        agent: Definition,
        env: Env,
        earlier: Iterable[Decimal | None],
        in_batches: Mapping[str, Decimal | None],
    ) -> None:
        """Refuse an agent whose spending cannot be counted, and start from the costs of `earlier` runs.

        `in_batches` has the cost so far of each of them that waits for a batch.
        """
        _check_priced(agent, env)
        self.prices = Prices(agent, env)
        unknown = self._at_most(self.prices.input_tokens(()))
        self.spent = sum((unknown if cost is None else cost for cost in earlier), FREE)
        # Trying a few items first could take a day in a batch. So each holds room for its longest reply.
        target = self.prices.target
        longest = target.intent.max_output_tokens or target.capabilities.max_output_tokens
        if self._batch and longest and not (agent.tools or agent.hooks.tools):
            self._dearest, self._first_reply = FREE, longest
        for id, paid in in_batches.items():
            self.hold(id, self.prices.input_tokens(()), paid)

    @property
    def is_reached(self) -> bool:
        return self.spent >= self.limit

    def wants_recount(self) -> bool:
        """True each time an eighth of the room has gone: often near the cap, and seldom far from it."""
        if is_due := self.spent >= self._recount_at:
            self._recount_at = self.spent + (self.limit - self.spent) / 8
        return is_due

    def recount(self, stored: Decimal) -> None:
        """Take in what the store says that the whole map has cost."""
        own = self.spent - self.elsewhere
        self.elsewhere = max(stored - own, FREE)
        self.spent = own + self.elsewhere

    def admit(self, id: str, input_tokens: int, paid: Decimal | None) -> bool:
        """Whether this item may start now. If so, call `settle` when it has stopped."""
        room, flying, dearest = self.limit - self.spent, len(self._held), self._dearest
        is_one_of_few = flying < _FEW and flying * (dearest or FREE) < room
        # Until one item has shown its cost, nothing says how many turns the others will take.
        has_room = dearest is not None and max(self._all_held, flying * dearest) < room
        if not (is_one_of_few or has_room):
            return False
        self.hold(id, input_tokens, paid)
        return True

    def hold(self, id: str, input_tokens: int, paid: Decimal | None) -> None:
        """Keep room for an item that has started, and has cost `paid` so far."""
        self._held[id] = self._at_most(input_tokens), paid
        self._all_held += self._held[id][0]

    def settle(self, id: str, after: Decimal | None, goes_on: bool = False) -> None:
        """Count what a held item's cost has grown by. One that is unknown counts as all that it held."""
        if id not in self._held:
            return
        held, before = self._held.pop(id)
        self._all_held -= held
        cost = held if before is None or after is None else after - before
        self.spent += cost
        if (cost or not held) and not goes_on:  # An item that failed for nothing says nothing of the others.
            self._dearest = max(self._dearest or FREE, cost, after if self._batch and after else FREE)

    def _at_most(self, input_tokens: int) -> Decimal:
        reply = self.prices.reply_tokens(_LONG_REPLY if self._dearest else self._first_reply)
        return _cost(self.prices.target, input_tokens, reply, self._batch) or FREE


def _check_priced(agent: Definition, env: Env) -> None:
    """Refuse a model with no price that an item could reach, among fallbacks and sub-agents too."""
    for target in _prepared(agent, env).setup.targets:
        if _cost(target, 1, 1) is None:
            raise ConfigurationError(
                f"max_cost cannot be kept, since {target.name} has no known price. Leave max_cost out"
                f", or give a price with Client(capabilities={{{target.name!r}: {{'prices': [...]}}}})."
            )
    for tool in agent.tools.values():
        if tool.agent is not None:
            _check_priced(tool.agent, Env(env.store, client=env.client, parents_client=env.client_for(agent)))
