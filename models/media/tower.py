"""Runs a tower, with any adapter, on one copy of the base's weights.

Each weight is converted to the compute type and merged with the adapter's change when the network
reads it. That costs little beside multiplying the weight by hundreds of patches, and it works for
every kind of module.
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
from ..errors import ModelError
from ..sites import Module
from .placeholders import Item


@dataclass(frozen=True)
class TowerChange:
    """An adapter's change to one module of a tower.

    For a convolution, the LoRA pair is flattened to matrices, as the kernel is.
    """

    update: Update
    weight: Tensor | None = None
    """A whole trained weight, which replaces the base's."""

    @property
    def nbytes(self) -> int:
        tensors = self.weight, self.update.a, self.update.b, self.update.gain, self.update.bias
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


TowerChanges = Mapping[str, TowerChange]
"""An adapter's changes to a tower, by the module's name."""

_UNCHANGED = TowerChange(Update())


def _values(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else floats(weight)


class Cancelled(Exception):
    """The tower stopped early, because its output is no longer wanted."""


class _Computed(nn.Module):
    """A parametrization that computes a parameter afresh each time the network reads it."""

    def __init__(self, value: Callable[[], Tensor]) -> None:
        super().__init__()
        self._value = value

    def forward(self, _: Tensor) -> Tensor:
        return self._value()


@dataclass
class _Run:
    """The state of the tower's current run: the adapter's changes and the check for cancellation.

    This is separate from `Tower`, so that the network holds no reference cycle through the tower.
    """

    device: torch.device
    dtype: torch.dtype
    changes: TowerChanges
    cancelled: Callable[[], bool]

    def weight(self, name: str, stored: Weight) -> Tensor:
        """A module's weight in the tower's type, merged with the adapter's change."""
        if self.cancelled():
            raise Cancelled
        change = self.changes.get(name, _UNCHANGED)
        weight, update = stored if change.weight is None else change.weight, change.update
        if update.a is None and update.gain is None:
            return _values(weight).to(self.device, self.dtype)
        rows = floats(weight).to(self.device).flatten(1)
        if update.a is not None and update.b is not None:
            b, a = (floats(half).to(self.device) for half in (update.b, update.a))
            rows = torch.addmm(rows, b, a, alpha=update.scale)
        if update.gain is not None:
            rows = rows * update.gain[:, None].to(self.device)
        return rows.view(weight.shape).to(self.dtype)

    def bias(self, name: str, stored: Tensor) -> Tensor:
        change = self.changes.get(name, _UNCHANGED).update.bias
        return (stored if change is None else stored + change.to(self.device)).to(self.dtype)


def tower_bytes(base: BaseCheckpoint) -> int:
    """Estimate the bytes of the tower's weights. On a GPU each value takes at least 16 bits."""
    modules = base.tower.values()
    return sum(max(base.stored_bytes(module), 2 * math.prod(module.shape)) for module in modules)


class Tower:
    """A base's tower and projector, loaded. Only one thread may use it at a time."""

    def __init__(self, base: BaseCheckpoint, device: torch.device, dtype: torch.dtype) -> None:
        """Load the weights onto `device`. The tower computes in `dtype`."""
        assert base.modality is not None
        self._run = _Run(device, dtype, {}, lambda: False)
        with torch.device("meta"):
            self._network = base.modality.network().eval()
        self._restore_buffers(device)
        for module in base.tower.values():
            self._load(base, module)

    def _restore_buffers(self, device: torch.device) -> None:
        """Compute the buffers that no checkpoint holds, such as rotary frequencies."""
        part: Any
        for part in self._network.values():
            for module in part.modules():
                if module._non_persistent_buffers_set:
                    part._init_weights(module.to_empty(device=device, recurse=False))

    def _load(self, base: BaseCheckpoint, module: Module) -> None:
        """Replace the module's parameters with ones that `_Run` computes when they are read."""
        holder, _, attribute = module.weight_name.rpartition(".")
        run, target = self._run, self._network.get_submodule(holder)
        weight = base.stored(module)
        if run.device.type != "cpu":
            weight = _values(weight).to(run.device, run.dtype)
        elif isinstance(weight, Tensor):
            weight = weight.clone()  # Otherwise it would keep the whole file mapped.
        values = {attribute: partial(run.weight, module.name, weight)}
        # An adapter may add a bias where the base has none.
        if attribute == "weight" and hasattr(target, "bias"):
            bias = base.bias(module)
            if bias is None:
                bias = torch.zeros(module.shape[0])
            values["bias"] = partial(run.bias, module.name, bias.to(run.device, copy=True))
        for name, value in values.items():
            setattr(target, name, nn.Parameter(torch.empty(0, device=run.device, dtype=run.dtype)))
            register_parametrization(target, name, _Computed(value), unsafe=True)

    def embed(self, item: Item, changes: TowerChanges, cancelled: Callable[[], bool]) -> Floats:
        """The item's embeddings under an adapter's changes, as `Span.embeddings` has them.

        Raises Cancelled at the next weight once `cancelled` returns true, and ModelError if the
        output would not fit the decoder.
        """
        self._run.changes, self._run.cancelled = changes, cancelled
        try:
            with torch.no_grad():
                output = item.modality.embed(self._network, item).float()
        finally:
            self._run.changes = {}
        expected = [item.tokens, item.modality.token_bytes // output.element_size()]
        if (shape := list(output.shape)) != expected:
            raise ModelError(f"Its output is {shape}, and config.json implies {expected}.")
        return output.cpu().numpy()
