"""Moves a base's weights into a back end, site by site, quantizing on the way."""

import math
from typing import Any, Literal

from ..kernels.interface import AnyBackend, Norm, Part
from ..kernels.quantize import quantize
from ..kernels.weights import DType
from .base import Base
from .layout import Place

Quantization = Literal["none", "int8", "int4"]
Linear = tuple[Part[Any], ...]

_BITS: dict[Quantization, int | None] = {"none": None, "int8": 8, "int4": 4}
_TABLE_BITS = 8  # Four would cost the embedding and the head too much accuracy.


def weight_bytes(base: Base, quantization: Quantization, dtype: DType) -> int:
    """About how much memory the loaded base takes."""
    bits, total = _BITS[quantization], 0.0
    for module in base.layout.modules.values():
        if module.kind == "head" and base.tied:
            continue
        if bits:
            width = ((bits if module.kind == "linear" else _TABLE_BITS) + 0.5) / 8
        else:
            width = 4 if dtype == "float32" and base.is_wide(module) else 2
        total += math.prod(module.shape) * width
    return int(total)


class WeightLoader:
    def __init__(self, base: Base, backend: AnyBackend, quantization: Quantization) -> None:
        self._base, self._backend, self._bits = base, backend, _BITS[quantization]

    def linear(self, layer: int, *roles: str, expert: int | None = None) -> Linear:
        # A router is tiny, and a small error in it picks another expert.
        bits = None if roles == ("router",) else self._bits
        return tuple(self._part(Place(role, layer, expert), bits) for role in roles)

    def tables(self) -> tuple[Part[Any], Part[Any]]:
        """The embedding and the head."""
        bits = _TABLE_BITS if self._bits else None
        embedding = self._part(Place("embedding"), bits)
        if self._base.tied:
            return embedding, Part(embedding.weight, self._base.layout.sites[Place("head")].number)
        return embedding, self._part(Place("head"), bits)

    def norm(self, role: str, layer: int | None = None) -> Norm:
        spec, layout = self._base.spec, self._base.layout
        site = layout.sites[Place(role, layer)]
        weight = self._base.weight(layout.modules[site.module]).float() + spec.norm_offset
        return Norm(weight, site.number, spec.epsilon)

    def optional_norm(self, role: str, layer: int) -> Norm | None:
        return self.norm(role, layer) if role in self._base.spec.names else None

    def _part(self, place: Place, bits: int | None) -> Part[Any]:
        site = self._base.layout.sites[place]
        module = self._base.layout.modules[site.module]
        weight, bias = self._base.weight(module)[site.rows], self._base.bias(module)
        packed = self._backend.pack(quantize(weight, bits) if bits else weight)
        return Part(packed, site.number, None if bias is None else bias[site.rows].clone())
