"""From logits to tokens on the host, row by row, so that few candidates need sorting."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .penalties import adjust
from .plan import Draw
from .request import Sampling

GREEDY_BELOW = 1e-5
HOTTEST = 1e30  # One that float32 rounds to infinity would turn impossible tokens into NaN.


def is_plain_greedy(draw: Draw) -> bool:
    sampling = draw.sampling
    adjusted = sampling.penalizes or sampling.logit_bias or draw.banned or draw.allowed
    return sampling.temperature < GREEDY_BELOW and not adjusted


def choose_rows(logits: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
    """Each row's token, and its largest logit. A NaN is larger than any number."""
    rows = logits.numpy()  # NumPy's argmax is vectorized, and torch's is not.
    tokens = rows.argmax(-1)
    peaks = rows[np.arange(len(rows)), tokens]
    for row, draw in enumerate(draws):
        if not is_plain_greedy(draw) and math.isfinite(peaks[row]):
            tokens[row] = choose(logits[row], draw)
    return torch.from_numpy(tokens), torch.from_numpy(peaks)


def choose(logits: Tensor, draw: Draw) -> int:
    logits, sampling = adjust(logits[None].clone(), [draw], torch.from_numpy)[0], draw.sampling
    if sampling.temperature < GREEDY_BELOW:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / min(sampling.temperature, HOTTEST)).exp_()
    tokens, weights = _candidates(weights, sampling)
    totals = weights.cumsum(0, dtype=torch.float64)
    index = int(torch.searchsorted(totals, totals[-1] * uniform(draw), right=True))
    return index if tokens is None else int(tokens[index])


def uniform(draw: Draw) -> float:
    """In [0, 1). It depends only on seed, choice and position, whatever shares the batch."""
    key = f"{draw.sampling.seed} {draw.sampling.choice} {draw.position}".encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48


def _candidates(weights: Tensor, sampling: Sampling) -> tuple[Tensor | None, Tensor]:
    """Apply min_p, top_k and top_p, in that order. The largest weight is 1. None is every token."""
    floor = sampling.min_p
    if 0 < sampling.top_k < len(weights):
        floor = max(floor, float(weights.topk(sampling.top_k, sorted=False).values.min()))
    if floor == 0 and sampling.top_p == 1:
        return None, weights
    total = None
    if floor == 0:
        # All the weights below this floor together lie outside the nucleus, so few are sorted.
        total = float(weights.sum())
        floor = min(1.0, (1 - sampling.top_p) * total / len(weights))
    tokens = (weights >= floor).nonzero().flatten()
    weights = weights[tokens]
    if sampling.top_p == 1:
        return tokens, weights
    ordered = weights.sort(descending=True).values
    totals = ordered.cumsum(0, dtype=torch.float64)
    last = int(torch.searchsorted(totals, sampling.top_p * (total or float(totals[-1]))))
    return tokens, weights * (weights >= ordered[min(last, len(ordered) - 1)])
