"""The scheduler's only interface to the KV cache, and to any other state kept for a sequence.

The scheduler calls `match` and `allocate` to admit a sequence, `extend` as the sequence grows,
`publish` as it is computed, and `free` when it stops. The scheduler never sees a page or a
recurrent state (states.py). With such states, a prefix needs a snapshot beside its pages.

Layers are divided into groups (models/kv_groups.py), which all draw on one pool of pages. A running
sequence has a block table for each group. Invariants:

- After `allocate` or `extend`, every table covers all that the sequence's next chunk reads and
  writes. A group with a sliding window holds little more, however long the sequence is.
- A page is published only when all of its tokens are known, and are computed by the step being
  planned or by an earlier one. Sequences later in the same step may read it, because attention
  writes all keys before it reads any. So `n` answers compute their prompt once.
- A published page is never written again.
- The full pages before a request's activation are the base's, whichever adapter it names. So the
  base and all activated adapters find each other's pages up to there.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ...kernels.batch import PAGE_SIZE
from ...models.media.placeholders import uncut_span
from .pages import PagePool, pages_for
from .plan import PageWrites
from .sequence import BlockTable, Sequence
from .states import States

Window = int | None
"""The sliding window of a group of layers: how many tokens they attend to, the newest included.

None means full attention.
"""


class Prefix(NamedTuple):
    """The first tokens of a sequence that the prefix cache holds, and their pages."""

    length: int
    """The number of tokens that need not be computed again."""
    pages: list[list[int]]
    """The prefix's pages that later tokens can see, for each group of layers."""
    paged_length: int
    """The number of tokens whose pages are cached. It exceeds `length` if a snapshot is lacking."""


def most_pages(windows: Iterable[Window], step_tokens: int, length: int) -> int:
    """The most pages that one sequence of `length` tokens ever holds at once."""
    return sum(len(_needed_pages(window, step_tokens, 0, length)) for window in windows)


def _first_visible_page(window: Window, position: int) -> int:
    return 0 if window is None else max(0, position + 1 - window) // PAGE_SIZE


def _needed_pages(window: Window, step_tokens: int, computed: int, length: int) -> range:
    """The entries of a block table that a chunk after `computed` tokens may read or write."""
    first, end = _first_visible_page(window, computed), pages_for(length)
    if window is not None:
        # The extra page is for a window that starts in the middle of its first page.
        end = min(end, first + pages_for(window - 1 + step_tokens) + 1)
    return range(first, end)


class KvCache:
    """Gives sequences their pages, and reuses the pages of prefixes that were computed before."""

    def __init__(
        self, pages: int, windows: Iterable[Window], step_tokens: int, states: int = 0
    ) -> None:
        """Make an empty cache of `pages` pages, and of `states` recurrent states.

        `windows` has the sliding window of each group of layers. `step_tokens` is the length of the
        longest chunk.
        """
        self.pool = PagePool(pages)
        self._windows, self._step_tokens = tuple(windows), step_tokens
        self._writes: PageWrites = {}
        self._prefilling: set[Sequence] = set()
        """The running sequences that have yet to publish a page of the tokens they came with."""
        self.states = States(states, len(self._windows), self._writes) if states else None

    def most_pages(self, sequence: Sequence) -> int:
        return most_pages(self._windows, self._step_tokens, len(sequence.tokens))

    def match(self, sequence: Sequence) -> Prefix | None:
        """Find the longest cached prefix that a waiting sequence can resume from.

        Returns None if there are too few pages or states to admit the sequence.
        """
        prefix = self._longest_prefix(sequence)
        if self.states and not self.states.can_allocate(sequence, prefix.length):
            return None
        cached = [page for pages in prefix.pages for page in pages]
        needed = sum(map(len, self._needs(prefix.length, len(sequence.tokens))))
        return prefix if self.pool.can_take(needed - len(cached), cached) else None

    def awaits_prefix(self, waiter: Sequence) -> bool:
        """Whether a waiting sequence can soon resume from a longer prefix than it could now.

        Only a prefill of its own tenant counts, so no tenant waits for another.
        """
        coming = self.states.coming_snapshot(waiter) if self.states else self._coming_page(waiter)
        return coming > 0 and coming > self._longest_prefix(waiter).length

    def _coming_page(self, waiter: Sequence) -> int:
        """The end of the furthest page of the waiter's that a prefill will publish next, or 0."""
        longest = 0
        for sequence in self._prefilling:
            length = (sequence.published_pages + 1) * PAGE_SIZE
            if length > longest and waiter.can_reuse(sequence, length):
                longest = length
        return longest

    def _longest_prefix(self, sequence: Sequence) -> Prefix:
        """Find the sequence's longest prefix that is cached for every group of layers.

        A group needs only the pages that its window still sees at the end of the prefix. The
        lengths in this method count pages, not tokens.
        """
        lengths = set(range(sequence.reusable_tokens // PAGE_SIZE + 1))
        if media := sequence.request.media:
            lengths = {length for length in lengths if not uncut_span(media, length * PAGE_SIZE)}
        found = []
        for group, window in enumerate(self._windows):
            pages, possible = self._cached_pages(sequence, group, window, max(lengths))
            found.append(pages)
            lengths &= possible
        end = paged = max(lengths)
        if self.states:
            end = self.states.longest_snapshot(sequence, lengths)
        visible = [
            [pages[index] for index in range(_first_visible_page(window, end * PAGE_SIZE), end)]
            for window, pages in zip(self._windows, found, strict=True)
        ]
        return Prefix(end * PAGE_SIZE, visible, paged * PAGE_SIZE)

    def _cached_pages(
        self, sequence: Sequence, group: int, window: Window, limit: int
    ) -> tuple[dict[int, int], set[int]]:
        """Look up the sequence's first `limit` pages in the prefix cache, for one group of layers.

        Returns the cached pages by their index in the block table, and the prefix lengths, in
        pages, from which this group could resume.
        """
        pages, lengths, last_miss = {}, {0}, -1
        for index in range(limit):
            page = self.pool.find(sequence.page_key(group, index))
            if page is not None:
                pages[index] = page
            elif window is None:
                break
            else:
                last_miss = index
            if last_miss < _first_visible_page(window, (index + 1) * PAGE_SIZE):
                lengths.add(index + 1)
        return pages, lengths

    def allocate(self, sequence: Sequence, prefix: Prefix) -> None:
        """Build a sequence's block tables from the prefix that `match` just found, and new pages.

        The sequence must already have its row.
        """
        needs = self._needs(prefix.length, len(sequence.tokens))
        sequence.computed, sequence.published_pages = prefix.length, prefix.length // PAGE_SIZE
        for group, (pages, needed) in enumerate(zip(prefix.pages, needs, strict=True)):
            self.pool.share(pages)
            sequence.block_tables.append(BlockTable(needed.start, pages))
            for index, page in enumerate(pages, needed.start):
                self._writes[group, sequence.row, index] = page
        self._fill(sequence, needs)
        if prefix.length + PAGE_SIZE < len(sequence.tokens):
            self._prefilling.add(sequence)
        if self.states:
            # Without pages, nothing shows where the prompt parts from earlier ones.
            shared = prefix.paged_length if self._windows else prefix.length
            self.states.allocate(sequence, prefix.length, shared)

    def begin_step(self) -> None:
        """Note that the last plan's chunks will have run before any that are chosen from now on."""
        if self.states:
            self.states.begin_step()

    def chunk_limit(self, sequence: Sequence) -> int:
        """The length at which a running sequence's next chunk must end, at the latest."""
        limit = self.states.next_stop(sequence) if self.states else len(sequence.tokens)
        return min(limit, sequence.activation) if sequence.computed < sequence.activation else limit

    def make_repeatable(self, sequence: Sequence) -> bool:
        """Prepare for a chunk that may have to be repeated. Returns False if there is no room.

        Keys and values are simply overwritten, but the recurrent state before it must be kept.
        """
        return self.states is None or self.states.keep(sequence)

    def extend(self, sequence: Sequence) -> bool:
        """Take the pages for a sequence's next chunk, and free those behind its sliding windows.

        Returns False, and takes no page, if the pool has too few.
        """
        needs, missing = self._needs(sequence.computed, len(sequence.tokens)), 0
        for table, needed in zip(sequence.block_tables, needs, strict=True):
            if needed.start > table.first:
                self.pool.release(table.drop_before(needed.start))
            missing += needed.stop - table.end
        if not self.pool.can_take(missing):
            return False
        self._fill(sequence, needs)
        return True

    def _needs(self, computed: int, length: int) -> list[range]:
        return [
            _needed_pages(window, self._step_tokens, computed, length) for window in self._windows
        ]

    def _fill(self, sequence: Sequence, needs: list[range]) -> None:
        for group, (table, needed) in enumerate(zip(sequence.block_tables, needs, strict=True)):
            for index in range(table.end, needed.stop):
                page = self.pool.take()
                table.pages.append(page)
                self._writes[group, sequence.row, index] = page
        ends = (needed.stop * PAGE_SIZE for needed in needs)
        sequence.capacity = min(ends, default=sequence.final_length)
        sequence.held_pages = sum(map(len, needs))

    def publish(self, sequence: Sequence) -> None:
        """Put the pages that the sequence's `computed` tokens fill into the prefix cache."""
        end = sequence.computed // PAGE_SIZE
        for index in range(sequence.published_pages, end):
            for group, table in enumerate(sequence.block_tables):
                self.pool.publish(table.pages[index - table.first], sequence.page_key(group, index))
        sequence.published_pages = end
        if (end + 1) * PAGE_SIZE >= len(sequence.tokens):
            self._prefilling.discard(sequence)

    def retract(self, sequence: Sequence) -> None:
        """Remove a sequence's pages and snapshots from the cache, as they may not be finite."""
        for index in range(sequence.published_pages):
            for group in range(len(self._windows)):
                self.pool.retract(sequence.page_key(group, index))
        if self.states:
            self.states.retract(sequence)
        sequence.published_pages = 0

    def free(self, sequence: Sequence) -> None:
        """Take back a sequence's pages. Its last pages will be the first to leave the cache."""
        by_index = sorted(
            (index, page)
            for table in sequence.block_tables
            for index, page in enumerate(table.pages, table.first)
        )
        self.pool.release(page for _, page in reversed(by_index))
        sequence.block_tables = []
        self._prefilling.discard(sequence)
        if self.states:
            self.states.free(sequence)

    def forget(self, digest: str) -> None:
        """Drop the cached prefixes of an adapter."""
        self.pool.forget(digest)
        if self.states:
            self.states.pool.forget(digest)

    def take_writes(self) -> PageWrites:
        """Return the block table entries that have changed since the last call."""
        writes = self._writes.copy()
        self._writes.clear()
        return writes
