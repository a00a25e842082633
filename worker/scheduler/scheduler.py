"""Decides what each step runs: `plan` before the step, and `apply` after it.

There are no separate prefill and decoding steps. Decoding is a chunk of one token, and a step mixes
such chunks with chunks of prompts, up to a budget of tokens. Invariants:

- A sequence either waits and holds nothing, or runs and holds a row, its adapter's slot and its
  pages. It is admitted only when it can take all three together, so nothing deadlocks.
- A preempted sequence keeps its tokens, waits again, and later recomputes what is no longer cached.
- Sequences that decode come before prompts, so a long prompt never stops a stream.
- Tenants divide rows and pages by weight (running.py), get new slots in turn (slot_turns.py), and
  take turns at the steps that compute prompts.
- A pooled request is a prompt that draws no token, and ends with its last chunk.
- An image whose tokens see each other both ways is *uncut*: no chunk or reused prefix ends in it.
- A chunk runs in one slot. The tokens before a request's *activation* run in the base's slot, so a
  chunk ends at the activation. The sequence holds its adapter's slot from its admission even so.

A step may be planned while the one before is still *in flight*. The calls then come in the order
plan(n + 1), apply(n), settle(n + 1), and requests may be added and removed between steps.

- From that `plan` until that `apply`, a token that step n draws is a *placeholder*: a negative
  number at the end of `Sequence.tokens`, which says where the device will find the token.
- Whatever needs the token itself waits for `settle`: a mask, and the publishing of a page.
- The device runs steps in order. So a row, page or slot may be given away while a step in flight
  still uses it, and the extra token that a sequence computes after a stop token harms nobody.
- A sequence that is preempted in flight still gets that step's output, and is not admitted before.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import attrgetter

import numpy as np

from ...kernels.batch import BASE_SLOT, PAGE_SIZE
from ...models.media.placeholders import uncut_span
from ..engine.request import AdapterRef, GenerationError, Output, Request
from ..structured.token_mask import Bits, Mask, TokenMasks
from .kv_cache import KvCache, Prefix
from .plan import NewRow, Plan
from .running import Running
from .sequence import NO_ROW, Sequence
from .slot_turns import Loaded, SlotTurns
from .slots import Slots
from .step import Step
from .waiting import Waiting

# The most that one prompt token may cost of a step's budget. A higher cost would make chunks so
# small that a step spent its time on reading the weights.
_MOST_TOKEN_COST = 4


@dataclass(frozen=True)
class StepLimits:
    """How much one step may do. The defaults are the CPU's."""

    tokens: int = 256
    """The most tokens in one step. More makes prefill no faster, and pauses streams for longer."""
    sequences: int = 64
    context: int = 1024
    """The length of context for which a prompt token costs one more token of the step's budget.

    The extra cost applies only in steps that also decode, where a slow prefill delays streams.
    """
    budget: int | None = None
    """The most tokens in a usual step, if `tokens` has been raised to fit an uncut image."""

    def fitting(self, image_tokens: int) -> "StepLimits":
        """These limits, with room for an uncut image beside a token of every other sequence."""
        needed = image_tokens + self.sequences - 1
        return replace(self, tokens=needed, budget=self.tokens) if needed > self.tokens else self


class Scheduler:
    """Holds an engine's requests, and turns them into plans."""

    def __init__(
        self,
        cache: KvCache,
        slots: Slots,
        masks: TokenMasks,
        limits: StepLimits,
        long_rope_after: int | None,
    ) -> None:
        """Make a scheduler that has no requests yet.

        `long_rope_after` is the sequence length past which the model switches to other rotary
        frequencies (LongRoPE), or None if it never does.
        """
        self.cache, self.slots = cache, slots
        self.waiting = Waiting()
        self.running = Running(limits.sequences, cache)
        self.preemptions = 0
        self._masks, self._limits, self._long_rope_after = masks, limits, long_rope_after
        self._slot_turns = SlotTurns(slots, self.waiting, self.running, self._preempt)
        self._sequences: dict[int, Sequence] = {}
        self._arrivals = 0
        self._step = 0
        self._in_flight = deque[Step]()
        """The steps that have been planned and not yet applied, the oldest first. At most two."""
        self._last_admission = 0
        self._filling: set[str] = set()
        """The running sequences' adapters whose copies to the device have not yet arrived."""
        self._new_rows: list[NewRow] = []
        self._new_requests: dict[int, Request] = {}

    def add(self, request: Request) -> None:
        self._arrivals += 1
        sequence = Sequence(request, self._arrivals)
        self._sequences[request.id] = sequence
        self.waiting.add(sequence)

    def remove(self, request_id: int) -> None:
        """End a request, whether it runs or waits. One that has already ended is ignored."""
        sequence = self._sequences.pop(request_id, None)
        if sequence is None:
            return
        for step in self._in_flight:
            step.awaited.pop(request_id, None)
        if sequence.row != NO_ROW:
            self._stop(sequence)
        elif not sequence.retired:
            self.waiting.remove(sequence)

    def wanted(self) -> Iterator[AdapterRef]:
        """The waiting requests' adapters, the most urgent first."""
        return self.waiting.wanted()

    def fail_waiting(self, digest: str, error: GenerationError) -> list[Output]:
        """End the requests that wait for an adapter, and return their last outputs."""
        failed = [sequence.id for sequence in self.waiting.of_adapter(digest)]
        for request_id in failed:
            self.remove(request_id)
        return [Output(request_id, error=error) for request_id in failed]

    def forget(self, digest: str) -> bool:
        """Free an adapter's slot and cached pages. Returns False if it is still needed."""
        if digest in self.running.digests or digest in self.waiting:
            return False
        if any(sequence.digest == digest for step in self._in_flight for sequence in step.starts):
            return False
        self.slots.remove(digest)
        self.cache.forget(digest)
        return True

    # Before a step.

    def plan(self, loaded: Loaded) -> Plan:
        """Choose the next step's work. Only adapters that are `loaded` can get a slot."""
        self._step += 1
        if self._in_flight:
            self._anticipate(self._in_flight[0])
        self._filling = set(filter(self.slots.is_filling, self.running.digests))
        self._restart_stale()
        self._extend_running()
        self.cache.begin_step()
        self._slot_turns.reserve(loaded, self._can_start)
        self._preempt_for_fairness(loaded)
        step = Step()
        constrained = self._choose_chunks(step, loaded)
        masks = self._mask_last_tokens(step, constrained)
        self.slots.install_pins(loaded)
        self._in_flight.append(step)
        return self._write_plan(step, masks)

    def _anticipate(self, step: Step) -> None:
        """Do what can be foreseen of applying the step in flight.

        Its draws become placeholders, and the sequences that it is sure to end make room now.
        """
        step.add_placeholders()
        for sequence in step.ending.values():
            if sequence.id in step.awaited:
                self._stop(sequence)
                sequence.retired = True

    def _is_in_flight(self, sequence: Sequence) -> bool:
        return any(sequence.id in step.awaited for step in self._in_flight)

    def _restart_stale(self) -> None:
        """Preempt the sequences that have grown past the length where LongRoPE switches.

        All their cached keys were computed with the old rotary frequencies, and are stale.
        """
        if self._long_rope_after is None:
            return
        for sequence in list(self.running):
            if self._rotary_set(sequence) != sequence.rotary_set:
                self._preempt(sequence)

    def _rotary_set(self, sequence: Sequence) -> int:
        """Which rotary frequencies all of a sequence's tokens use, at its present length."""
        switch = self._long_rope_after
        return 1 if switch is not None and len(sequence.tokens) + sequence.skipped > switch else 0

    def _extend_running(self) -> None:
        """Give every running sequence the pages for its next chunk, preempting if need be."""
        short = [sequence for sequence in self.running if len(sequence.tokens) > sequence.capacity]
        for sequence in short:
            while sequence.row != NO_ROW and not self.cache.extend(sequence):
                self._preempt(self.running.victim_for_pages())

    def _preempt_for_fairness(self, loaded: Loaded) -> None:
        """Preempt sequences to make room for the next waiting one, if the shares are unfair.

        Only a tenant or adapter that holds much more than the waiting sequence's loses any.
        """
        if not (self.waiting and self.running):
            return
        first = next(self._waiters_in_turn(loaded, self._prefilling_tenants()), None)
        if first is None:
            return
        while (victim := self.running.victim_for(first)) and self._find_room(first) is None:
            self._preempt(victim)

    def _choose_chunks(self, step: Step, loaded: Loaded) -> list[Sequence]:
        """Divide the step's token budget among sequences, and advance each one's `computed`.

        Returns the sequences that need a mask of allowed tokens now, before they can sample. The
        `computed` of those sequences does not yet count their last token.
        """
        starts, filling, constrained = step.starts, self._filling, []
        budget = self._limits.budget or self._limits.tokens
        streams_wait = has_prompt = False
        for sequence in self._candidates(loaded):
            if filling and sequence.digest in filling and sequence.slot != BASE_SLOT and starts:
                continue  # The whole step would wait for its adapter's copy to the device.
            start, length = sequence.computed, len(sequence.tokens)
            if length - start == 1:
                awaits_mask = sequence.request.constraints and sequence.has_placeholder
                if awaits_mask and not self.cache.make_repeatable(sequence):
                    continue  # By the next step its token is known, and its mask can come first.
                end, cost, streams_wait = length, 1, True
            else:
                cost = self._token_cost(start) if streams_wait else 1
                end = min(self.cache.chunk_limit(sequence), start + max(1, budget // cost))
                if image := uncut_span(sequence.request.media, end):
                    # Stop before it, or else go over the budget as the step's only prompt.
                    end = image.start if has_prompt or start < image.start else image.end
                    budget = 0  # No later prompt may pass this one.
                    if end == start:
                        break
                if end == sequence.activation:
                    step.activating.append(sequence)
                sequence.last_prefill, has_prompt = self._step, True
            budget -= cost * (end - start)
            starts[sequence], sequence.computed = start, end
            if sequence.request.constraints or end // PAGE_SIZE > sequence.published_pages:
                if sequence.has_placeholder:
                    step.unsettled.append(sequence)
                else:
                    if sequence.request.constraints and end == length < sequence.final_length:
                        constrained.append(sequence)
                        sequence.computed -= 1
                    self.cache.publish(sequence)
            if budget < cost:
                break
        return constrained

    def _token_cost(self, context: int) -> int:
        """How much of the step's budget one prompt token costs, after `context` earlier tokens.

        Later tokens cost more, because their attention takes longer.
        """
        return min(1 + context // self._limits.context, _MOST_TOKEN_COST)

    def _mask_last_tokens(self, step: Step, sequences: list[Sequence]) -> dict[int, Bits]:
        """Add each sequence's last token to its chunk if its mask is ready. Returns masks by row.

        A sequence whose mask is late keeps its last token for a later step.
        """
        masks = {}
        for sequence, mask in self._fetch_masks(sequences):
            if mask is None:
                if sequence.computed == step.starts[sequence]:
                    del step.starts[sequence]
                continue
            sequence.computed += 1
            self.cache.publish(sequence)
            if isinstance(mask, np.ndarray):
                masks[sequence.row] = mask
            else:
                sequence.constraint_end = mask
        return masks

    def _fetch_masks(self, sequences: list[Sequence]) -> list[tuple[Sequence, Mask | None]]:
        """Fetch the sequences' masks of allowed tokens in one call. A late one is None."""
        if not sequences:
            return []
        fetched = self._masks.fetch([sequence.mask_query() for sequence in sequences])
        return [(sequence, fetched.get(sequence.id)) for sequence in sequences]

    def _write_plan(self, step: Step, masks: dict[int, Bits]) -> Plan:
        plan = step.write_plan()
        plan.installs, plan.page_writes = self.slots.take_installs(), self.cache.take_writes()
        plan.new_rows, self._new_rows = self._new_rows, []
        plan.new_requests, self._new_requests = self._new_requests, {}
        for sequence in step.activating:  # Its row changes slots in the next plan.
            self._set_row(sequence)
        plan.masks = masks
        if len(self._in_flight) > 1 and (plan.token_ids < 0).any():
            plan.earlier_draws = len(self._in_flight[0].drawing)
        return plan

    def settle(self, plan: Plan) -> None:
        """Finish the newest plan, once the step before has been applied and its tokens are known.

        The masks that depend on those tokens are added to `plan.masks`. The plan's forward pass may
        be under way, so a sequence that gets no mask cannot sit it out. Its draw is dropped, and
        a later step computes its last token again, which `KvCache.make_repeatable` has allowed for.
        """
        step, constrained = self._in_flight[-1], []
        for sequence in step.unsettled:
            if sequence.id not in step.awaited:
                continue
            if sequence.request.constraints:
                constrained.append(sequence)
            else:
                self.cache.publish(sequence)
        for sequence, mask in self._fetch_masks(constrained):
            if isinstance(mask, np.ndarray):
                plan.masks[sequence.row] = mask
                self.cache.publish(sequence)
            else:
                del step.awaited[sequence.id]
                sequence.computed -= 1
                self._set_row(sequence)

    # Admission.

    def _candidates(self, loaded: Loaded) -> Iterator[Sequence]:
        """Yield the sequences that may run in this step, by priority.

        A waiting sequence is admitted only when the caller advances the iterator to it.

        Decoding sequences come first. Sequences in the middle of their prefill take turns with each
        other, and with the waiting sequences of tenants that have no prefill under way. So one
        tenant's long prompt does not hold up another tenant's prompts.
        """
        prefilling = []
        for sequence in self.running:
            if len(sequence.tokens) - sequence.computed == 1:  # `decoding`, without its call.
                yield sequence
            else:
                prefilling.append(sequence)
        if prefilling:
            last_prefill = attrgetter("last_prefill")
            prefilling.sort(key=last_prefill)
            due = bisect_right(prefilling, self._last_admission, key=last_prefill)
            yield from prefilling[:due]
            yield from self._admit_waiters(loaded, {sequence.tenant for sequence in prefilling})
            yield from prefilling[due:]
        yield from self._admit_waiters(loaded)

    def _admit_waiters(
        self, loaded: Loaded, skipped_tenants: Collection[str] = ()
    ) -> Iterator[Sequence]:
        if not self.waiting or self.running.is_full:
            return
        for sequence in self._waiters_in_turn(loaded, skipped_tenants):
            prefix = self._find_room(sequence)
            if prefix is None:
                return  # Letting smaller requests pass could starve this one.
            self._admit(sequence, prefix, loaded)
            yield sequence

    def _waiters_in_turn(
        self, loaded: Loaded, skipped_tenants: Collection[str]
    ) -> Iterator[Sequence]:
        """The waiting sequences that can have a slot, in the order of their turns.

        One whose prefix is being computed waits for it, so `n` answers share a prefill.
        """
        can_have_slot = self._slot_turns.eligibility(loaded)

        def is_eligible(waiter: Sequence) -> bool:
            waiter.use_rotary_set(self._rotary_set(waiter))
            return can_have_slot(waiter) and not self.cache.awaits_prefix(waiter)

        waiters = self.waiting.in_turn(self.running, is_eligible, skipped_tenants)
        return takewhile(lambda waiter: not self._is_in_flight(waiter), waiters)

    def _prefilling_tenants(self) -> set[str]:
        return {sequence.tenant for sequence in self.running if not sequence.decoding}

    def _can_start(self, waiter: Sequence) -> bool:
        """Whether a waiting sequence would be admitted in this step if its adapter had a slot."""
        is_its_turn = waiter.tenant not in self._prefilling_tenants()
        return (
            is_its_turn and not self._is_in_flight(waiter) and self._find_room(waiter) is not None
        )

    def _find_room(self, waiter: Sequence) -> Prefix | None:
        """Check that a row and enough pages are free for a waiting sequence.

        Returns the cached prefix that the sequence would start from, or None if there is no room.
        """
        if self.running.is_full:
            return None
        waiter.use_rotary_set(self._rotary_set(waiter))
        return self.cache.match(waiter)

    def _admit(self, sequence: Sequence, prefix: Prefix, loaded: Loaded) -> None:
        if sequence.digest:
            self.slots.acquire(sequence.digest, loaded[sequence.digest], self._arrivals)
            self._slot_turns.note_admission(sequence, self._step)
            if self.slots.is_filling(sequence.digest):
                self._filling.add(sequence.digest)
        self.waiting.take_turn(sequence)
        self.running.add(sequence)
        self.cache.allocate(sequence, prefix)
        sequence.begin(prefix.length)
        self._last_admission = self._step
        self._set_row(sequence)

    def _set_row(self, sequence: Sequence) -> None:
        """Have the next plan tell the runner all that it keeps in the sequence's row."""
        row = sequence.row
        sequence.slot = self.slots.number(sequence.digest_at(sequence.computed))
        self._new_rows.append(NewRow(row, sequence.slot, sequence.rotary_set, sequence.computed))
        self._new_requests[row] = sequence.request_so_far()

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.put_back(sequence)
        self.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        """Release a running sequence's row, pages, slot and grammar matcher."""
        self._new_requests.pop(sequence.row, None)
        self.running.remove(sequence)
        self.cache.free(sequence)
        if sequence.digest:
            self.slots.release(sequence.digest)
        if sequence.request.constraints:
            self._masks.release(sequence.id)

    # After a step.

    def apply(self, outputs: list[Output]) -> list[Output]:
        """Update the sequences with the oldest step's outputs, and return those for callers."""
        step, reported = self._in_flight.popleft(), []
        for output in outputs:
            sequence = step.awaited.get(output.request_id)
            if sequence is None:
                continue
            if sequence.tokens[-1] < 0:  # `has_placeholder`, without its call.
                sequence.tokens.pop()
            if output.error:
                if self._retry_after_overflow(sequence):
                    continue
            elif output.tokens or output.request_id in step.ending:
                sequence.advance(output)
            else:  # The caller gets no output until the whole prompt has been computed.
                sequence.keep(output)
                continue
            reported.append(output)
            if output.finish or output.error:
                self.remove(output.request_id)
        return reported

    def _retry_after_overflow(self, sequence: Sequence) -> bool:
        """Handle a sequence whose results are not finite, and return whether it will run again.

        The sequence's pages leave the prefix cache: attention weighs later tokens by 0, and 0 * inf
        is NaN, so one token spoils its whole chunk. If the sequence began from cached pages, the
        fault may lie with the request that wrote them, so the sequence starts over without them.
        """
        self.cache.retract(sequence)
        if not sequence.reused_prefix:
            return False
        self.remove(sequence.id)  # It may be running, retired or preempted.
        sequence.trusts_cache, sequence.cached_tokens, sequence.retired = False, 0, False
        self._sequences[sequence.id] = sequence
        self.waiting.put_back(sequence)
        self.preemptions += 1
        return True
