"""The sequences that wait, and the order in which they are admitted."""

import heapq
from bisect import insort
from collections.abc import Callable, Collection, Iterator
from itertools import count

from .holdings import Holdings
from .queues import Queues
from .sequence import Sequence

Eligible = Callable[[Sequence], bool]


class Waiting(Queues[Sequence]):
    def put_back(self, sequence: Sequence) -> None:
        """A sequence that was preempted goes before those of its tenant that came after it."""
        insort(self._make_place(sequence), sequence, key=_arrival)
        self.tenants[sequence.tenant].move_to_end(sequence.digest, last=False)

    def in_turn(
        self, held: Holdings, eligible: Eligible, passed_over: Collection[str]
    ) -> Iterator[Sequence]:
        """Always the next sequence of the tenant whose running ones weigh least.

        The caller admits each one before it asks for another.
        """
        tenants = [tenant for tenant in self.tenants if tenant not in passed_over]
        if len(tenants) == 1:  # There is nobody to weigh it against.
            yield from self._of_tenant(tenants[0], held, eligible)
            return
        turns = count()
        line = [
            (held.load(tenant), next(turns), self._of_tenant(tenant, held, eligible))
            for tenant in tenants
        ]
        heapq.heapify(line)
        while line:
            load, _, own = heapq.heappop(line)
            if sequence := next(own, None):
                yield sequence
                heapq.heappush(line, (load + held.weight(sequence), next(turns), own))

    def _of_tenant(self, tenant: str, held: Holdings, eligible: Eligible) -> Iterator[Sequence]:
        """Always the next sequence of the adapter on which the tenant runs the fewest."""
        queues, running, turns = self.tenants[tenant], held.adapters(tenant), count()
        line = [(running.get(digest, 0), next(turns), digest) for digest in queues]
        heapq.heapify(line)
        while line:
            share, _, digest = heapq.heappop(line)
            if eligible(queues[digest][0]):
                yield queues[digest][0]
                if digest in queues:
                    heapq.heappush(line, (share + 1, next(turns), digest))


def _arrival(sequence: Sequence) -> int:
    return sequence.arrival
