"""The sequences that wait: one queue for each adapter, and the adapters take turns."""

import heapq
from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from itertools import count

from .sequence import Sequence


class Waiting:
    def __init__(self) -> None:
        self.queues: OrderedDict[str, deque[Sequence]] = OrderedDict()
        """By digest, each in order of arrival. The adapter whose turn is longest ago is first."""
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, sequence: Sequence) -> None:
        self.queues.setdefault(sequence.digest, deque()).append(sequence)
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """A sequence that was preempted goes before those that came after it."""
        insort(self.queues.setdefault(sequence.digest, deque()), sequence, key=_arrival)
        self.queues.move_to_end(sequence.digest, last=False)
        self._count += 1

    def remove(self, sequence: Sequence) -> None:
        queue = self.queues[sequence.digest]
        queue.remove(sequence)
        self._count -= 1
        if not queue:
            del self.queues[sequence.digest]

    def in_turn(
        self, running: Mapping[str, int], eligible: Callable[[Sequence], bool]
    ) -> Iterator[Sequence]:
        """Always the next sequence of the adapter that has the fewest running.

        The caller admits each one before it asks for another.
        """
        turns = count()
        line = [(running.get(digest, 0), next(turns), digest) for digest in self.queues]
        heapq.heapify(line)
        while line:
            share, _, digest = heapq.heappop(line)
            if eligible(self.queues[digest][0]):
                yield self.queues[digest][0]
                if digest in self.queues:
                    heapq.heappush(line, (share + 1, next(turns), digest))

    def admit(self, sequence: Sequence) -> None:
        self.queues.move_to_end(sequence.digest)
        self.remove(sequence)


def _arrival(sequence: Sequence) -> int:
    return sequence.arrival
