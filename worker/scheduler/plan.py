"""The plan of one step: what the scheduler hands to the runner.

Each running sequence has a *row* in arrays that the runner keeps from step to step. So a plan says
only which rows run how many tokens, and what has changed. Its size does not grow with the context.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.batch import Ints, Overlay
from ...models.tasks.pooled import PooledRange
from ..engine.request import Request
from ..structured.token_mask import Bits

POOLED_TOKENS = 256
"""The most tokens whose final hidden states are copied at once. It bounds pooling's memory."""

PageWrites = dict[tuple[int, int, int], int]
"""New entries of the block tables, as a map from (layer group, row, index) to page number.

The table after the groups' has the two recurrent states that a row reads and writes (states.py).
"""

Installs = tuple[tuple[int, str | None], ...]
"""Slots that change, each with the digest of its new adapter, or with None to empty it."""


class NewRow(NamedTuple):
    """A row that has just been given to a sequence, or whose slot or length has changed."""

    row: int
    slot: int
    rotary_set: int
    length: int
    """How many of the sequence's tokens the KV cache already holds."""


class ScoredRun(NamedTuple):
    """Consecutive tokens of a prompt whose log-probabilities are wanted."""

    chunk: int
    first: int
    """The index in `Plan.token_ids` of the token whose logits score the first of `targets`."""
    targets: tuple[int, ...]
    likeliest: int
    """How many of the likeliest tokens to report beside each target."""


class PooledRun(NamedTuple):
    """Up to `POOLED_TOKENS` consecutive tokens of a chunk, whose final hidden states are wanted."""

    chunk: int
    first: int
    """The index in `Plan.token_ids` of the run's first token."""
    length: int
    position: int
    """The position of the run's first token in its sequence."""
    pooled: PooledRange
    row: int
    digest: str


@dataclass
class Plan:
    """One step's work: its chunks, sorted by slot, and the changes to make before they run.

    A chunk is the consecutive tokens that one sequence computes in the step.
    """

    rows: NDArray[np.intp]
    """Each chunk's row."""
    counts: Ints
    """Each chunk's number of tokens."""
    token_ids: Ints
    """The tokens of all chunks, end to end. -1 - i stands for draw i of the step before."""
    drawing: list[int]
    """The indices of the chunks after which a token is sampled."""
    scored: list[ScoredRun]
    pooled: list[PooledRun]
    overlays: list[tuple[int, Overlay]]
    """The changes that images and audio make to chunks, such as embeddings for placeholder tokens.

    Each overlay comes with the index in `token_ids` of its chunk's first token.
    """
    earlier_draws: int = 0
    """How many tokens the step before draws, if `token_ids` refers to any of them. Otherwise 0."""

    installs: Installs = ()
    new_rows: list[NewRow] = field(default_factory=list)
    page_writes: PageWrites = field(default_factory=dict)

    # The rest is for rank 0, which samples.
    request_ids: list[int] = field(default_factory=list)
    """Each chunk's request."""
    draw_rows: list[int] = field(default_factory=list)
    """The row of each chunk in `drawing`."""
    draw_positions: list[int] = field(default_factory=list)
    """The position that each sampled token will have in its sequence."""
    new_requests: dict[int, Request] = field(default_factory=dict)
    """The request in each of `new_rows`."""
    masks: dict[int, Bits] = field(default_factory=dict)
    """The bitmask of the tokens that may be sampled, for each row whose request has constraints.

    Constraints are a grammar, allowed tokens or bad words.
    """

    @property
    def is_empty(self) -> bool:
        """Whether the ranks have nothing to run and nothing to change."""
        return not (len(self.rows) or self.installs or self.new_rows or self.page_writes)

    def last_tokens(self) -> list[int]:
        """The indices in `token_ids` of the tokens whose logits are sampled from."""
        if len(self.token_ids) == len(self.counts):
            return self.drawing
        ends = list(accumulate(self.counts.tolist()))
        return [ends[chunk] - 1 for chunk in self.drawing]

    def pooled_groups(self) -> Iterator[tuple[list[PooledRun], list[int]]]:
        """Yield the pooled runs in groups of at most `POOLED_TOKENS` tokens.

        Each group comes with its tokens' indices in `token_ids`.
        """
        runs: list[PooledRun] = []
        indices: list[int] = []
        for run in self.pooled:
            if len(indices) + run.length > POOLED_TOKENS:
                yield runs, indices
                runs, indices = [], []
            runs.append(run)
            indices += range(run.first, run.first + run.length)
        if runs:
            yield runs, indices

    def for_followers(self) -> "Plan":
        """Copy the plan for the other ranks, without the fields that only rank 0 needs."""
        return replace(
            self, request_ids=[], draw_rows=[], draw_positions=[], new_requests={}, masks={}
        )
