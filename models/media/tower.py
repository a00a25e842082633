"""Runs a tower, with any adapter, on one copy of the base's weights.

Each weight is widened and merged with the adapter's change as the network reaches it. Beside the
hundreds of patches that it then multiplies, that costs little, and it serves every kind of module.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from ...kernels.batch import Floats
from ...kernels.weights import Update, Weight, floats
from ..checkpoint.base import BaseCheckpoint
from ..sites import Module
from .placeholders import Item


@dataclass(frozen=True)
class TowerChange:
    """What an adapter does to one module. A convolution's pair is flattened like its kernel."""

    update: Update
    weight: Tensor | None = None
    """In place of the base's."""

    @property
    def nbytes(self) -> int:
        tensors = self.weight, self.update.a, self.update.b, self.update.gain, self.update.bias
        return sum(each.nbytes for each in tensors if each is not None)


TowerChanges = Mapping[str, TowerChange]
"""By module."""

_UNCHANGED = TowerChange(Update())


class Cancelled(Exception):
    pass


class _Computed(nn.Module):
    def __init__(self, value: Callable[[], Tensor]) -> None:
        super().__init__()
        self._value = value

    def forward(self, _: Tensor) -> Tensor:
        return self._value()


@dataclass
class _Run:
    """Apart from the tower, so that the network does not refer back to it."""

    device: torch.device
    dtype: torch.dtype
    changes: TowerChanges
    cancelled: Callable[[], bool]

    def weight(self, name: str, stored: Weight) -> Tensor:
        if self.cancelled():
            raise Cancelled
        change = self.changes.get(name, _UNCHANGED)
        weight, update = stored if change.weight is None else change.weight, change.update
        if update.a is None or update.b is None:
            values = weight if isinstance(weight, Tensor) else floats(weight)
            return values.to(self.device, self.dtype)
        rows, b, a = (floats(each).to(self.device) for each in (weight, update.b, update.a))
        rows = torch.addmm(rows.flatten(1), b, a, alpha=update.scale)
        if update.gain is not None:
            rows *= update.gain[:, None].to(self.device)
        return rows.view(weight.shape).to(self.dtype)

    def bias(self, name: str, stored: Tensor) -> Tensor:
        change = self.changes.get(name, _UNCHANGED).update.bias
        return (stored if change is None else stored + change.to(self.device)).to(self.dtype)


def tower_bytes(base: BaseCheckpoint) -> int:
    """About, and never fewer than two for a value, which is what a GPU holds."""
    modules = base.tower.values()
    return sum(max(base.stored_bytes(each), 2 * math.prod(each.shape)) for each in modules)


class Tower:
    """One thread at a time may use it."""

    def __init__(self, base: BaseCheckpoint, device: torch.device, dtype: torch.dtype) -> None:
        """It computes in `dtype`."""
        assert base.medium is not None
        self._run = _Run(device, dtype, {}, lambda: False)
        with torch.device("meta"):
            self._network = base.medium.network().eval()
        self._restore_buffers(device)
        for module in base.tower.values():
            self._load(base, module)

    def _restore_buffers(self, device: torch.device) -> None:
        """Rotary frequencies are in no checkpoint."""
        part: Any
        for part in self._network.values():
            for module in part.modules():
                if list(module.buffers(recurse=False)):
                    part._init_weights(module.to_empty(device=device, recurse=False))

    def _load(self, base: BaseCheckpoint, module: Module) -> None:
        run, target = self._run, self._network.get_submodule(module.name)
        weight = base.stored(module)
        if run.device.type != "cpu":
            weight = floats(weight).to(run.device, run.dtype)
        elif isinstance(weight, Tensor):
            weight = weight.clone()  # Or it would keep the whole file mapped.
        values = {"weight": partial(run.weight, module.name, weight)}
        if hasattr(target, "bias"):  # An adapter may add one where the base has none.
            bias = torch.zeros(module.shape[0]) if (own := base.bias(module)) is None else own
            values["bias"] = partial(run.bias, module.name, bias.to(run.device, copy=True))
        for name, value in values.items():
            setattr(target, name, nn.Parameter(torch.empty(0, device=run.device, dtype=run.dtype)))
            register_parametrization(target, name, _Computed(value), unsafe=True)

    def embed(self, item: Item, changes: TowerChanges, cancelled: Callable[[], bool]) -> Floats:
        """Raises Cancelled, within one layer of that coming true."""
        self._run.changes, self._run.cancelled = changes, cancelled
        try:
            with torch.no_grad():
                return item.medium.embed(self._network, item).float().cpu().numpy()
        finally:
            self._run.changes = {}
