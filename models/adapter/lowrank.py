"""Turns one module's saved tensors into an Update: a pair, DoRA's gain, biases, a whole matrix."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.weights import EVERY, Index, Update
from ..checkpoint.base import BaseCheckpoint
from ..errors import AdapterError
from ..sites import Module, Site
from .config import AdapterConfig
from .keys import Saved

_BLOCK = 2**20  # How many values of W + scale * b @ a are computed at a time, for DoRA's norms.


def read_pair(
    saved: Saved,
    config: AdapterConfig,
    target: str,
    outputs: int,
    inputs: int,
    *,
    any_rank: bool = False,
) -> Update:
    """Read a module's LoRA pair (A and B) and LoRA bias, and check their shapes and rank.

    `target` is the name that the config's patterns are matched against. `any_rank` skips the check
    of the rank, for a tied head, which takes the embedding's pair and keeps its own scale.
    """
    a, b = require_pair(saved)
    if a is None or b is None:
        return Update()
    saved.expect("a", len(a), inputs)
    saved.expect("b", outputs, b.shape[-1])
    lora_rank = len(a) if any_rank or saved.any_rank else config.lora_rank(target)
    if not len(a) == b.shape[1] == lora_rank:
        unset = "" if "r" in config.model_fields_set else " (it has no r, and PEFT's default is 8)"
        raise AdapterError(
            f"Its config gives {saved.name} the rank {lora_rank}{unset}, but {saved.keys['a']} "
            f"has the shape {list(a.shape)} and its partner {list(b.shape)}."
        )
    if config.use_dora and "magnitude" not in saved.tensors:
        raise AdapterError(f"It sets use_dora, but {saved.name} has no lora_magnitude_vector.")
    scale, bias = config.scale(target), saved.expect("b_bias", outputs)
    return Update(a, b, scale, bias=None if bias is None else scale * bias.float())


def require_pair(saved: Saved) -> tuple[Tensor | None, Tensor | None]:
    """Return the module's LoRA A and B, or two Nones. Raises AdapterError if only one is there."""
    a, b = saved.tensors.get("a"), saved.tensors.get("b")
    for name in ("a", "b", "b_bias", "magnitude"):
        if name in saved.tensors and (a is None or b is None):
            missing = "lora_A" if a is None else "lora_B"
            raise AdapterError(f"{saved.keys[name]} is half a pair: its module has no {missing}.")
    return a, b


def with_magnitude(update: Update, saved: Saved, weight: Callable[[], Tensor]) -> Update:
    """Add DoRA's gain, magnitude / rownorm(W + scale * b @ a), if a magnitude was saved.

    `weight` gives W, and is called only then.
    """

    def pieces() -> Iterator[Piece]:
        whole = weight()
        for rows in runs_of_rows(*whole.shape):
            yield Piece(rows, EVERY, whole[rows])

    return with_magnitude_in_pieces(update, saved, pieces())


class Piece(NamedTuple):
    """The values of a weight at some of its outputs and inputs."""

    outputs: slice
    inputs: slice
    values: Tensor


def runs_of_rows(rows: int, columns: int) -> Iterator[slice]:
    """Cut a matrix into runs of rows that are small enough to hold in float32."""
    step = max(1, _BLOCK // columns)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def with_magnitude_in_pieces(update: Update, saved: Saved, pieces: Iterable[Piece]) -> Update:
    """Do as `with_magnitude` does, with W given as pieces that cover it once."""
    if "magnitude" not in saved.tensors or update.a is None or update.b is None:
        return update
    if update.bias is not None:
        raise AdapterError(f"{saved.keys['b_bias']} is a LoRA bias under DoRA, which PEFT forbids.")
    saved.tensors["magnitude"] = saved.tensors["magnitude"].flatten()  # Early PEFT kept [1, out].
    magnitude, a = saved.expect("magnitude", len(update.b)), update.a.float()
    assert magnitude is not None
    squares = torch.zeros(len(update.b), dtype=torch.float64)
    for outputs, inputs, values in pieces:
        b = update.b[outputs].float()
        adapted = torch.addmm(values.float(), b, a[:, inputs], alpha=update.scale)
        squares[outputs] += adapted.norm(dim=1).double().square()
    gain = magnitude.float() / squares.sqrt().float()
    if not gain.isfinite().all():
        raise AdapterError(f"{saved.keys['magnitude']} scales a row of zeros, which is not finite.")
    return replace(update, gain=gain)


def with_bias(update: Update, saved: Saved, module: Module, base: BaseCheckpoint) -> Update:
    """Add the module's trained bias, if one was saved, as its difference from the base's."""
    bias = saved.expect("bias", module.shape[0])
    if bias is None:
        return update
    original = base.bias(module)
    if original is None:
        raise AdapterError(f"{saved.keys['bias']} matches nothing: this base has no such bias.")
    change = bias.float() - original
    return replace(update, bias=change if update.bias is None else update.bias + change)


def merged(weight: Tensor, update: Update) -> Tensor:
    """A weight with the update's pair and gain in it, or the weight itself if there is no pair."""
    if update.a is None or update.b is None:
        return weight
    total = torch.addmm(weight.float(), update.b.float(), update.a.float(), alpha=update.scale)
    return total if update.gain is None else total * update.gain[:, None]


def whole_update(whole: Tensor, module: Module, site: Site, base: BaseCheckpoint) -> Update:
    """The update that gives a site its rows of `whole`, in place of those of the module's weight.

    A small error in a router picks another expert. So a router keeps the base's weight, which is
    never quantized, and only its change is stored in 16 bits: as the A of a pair with B = I.
    """
    if not site.spec.in_router:
        return Update(whole=whole[site.rows])
    difference = (whole.float() - base.weight(module).float())[site.rows]
    return Update(difference, torch.eye(len(difference)))


def select_outputs(update: Update, rows: Index) -> Update:
    """Restrict an update to the outputs in `rows`."""

    def pick(values: Tensor | None) -> Tensor | None:
        return None if values is None else values[rows]

    b, gain, bias, whole = map(pick, (update.b, update.gain, update.bias, update.whole))
    return replace(update, b=b, gain=gain, bias=bias, whole=whole)
