"""What each tenant holds of a replica's batch, pages and slots, and who gives way to whom.

A sequence's weight is its part of the batch or of the pages, whichever is larger, and a tenant's
load is the weight of its running sequences. Every choice is a sequence. The lightest tenant is
admitted first, and the heaviest gives way to it, but:

- only while it outweighs that tenant with the newcomer, so the largest load falls;
- only while it stays the heavier of the two, so it does not take the room straight back, and it
  never gives up its last sequence.

Within a tenant the same holds between its adapters, with every sequence counted as one.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain

from .pages import pages_for
from .sequence import Sequence


class Holdings:
    """The running sequences, by tenant."""

    def __init__(self, places: int, pages: int) -> None:
        """`places` and `pages` are all that the batch and the KV cache have."""
        self._places, self._pages = places, pages
        self._sequences: dict[str, list[Sequence]] = {}  # Each in order of admission.
        self._adapters: dict[str, Counter[str]] = {}
        self.digests = Counter[str]()
        """All tenants' sequences, by digest."""

    def add(self, sequence: Sequence) -> None:
        self._sequences.setdefault(sequence.tenant, []).append(sequence)
        self._adapters.setdefault(sequence.tenant, Counter())[sequence.digest] += 1
        self.digests[sequence.digest] += 1

    def remove(self, sequence: Sequence) -> None:
        tenant, digest = sequence.tenant, sequence.digest
        self._sequences[tenant].remove(sequence)
        for counts in (self._adapters[tenant], self.digests):
            counts[digest] -= 1
            if not counts[digest]:
                del counts[digest]
        if not self._sequences[tenant]:
            del self._sequences[tenant], self._adapters[tenant]

    def adapters(self, tenant: str) -> Mapping[str, int]:
        """A tenant's sequences, counted by digest."""
        return self._adapters.get(tenant, {})

    def is_alone(self, tenant: str) -> bool:
        """Whether no other tenant runs anything."""
        return len(self._sequences) == (tenant in self._sequences)

    def weight(self, sequence: Sequence) -> int:
        """In whole numbers: the replica can carry `places * pages`."""
        return max(self._pages, pages_for(len(sequence.tokens)) * self._places)

    def load(self, tenant: str) -> int:
        """The weight of its running sequences, written out since each step may ask for it."""
        places, pages, load = self._places, self._pages, 0
        for sequence in self._sequences.get(tenant, ()):
            by_pages = len(sequence.pages) * places
            load += by_pages if by_pages > pages else pages
        return load

    def expendable(self) -> Sequence:
        """The sequence to preempt when the running ones have outgrown the pages."""
        if several := [tenant for tenant, own in self._sequences.items() if len(own) > 1]:
            return self._last_of(max(several, key=self.load))
        return next(reversed(self._sequences.values()))[0]

    def gives_way_to(self, waiter: Sequence) -> Sequence | None:
        """The sequence to preempt for a waiter that finds no room, if any should be."""
        if not self.is_alone(waiter.tenant):
            loads = {tenant: self.load(tenant) for tenant in self._sequences}
            own = loads.pop(waiter.tenant, 0)
            for tenant in sorted(loads, key=loads.__getitem__, reverse=True):
                victim = self._last_of(tenant)
                if loads[tenant] > own + max(self.weight(waiter), self.weight(victim)):
                    return victim
        adapters = self.adapters(waiter.tenant)
        if adapters and max(adapters.values()) > adapters.get(waiter.digest, 0) + 1:
            return self._last_of(waiter.tenant)
        return None

    def _last_of(self, tenant: str) -> Sequence:
        """The youngest sequence of the adapter on which the tenant runs the most."""
        adapters = self._adapters[tenant]
        most = max(adapters.values())
        return next(s for s in reversed(self._sequences[tenant]) if adapters[s.digest] == most)

    def slots(self, tenant: str) -> int:
        """How many slots its sequences hold. The base needs none."""
        adapters = self.adapters(tenant)
        return len(adapters) - ("" in adapters)

    def most_slots(self) -> int:
        return max(map(self.slots, self._adapters), default=0)

    def in_order_of_draining(
        self, claimant: str, waiting: Mapping[str, Mapping[str, object]], busy: Iterable[str]
    ) -> list[str]:
        """Busy adapters, for a tenant that needs a slot: first those of whoever holds the most.

        The claimant counts as holding the slot already, and on a tie it gives up its own. An
        adapter is as safe as the poorest tenant that runs it or, by `waiting`, waits for it.
        """
        ranks: dict[str, tuple[int, bool]] = {}
        for tenant, wanted in chain(self._adapters.items(), waiting.items()):
            rank = self.slots(tenant) + (tenant == claimant), tenant == claimant
            for digest in wanted.keys() & self.digests.keys():
                ranks[digest] = min(ranks.get(digest, rank), rank)
        return sorted(busy, key=ranks.__getitem__, reverse=True)

    def gives_slot_to(self, digest: str, claimant: str) -> bool:
        """Whether every tenant that runs an adapter holds two slots more than the claimant."""
        tenants = (tenant for tenant, adapters in self._adapters.items() if digest in adapters)
        return min(map(self.slots, tenants)) > self.slots(claimant) + 1
