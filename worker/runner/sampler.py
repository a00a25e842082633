"""Chooses the next tokens: a request's settings, as the back end's picks."""

import hashlib
from collections.abc import Sequence

from torch import Tensor

from ...kernels.interface import AnyBackend
from ...kernels.sampling import GREEDY, Pick, filtered
from ..scheduler.plan import Draw
from .penalties import adjust

GREEDY_BELOW = 1e-5
HOTTEST = 1e30  # One that float32 rounds to infinity would turn impossible tokens into NaN.


def choose_rows(ops: AnyBackend, logits: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
    """Each row's token, and its largest logit before `logits` were adjusted in place."""
    tokens, peaks = ops.likeliest(logits)
    if all(map(_is_plain_greedy, draws)):
        return tokens, peaks
    return ops.sample(adjust(logits, draws, ops.upload), _picks(logits, draws)), peaks


def processed(ops: AnyBackend, logits: Tensor, draws: Sequence[Draw], tokens: Tensor) -> Tensor:
    """In place: the logits that `tokens` were drawn from. A greedy draw filters none."""
    return filtered(adjust(logits, draws, ops.upload), _picks(logits, draws), tokens, ops.upload)


def uniform(draw: Draw) -> float:
    """In [0, 1). It depends only on seed, choice and position, whatever shares the batch."""
    key = f"{draw.sampling.seed} {draw.choice} {draw.position}".encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48


def _is_plain_greedy(draw: Draw) -> bool:
    sampling = draw.sampling
    adjusted = sampling.penalizes or sampling.logit_bias or draw.banned or draw.allowed
    return sampling.temperature < GREEDY_BELOW and not adjusted


def _picks(logits: Tensor, draws: Sequence[Draw]) -> list[Pick]:
    def pick(draw: Draw) -> Pick:
        given = draw.sampling
        if given.temperature < GREEDY_BELOW:
            return GREEDY
        top_k = given.top_k if 0 < given.top_k < logits.shape[1] else 0
        temperature = min(given.temperature, HOTTEST)
        return Pick(temperature, given.min_p, top_k, given.top_p, uniform(draw))

    return list(map(pick, draws))
