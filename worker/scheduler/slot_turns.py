"""Decides which waiting adapter gets the next slot, when all slots are busy.

A slot frees only when its adapter's last request ends, so a steady stream of requests could keep it
for ever. To prevent that, one waiting sequence (a *waiter*) holds a *claim* (slots.py). The busy
adapters that the claim names admit no new requests, so they drain, and no other waiter may take the
room that they leave.

- With one tenant, the claim belongs to the first waiter in turn that cannot have a slot. It is made
  anew in every step.
- With several tenants, they get new slots in turn, whatever their load: the claim is *reserved* for
  the tenant whose last new slot is longest ago.
- A tenant does not wait for another that holds at least two slots more. The sequences on the other
  tenant's adapter are preempted instead.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from ...kernels.weights import Footprint
from .running import Running
from .sequence import Sequence
from .slots import Claim, Slots
from .waiting import Eligible, Waiting

Loaded = Mapping[str, Footprint]
"""The memory footprints of the adapters that are in the host cache, by digest."""


class _Reservation(NamedTuple):
    """The waiting sequence whose adapter gets the next slot, and its claim on that slot."""

    waiter: Sequence
    claim: Claim


class SlotTurns:
    """Decides which waiting adapter gets the next slot, so that no tenant or adapter starves."""

    def __init__(
        self,
        slots: Slots,
        waiting: Waiting,
        running: Running,
        preempt: Callable[[Sequence], None],
    ) -> None:
        self._slots, self._waiting, self._running, self._preempt = slots, waiting, running, preempt
        self._last_turn = Counter[str]()
        """For each tenant, the last step in which it used its turn for a new slot."""
        self._reserved: _Reservation | None = None

    def reserve(self, loaded: Loaded, can_start: Callable[[Sequence], bool]) -> None:
        """Choose which waiting sequence gets the next slot, and preempt sequences to free one.

        Nothing happens unless tenants compete. The slot goes to the tenant whose turn it is, and
        only tenants that hold at least two slots more are preempted for it. A tenant with fewer
        slots goes first in two cases: if it can preempt in that way, or if a slot is free and
        `can_start` says that the tenant whose turn it is could not use the slot yet.
        """
        running, tenants = self._running, self._waiting.tenants
        self._reserved = None
        if len(tenants) <= 1 and all(map(running.is_alone, tenants)):
            return
        waiters = self._waiters_without_slots(loaded)
        first = next(waiters, None)
        if first is None:
            return
        self._reserved = _Reservation(first, self._claim(first, loaded))
        if self._preempt_hoarders(self._reserved.claim, first.tenant):
            return
        may_pass_below = 0 if can_start(first) else running.slots(first.tenant)
        too_many = max(running.most_slots() - 1, may_pass_below)
        for waiter in waiters:
            held = running.slots(waiter.tenant)
            if held < too_many:
                claim = self._claim(waiter, loaded)
                passes = held < may_pass_below and not claim.victims
                if passes or self._preempt_hoarders(claim, waiter.tenant):
                    self._reserved = _Reservation(waiter, claim)
                    return

    def _waiters_without_slots(self, loaded: Loaded) -> Iterator[Sequence]:
        """Each tenant's first waiting sequence that needs a slot, in the order of their turns."""
        tenants, busy = self._waiting.tenants, self._running.digests
        for tenant in sorted(tenants, key=self._last_turn.__getitem__):
            for digest, queue in tenants[tenant].items():
                if digest not in busy and digest in loaded:
                    yield queue[0]
                    break

    def _claim(self, waiter: Sequence, loaded: Loaded) -> Claim:
        order = partial(self._running.in_order_of_draining, waiter.tenant, self._waiting.tenants)
        return self._slots.claim(loaded[waiter.digest], order)

    def _preempt_hoarders(self, claim: Claim, tenant: str) -> bool:
        """Preempt the claim's adapters whose tenants hold at least two slots more than `tenant`.

        Returns whether any adapter's sequences were preempted.
        """
        preempted = False
        for victim in sorted(claim.victims):
            if self._running.gives_slot_to(victim, tenant):
                preempted = True
                for sequence in self._running.of_adapter(victim):
                    self._preempt(sequence)
        return preempted

    def eligibility(self, loaded: Loaded) -> Eligible:
        """Make a function that tells whether a waiting sequence can have its adapter's slot now.

        The function is good for one pass over the waiting sequences. Unless a slot is reserved, the
        first sequence for which it finds no room makes the claim on the next slot.
        """
        slots, busy = self._slots, self._running.digests
        first_claim: Claim | None = None

        def is_eligible(sequence: Sequence) -> bool:
            nonlocal first_claim
            digest, claim = sequence.digest, first_claim
            if not digest:
                return True
            if digest not in loaded:
                return False
            if digest in busy and slots.is_filling(digest):
                # The adapter is still being copied to the device. Wait, because the sequence
                # already admitted on it may be about to put this same prompt into the prefix cache.
                return False
            if self._reserved:
                claim = None if self._reserved.waiter.digest == digest else self._reserved.claim
            if claim and digest not in busy and self._running.busy_slots >= slots.capacity.slots:
                return False  # `admits` would say the same, but is slow for a thousand waiters.
            if slots.admits(digest, loaded[digest], sequence.arrival, claim, self._running.rows):
                return True
            if not (claim or self._reserved):
                first_claim = self._claim(sequence, loaded)
            return False

        return is_eligible

    def note_admission(self, sequence: Sequence, step: int) -> None:
        """Record that a tenant has used its turn, if the admitted sequence took a new slot.

        Call this after the sequence has got its slot, and before it is added to `Running`.
        """
        if sequence.digest not in self._running.digests:
            self._last_turn[sequence.tenant] = step
        if self._reserved and self._reserved.waiter.digest == sequence.digest:
            # The turn is used, even if another tenant's sequence is the first on that adapter.
            self._last_turn[self._reserved.waiter.tenant] = step
            self._reserved = None
