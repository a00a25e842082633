"""The sequences that wait, and the order in which they are admitted."""

import heapq
from bisect import insort
from collections.abc import Callable, Collection, Iterator
from itertools import count
from operator import attrgetter

from .queues import Queues
from .running import Running
from .sequence import Sequence

Eligible = Callable[[Sequence], bool]
"""Tells whether a waiting sequence can have its adapter's slot now."""


class Waiting(Queues[Sequence]):
    """The queues of waiting sequences.

    The tenant with the least running load is admitted first, and within a tenant the adapter with
    the fewest running sequences.
    """

    def put_back(self, sequence: Sequence) -> None:
        """Queue a preempted sequence ahead of its tenant's later arrivals."""
        insort(self._enter(sequence), sequence, key=attrgetter("arrival"))
        self.tenants[sequence.tenant].move_to_end(sequence.digest, last=False)

    def in_turn(
        self, running: Running, is_eligible: Eligible, skipped_tenants: Collection[str]
    ) -> Iterator[Sequence]:
        """Yield eligible sequences, each from the tenant that then has the least load.

        The caller must admit each sequence before it asks for another.
        """
        tenants = [tenant for tenant in self.tenants if tenant not in skipped_tenants]
        if len(tenants) == 1:  # With one tenant, there are no loads to compare.
            yield from self._of_tenant(tenants[0], running, is_eligible)
            return
        turns = count()  # Breaks ties.
        heap = [
            (running.load(tenant), next(turns), self._of_tenant(tenant, running, is_eligible))
            for tenant in tenants
        ]
        heapq.heapify(heap)
        while heap:
            load, _, waiters = heapq.heappop(heap)
            sequence = next(waiters, None)
            if sequence is not None:
                yield sequence
                heapq.heappush(heap, (load + running.weight(sequence), next(turns), waiters))

    def _of_tenant(
        self, tenant: str, running: Running, is_eligible: Eligible
    ) -> Iterator[Sequence]:
        """Yield a tenant's eligible sequences, each from its adapter with the fewest running."""
        queues, counts, turns = self.tenants[tenant], running.adapters(tenant), count()
        heap = [(counts.get(digest, 0), next(turns), digest) for digest in queues]
        heapq.heapify(heap)
        while heap:
            admitted, _, digest = heapq.heappop(heap)
            if is_eligible(queues[digest][0]):
                yield queues[digest][0]
                if digest in queues:
                    heapq.heappush(heap, (admitted + 1, next(turns), digest))
