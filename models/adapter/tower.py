"""Reads an adapter's changes to a tower or projector: LoRA, gains, biases, or whole modules."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.weights import Update
from ..checkpoint.base import BaseCheckpoint
from ..media.tower import TowerChange
from ..sites import Module
from .config import AdapterConfig
from .gains import has_gain
from .keys import Field, Saved
from .lowrank import read_pair, with_bias, with_magnitude

_LAYER_FIELDS: tuple[Field, ...] = ("bias", "a", "b", "b_bias", "magnitude")
_OTHER_FIELDS: dict[str, tuple[Field, ...]] = {
    "linear": _LAYER_FIELDS,
    "convolution": _LAYER_FIELDS,
    "embedding": ("a", "b", "magnitude"),
    "norm": ("bias",),
    "parameter": (),
}
"""The tensors that are read for each kind of module, beside a whole weight."""


def read_change(
    saved: Saved, module: Module, config: AdapterConfig, base: BaseCheckpoint
) -> TowerChange | None:
    """Read the adapter's change to one module of a tower.

    The result is None if the adapter changes nothing there, as after training on text alone.
    """
    if has_gain(saved) and module.kind in ("linear", "convolution"):
        return _read_gain(saved, module, base)
    saved.allow_only("weight", *_OTHER_FIELDS[module.kind])
    if saved.tensors.keys() == {"a", "b"} and not saved.tensors["b"].any():
        return None
    whole = saved.expect("weight", *module.shape)
    if whole is not None and torch.equal(whole.float(), base.weight(module).float()):
        whole = None
    if module.kind == "parameter":
        return None if whole is None else TowerChange(Update(), _copy(whole))
    if module.kind == "embedding":
        return _read_table(saved, module, config, base, whole)
    if module.kind == "convolution":
        saved.tensors.update({k: t.flatten(min(1, t.ndim - 1)) for k, t in saved.tensors.items()})
    update = read_pair(saved, config, saved.name, module.shape[0], math.prod(module.shape[1:]))
    update = with_magnitude(
        update, saved, lambda: (base.weight(module) if whole is None else whole).flatten(1)
    )
    update = with_bias(update, saved, module, base)
    if update.gain is None and (update.b is None or not update.b.any()):
        update = Update(bias=update.bias)
    if update.bias is not None and not update.bias.any():
        update = replace(update, bias=None)
    if whole is None and update.a is None and update.bias is None:
        return None
    return TowerChange(replace(update, a=_copy(update.a), b=_copy(update.b)), _copy(whole))


def _read_gain(saved: Saved, module: Module, base: BaseCheckpoint) -> TowerChange | None:
    """Read a gain on a module's outputs, or on its inputs, which needs a whole weight."""
    saved.allow_only("output_gain", "input_gain")
    on_inputs = saved.expect("input_gain", module.shape[1])
    gain = saved.expect("output_gain", module.shape[0]) if on_inputs is None else on_inputs
    assert gain is not None
    if (gain == 1).all():
        return None
    gain = gain.to(torch.float32, copy=True)
    if on_inputs is not None:
        by_channel = gain.view(-1, *[1] * (len(module.shape) - 2))
        return TowerChange(Update(), base.weight(module).float() * by_channel)
    bias = base.bias(module)
    return TowerChange(Update(gain=gain, bias=None if bias is None else bias * (gain - 1)))


def _read_table(
    saved: Saved, module: Module, config: AdapterConfig, base: BaseCheckpoint, whole: Tensor | None
) -> TowerChange | None:
    """Read the change to a table of positions, whose rows are the inputs of its LoRA pair."""
    positions, size = module.shape
    table = base.weight(module) if whole is None else whole
    update = read_pair(saved, config, saved.name, size, positions)
    update = with_magnitude(update, saved, lambda: table.T)
    if update.a is None or update.b is None or (update.gain is None and not update.a.any()):
        return None if whole is None else TowerChange(Update(), _copy(whole))
    a, b = update.b.T, update.a.T
    if update.gain is None:
        return TowerChange(replace(update, a=_copy(a), b=_copy(b)), _copy(whole))
    # Here DoRA scales columns, which an Update cannot do. Such a table is small enough to merge.
    merged = torch.addmm(table.float(), b.float(), a.float(), alpha=update.scale)
    return TowerChange(Update(), merged * update.gain)


def _copy(values: Tensor | None) -> Tensor | None:
    """Copy a tensor, so that it does not keep the adapter's file mapped in memory."""
    return None if values is None else values.clone()
