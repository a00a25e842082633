"""The draws of `sampling.py` for a whole batch at once, with no wait for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .penalties import Upload, adjust
from .plan import Draw
from .sampling import GREEDY_BELOW, HOTTEST, is_plain_greedy, uniform


def choose_rows(logits: Tensor, draws: Sequence[Draw], upload: Upload) -> tuple[Tensor, Tensor]:
    """Each row's token, and its largest logit. A NaN is larger than any number."""
    peaks, tokens = logits.max(-1)
    if rows := [row for row, draw in enumerate(draws) if not is_plain_greedy(draw)]:
        index, draws = upload(np.array(rows)), [draws[row] for row in rows]
        tokens[index] = _sample(adjust(logits[index], draws, upload), draws, upload)
    return tokens, peaks


def processed(logits: Tensor, draws: Sequence[Draw], tokens: Tensor, upload: Upload) -> Tensor:
    """In place: the logits that `tokens` were drawn from. A greedy draw filters none."""
    adjust(logits, draws, upload)
    temperature, *filters, _ = _columns(draws, logits.shape[1], upload)
    greedy = temperature < GREEDY_BELOW
    weights = _weights(logits - logits.amax(-1, keepdim=True), temperature)
    dropped = (weights < _floor(weights, draws, *filters)) & ~greedy
    dropped.scatter_(1, tokens[:, None], False)  # The host's sums may round the other way.
    return logits.div_(temperature.float().masked_fill(greedy, 1)).masked_fill_(dropped, -torch.inf)


def _sample(logits: Tensor, draws: Sequence[Draw], upload: Upload) -> Tensor:
    width = logits.shape[1]
    temperature, *filters, uniforms = _columns(draws, width, upload)
    peaks, likeliest = logits.max(-1, keepdim=True)
    weights = _weights(logits.sub_(peaks), temperature)
    floor = _floor(weights, draws, *filters)
    totals = weights.mul_(weights >= floor).cumsum(1, dtype=torch.float64)
    drawn = torch.searchsorted(totals, uniforms * totals[:, -1:], right=True).clamp_(max=width - 1)
    return torch.where(temperature < GREEDY_BELOW, likeliest, drawn).flatten()


def _columns(draws: Sequence[Draw], width: int, upload: Upload) -> Sequence[Tensor]:
    """Temperature, min_p, top_k, top_p and the random number, each as [draws, 1]."""
    settings = [
        (min(s.temperature, HOTTEST), s.min_p, s.top_k if 0 < s.top_k < width else width, s.top_p)
        for s in (draw.sampling for draw in draws)
    ]
    return upload(np.column_stack([settings, list(map(uniform, draws))])).split_with_sizes(
        [1] * 5, 1
    )


def _weights(below_peak: Tensor, temperature: Tensor) -> Tensor:
    return below_peak.div_(temperature.float().clamp(min=GREEDY_BELOW)).exp_()


def _floor(
    weights: Tensor, draws: Sequence[Draw], min_p: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    """The least weight that passes each row's filters."""
    width, floor = weights.shape[1], min_p.float()
    if any(0 < draw.sampling.top_k < width or draw.sampling.top_p < 1 for draw in draws):
        ordered = weights.sort(descending=True).values
        floor = floor.maximum(ordered.gather(1, top_k.long() - 1))
        totals = (ordered * (ordered >= floor)).cumsum(1, dtype=torch.float64)
        last = torch.searchsorted(totals, top_p * totals[:, -1:]).clamp_(max=width - 1)
        floor = torch.where(top_p < 1, ordered.gather(1, last), floor)
    return floor
