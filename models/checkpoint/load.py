"""Moves one rank's part of a base into a back end, site by site, quantizing on the way.

- A rank unpacks and quantizes only its own part of each weight, and the number of ranks changes no
  value.
- Sites are loaded side by side, on as many threads as the cores and the spare memory allow. A
  thread holds one module's weight unpacked at a time, even within a site of experts.
"""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from ...kernels.interface import NO_SITE, AnyBackend, Norm, Part, Stack
from ...kernels.quantize import GROUP, quantize
from ...kernels.weights import EVERY, DType, Index, Weight
from ..errors import ModelError
from ..heap import return_threads_memory
from ..layers.block import Linear, SiteSpec
from ..layers.rope import Rope, RotaryAngles
from ..layers.splits import Channels, TensorRank
from ..parallel import Shard
from ..quantized.stored import covering
from ..sites import Module, Site, SiteKey, within
from .base import Architecture, BaseCheckpoint

Quantization = Literal["none", "int8", "int4"]

_BITS: dict[Quantization, int | None] = {"none": None, "int8": 8, "int4": 4}
_TABLE_BITS = 8  # Four would cost the embedding and the head too much accuracy.
_SCALE_BITS = 0.5  # The bits that `quantize` adds to each value, for its group's scale.
_LOADING_BYTES = 4  # About the most bytes that a value takes while it is unpacked and packed.
_SAMPLE_ROWS = 16  # The outputs of a weight that are packed to find its size.
_MATRICES = ("linear", "embedding", "head")


def quantized_bits(base: Architecture, quantization: Quantization) -> int | None:
    """The bits to which the base's linear layers are quantized at load, or None if they are not."""
    if _BITS[quantization] and base.is_quantized:
        raise ModelError(
            f'The checkpoint is already quantized; leave out the quantization "{quantization}".'
        )
    return _BITS[quantization]


def least_weight_bytes(base: Architecture, quantization: Quantization) -> int:
    """A lower bound on the bytes of all ranks' weights together, from the configs alone."""
    bits = quantized_bits(base, quantization) or (4 if base.is_quantized else 16)
    values = sum(math.prod(module.shape) for module in base.site_map.modules.values())
    if base.spec.tied:
        values -= math.prod(base.site_map.head.shape)
    return values * bits // 8


def weight_bytes(
    base: BaseCheckpoint,
    quantization: Quantization,
    dtype: DType,
    shard: Shard,
    ops: AnyBackend | None = None,
) -> int:
    """About how much memory a rank's part of the loaded base takes.

    With `ops`, quantized weights count as that back end packs them, which may be larger than in
    the files. One sample stands for all modules of a role, a shape and a size.
    """
    linear_bits, total = quantized_bits(base, quantization), 0.0
    packed: dict[object, float | None] = {}
    for site in _loaded_sites(base, shard):
        values, bits = _held_values(shard, site), _site_bits(site.spec, linear_bits)
        for expert, name in enumerate(site.modules):
            if bits:
                size = (bits + _SCALE_BITS) / 8
            else:
                module = base.site_map.modules[name]
                stored = base.stored_bytes(module) / math.prod(module.shape)
                size = min(stored, 4 if dtype == "float32" else 2)
            alike = site.spec.role, site.spec.shape, round(size, 2)
            if ops and (bits or base.is_quantized) and alike not in packed:
                packed[alike] = _packed_value_bytes(base, ops, quantization, shard, site, expert)
            total += values * (packed.get(alike) or size)
    return int(total)


def _packed_value_bytes(
    base: BaseCheckpoint,
    ops: AnyBackend,
    quantization: Quantization,
    shard: Shard,
    site: Site,
    expert: int,
) -> float | None:
    """The bytes for each value of a rank's part of a module, or None if packing adds nothing."""
    if site.spec.kind not in _MATRICES:
        return None
    _, inputs = site_cut(base, shard, site, expert)
    module = base.site_map.modules[site.modules[expert]]
    bits = _site_bits(site.spec, _BITS[quantization])
    sample = _read(base, module, slice(_SAMPLE_ROWS), inputs, bits)
    size = None if isinstance(sample, Tensor) else ops.packed_bytes(sample)
    return size / sample.shape.numel() if size else None


def _loaded_sites(base: BaseCheckpoint, shard: Shard) -> list[Site]:
    """The sites whose weights a rank loads. A tied head beside its embedding needs none."""
    shared = base.site_map.head.sites[0] if base.tied and shard.is_first else None
    sites = base.site_map.sites.values()
    return [site for site in sites if shard.holds(site) and site is not shared]


def _held_values(shard: Shard, site: Site) -> int:
    """How many values a rank holds of each of a site's modules."""
    shape = site.spec.shape
    held = (
        len(range(size)[cut] if isinstance(cut, slice) else cut)
        for size, cut in zip(shape, shard.cut(site), strict=False)
    )
    return math.prod(held) * math.prod(shape[2:])


def site_cut(
    base: BaseCheckpoint, shard: Shard, site: Site, expert: int = 0
) -> tuple[Index, Index]:
    """The indices of a site's outputs and inputs that a rank holds, in the base and in adapters.

    Under act-order, `Channels` are divided among ranks by their quantization group in the
    projection that reads them, so that a rank gets whole groups. Each expert then has an order of
    its own.
    """
    outputs, inputs = shard.cut(site)
    split = site.spec.split_outputs or site.spec.split_inputs
    if shard.sizes.tensor == 1 or not isinstance(split, Channels):
        return outputs, inputs
    reader = base.site_map.sites[SiteKey(split.read_by, site.layer)]
    order = base.input_order(base.site_map.modules[reader.modules[expert]])
    if order is None:
        return outputs, inputs
    if site.spec.split_outputs:
        return order[outputs], inputs
    return outputs, order[inputs]


def read_part(
    base: BaseCheckpoint, quantization: Quantization, shard: Shard, site: Site, expert: int = 0
) -> Weight:
    """Read a rank's part of a site's matrix, and quantize it if that is asked for."""
    module = base.site_map.modules[site.modules[expert]]
    outputs, inputs = site_cut(base, shard, site, expert)
    rows = within(site.rows, outputs, module.shape[0])
    return _read(base, module, rows, inputs, _site_bits(site.spec, _BITS[quantization]))


def _read(
    base: BaseCheckpoint, module: Module, rows: Index, inputs: Index, bits: int | None
) -> Weight:
    """Read some rows and inputs of a module's weight, rounded to `bits` if that is given."""
    if not bits:
        return base.stored(module, rows, inputs)
    # Groups at the part's edges are rounded whole, so that the number of ranks changes no value.
    groups, held = covering(inputs, module.shape[1], GROUP)
    dense = base.stored(module, rows, slice(groups.start * GROUP, groups.stop * GROUP))
    assert isinstance(dense, Tensor)
    return quantize(dense, bits)[EVERY, held]


def pack_matrices(
    base: BaseCheckpoint,
    ops: AnyBackend,
    quantization: Quantization,
    shard: Shard,
    spare_bytes: int = 0,
) -> dict[int, Any]:
    """Pack a rank's part of every matrix, or stack of experts, and return them by site number.

    The work is divided among torch's number of threads. `spare_bytes` is the host memory that
    weights may take while they are unpacked; one weight is loaded at a time if there is none.
    """

    def pack(site: Site) -> Any:
        parts = (read_part(base, quantization, shard, site, e) for e in range(len(site.modules)))
        return ops.pack_stack(parts) if site.spec.experts else ops.pack(next(parts))

    sites = [site for site in _loaded_sites(base, shard) if site.spec.kind in _MATRICES]
    sizes = sorted((_loading_bytes(ops, shard, site) for site in sites), reverse=True)
    workers = min(torch.get_num_threads(), bisect_right(list(accumulate(sizes)), spare_bytes))
    sites.sort(key=lambda site: site.layer is not None)  # The tables take longest.
    packed = _side_by_side(pack, sites, workers) if workers > 1 else map(pack, sites)
    return {site.number: matrix for site, matrix in zip(sites, packed, strict=True)}


def _loading_bytes(ops: AnyBackend, shard: Shard, site: Site) -> int:
    """About the most host memory that a thread takes to load a site, beyond what it keeps.

    A device with memory of its own gets all of a site's experts at once, packed in 16 bits or less.
    """
    staged = len(site.modules) if site.spec.experts and ops.free_bytes() is not None else 0
    return (_LOADING_BYTES + 2 * staged) * _held_values(shard, site)


def _side_by_side(pack: Callable[[Site], Any], sites: list[Site], workers: int) -> list[Any]:
    """Pack the sites on some threads, which divide torch's threads between them.

    Unpacking and rounding are many small ops, which torch's own threads hardly speed up.
    """
    cores, all_arrived = torch.get_num_threads(), threading.Barrier(workers)

    def end_worker(_: int) -> None:
        all_arrived.wait()  # So that each thread gets one of these calls.
        return_threads_memory()

    pool = ThreadPoolExecutor(workers, "weight-loader", torch.set_num_threads, (cores // workers,))
    try:
        packed = list(pool.map(pack, sites))
        list(pool.map(end_worker, range(workers)))
    finally:
        all_arrived.abort()
        pool.shutdown()
        torch.set_num_threads(cores)  # The workers' calls also set the default for new threads.
    return packed


@dataclass(frozen=True)
class WeightLoader:
    """The `Loader` that gives blocks their weights from a checkpoint, cut and packed for a rank.

    Roles are looked up in the layer numbered `layer`, or outside all layers if that is None.
    """

    base: BaseCheckpoint
    ops: AnyBackend
    matrices: Mapping[int, Any]
    """The result of `pack_matrices`."""
    shard: Shard
    max_tokens: int
    layer: int | None = None
    buffers: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    rotary_angles: dict[Rope, RotaryAngles] = field(default_factory=dict)
    """The RoPE angles that blocks have asked for, which the decoder computes once a step."""

    def in_layer(self, layer: int) -> "WeightLoader":
        """A loader for that layer, which shares this one's buffers and angles."""
        return replace(self, layer=layer)

    @property
    def rank(self) -> TensorRank:
        return self.shard.tensor_rank

    def tables(self) -> tuple[Part[Any] | None, Part[Any] | None]:
        """The embedding and the head, each None if this rank's stage does not have it."""
        site_map = self.base.site_map
        embedding = self._part(site_map.embedding.sites[0]) if self.shard.is_first else None
        if not self.shard.is_last:
            return embedding, None
        head = site_map.head.sites[0]
        if embedding and self.base.tied:
            return embedding, Part(embedding.weight, head.number)
        return embedding, self._part(head)

    def linear(self, *roles: str) -> Linear:
        return tuple(self._part(self._site(role)) for role in roles)

    def stacked(self, role: str) -> Part[Stack[Any]]:
        site = self._site(role)
        experts = range(len(site.modules))
        stack = self.matrices[site.number]
        if not self._has_bias(site):
            return Part(stack, site.number)
        biases = torch.stack([self._bias(site, expert) for expert in experts])
        return Part(stack, site.number, biases)

    def norm(self, role: str) -> Norm:
        spec, site = self.base.spec, self._site(role)
        return Norm(self.parameter(role) + spec.offset_of(site.spec), site.number, spec.epsilon)

    def weightless_norm(self, size: int) -> Norm:
        return Norm(torch.ones(size, device=self.ops.device), NO_SITE, self.base.spec.epsilon)

    def parameter(self, role: str) -> Tensor:
        site = self._site(role)
        values = self.base.weight(self._module(site))[site.rows]
        cut = site_cut(self.base, self.shard, site)
        return site.spec.values_of(values[cut[: values.ndim]]).to(self.ops.device)

    def scalar(self, role: str) -> float:
        """The value of a parameter that has only one, which need not go to the device."""
        return self.base.weight(self._module(self._site(role))).item()

    def replaceable(self, role: str) -> Part[Tensor]:
        return Part(self.parameter(role), self._site(role).number)

    def buffer(self, name: str, width: int) -> Tensor:
        if (name, width) not in self.buffers:
            self.buffers[name, width] = self.ops.buffer(self.max_tokens, width)
        return self.buffers[name, width]

    def angles(self, rope: Rope) -> Tensor:
        if rope not in self.rotary_angles:
            self.rotary_angles[rope] = RotaryAngles(rope, self.ops, self.max_tokens)
        return self.rotary_angles[rope].values

    def _site(self, role: str) -> Site:
        return self.base.site_map.sites[SiteKey(role, self.layer)]

    def _module(self, site: Site, expert: int = 0) -> Module:
        return self.base.site_map.modules[site.modules[expert]]

    def _part(self, site: Site) -> Part[Any]:
        bias = self._bias(site) if self._has_bias(site) else None
        return Part(self.matrices[site.number], site.number, bias)

    def _has_bias(self, site: Site) -> bool:
        return site.spec.has_bias and self.shard.adds_bias(site)

    def _bias(self, site: Site, expert: int = 0) -> Tensor:
        outputs, _ = site_cut(self.base, self.shard, site, expert)
        bias = self.base.bias(self._module(site, expert))
        assert bias is not None
        return bias[site.rows][outputs].contiguous().to(self.ops.device, copy=True)


def _site_bits(site: SiteSpec, linear_bits: int | None) -> int | None:
    """The bits to which a site is rounded at load, or None if it stays as it is stored."""
    if linear_bits and site.kind in ("embedding", "head"):
        return _TABLE_BITS
    return linear_bits if site.kind == "linear" and site.quantizable else None
