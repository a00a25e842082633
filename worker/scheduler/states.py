"""The recurrent states of running sequences, and the snapshots from which a prefix is resumed.

A recurrent state sums up all of a sequence's tokens and cannot be rewound. So a prefix can be
reused only at a length where a state was kept: a *snapshot*. States come from a pool of their own,
which counts users and evicts the least recently used snapshot just as the pool of pages does.

Nothing is ever copied. A running sequence writes only its *own* state. To keep that state, the
sequence takes a new one to write, and the old one becomes the *source* that its next chunk reads.

- A sequence holds its source until a step has carried it past that length for good. So a step that
  is taken back, because a grammar's mask was late, is repeated from the same source.
- A step's chunks run in no order. So a state is published, and a source released, only when the
  step after the one that wrote or read it is planned.
- A snapshot lies at the end of a published page, and has that page's hash. It is never written.
- Keeping a state is optional, and never keeps a waiting sequence out for more than a step.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from ...kernels.batch import PAGE_SIZE
from .pages import PageKey, PagePool, pages_for
from .plan import PageWrites
from .sequence import Sequence

LEAST_STATES = 2
"""The states that admitting a sequence may take: its own, and the snapshot that it starts from."""

_LEAST_GAIN = 32  # The fewest tokens that a snapshot must save over the one before it.
_PROMPT_TAIL = 8  # The last tokens of a chat's prompt, such as "<think>", that its next turn lacks.
_SHORTEST_QUESTION = 64  # How far before a prompt's end the nearest guess lies.
_QUESTION_GROWTH = 4  # Each further guess lies at most this many times as far from the end.
_LEAST_REUSE = 2 / 3  # Each guess is at least this share of the one before it.
_SHORTEST_GUESSED = 160  # A shorter prefix is not worth a guess.
_MOST_GUESSES = 8
_RECENT_SEQUENCES = 2  # Guesses leave room for the snapshots of so many sequences that have ended.
_ROOMY = 3  # An answer's snapshot is kept while running sequences are 1 / _ROOMY of the pool.


def most_sequences(states: int) -> int:
    """How many sequences may run on so many states. The other states are left for snapshots."""
    return max(states - max(LEAST_STATES, states // 4), 1)


def snapshot_lengths(
    prompt: int, resumed: int, shared: int, most_guesses: int, activation: int = 0
) -> list[int]:
    """Choose the lengths at which a prefill stops for a snapshot. Each stop may cost a step.

    One is near the end of the `prompt`, for the same prompt again and for a chat's next turn. One
    is where the prompt parts from an earlier one, with which it has `shared` tokens. One is just
    before the `activation`, for the base and other activated adapters. The others are guesses at
    where a later prompt will part from this one. The prefill starts after `resumed` tokens.
    """
    last = _whole_pages(prompt - _PROMPT_TAIL)
    guesses = islice(_guesses(prompt, last), most_guesses)
    wanted = [min(shared, last), _whole_pages(activation), last]
    wanted += (guess for guess in guesses if guess > shared)
    lengths: list[int] = []
    for length in sorted(wanted):
        if length - (lengths[-1] if lengths else resumed) >= _LEAST_GAIN:
            lengths.append(length)
    return lengths


def _guesses(prompt: int, last: int) -> Iterator[int]:
    """Lengths below `last`, in descending order, for a prefix that a different question follows.

    A prefix that is over half of the prompt has one that covers `_LEAST_REUSE` of it, or more.
    They lie closer together near the end, because most questions are short.
    """
    length, question = last, _SHORTEST_QUESTION
    while length > max(_SHORTEST_GUESSED, prompt // 2):
        most_of_it = pages_for(math.ceil(_LEAST_REUSE * length)) * PAGE_SIZE
        length = max(_whole_pages(prompt - question), most_of_it)
        question *= _QUESTION_GROWTH
        yield length


def _whole_pages(tokens: int) -> int:
    return tokens - tokens % PAGE_SIZE


@dataclass(slots=True)
class _Held:
    """The states of a running sequence, and the snapshots that it has taken and will take."""

    own: int
    source: int | None
    source_length: int
    """The number of tokens that `source` sums up."""
    stops: list[int]
    """The lengths at which the prefill has yet to stop for a snapshot, in ascending order."""
    last_stop: int
    """The length of the last snapshot that stays, or of the prefix that was resumed."""
    latest: PageKey | None = None
    """The snapshot past `last_stop` that follows the answer, and is replaced as that grows."""


class States:
    """Gives sequences their recurrent states, and keeps snapshots of those for later sequences."""

    def __init__(self, total: int, table: int, writes: PageWrites) -> None:
        """Make an empty pool. Changes to block table number `table` are added to `writes`."""
        self.pool = PagePool(total)
        self._table, self._writes = table, writes
        self._held: dict[Sequence, _Held] = {}

    def longest_snapshot(self, sequence: Sequence, lengths: Iterable[int]) -> int:
        """The longest of these lengths, in pages, at which the sequence has a snapshot, or 0."""
        for pages in sorted(lengths, reverse=True):
            if self._snapshot(sequence, pages * PAGE_SIZE) is not None:
                return pages
        return 0

    def coming_snapshot(self, waiter: Sequence) -> int:
        """The length of the longest snapshot for the waiter that its tenant is computing, or 0."""
        longest = 0
        for sequence, held in self._held.items():
            for length in held.stops:
                if length > longest and waiter.can_reuse(sequence, length):
                    longest = length
        return longest

    def can_allocate(self, sequence: Sequence, resumed: int) -> bool:
        snapshot = self._snapshot(sequence, resumed)
        return self.pool.can_take(1, () if snapshot is None else [snapshot])

    def allocate(self, sequence: Sequence, resumed: int, shared: int) -> None:
        """Give a sequence its own state, and the snapshot of its first `resumed` tokens to read.

        `shared` is how many of its tokens have cached pages.
        """
        source = self._snapshot(sequence, resumed)
        if source is not None:
            self.pool.share([source])
        guesses, prompt = self._most_guesses(shared), sequence.prompt_length
        if pooled := sequence.request.pooled:  # No request like it could resume any later.
            prompt = min(prompt, pooled.start + _PROMPT_TAIL)
        stops = snapshot_lengths(prompt, resumed, shared, guesses, sequence.activation)
        self._held[sequence] = _Held(self.pool.take(), source, resumed, stops, resumed)
        self._write_table(sequence)

    def next_stop(self, sequence: Sequence) -> int:
        """The length past which the sequence's next chunk may not go."""
        stops = self._held[sequence].stops
        return stops[0] if stops else len(sequence.tokens)

    def begin_step(self) -> None:
        """Release the sources that the last step has read, and keep the snapshots that it wrote."""
        for sequence, held in self._held.items():
            if held.source is not None and sequence.computed > held.source_length:
                self.pool.release([held.source])
                held.source = None
                self._write_table(sequence)
        # A new snapshot leaves the most recently used one in the pool, if the pool can hold both.
        needed = min(2, self.pool.total - 1)
        for sequence, held in self._held.items():
            is_possible = sequence.computed % PAGE_SIZE == 0 and self.pool.can_take(needed)
            if is_possible and self._publish(sequence):
                self._leave_behind(sequence)
            while held.stops and held.stops[0] <= sequence.computed:
                held.last_stop = held.stops.pop(0)

    def keep(self, sequence: Sequence) -> bool:
        """Have the sequence's next chunk leave the present state intact, if the pool has room.

        This may be asked in every step, so it leaves the states for an admission.
        """
        if self._held[sequence].source is None:
            if not self.pool.can_take(1 + LEAST_STATES):
                return False
            self._leave_behind(sequence)
        return True

    def _leave_behind(self, sequence: Sequence) -> None:
        """Make the sequence's own state its source, and give it a new one to write."""
        held = self._held[sequence]
        held.source, held.source_length = held.own, sequence.computed
        held.own = self.pool.take()
        self._write_table(sequence)

    def free(self, sequence: Sequence) -> None:
        """Take back a sequence's states. Its own becomes a snapshot, if it is fit for one."""
        self._publish(sequence)
        held = self._held.pop(sequence)
        self.pool.release([held.own] if held.source is None else [held.source, held.own])
        # A chat's next turn needs the prompt's snapshot, however long ago the answer began.
        if (snapshot := self._snapshot(sequence, held.last_stop)) is not None:
            self.pool.share([snapshot])
            self.pool.release([snapshot])

    def retract(self, sequence: Sequence) -> None:
        """Remove all snapshots of the sequence's tokens."""
        for pages in range(1, sequence.published_pages + 1):
            self.pool.retract(self._key(sequence, pages * PAGE_SIZE))

    def _publish(self, sequence: Sequence) -> bool:
        """Make the sequence's own state a snapshot if it is worth one, and say whether it was."""
        held, length = self._held[sequence], sequence.computed
        is_written = held.source is None or length > held.source_length
        if not is_written or length != sequence.published_pages * PAGE_SIZE:
            return False
        is_stop = length in held.stops
        follows_answer = not held.stops and length - held.last_stop >= _LEAST_GAIN
        is_roomy = _ROOMY * len(self._held) <= self.pool.total
        if not (is_stop or (follows_answer and is_roomy)):
            return False
        key = self._key(sequence, length)
        if self.pool.find(key) is not None:
            return False
        if not is_stop:
            if held.latest:
                self.pool.retract(held.latest)
            held.latest = key
        self.pool.publish(held.own, key)
        return True

    def _most_guesses(self, shared: int) -> int:
        """How many guesses a new sequence may make without flushing the snapshots that are of use.

        Running and recent sequences have equal shares of the pool, and each needs one state anyway.
        A lone sequence with no `shared` prefix has no snapshot to lose, and may always guess once.
        """
        share = self.pool.total // (len(self._held) + 1 + _RECENT_SEQUENCES)
        least = 1 if not self._held and shared < _LEAST_GAIN else 0
        return min(max(share - 1, least), _MOST_GUESSES)

    def _snapshot(self, sequence: Sequence, length: int) -> int | None:
        return self.pool.find(self._key(sequence, length)) if length else None

    def _key(self, sequence: Sequence, length: int) -> PageKey:
        return sequence.page_key(self._table, length // PAGE_SIZE - 1)

    def _write_table(self, sequence: Sequence) -> None:
        held = self._held[sequence]
        read = held.own if held.source is None else held.source
        self._writes[self._table, sequence.row, 0] = read
        self._writes[self._table, sequence.row, 1] = held.own
