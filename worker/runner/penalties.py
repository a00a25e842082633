"""What a request does to its logits before the draw: biases, penalties, bans and masks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.sampling import Upload
from ..scheduler.plan import Draw, Tokens
from ..structured.token_mask import Bits


def adjust(logits: Tensor, draws: Sequence[Draw], upload: Upload) -> Tensor:
    """In place, with a row for each draw. It never waits for the device."""
    flat, width = logits.view(-1), logits.shape[1]
    given = [draw.sampling for draw in draws]

    def add(places: NDArray[np.int64], values: NDArray[Any]) -> None:
        flat.index_add_(0, upload(places), upload(values.astype(np.float32)))

    if any(biases := [list(each.logit_bias) for each in given]):
        values = [value for each in given for value in each.logit_bias.values()]
        add(_places(biases, width), np.array(values))
    if any(repeats := [each.repetition_penalty != 1 for each in given]):
        prompts = [d.prompt if own else () for d, own in zip(draws, repeats, strict=True)]
        answers = [d.generated if own else () for d, own in zip(draws, repeats, strict=True)]
        places = np.append(_places(prompts, width), _places(answers, width))
        penalties = upload(
            np.array([each.repetition_penalty for each in given], float)[places // width]
        )
        raw = flat[index := upload(places)].double()
        flat[index] = (
            torch.where(raw > 0, raw / penalties, raw * penalties).clamp_(-1e30, 1e30).float()
        )
    fines = [(each.presence_penalty, each.frequency_penalty) for each in given]
    if any(seen := [d.generated if any(own) else () for d, own in zip(draws, fines, strict=True)]):
        places, counts = np.unique(_places(seen, width), return_counts=True)
        presence, frequency = np.array(fines)[places // width].T
        add(places, -presence - frequency * counts)
    if any(banned := [[token for token in d.banned if 0 <= token < width] for d in draws]):
        places = _places(banned, width)
        add(places, np.full(len(places), -np.inf))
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


def _places(rows: Sequence[Tokens], width: int) -> NDArray[np.int64]:
    """Where each row's tokens are in the flat logits."""
    starts = np.repeat(np.arange(len(rows)) * width, [len(tokens) for tokens in rows])
    flat = np.concatenate([np.asarray(tokens, np.int64) for tokens in rows])
    flat += starts
    return flat
