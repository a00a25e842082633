"""One step's tokens, in the form that every kernel reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PAGE_SIZE = 16
"""The number of tokens in a KV page."""

BASE_SLOT = -1
"""The slot of a token that has no adapter."""

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


class Overlay(NamedTuple):
    """The embeddings and rotary positions that images and audio give to a chunk's tokens.

    The decoder applies an overlay, and no kernel reads one.
    """

    embeddings: Sequence[tuple[int, Floats]]
    """Runs of tokens whose embeddings are given, each with the index of its first token."""
    axes: Ints | None
    """Each token's rotary position in time, height and width, [tokens, 3].

    RoPE uses these positions in place of the tokens' indices in their sequence.
    """


class Segment(NamedTuple):
    """A run of consecutive tokens of a batch that use the same adapter slot."""

    slot: int
    start: int
    end: int


_NO_TOKENS, _NO_CHUNKS = np.empty(0, np.int32), np.empty((0, 4), np.int32)


def _empty() -> Ints:
    return _NO_TOKENS


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, concatenated over all sequences.

    The tokens come in *chunks*, each a run of one sequence's consecutive tokens. Chunks are best
    sorted by slot, so that each adapter is read only once. Ops that ignore which sequence a token
    belongs to, such as `project`, need only `slots`.
    """

    slots: Sequence[int]
    """Each token's adapter slot."""
    token_ids: Ints = field(default_factory=_empty)
    """Each token's id. A negative `token_ids[t]` stands for `drawn[-1 - token_ids[t], 0]`."""
    positions: Ints = field(default_factory=_empty)
    """Each token's position in its sequence."""
    rotary_sets: Ints = field(default_factory=_empty)
    """Which of the model's sets of rotary frequencies each token uses."""
    chunks: Ints = field(default_factory=lambda: _NO_CHUNKS)
    """The step's chunks, [chunks, 4].

    Each row has the chunk's first token, its length, the number of the sequence's earlier tokens,
    and where the sequence's pages start in a block table.
    """
    overlays: Sequence[tuple[int, Overlay]] = ()
    """The chunks' overlays, each with the index of its chunk's first token."""
    drawn: Tensor | None = None
    """The tokens that the step before has sampled, on the device, as `Backend.likeliest` has them.

    With these, a step can be launched before the host has read the last one's tokens. The tensor
    may be a buffer that this step's head overwrites. It is None if no token id is negative.
    """
    lookahead: Ints = field(default_factory=_empty)
    """How many later tokens each token sees in a layer that looks ahead. Empty if none sees any.

    The tokens of an image see up to its end, which must lie in their chunk. So a token never sees
    further than the next one does.
    """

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

    @cached_property
    def resolved_ids(self) -> Ints:
        """`token_ids` with the tokens from `drawn` filled in, for a back end in host memory."""
        if self.drawn is None:
            return self.token_ids
        ids, pending = self.token_ids.copy(), self.token_ids < 0
        ids[pending] = self.drawn.numpy()[-1 - ids[pending], 0]
        return ids

    def select(self, tokens: Sequence[int]) -> "Batch":
        """Return a batch of only the tokens at these ascending indices.

        The result has only `slots`, so it suits ops that ignore sequences, such as `project`.
        """
        if len(tokens) == len(self):
            return Batch(self.slots) if len(self.chunks) else self
        return Batch([self.slots[token] for token in tokens])
