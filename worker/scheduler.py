"""Decides what each step runs. It is plain data in and out: no tensors, threads or clocks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ..kernels.batch import PAGE_SIZE
from ..kernels.weights import Footprint
from .pages import Pages, pages_for
from .plan import Plan, Result, Task
from .request import AdapterRef, GenerationError, Output, Request
from .sequence import Sequence
from .slots import Claim, Slots
from .waiting import Waiting

NOT_FINITE = "The model's output is not finite: its weights overflow. Try --dtype float32."
_MOST_COST = 4  # Smaller chunks would spend their time on reading the weights.


@dataclass(frozen=True)
class StepLimits:
    tokens: int = 256
    """A step's budget. Prompts are as fast in chunks of this size, and streams pause for less."""
    sequences: int = 64
    context: int = 1024
    """While streams wait for the step, each such stretch behind a token adds one to its cost."""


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
        self._arrivals = 0
        self._shares = Counter[str]()
        """Running sequences, by digest."""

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
        return filter(None, (queue[0].request.adapter for queue in self.waiting.queues.values()))

    def fail_waiting(self, digest: str, error: GenerationError) -> list[Output]:
        failed = [each.request.id for each in self.waiting.queues.get(digest, ())]
        for request_id in failed:
            self.remove(request_id)
        return [Output(request_id, error=error) for request_id in failed]

    def forget(self, digest: str) -> bool:
        """Free an adapter's slot and cached pages, unless a request still needs it."""
        if digest in self._shares or digest in self.waiting.queues:
            return False
        if any(each.digest == digest for each in self.paused.values()):
            return False
        self.slots.remove(digest)
        self.pages.forget(digest)
        return True

    def plan(self, loaded: Mapping[str, Footprint]) -> Plan:
        """`loaded` holds the adapters that are in the host cache."""
        self._make_room()
        self._share_room(loaded)
        tasks: list[Task] = []
        budget, streams = self._limits.tokens, False
        for sequence in self._running_then_admitted(loaded):
            if tasks and self.slots.is_filling(sequence.digest):
                continue  # The whole step would wait for its copy.
            cost = 1
            if sequence.decoding:
                streams = True
            elif streams:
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
                    self._preempt(self._most_expendable())

    def _most_expendable(self) -> Sequence:
        """The youngest sequence of the adapter that runs the most."""
        most = max(self._shares.values())
        return next(each for each in reversed(self.running) if self._shares[each.digest] == most)

    def _share_room(self, loaded: Mapping[str, Footprint]) -> None:
        """An adapter that fills the batch or the pages gives way to one that runs fewer."""
        if not (self.waiting and self.running and (first := next(self._in_turn(loaded), None))):
            return
        while max(self._shares.values()) > self._shares[first.digest] + 1:
            if self._room_for(first) is not None:
                return
            self._preempt(self._most_expendable())

    def _in_turn(self, loaded: Mapping[str, Footprint]) -> Iterator[Sequence]:
        """The waiting sequences that can have a slot. The first that cannot claims one."""
        claim: Claim | None = None

        def eligible(sequence: Sequence) -> bool:
            nonlocal claim
            if (footprint := loaded.get(sequence.digest)) is None:
                return not sequence.digest
            if sequence.digest in self._shares and self.slots.is_filling(sequence.digest):
                return False  # The one that was admitted may be about to read the same prompt.
            if claim and sequence.digest not in self._shares and self._holds_every_slot():
                return False  # As `admits` would say, which is slow for a thousand waiters.
            batch = self._limits.sequences
            if self.slots.admits(sequence.digest, footprint, sequence.arrival, claim, batch):
                return True
            claim = claim or self.slots.claim(footprint)
            return False

        return self.waiting.in_turn(self._shares, eligible)

    def _holds_every_slot(self) -> bool:
        return len(self._shares) - ("" in self._shares) >= self.slots.capacity.slots

    def _running_then_admitted(self, loaded: Mapping[str, Footprint]) -> Iterator[Sequence]:
        """Decoding comes first. A request is admitted only when the step asks for more."""
        yield from sorted(self.running, key=lambda each: not each.decoding)
        for sequence in self._in_turn(loaded):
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
        self.waiting.admit(sequence)
        self.running.append(sequence)
        self._shares[sequence.digest] += 1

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
        self._shares[sequence.digest] -= 1
        if not self._shares[sequence.digest]:
            del self._shares[sequence.digest]
        self.pages.release(sequence.pages)
        sequence.pages, sequence.guide = [], None
        if sequence.digest:
            self.slots.release(sequence.digest)
