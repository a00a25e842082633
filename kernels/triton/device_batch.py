"""A batch as the Triton kernels read it: one array of int32, sent to the device in one copy.

A `HostBatch` is a batch that has been cut into tiles. It is encoded for a `Shape`, which is its own
or that of a CUDA graph with more room. Spare room is zero, which every kernel takes for padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

import triton.language as tl

from ..batch import BASE_SLOT, PAGE_SIZE, Batch, Ints
from .abi import padded
from .attention.tiles import QueryTiles
from .linear.tiles import TokenTiles
from .recurrent.tiles import NO_STATES, StateTiles

_TOKEN_FIELDS = 6

# The array starts with a header: the number of tokens that are not padding, the number of writes
# to a block table, and that table's address, which takes two places.
LIVE_ROWS, WRITE_COUNT, TABLE_ADDRESS = map(tl.constexpr, range(3))
_HEADER = 4


class Limits(NamedTuple):
    """The most tokens, sequences and adapters that one step may have."""

    tokens: int
    sequences: int
    slots: int


class Changes(NamedTuple):
    """What a batch's adapters change. An op need launch no LoRA work for any other site."""

    sites: int
    """The sites that some adapter updates, as a bit for each site's number."""
    lora_rank: int
    """The highest LoRA rank among those updates."""
    whole_sites: int = 0
    """The sites at which some adapter has a whole matrix."""

    def touches(self, site: int) -> bool:
        return bool(self.sites >> site & 1)

    def replaces(self, site: int) -> bool:
        return bool(self.whole_sites >> site & 1)

    def covers(self, needed: "Changes") -> bool:
        lacking = needed.sites & ~self.sites or needed.whole_sites & ~self.whole_sites
        return not lacking and self.lora_rank >= needed.lora_rank


NO_CHANGES = Changes(0, 0)


class TableWrites(NamedTuple):
    """New entries of a block table, which travel to the device at the end of a batch's array."""

    address: int
    pairs: Ints
    """Each entry's index and value, [writes, 2]."""


@dataclass(frozen=True)
class Shape:
    """All that determines a batch's kernel launches.

    The sizes may be larger than the batch's own, as when it is padded to fit a CUDA graph.
    """

    rows: int
    changes: Changes
    tokens: TokenTiles
    queries: QueryTiles
    states: StateTiles

    def covers(self, needed: "Shape") -> bool:
        """Whether launches for this shape can run a batch of the shape `needed`."""
        return (
            self.rows >= needed.rows
            and self.changes.covers(needed.changes)
            and self.tokens.covers(needed.tokens)
            and self.queries.covers(needed.queries)
            and self.states.covers(needed.states)
        )

    @cached_property
    def starts(self) -> list[int]:
        """Where each field of `DeviceBatch` starts in the array.

        A field starts at a multiple of 16 bytes, and is never empty. The last is `writes`.
        """
        by_token = [self.rows] * _TOKEN_FIELDS
        lists = *self.tokens.lengths, *self.queries.lengths, *self.states.lengths
        lengths = _HEADER, *by_token, *lists
        return list(accumulate((padded(max(1, length), 4) for length in lengths), initial=0))

    @property
    def size(self) -> int:
        """The length of the array, if the batch brings no writes."""
        return self.starts[-1] + 2


@dataclass(frozen=True)
class DeviceBatch:
    """A batch on the device, whose fields are views of one int32 array.

    A slot is stored as its row in the table of slots, which is the slot's number plus one.
    """

    shape: Shape
    header: Tensor
    """The header, whose first value is the number of tokens that are not padding."""
    token_ids: Tensor
    positions: Tensor
    rotary_sets: Tensor
    lookahead: Tensor
    slots: Tensor
    page_entries: Tensor
    """The index of each token's page in the block table, plus one. A padding token has 0."""
    token_tiles: tuple[Tensor, ...]
    """The lists that `TokenTiles` describes."""
    query_tiles: tuple[Tensor, ...]
    """The lists that `QueryTiles` describes."""
    state_tiles: tuple[Tensor, ...]
    """The lists that `StateTiles` describes."""
    writes: Tensor
    """The pairs of `TableWrites`."""

    @staticmethod
    def over(shape: Shape, array: Tensor) -> "DeviceBatch":
        header, *fields, writes = array.tensor_split(shape.starts[1:])
        ids, positions, rotary_sets, lookahead, slots, entries = fields[:_TOKEN_FIELDS]
        by_token = ids, positions, rotary_sets, lookahead, slots, entries
        lists = iter(fields[_TOKEN_FIELDS:])
        tokens, queries, states = (
            tuple(islice(lists, len(room.lengths)))
            for room in (shape.tokens, shape.queries, shape.states)
        )
        return DeviceBatch(shape, header, *by_token, tokens, queries, states, writes)


Op = Callable[[DeviceBatch], None]
"""A recorded op, as a function that launches its kernels on a `DeviceBatch`.

The op reads the batch only through views of one array on the device, so a CUDA graph of the op
stays valid for later batches.
"""


@dataclass(frozen=True)
class HostBatch:
    """A batch with the values of each field of its `DeviceBatch`, and the room that they need."""

    batch: Batch
    shape: Shape
    fields: tuple[Ints, ...]
    writes: TableWrites | None

    @staticmethod
    def of(
        batch: Batch, changes: Changes, writes: TableWrites | None = None, recurrent: bool = False
    ) -> "HostBatch":
        """Cut a batch into tiles. Only a `recurrent` step pays for the lists of `StateTiles`."""
        _, counts, _, table_starts = batch.chunks.T
        tokens, token_tiles = TokenTiles.of(batch)
        queries, query_tiles = QueryTiles.of(batch)
        states, state_tiles = StateTiles.of(batch) if recurrent else NO_STATES
        fields = (
            batch.token_ids,
            batch.positions,
            batch.rotary_sets,
            batch.lookahead,
            np.array(batch.slots, np.int32) - BASE_SLOT,
            np.repeat(table_starts, counts) + batch.positions // PAGE_SIZE + 1,
            *token_tiles,
            *query_tiles,
            *state_tiles,
        )
        shape = Shape(len(batch), changes, tokens, queries, states)
        return HostBatch(batch, shape, fields, writes)

    def encode(self, shape: Shape) -> Ints:
        """Build the array of a `DeviceBatch` of `shape`, which must cover the batch's own."""
        address, pairs = self.writes or (0, np.empty((0, 2), np.int32))
        array = np.zeros(shape.size + pairs.size, np.int32)
        array[:_HEADER].view(np.int64)[1] = address
        array[:2] = len(self.batch), len(pairs)
        for start, field in zip(shape.starts[1:], (*self.fields, pairs.ravel()), strict=True):
            array[start : start + len(field)] = field
        return array
