"""Draws a token from each row of logits, in torch and with no wait for the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Upload = Callable[[NDArray[Any]], Tensor]


class Pick(NamedTuple):
    """How to draw from one row. The filters apply in this order."""

    temperature: float
    """Zero takes the first of the likeliest tokens."""
    min_p: float
    top_k: int
    """Zero keeps every token. It is less than their number."""
    top_p: float
    uniform: float
    """The random number, in [0, 1)."""


GREEDY = Pick(temperature=0, min_p=0, top_k=0, top_p=1, uniform=0)


def sample(logits: Tensor, picks: Sequence[Pick], upload: Upload) -> Tensor:
    tokens = logits.argmax(-1)
    if rows := [row for row, pick in enumerate(picks) if pick.temperature]:
        index = upload(np.array(rows))
        tokens[index] = _draw(logits[index], [picks[row] for row in rows], upload)
    return tokens


def _draw(logits: Tensor, picks: Sequence[Pick], upload: Upload) -> Tensor:
    temperature, *filters, uniforms = _columns(picks, upload)
    weights = _weights(logits.sub_(logits.amax(-1, keepdim=True)), temperature)
    totals = weights.mul_(weights >= _least(weights, picks, *filters)).cumsum(1, dtype=torch.double)
    drawn = torch.searchsorted(totals, uniforms * totals[:, -1:], right=True)
    return drawn.clamp_(max=logits.shape[1] - 1).flatten()


def filtered(logits: Tensor, picks: Sequence[Pick], tokens: Tensor, upload: Upload) -> Tensor:
    """In place: the logits that `tokens` were drawn from."""
    temperature, *filters, _ = _columns(picks, upload)
    weights = _weights(logits - logits.amax(-1, keepdim=True), temperature)
    dropped = (weights < _least(weights, picks, *filters)) & (temperature > 0)
    dropped.scatter_(1, tokens[:, None], False)  # Another back end's sums may round the other way.
    return logits.div_(_divisor(temperature)).masked_fill_(dropped, -torch.inf)


def _columns(picks: Sequence[Pick], upload: Upload) -> Sequence[Tensor]:
    return upload(np.array(picks, np.float64)).split_with_sizes([1] * len(Pick._fields), 1)


def _divisor(temperature: Tensor) -> Tensor:
    return temperature.float().masked_fill(temperature == 0, 1)


def _weights(below_peak: Tensor, temperature: Tensor) -> Tensor:
    return below_peak.div_(_divisor(temperature)).exp_()


def _least(
    weights: Tensor, picks: Sequence[Pick], min_p: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    """The least weight that passes each row's filters."""
    width, least = weights.shape[1], min_p.float()
    if any(pick.top_k or pick.top_p < 1 for pick in picks):
        ordered = weights.sort(descending=True).values
        least = least.maximum(ordered.gather(1, (top_k.long() - 1) % width))
        totals = (ordered * (ordered >= least)).cumsum(1, dtype=torch.double)
        last = torch.searchsorted(totals, top_p * totals[:, -1:]).clamp_(max=width - 1)
        least = torch.where(top_p < 1, ordered.gather(1, last), least)
    return least
