"""The log-probabilities that are reported: made on the device, and read on the host."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.request import Score


def tabulate(logits: Tensor, tokens: Tensor, count: int, normalize: bool = True) -> Tensor:
    """A table of each row's scores: its token's score and rank, then its `count` likeliest tokens,
    then their scores.

    A score is a log-probability, or without `normalize` a logit.
    """
    scores = logits.log_softmax(-1) if normalize else logits
    values, ids = scores.topk(min(count, logits.shape[1]))
    chosen = scores.gather(1, tokens[:, None])
    ranks = (scores > chosen).sum(1, keepdim=True, dtype=torch.int32) + 1
    return torch.cat([columns.double() for columns in (chosen, ranks, ids, values)], 1)


def are_finite(table: NDArray[Any]) -> bool:
    """Whether the chosen token of every row has a finite score."""
    return bool(np.isfinite(table[:, 0]).all())


def read(row: NDArray[Any], count: int) -> Score:
    """Read one row of such a table, which may hold more than `count` likeliest."""
    ids, values = row[2:].reshape(2, len(row) // 2 - 1)[:, :count].tolist()
    pairs = zip(map(int, ids), values, strict=True)
    return Score(float(row[0]), tuple(pair for pair in pairs if pair[1] > -math.inf), int(row[1]))
