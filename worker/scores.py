"""The log-probabilities that are reported: made on the device, and read on the host."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .request import Score


def tabulate(logits: Tensor, tokens: Tensor, count: int) -> Tensor:
    """For each row: its token's log-probability, then its `count` likeliest ids, then theirs."""
    logprobs = logits.log_softmax(-1)
    values, ids = logprobs.topk(min(count, logits.shape[1]))
    chosen = logprobs.gather(1, tokens[:, None])
    return torch.cat([chosen.double(), ids.double(), values.double()], 1)


def read(row: NDArray[Any], count: int) -> Score:
    """One row of that table, which may hold more than `count` likeliest."""
    ids, values = row[1:].reshape(2, len(row) // 2)[:, :count].tolist()
    pairs = zip(map(int, ids), values, strict=True)
    return Score(float(row[0]), tuple(pair for pair in pairs if pair[1] > -math.inf))
