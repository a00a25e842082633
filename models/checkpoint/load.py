"""Moves a base's weights into a back end, site by site, quantizing on the way."""

import math
from typing import Any, Literal

from torch import Tensor

from ...kernels.interface import AnyBackend, Norm, Part
from ...kernels.quantize import quantize
from ...kernels.weights import EVERY, DType, Index
from ..errors import ModelError
from ..parallel import Shard
from ..sites import Place
from .base import Architecture, BaseCheckpoint

Quantization = Literal["none", "int8", "int4"]
Linear = tuple[Part[Any], ...]

_BITS: dict[Quantization, int | None] = {"none": None, "int8": 8, "int4": 4}
_TABLE_BITS = 8  # Four would cost the embedding and the head too much accuracy.


def quantized_bits(base: Architecture, quantization: Quantization) -> int | None:
    """The bits to which the base's linear layers are quantized while they load, if they are."""
    if _BITS[quantization] and base.is_quantized:
        raise ModelError(
            f"The checkpoint is already quantized; leave out --quantization {quantization}."
        )
    return _BITS[quantization]


def least_weight_bytes(base: Architecture, quantization: Quantization) -> int:
    """The least that all ranks' weights can take together, as far as the configs tell."""
    bits = quantized_bits(base, quantization) or (4 if base.is_quantized else 16)
    modules = base.layout.modules.values()
    held = (each for each in modules if not (each.kind == "head" and base.spec.tied))
    return sum(math.prod(each.shape) for each in held) * bits // 8


def weight_bytes(
    base: BaseCheckpoint, quantization: Quantization, dtype: DType, shard: Shard
) -> int:
    """About how much memory a rank's part of the loaded base takes."""
    bits, total = quantized_bits(base, quantization), 0.0
    for place, site in base.layout.sites.items():
        module = base.layout.modules[site.module]
        if not shard.holds(place) or (module.kind == "head" and base.tied and shard.is_first):
            continue
        rows = site.rows if isinstance(site.rows, Tensor) else range(module.shape[0])[site.rows]
        sizes = zip((len(rows), *module.shape[1:]), shard.cut(place), strict=False)
        count = math.prod(len(range(size)[cut]) for size, cut in sizes)
        if bits:
            total += count * ((bits if module.kind == "linear" else _TABLE_BITS) + 0.5) / 8
        else:
            stored = base.stored_bytes(module) / math.prod(module.shape)
            total += count * min(stored, 4 if dtype == "float32" else 2)
    return int(total)


def site_cut(base: BaseCheckpoint, shard: Shard, place: Place) -> tuple[Index, Index]:
    """The outputs and the inputs that a rank holds of a site, in the base and in every adapter.

    An MLP's channels may be dealt out in any order. Under act-order they go by their group in the
    down projection, so that a rank gets whole groups and not a little of each.
    """
    outputs, inputs = shard.cut(place)
    prefix, _, role = place.role.rpartition("_")
    if shard.sizes.tensor == 1 or role not in ("gate", "up", "down"):
        return outputs, inputs
    down = base.layout.sites[place._replace(role=f"{prefix}_down" if prefix else "down")]
    if (order := base.input_order(base.layout.modules[down.module])) is None:
        return outputs, inputs
    return (outputs, order[inputs]) if role == "down" else (order[outputs], inputs)


class WeightLoader:
    def __init__(
        self, base: BaseCheckpoint, backend: AnyBackend, quantization: Quantization, shard: Shard
    ) -> None:
        self._base, self._backend, self._shard = base, backend, shard
        self._bits = _BITS[quantization]

    def linear(self, layer: int, *roles: str, expert: int | None = None) -> Linear:
        # A router is tiny, and a small error in it picks another expert.
        bits = None if roles == ("router",) else self._bits
        return tuple(self._part(Place(role, layer, expert), bits) for role in roles)

    def tables(self) -> tuple[Part[Any] | None, Part[Any] | None]:
        """The embedding and the head, for the stages that have them."""
        bits, shard = _TABLE_BITS if self._bits else None, self._shard
        embedding = self._part(Place("embedding"), bits) if shard.is_first else None
        if not shard.is_last:
            return embedding, None
        if embedding and self._base.tied:
            return embedding, Part(embedding.weight, self._base.layout.sites[Place("head")].number)
        return embedding, self._part(Place("head"), bits)

    def norm(self, role: str, layer: int | None = None) -> Norm:
        spec, layout = self._base.spec, self._base.layout
        site = layout.sites[Place(role, layer)]
        weight = self._base.weight(layout.modules[site.module]).float() + spec.norm_offset
        return Norm(weight.to(self._backend.device), site.number, spec.epsilon)

    def optional_norm(self, role: str, layer: int) -> Norm | None:
        return self.norm(role, layer) if role in self._base.spec.names else None

    def _part(self, place: Place, bits: int | None) -> Part[Any]:
        site, device = self._base.layout.sites[place], self._backend.device
        module = self._base.layout.modules[site.module]
        outputs, inputs = site_cut(self._base, self._shard, place)
        weight = self._base.stored(module)[site.rows, EVERY][outputs, EVERY]
        # Before inputs are cut, so that ranks change no value.
        if bits and isinstance(weight, Tensor):
            weight = quantize(weight, bits)
        bias = self._base.bias(module) if self._shard.adds_bias(place) else None
        bias = None if bias is None else bias[site.rows][outputs].to(device, copy=True)
        return Part(self._backend.pack(weight[EVERY, inputs]), site.number, bias)
