"""The log-probabilities that are reported: made on the device, and read on the host."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.request import Score


def tabulate(logits: Tensor, tokens: Tensor, count: int, normalize: bool = True) -> Tensor:
    """For each row: its token's score and rank, then its `count` likeliest ids, then their scores.

    A score is a log-probability, or without `normalize` a logit.
    """
    scores = logits.log_softmax(-1) if normalize else logits
    values, ids = scores.topk(min(count, logits.shape[1]))
    chosen = scores.gather(1, tokens[:, None])
    ranks = (scores > chosen).sum(1, keepdim=True, dtype=torch.int32) + 1
    return torch.cat([each.double() for each in (chosen, ranks, ids, values)], 1)


def read(row: NDArray[Any], count: int) -> Score:
    """One row of that table, which may hold more than `count` likeliest."""
    ids, values = row[2:].reshape(2, len(row) // 2 - 1)[:, :count].tolist()
    pairs = zip(map(int, ids), values, strict=True)
    return Score(float(row[0]), tuple(pair for pair in pairs if pair[1] > -math.inf), int(row[1]))
