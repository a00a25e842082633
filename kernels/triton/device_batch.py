"""A batch as the kernels read it: one array of int32, sent to the device in one copy."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from torch import Tensor

from ..batch import BASE_SLOT, PAGE_SIZE, Batch, Ints
from .abi import padded, tiles_for

DECODING_TILE, PREFILL_TILE = 16, 64
"""Tokens in a tile."""


@dataclass(frozen=True)
class Shape:
    """All of a batch that its launches depend on. It may be larger than the batch."""

    rows: int
    decoding: bool
    """Every chunk has one token."""
    tiles: int
    adapter_tiles: int
    query_tiles: int
    lora_rank: int
    """The highest."""
    longest: int
    """Tokens in the longest sequence."""

    @staticmethod
    def of(batch: Batch, lora_rank: int) -> "Shape":
        chunks = batch.chunks.reshape(-1, 4)
        decoding = len(chunks) == len(batch)
        tiles = _tiles(batch, _tile_rows(len(batch), decoding))
        return Shape(
            rows=len(batch),
            decoding=decoding,
            tiles=len(tiles),
            adapter_tiles=sum(slot > 0 for slot, *_ in tiles),
            query_tiles=sum(tiles_for(count, PREFILL_TILE) for count in chunks[:, 1].tolist()),
            lora_rank=lora_rank,
            longest=int((chunks[:, 1] + chunks[:, 2]).max(initial=0)),
        )

    @property
    def tile_rows(self) -> int:
        return _tile_rows(self.rows, self.decoding)

    @property
    def starts(self) -> list[int]:
        """Of each of `Layout`'s fields. All are multiples of 16 bytes."""
        sizes = [padded(self.rows, 4)] * 5 + [4 * self.tiles, 4 * self.query_tiles]
        return list(accumulate(sizes, initial=0))


@dataclass(frozen=True)
class DeviceBatch:
    """Views of that array. A slot is given by its row in the table of slots."""

    shape: Shape
    token_ids: Tensor
    positions: Tensor
    rotary_sets: Tensor
    slots: Tensor
    places: Tensor
    """Where each token's keys go, counted in tokens from 1. Padding has 0, and writes nothing."""
    tiles: Tensor
    """[tiles, 4]: slot, first token, tokens. Adapters come before the base, and padding last."""
    query_tiles: Tensor
    """[query_tiles, 4]: like `Batch.chunks`, with long chunks cut up."""
    pages: Tensor

    @staticmethod
    def over(shape: Shape, array: Tensor) -> "DeviceBatch":
        return DeviceBatch(shape, *array.tensor_split(shape.starts[1:]))


def encode(batch: Batch, shape: Shape) -> Ints:
    """Zeros are padding in every field."""
    chunks = batch.chunks.reshape(-1, 4)
    first_pages = np.repeat(chunks[:, 3], chunks[:, 1])
    page, offset = np.divmod(batch.positions, PAGE_SIZE)
    query_tiles = [
        (start + done, min(PREFILL_TILE, count - done), past + done, first_page)
        for start, count, past, first_page in chunks.tolist()
        for done in range(0, count, PREFILL_TILE)
    ]
    fields = (
        batch.token_ids,
        batch.positions,
        batch.rotary_sets,
        np.asarray(batch.slots) - BASE_SLOT,
        batch.pages[first_pages + page] * PAGE_SIZE + offset + 1,
        np.ravel(_tiles(batch, shape.tile_rows)),
        np.ravel(query_tiles),
        batch.pages,
    )
    starts = shape.starts
    array = np.zeros(starts[-1] + len(batch.pages) + 1, np.int32)  # No view may be empty.
    for start, field in zip(starts, fields, strict=True):
        array[start : start + len(field)] = field
    return array


def _tile_rows(rows: int, decoding: bool) -> int:
    return DECODING_TILE if decoding or rows <= PREFILL_TILE else PREFILL_TILE


def _tiles(batch: Batch, rows: int) -> list[tuple[int, int, int, int]]:
    return [
        (slot - BASE_SLOT, first, min(rows, end - first), 0)
        for slot, start, end in sorted(batch.segments, key=lambda each: each.slot == BASE_SLOT)
        for first in range(start, end, rows)
    ]
