"""One step's tokens, in the form that every kernel reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 16
"""Tokens in a KV page."""

BASE_SLOT = -1

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


class Overlay(NamedTuple):
    """What images and audio change in a chunk. The decoder applies it, and no kernel reads it."""

    embeddings: Sequence[tuple[int, Floats]]
    """Runs of tokens whose embeddings are given, each with the index of its first."""
    axes: Ints | None
    """[tokens, 3]: rotary positions in time, height and width, in place of the tokens' indices."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence. Decoding is a chunk of one token."""

    token_ids: Sequence[int]
    past: int
    """Earlier tokens of the sequence, whose keys and values are in `pages`."""
    pages: Sequence[int]
    slot: int = BASE_SLOT
    rotary_set: int = 0
    """Which of the model's sets of rotary frequencies applies."""
    overlay: Overlay | None = None


class Segment(NamedTuple):
    """A run of tokens that share a slot."""

    slot: int
    start: int
    end: int


def _nothing() -> Ints:
    return np.empty(0, np.int32)


@dataclass(frozen=True)
class Batch:
    """Only `slots` is needed by the ops that know nothing of sequences."""

    slots: Sequence[int]
    """By token, as are the next three."""
    token_ids: Ints = field(default_factory=_nothing)
    positions: Ints = field(default_factory=_nothing)
    rotary_sets: Ints = field(default_factory=_nothing)
    chunks: Ints = field(default_factory=_nothing)
    """[chunks, 4]: first token, tokens, past tokens, and where its pages start in `pages`."""
    pages: Ints = field(default_factory=_nothing)
    overlays: Sequence[tuple[int, Overlay]] = ()
    """Each with its chunk's first token."""

    @staticmethod
    def of(chunks: Sequence[Chunk]) -> "Batch":
        """Join chunks in the order given. Sorted by slot, each adapter is read only once."""
        slots: list[int] = []
        token_ids: list[int] = []
        positions: list[int] = []
        rotary_sets: list[int] = []
        pages: list[int] = []
        table, overlays = [], []
        for chunk in chunks:
            count = len(chunk.token_ids)
            table.append((len(slots), count, chunk.past, len(pages)))
            if chunk.overlay:
                overlays.append((len(slots), chunk.overlay))
            slots += [chunk.slot] * count
            token_ids += chunk.token_ids
            positions += range(chunk.past, chunk.past + count)
            rotary_sets += [chunk.rotary_set] * count
            pages += chunk.pages
        ints = partial(np.array, dtype=np.int32)
        by_token = ints(token_ids), ints(positions), ints(rotary_sets)
        return Batch(slots, *by_token, ints(table), ints(pages), overlays)

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def segments(self) -> list[Segment]:
        segments, start = [], 0
        for slot, run in groupby(self.slots):
            end = start + len(list(run))
            segments.append(Segment(slot, start, end))
            start = end
        return segments

    def select(self, rows: Sequence[int]) -> "Batch":
        return Batch([self.slots[row] for row in rows])
