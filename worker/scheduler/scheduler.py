"""Decides what each step runs. It is plain data in and out: no tensors, threads or clocks.

Tenants divide the batch and the pages by weight, as holdings.py describes. They get new slots in
turn, whatever their weight, and they take turns at the steps that read prompts.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from ...kernels.batch import PAGE_SIZE
from ...kernels.weights import Footprint
from ..engine.request import AdapterRef, GenerationError, Output, Request
from .holdings import Holdings
from .pages import Pages, pages_for
from .plan import Plan, Result, Task
from .sequence import Sequence
from .slots import Claim, Slots
from .waiting import Waiting

NOT_FINITE = "The model's output is not finite: its weights overflow. Try --dtype float32."
_MOST_COST = 4  # Smaller chunks would spend their time on reading the weights.
_last_read = attrgetter("last_read")


@dataclass(frozen=True)
class StepLimits:
    tokens: int = 256
    """A step's budget. Prompts are as fast in chunks of this size, and streams pause for less."""
    sequences: int = 64
    context: int = 1024
    """While streams wait for the step, each such stretch behind a token adds one to its cost."""


class _Reservation(NamedTuple):
    """The waiter whose adapter gets the next slot."""

    waiter: Sequence
    claim: Claim


class Scheduler:
    def __init__(
        self, pages: Pages, slots: Slots, limits: StepLimits, rotary_set: Callable[[int], int]
    ) -> None:
        self.pages, self.slots, self._limits, self._rotary_set = pages, slots, limits, rotary_set
        self.waiting = Waiting()
        self.running: list[Sequence] = []
        """In order of admission."""
        self.preemptions = 0
        self._sequences: dict[int, Sequence] = {}
        self.paused: dict[int, Sequence] = {}
        self._arrivals = self._step = self._last_admission = 0
        self._held = Holdings(limits.sequences, pages.total)
        self._last_seated = Counter[str]()
        """By tenant: the last step in which an adapter turned busy for it."""
        self._reserved: _Reservation | None = None
        """Only while several tenants compete."""

    def add(self, request: Request) -> None:
        self._arrivals += 1
        sequence = Sequence(request, self._arrivals, [*request.prompt, *request.generated])
        self._sequences[request.id] = sequence
        self.waiting.add(sequence)

    def remove(self, request_id: int) -> None:
        """End a request wherever it is. One that has already ended is ignored."""
        self.pause(request_id)
        self.paused.pop(request_id, None)

    def pause(self, request_id: int) -> None:
        """Free its pages and its slot, and run it no more until it is resumed."""
        if sequence := self._sequences.pop(request_id, None):
            if sequence.pages:
                self._stop(sequence)
            else:
                self.waiting.remove(sequence)
            self.paused[request_id] = sequence

    def resume(self, request_id: int) -> None:
        if sequence := self.paused.pop(request_id, None):
            self._sequences[request_id] = sequence
            self.waiting.put_back(sequence)

    def wanted(self) -> Iterator[AdapterRef]:
        """The waiting requests' adapters, the most urgent first."""
        return self.waiting.wanted()

    def fail_waiting(self, digest: str, error: GenerationError) -> list[Output]:
        failed = [each.request.id for each in self.waiting.of_adapter(digest)]
        for request_id in failed:
            self.remove(request_id)
        return [Output(request_id, error=error) for request_id in failed]

    def forget(self, digest: str) -> bool:
        """Free an adapter's slot and cached pages, unless a request still needs it."""
        if digest in self._held.digests or digest in self.waiting:
            return False
        if any(each.digest == digest for each in self.paused.values()):
            return False
        self.slots.remove(digest)
        self.pages.forget(digest)
        return True

    def plan(self, loaded: Mapping[str, Footprint]) -> Plan:
        """`loaded` holds the adapters that are in the host cache."""
        self._step += 1
        self._make_room()
        self._share_slots(loaded)
        self._share_room(loaded)
        tasks: list[Task] = []
        budget, streams = self._limits.tokens, False
        for sequence in self._running_then_admitted(loaded):
            if tasks and self.slots.is_filling(sequence.digest):
                continue  # The whole step would wait for its copy.
            cost = 1
            if sequence.decoding:
                streams = True
            else:
                sequence.last_read = self._step
                if streams:
                    cost = min(1 + sequence.computed // self._limits.context, _MOST_COST)
            tasks.append(self._schedule(sequence, max(1, budget // cost)))
            budget -= cost * len(tasks[-1].chunk.token_ids)
            if budget < cost:
                break
        self.slots.seat_pins(loaded)
        tasks.sort(key=lambda task: task.chunk.slot)
        return Plan(tuple(tasks), self.slots.take_installs())

    def apply(self, plan: Plan, results: list[Result]) -> list[Output]:
        outputs = []
        for task, result in zip(plan.tasks, results, strict=True):
            sequence = self._sequences[task.request_id]
            output = sequence.advance(task, result) if result.finite else self._overflow(sequence)
            if output:
                outputs.append(output)
                if output.finish or output.error:
                    self.remove(task.request_id)
        return outputs

    def _overflow(self, sequence: Sequence) -> Output | None:
        """Attention weighs later tokens by 0, and 0 * inf is NaN: one token spoils its chunk."""
        self.pages.retract(sequence.pages)
        if not sequence.reused_pages:
            return Output(sequence.request.id, error=GenerationError(NOT_FINITE))
        # The fault may lie with the request that wrote them, so this one starts over by itself.
        sequence.trusts_cache, sequence.cached_tokens = False, 0
        self._preempt(sequence)
        return None

    def _make_room(self) -> None:
        """Give every running sequence the page for its next token."""
        for sequence in list(self.running):
            if sequence.pages and self._rotary_set(len(sequence.tokens)) != sequence.rotary_set:
                self._preempt(sequence)  # LongRoPE has switched, so every cached key is stale.
            while sequence.pages and len(sequence.pages) < pages_for(len(sequence.tokens)):
                if self.pages.can_take(1):
                    sequence.pages += self.pages.take(1)
                else:
                    self._preempt(self._held.expendable())

    def _share_room(self, loaded: Mapping[str, Footprint]) -> None:
        """Whoever fills the batch or the pages gives way to the first waiter that holds less."""
        if not (self.waiting and self.running):
            return
        if first := next(self._in_turn(loaded, self._reading_tenants()), None):
            while (victim := self._held.gives_way_to(first)) and self._room_for(first) is None:
                self._preempt(victim)

    def _share_slots(self, loaded: Mapping[str, Footprint]) -> None:
        """Reserve the next slot for the tenant whose turn it is.

        One that holds fewer goes first if it can take a slot from a tenant that hoards them, or
        if a slot is free that the first cannot use yet.
        """
        held, tenants, self._reserved = self._held, self.waiting.tenants, None
        if len(tenants) <= 1 and all(map(held.is_alone, tenants)):
            return
        waiters = self._without_slots(loaded)
        if (first := next(waiters, None)) is None:
            return
        self._reserved = _Reservation(first, self._claim(first, loaded))
        if self._take_slots(self._reserved.claim, first.tenant):
            return
        fewer_than = 0 if self._can_start(first) else held.slots(first.tenant)
        most = max(held.most_slots() - 1, fewer_than)
        for waiter in waiters:
            if (own := held.slots(waiter.tenant)) < most:
                claim = self._claim(waiter, loaded)
                passes = own < fewer_than and not claim.victims
                if passes or self._take_slots(claim, waiter.tenant):
                    self._reserved = _Reservation(waiter, claim)
                    return

    def _without_slots(self, loaded: Mapping[str, Footprint]) -> Iterator[Sequence]:
        """Each tenant's first waiter that needs a slot, in the order of their turns."""
        tenants, busy = self.waiting.tenants, self._held.digests
        for tenant in sorted(tenants, key=self._last_seated.__getitem__):
            queues = tenants[tenant]
            if digest := next((d for d in queues if d not in busy and d in loaded), None):
                yield queues[digest][0]

    def _can_start(self, waiter: Sequence) -> bool:
        return waiter.tenant not in self._reading_tenants() and self._room_for(waiter) is not None

    def _reading_tenants(self) -> set[str]:
        return {sequence.tenant for sequence in self.running if not sequence.decoding}

    def _take_slots(self, claim: Claim, tenant: str) -> bool:
        """Preempt the victims that give way to the tenant, and say whether any did."""
        before = self.preemptions
        for victim in sorted(claim.victims):
            if self._held.gives_slot_to(victim, tenant):
                for sequence in [each for each in self.running if each.digest == victim]:
                    self._preempt(sequence)
        return self.preemptions > before

    def _claim(self, waiter: Sequence, loaded: Mapping[str, Footprint]) -> Claim:
        order = partial(self._held.in_order_of_draining, waiter.tenant, self.waiting.tenants)
        return self.slots.claim(loaded[waiter.digest], order)

    def _in_turn(
        self, loaded: Mapping[str, Footprint], passed_over: Collection[str] = ()
    ) -> Iterator[Sequence]:
        """The waiting sequences that can have a slot.

        Unless a slot is reserved, the first that cannot have one claims one.
        """
        busy = self._held.digests
        own_claim: Claim | None = None

        def eligible(sequence: Sequence) -> bool:
            nonlocal own_claim
            digest, claim = sequence.digest, own_claim
            if (footprint := loaded.get(digest)) is None:
                return not digest
            if digest in busy and self.slots.is_filling(digest):
                return False  # The one that was admitted may be about to read the same prompt.
            if self._reserved:
                claim = None if self._reserved.waiter.digest == digest else self._reserved.claim
            if claim and digest not in busy and self._holds_every_slot():
                return False  # As `admits` would say, which is slow for a thousand waiters.
            batch = self._limits.sequences
            if self.slots.admits(digest, footprint, sequence.arrival, claim, batch):
                return True
            if not (claim or self._reserved):
                own_claim = self._claim(sequence, loaded)
            return False

        return self.waiting.in_turn(self._held, eligible, passed_over)

    def _holds_every_slot(self) -> bool:
        busy = self._held.digests
        return len(busy) - ("" in busy) >= self.slots.capacity.slots

    def _running_then_admitted(self, loaded: Mapping[str, Footprint]) -> Iterator[Sequence]:
        """Decoding comes first. A request is admitted only when the step asks for more.

        Prompts that have been begun take turns with each other, and with the waiters of the
        tenants that have none. So one tenant's long prompt does not hold up another's.
        """
        reading: list[Sequence] = []
        for sequence in self.running:
            if sequence.decoding:
                yield sequence
            else:
                reading.append(sequence)
        if reading:
            reading.sort(key=_last_read)
            due = bisect_right(reading, self._last_admission, key=_last_read)
            yield from reading[:due]
            yield from self._admitted(loaded, {sequence.tenant for sequence in reading})
            yield from reading[due:]
        yield from self._admitted(loaded)

    def _admitted(
        self, loaded: Mapping[str, Footprint], passed_over: Collection[str] = ()
    ) -> Iterator[Sequence]:
        if not self.waiting or len(self.running) >= self._limits.sequences:
            return
        for sequence in self._in_turn(loaded, passed_over):
            if (cached := self._room_for(sequence)) is None:
                return  # Letting smaller requests pass could starve this one.
            self._admit(sequence, cached, loaded.get(sequence.digest))
            yield sequence

    def _room_for(self, sequence: Sequence) -> list[int] | None:
        """The cached pages that it would start from, or None if the batch or the pages are full."""
        if len(self.running) >= self._limits.sequences:
            return None
        sequence.use_rotary_set(self._rotary_set(len(sequence.tokens)))
        cached = self.pages.find(sequence.reusable_keys())
        fresh = pages_for(len(sequence.tokens)) - len(cached)
        return cached if self.pages.can_take(fresh, cached) else None

    def _admit(self, sequence: Sequence, cached: list[int], footprint: Footprint | None) -> None:
        fresh = pages_for(len(sequence.tokens)) - len(cached)
        sequence.pages, sequence.computed = self.pages.take(fresh, cached), len(cached) * PAGE_SIZE
        sequence.reused_pages = bool(cached)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        if footprint:
            sequence.slot = self.slots.acquire(sequence.digest, footprint, self._arrivals)
            if sequence.digest not in self._held.digests:
                self._last_seated[sequence.tenant] = self._step
            if self._reserved and self._reserved.waiter.digest == sequence.digest:
                # Its turn is used, even if another tenant's sequence is the first on that adapter.
                self._last_seated[self._reserved.waiter.tenant] = self._step
                self._reserved = None
        self.waiting.take_turn(sequence)
        self.running.append(sequence)
        self._held.add(sequence)
        self._last_admission = self._step

    def _schedule(self, sequence: Sequence, budget: int) -> Task:
        task = sequence.task(budget)
        # Published before they are computed, so that `n` answers read their prompt only once.
        end = sequence.computed + len(task.chunk.token_ids)
        for page in range(sequence.computed // PAGE_SIZE, end // PAGE_SIZE):
            self.pages.publish(sequence.pages[page], sequence.key(page))
        return task

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.put_back(sequence)
        self.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._held.remove(sequence)
        self.pages.release(sequence.pages)
        sequence.pages, sequence.guide = [], None
        if sequence.digest:
            self.slots.release(sequence.digest)
