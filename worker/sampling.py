"""From one row of logits to a token, and to the scores that are reported."""

import hashlib

import torch
from torch import Tensor

from .plan import Draw
from .request import Sampling, Score

_GREEDY_BELOW = 1e-5
_HOTTEST = 1e30  # One that float32 rounds to infinity would turn impossible tokens into NaN.


def is_plain_greedy(draw: Draw) -> bool:
    sampling = draw.sampling
    adjusted = sampling.penalizes or sampling.logit_bias or draw.banned
    return sampling.temperature < _GREEDY_BELOW and not adjusted


def choose(logits: Tensor, draw: Draw) -> int:
    logits, sampling = _adjust(logits, draw), draw.sampling
    if sampling.temperature < _GREEDY_BELOW:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / min(sampling.temperature, _HOTTEST)).exp_()
    tokens, weights = _candidates(weights, sampling)
    totals = weights.cumsum(0, dtype=torch.float64)
    index = int(torch.searchsorted(totals, totals[-1] * uniform(draw), right=True))
    return index if tokens is None else int(tokens[index])


def uniform(draw: Draw) -> float:
    """In [0, 1). It depends only on seed, choice and position, whatever shares the batch."""
    key = f"{draw.sampling.seed} {draw.sampling.choice} {draw.position}".encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48


def _adjust(logits: Tensor, draw: Draw) -> Tensor:
    logits, sampling = logits.clone(), draw.sampling
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(draw.prompt + draw.generated)
        values = logits[seen].double()
        logits[seen] = (
            torch.where(values > 0, values / penalty, values * penalty).clamp_(-1e30, 1e30).float()
        )
    if draw.generated and (sampling.presence_penalty or sampling.frequency_penalty):
        seen, counts = torch.tensor(draw.generated).unique(return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if draw.banned:
        logits[[token for token in draw.banned if 0 <= token < len(logits)]] = -torch.inf
    return logits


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


def score(logits: Tensor, tokens: list[int], count: int) -> list[Score]:
    """Score one token in each row of `logits`, beside the row's `count` likeliest."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(tokens)[:, None]).flatten().tolist()
    values, ids = (each.tolist() for each in logprobs.topk(min(count, logits.shape[1])))
    return [
        Score(logprob, tuple(pair for pair in zip(*row, strict=True) if pair[1] > -torch.inf))
        for logprob, *row in zip(chosen, ids, values, strict=True)
    ]
