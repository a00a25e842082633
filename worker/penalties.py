"""What a request does to its logits before the draw: biases, penalties, bans and masks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.sampling import Upload
from .guide import Bits
from .plan import Draw

_Entries = list[tuple[NDArray[np.int64], Any]]  # Places in the flat logits, with their values.


def adjust(logits: Tensor, draws: Sequence[Draw], upload: Upload) -> Tensor:
    """In place, with a row for each draw. It never waits for the device."""
    flat, width = logits.view(-1), logits.shape[1]
    biases: _Entries = []
    repetitions: _Entries = []
    additions: _Entries = []
    for row, draw in enumerate(draws):
        sampling, start = draw.sampling, row * width
        if sampling.logit_bias:
            biases.append((_places(sampling.logit_bias, start), list(sampling.logit_bias.values())))
        if sampling.repetition_penalty != 1:
            seen = _places(draw.prompt + draw.generated, start)
            repetitions.append((seen, sampling.repetition_penalty))
        if draw.generated and (sampling.presence_penalty or sampling.frequency_penalty):
            seen, counts = np.unique(_places(draw.generated, start), return_counts=True)
            additions.append(
                (seen, -sampling.presence_penalty - sampling.frequency_penalty * counts)
            )
        if banned := [token for token in draw.banned if 0 <= token < width]:
            additions.append((_places(banned, start), -np.inf))

    def sent(entries: _Entries) -> tuple[Tensor, Tensor]:
        values = [np.broadcast_to(np.float64(each), places.shape) for places, each in entries]
        return upload(np.concatenate([each for each, _ in entries])), upload(np.concatenate(values))

    def add(entries: _Entries) -> None:
        if entries:
            places, values = sent(entries)
            flat.index_add_(0, places, values.float())

    add(biases)
    if repetitions:
        places, penalties = sent(repetitions)
        values = flat[places].double()
        values = torch.where(values > 0, values / penalties, values * penalties)
        flat[places] = values.clamp_(-1e30, 1e30).float()
    add(additions)
    if masks := {row: draw.allowed() for row, draw in enumerate(draws) if draw.allowed}:
        _mask(logits, masks, upload)
    return logits


def _mask(logits: Tensor, masks: Mapping[int, Bits], upload: Upload) -> None:
    """Bits are unpacked on the device. A batch's logits may be wider than an adapter's own."""
    width = logits.shape[1]
    packed = np.zeros((len(masks), -(-width // 8)), np.uint8)
    for target, bits in zip(packed, masks.values(), strict=True):
        target[: len(bits)] = bits[: len(target)]
    unpacked = upload(packed)[:, :, None] & upload(1 << np.arange(8, dtype=np.uint8))
    rows = upload(np.array(list(masks)))
    possible = logits[rows].clamp_(min=-1e30)  # So that some token can always be drawn.
    logits[rows] = possible.masked_fill_(unpacked.flatten(1)[:, :width] == 0, -torch.inf)


def _places(tokens: Collection[int], start: int) -> NDArray[np.int64]:
    return np.fromiter(tokens, np.int64, len(tokens)) + start
