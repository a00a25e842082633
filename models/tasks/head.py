"""The head of a classifier or an embedder: a few small layers on the final hidden states.

It takes the place of the vocabulary's head, which is what `head` alone means elsewhere.
It runs on the device, in float32, treats each row by itself, and never waits for the device.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda rows: rows,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": functional.relu,
    "LeakyReLU": functional.leaky_relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
}
"""The functions that may follow a `Dense` layer, by the names of their classes in torch.nn."""


@dataclass(frozen=True)
class Dense:
    """A linear layer with its activation."""

    weight: Tensor
    bias: Tensor | None = None
    activation: str = "Identity"
    adds_input: bool = False
    """Whether the layer's input is added to its output, through `residual` if that is given."""
    residual: Tensor | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        output = ACTIVATIONS[self.activation](functional.linear(rows, self.weight, self.bias))
        if not self.adds_input:
            return output
        return output + (rows if self.residual is None else functional.linear(rows, self.residual))


@dataclass(frozen=True)
class Normalize:
    """A layer that scales each row to length 1."""

    def __call__(self, rows: Tensor) -> Tensor:
        return functional.normalize(rows, dim=-1)


@dataclass(frozen=True)
class LayerNorm:
    """A layer that centres each row and scales it to variance 1, before its weight and bias."""

    weight: Tensor
    bias: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return functional.layer_norm(rows, self.weight.shape, self.weight, self.bias)


Layer = Dense | LayerNorm | Normalize


@dataclass(frozen=True)
class TaskHead:
    """The function from pooled hidden states [rows, hidden] to a task's results [rows, width]."""

    layers: tuple[Layer, ...]

    def __call__(self, rows: Tensor) -> Tensor:
        for layer in self.layers:
            rows = layer(rows)
        return rows

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in _tensors(layer).values())

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        """The head with `move` applied to each tensor, as to put it on the device."""
        layers = []
        for layer in self.layers:
            moved: dict[str, Any] = {name: move(value) for name, value in _tensors(layer).items()}
            layers.append(replace(layer, **moved))
        return replace(self, layers=tuple(layers))


def _tensors(layer: Layer) -> dict[str, Tensor]:
    values = {field.name: getattr(layer, field.name) for field in fields(layer)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def own_floats(saved: Tensor) -> Tensor:
    """A float32 copy of a saved tensor, which does not keep its file mapped."""
    return saved.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
