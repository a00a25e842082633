"""Lists a batch's chunks for the ops that keep a recurrent state.

- Chunks of one token and longer ones are in separate lists, so that each kind has its own launch.
- Long chunks are listed a second time as *pieces*, for the work that needs no order among them.
- Each list starts with a header, which counts its rows. Programs loop over those, so any grid is
  right, and a list of zeros is empty.
"""

from dataclasses import dataclass

import numpy as np

import triton
import triton.language as tl

from ...batch import Batch, Ints

PIECE = 64
"""The most tokens in a piece."""

_FIELDS = 5
ROW = tl.constexpr(_FIELDS)
"""The length of a list's row: the fields of `Batch.chunks`, and a piece's offset in its chunk."""


@dataclass(frozen=True)
class StateTiles:
    """The room that a batch's recurrent ops take: the rows of their three lists."""

    single: int
    long: int
    pieces: int

    @staticmethod
    def of(batch: Batch) -> tuple["StateTiles", list[Ints]]:
        """Return the room that the batch needs, and its lists: single, long and pieces."""
        is_single = batch.chunks[:, 1] == 1
        single, long = batch.chunks[is_single], batch.chunks[~is_single]
        long = long[np.argsort(-long[:, 1])]  # The shortest then even out the programs' ends.
        numbers = -(-long[:, 1] // PIECE)
        pieces = long.repeat(numbers, axis=0)
        offsets = (np.arange(len(pieces)) - (numbers.cumsum() - numbers).repeat(numbers)) * PIECE
        room = StateTiles(len(single), len(long), len(pieces))
        return room, [_listed(single), _listed(long), _listed(pieces, offsets)]

    @staticmethod
    def for_graphs(rows: int, decoding: bool, sequences: int) -> "StateTiles":
        """The room for any batch of up to `rows` tokens in up to `sequences` chunks.

        The chunks must be of one token each if `decoding`.
        """
        long = 0 if decoding else min(rows // 2, sequences)
        return StateTiles(min(rows, sequences), long, long + rows // PIECE if long else 0)

    @property
    def lengths(self) -> tuple[int, ...]:
        """The number of int32 that each list has room for."""
        return tuple(_FIELDS * (1 + rows) for rows in (self.single, self.long, self.pieces))

    def covers(self, needed: "StateTiles") -> bool:
        return (
            self.single >= needed.single
            and self.long >= needed.long
            and self.pieces >= needed.pieces
        )


NO_STATES = StateTiles(0, 0, 0), [np.empty(0, np.int32)] * 3
"""What stands for `StateTiles.of` in a step without recurrent ops."""


def _listed(chunks: Ints, offsets: Ints | int = 0) -> Ints:
    rows = np.zeros((1 + len(chunks), _FIELDS), np.int32)
    rows[0, 0], rows[1:, :4], rows[1:, 4] = len(chunks), chunks, offsets
    return rows.ravel()


@triton.jit
def listed_chunk(listed: tl.tensor, index: tl.tensor) -> tl.tuple:
    """A row of a list: the chunk's first token, length, past and table entry, and the offset."""
    row = listed + (1 + index) * ROW
    token = tl.load(row).to(tl.int64)
    return token, tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)


@triton.jit
def state_at(
    states: tl.tensor, stride: tl.tensor, block_table: tl.tensor, entry: tl.tensor
) -> tl.tensor:
    """A pointer to the state that an entry names. A chunk reads its own, and writes the next's."""
    return states + tl.load(block_table + entry).to(tl.int64) * stride
