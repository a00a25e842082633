"""The plan of one step: what the scheduler hands to the runner.

Each running sequence has a *row* in arrays that the runner keeps from step to step. So a plan says
only which rows run how many tokens, and what has changed. Its size does not grow with the context.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...kernels.batch import Ints, Overlay
from ..engine.request import Request
from ..structured.token_mask import Bits

PageWrites = dict[tuple[int, int, int], int]
"""New entries of the block tables: a page for each group, row and index."""

Installs = tuple[tuple[int, str | None], ...]
"""Slots that change, each with the digest of its new adapter, or with None to empty it."""


class NewRow(NamedTuple):
    """A row that has just been given to a sequence."""

    row: int
    slot: int
    rotary_set: int
    length: int
    """The tokens that the prefix cache already holds."""


class ScoredRun(NamedTuple):
    """Consecutive tokens of a prompt whose log-probabilities are wanted."""

    chunk: int
    first: int
    """The index, among the step's tokens, of the token before the first target."""
    targets: tuple[int, ...]
    likeliest: int
    """How many of the likeliest tokens to report beside each target."""


@dataclass
class Plan:
    """One step's chunks, sorted by slot, and the changes that come before them.

    A chunk is the consecutive tokens that one sequence computes in the step.
    """

    rows: Ints
    """Each chunk's row."""
    counts: Ints
    """Each chunk's number of tokens."""
    token_ids: Ints
    """The tokens of all chunks, end to end."""
    drawing: Ints
    """The indices of the chunks after which a token is drawn."""
    scored: list[ScoredRun]
    overlays: list[tuple[int, Overlay]]
    """What images and audio change in a chunk, with the index of the chunk's first token."""

    installs: Installs
    new_rows: list[NewRow]
    page_writes: PageWrites

    # The rest is for rank 0, which samples.
    request_ids: list[int] = field(default_factory=list)
    """Each chunk's request."""
    new_requests: dict[int, Request] = field(default_factory=dict)
    """The request in each of `new_rows`."""
    masks: dict[int, Bits] = field(default_factory=dict)
    """The tokens that may be drawn, for the rows that have constraints."""

    @property
    def is_empty(self) -> bool:
        """Whether the ranks have nothing to run and nothing to change."""
        return not (len(self.rows) or self.installs or self.new_rows or self.page_writes)

    def last_tokens(self) -> list[int]:
        """The indices, among the step's tokens, of those whose logits are drawn from."""
        ends: list[int] = (np.cumsum(self.counts)[self.drawing] - 1).tolist()
        return ends

    def for_followers(self) -> "Plan":
        """A copy without what only rank 0 needs."""
        return replace(self, request_ids=[], new_requests={}, masks={})
