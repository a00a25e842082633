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


def _sample(logits: Tensor, draws: Sequence[Draw], upload: Upload) -> Tensor:
    width, samplings = logits.shape[1], [draw.sampling for draw in draws]
    settings = [
        (min(s.temperature, HOTTEST), s.min_p, s.top_k if 0 < s.top_k < width else width, s.top_p)
        for s in samplings
    ]
    columns = np.column_stack([settings, list(map(uniform, draws))])
    temperature, min_p, top_k, top_p, uniforms = upload(columns).split(1, 1)

    peaks, likeliest = logits.max(-1, keepdim=True)
    weights = logits.sub_(peaks).div_(temperature.float().clamp(min=GREEDY_BELOW)).exp_()
    floor = min_p.float()
    if any(0 < s.top_k < width or s.top_p < 1 for s in samplings):
        ordered = weights.sort(descending=True).values
        floor = floor.maximum(ordered.gather(1, top_k.long() - 1))
        totals = (ordered * (ordered >= floor)).cumsum(1, dtype=torch.float64)
        last = torch.searchsorted(totals, top_p * totals[:, -1:]).clamp_(max=width - 1)
        floor = torch.where(top_p < 1, ordered.gather(1, last), floor)
    totals = weights.mul_(weights >= floor).cumsum(1, dtype=torch.float64)
    drawn = torch.searchsorted(totals, uniforms * totals[:, -1:], right=True).clamp_(max=width - 1)
    return torch.where(temperature < GREEDY_BELOW, likeliest, drawn).flatten()
