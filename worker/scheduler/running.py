"""The running sequences: their rows, what each tenant holds, and which sequence to preempt.

A sequence's *weight* is its share of the rows or of the pages, whichever is larger, and a tenant's
*load* is the weight of its running sequences. The tenant with the least load is admitted first. If
there is no room for its sequence, a sequence of the tenant with the most load is preempted, but:

- only if the heavier tenant's load exceeds what the lighter one's will be with the new sequence, so
  the largest load falls;
- only if the heavier tenant, without the preempted sequence, still has more load than the lighter
  one has now. So it does not take the room straight back, and never loses its last sequence.

The same rules hold between the adapters of one tenant, where every sequence has a weight of one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from .kv_cache import KvCache
from .sequence import NO_ROW, Sequence


class Running:
    """The running sequences, in order of admission and by tenant."""

    def __init__(self, rows: int, cache: KvCache) -> None:
        self.rows = rows
        """The most sequences that can run at once."""
        self.digests = Counter[str]()
        """How many sequences run on each adapter."""
        self._cache = cache
        self._sequences: list[Sequence] = []
        self._free_rows = list(reversed(range(rows)))
        self._by_tenant: dict[str, list[Sequence]] = {}
        self._adapters: dict[str, Counter[str]] = {}

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def is_full(self) -> bool:
        return not self._free_rows

    def add(self, sequence: Sequence) -> None:
        """Give a sequence a free row."""
        sequence.row = self._free_rows.pop()
        self._sequences.append(sequence)
        self._by_tenant.setdefault(sequence.tenant, []).append(sequence)
        self._adapters.setdefault(sequence.tenant, Counter())[sequence.digest] += 1
        self.digests[sequence.digest] += 1

    def remove(self, sequence: Sequence) -> None:
        tenant, digest = sequence.tenant, sequence.digest
        self._free_rows.append(sequence.row)
        sequence.row = NO_ROW
        self._sequences.remove(sequence)
        self._by_tenant[tenant].remove(sequence)
        for counts in (self._adapters[tenant], self.digests):
            counts[digest] -= 1
            if not counts[digest]:
                del counts[digest]
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant], self._adapters[tenant]

    def of_adapter(self, digest: str) -> list[Sequence]:
        return [sequence for sequence in self._sequences if sequence.digest == digest]

    def adapters(self, tenant: str) -> Mapping[str, int]:
        """How many sequences the tenant runs on each adapter."""
        return self._adapters.get(tenant, {})

    def is_alone(self, tenant: str) -> bool:
        """Whether no other tenant runs anything."""
        return self._by_tenant.keys() <= {tenant}

    # Rows and pages.

    def weight(self, sequence: Sequence) -> int:
        """A sequence's share of the rows or of the KV pages, whichever is larger.

        The share is scaled to an integer: the whole replica weighs rows * pages.
        """
        return max(self._cache.pool.total, self._cache.most_pages(sequence) * self.rows)

    def load(self, tenant: str) -> int:
        """The sum of the weights of a tenant's running sequences, by the pages they hold now."""
        rows, one_row, load = self.rows, self._cache.pool.total, 0
        for sequence in self._by_tenant.get(tenant, ()):  # A plain loop, as every step may run it.
            by_pages = sequence.held_pages * rows
            load += by_pages if by_pages > one_row else one_row
        return load

    def victim_for_pages(self) -> Sequence:
        """The sequence to preempt when the running sequences need more pages than are left."""
        several = [tenant for tenant, sequences in self._by_tenant.items() if len(sequences) > 1]
        if several:
            return self._victim_of(max(several, key=self.load))
        return next(reversed(self._by_tenant.values()))[0]

    def victim_for(self, waiter: Sequence) -> Sequence | None:
        """The sequence to preempt so that a waiting one gets a row and pages.

        Returns None if no preemption would be fair, by the rules at the top of this module.
        """
        if not self.is_alone(waiter.tenant):
            loads = {tenant: self.load(tenant) for tenant in self._by_tenant}
            waiters_load = loads.pop(waiter.tenant, 0)
            for tenant in sorted(loads, key=loads.__getitem__, reverse=True):
                victim = self._victim_of(tenant)
                if loads[tenant] > waiters_load + max(self.weight(waiter), self.weight(victim)):
                    return victim
        adapters = self.adapters(waiter.tenant)
        if adapters and max(adapters.values()) > adapters.get(waiter.digest, 0) + 1:
            return self._victim_of(waiter.tenant)
        return None

    def _victim_of(self, tenant: str) -> Sequence:
        """The tenant's last admitted sequence, on the adapter that has most of its sequences."""
        adapters = self._adapters[tenant]
        most = max(adapters.values())
        youngest_first = reversed(self._by_tenant[tenant])
        return next(sequence for sequence in youngest_first if adapters[sequence.digest] == most)

    # Slots.

    @property
    def busy_slots(self) -> int:
        """How many slots the running sequences hold."""
        return _slots_for(self.digests)

    def slots(self, tenant: str) -> int:
        """How many slots the tenant's sequences hold."""
        return _slots_for(self.adapters(tenant))

    def most_slots(self) -> int:
        """The most slots that any one tenant holds."""
        return max(map(self.slots, self._adapters), default=0)

    def in_order_of_draining(
        self, claimant: str, waiting: Mapping[str, Mapping[str, object]], busy: Iterable[str]
    ) -> list[str]:
        """Sort the busy adapters by which should first give up its slot to the tenant `claimant`.

        The adapters of the tenant with the most slots come first. The claimant counts as holding
        the new slot already, and on a tie its own adapters come first. An adapter that tenants
        share is ranked by the one with the fewest slots, among those that run it or, according to
        `waiting`, wait for it.
        """
        ranks: dict[str, tuple[int, bool]] = {}
        for tenant, wanted in chain(self._adapters.items(), waiting.items()):
            held = self.slots(tenant)
            rank = (held + 1, True) if tenant == claimant else (held, False)
            for digest in wanted.keys() & self.digests.keys():
                ranks[digest] = min(ranks.get(digest, rank), rank)
        return sorted(busy, key=ranks.__getitem__, reverse=True)

    def gives_slot_to(self, digest: str, claimant: str) -> bool:
        """Whether a busy adapter should be preempted, to give its slot to the tenant `claimant`.

        It should if every tenant that runs it holds at least two slots more than the claimant.
        """
        tenants = (tenant for tenant, adapters in self._adapters.items() if digest in adapters)
        return min(map(self.slots, tenants)) > self.slots(claimant) + 1


def _slots_for(digests: Mapping[str, int]) -> int:
    """Count the slots that these adapters take. The base, whose digest is empty, takes none."""
    return len(digests) - 1 if "" in digests else len(digests)
