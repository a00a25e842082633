"""Repetition, presence and frequency penalties, from token counts that stay on the device.

Each penalized row keeps a list of the tokens that it has seen, and how often its answer has each
token of the vocabulary. A step appends the drawn token to both without reading it on the host, and
touches only the logits of listed tokens, which are far fewer than the vocabulary's.

A list may name a token many times, and is padded with its first token. That is harmless, because
every mention of a token computes the same new logit.
"""

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import AnyBackend
from ..engine.request import Request

_LARGEST_LOGIT = 1e30  # An extreme penalty must not make a logit infinite.


class Penalties:
    """Applies the repetition, presence and frequency penalties, and counts each row's tokens.

    The tensors grow as requests need them.
    """

    def __init__(self, ops: AnyBackend, rows: int) -> None:
        self._ops = ops
        self._penalized: set[int] = set()
        self._penalties = np.zeros((rows, 3))
        """Each row's repetition, presence and frequency penalty."""
        self._listed = np.zeros(rows, np.int64)
        """The length of each row's list of seen tokens."""
        self._lists = torch.zeros(rows, 1, dtype=torch.int32, device=ops.device)
        self._counts = torch.zeros(rows, 1, dtype=torch.int32, device=ops.device)

    def set_row(self, row: int, request: Request) -> None:
        options = request.options
        if not options.penalizes:
            self._penalized.discard(row)
            return
        self._penalized.add(row)
        repetition = options.repetition_penalty
        self._penalties[row] = repetition, options.presence_penalty, options.frequency_penalty
        # The prompt matters only to the repetition penalty, but a list may not be empty.
        prompt = request.prompt if repetition != 1 else request.prompt[:1]
        seen = np.unique(prompt + request.generated)
        self._listed[row] = len(seen)
        self._grow(len(seen), int(seen[-1]) + 1)
        self._lists[row].fill_(int(seen[0]))
        self._lists[row, : len(seen)] = self._ops.upload(seen)
        self._counts[row].zero_()
        if request.generated:
            counts = np.bincount(request.generated)
            self._counts[row, : len(counts)] = self._ops.upload(counts)

    def apply(self, logits: Tensor, rows: list[int]) -> bool:
        """Penalize `logits[i]` for `rows[i]`, in place. Returns whether any row has penalties."""
        draws, rows = self._select(rows)
        if not draws:
            return False
        longest = int(self._listed[rows].max())
        self._grow(longest + 1, logits.shape[1])  # With room for the token that `count` adds.
        draw_index, row_index = self._ops.upload(np.array([draws, rows]))
        repetition, presence, frequency = self._ops.upload(self._penalties[rows]).split(1, 1)
        tokens = self._lists[row_index, :longest].long()
        counts = self._counts[row_index[:, None], tokens]
        raw = logits[draw_index[:, None], tokens].double()
        repeated = torch.where(raw > 0, raw / repetition, raw * repetition)
        fines = presence * (counts > 0) + frequency * counts
        repeated = repeated.clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT).float()
        logits[draw_index[:, None], tokens] = repeated - fines.float()
        return True

    def count(self, rows: list[int], tokens: Tensor) -> None:
        """Add each row's newly sampled token to its counts. `apply` must have run in this step."""
        draws, rows = self._select(rows)
        if not draws:
            return
        draw_index, row_index, ends = self._ops.upload(np.array([draws, rows, self._listed[rows]]))
        self._listed[rows] += 1
        drawn = tokens[draw_index]
        self._lists[row_index, ends] = drawn.int()
        self._counts[row_index, drawn] += 1

    def _select(self, rows: list[int]) -> tuple[list[int], list[int]]:
        """The indices in `rows` of the rows that have penalties, and those rows."""
        if not self._penalized:
            return [], []
        draws = [draw for draw, row in enumerate(rows) if row in self._penalized]
        return draws, [rows[draw] for draw in draws]

    def _grow(self, listed: int, vocab_size: int) -> None:
        """Grow the tensors to hold lists of `listed` tokens, and `vocab_size` counts for a row."""
        if listed > self._lists.shape[1]:
            padding = self._lists[:, :1].expand(-1, 2 * listed - self._lists.shape[1])
            self._lists = torch.cat([self._lists, padding], 1)
        if vocab_size > self._counts.shape[1]:
            more = vocab_size - self._counts.shape[1]
            self._counts = torch.nn.functional.pad(self._counts, (0, more))
