"""Packs weights and adapters into the layout that the CPU kernels read.

A weight is cut into *panels*, each of a fixed number of outputs. native/panels.h describes them.
"""

import math
from collections.abc import Callable, Sequence
from ctypes import Structure, addressof, sizeof
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ..quantize import fp8_as_int8, integer_levels
from ..weights import (
    AdapterWeights,
    DType,
    Interner,
    QuantizedWeight,
    StackedUpdate,
    TableChange,
    Update,
    Weight,
    finest_whole,
    storage_dtype,
)
from . import abi
from .memory import Arena, aligned, allocate

BLOCK = 32
"""The number of inputs whose quantized codes are stored together, as in native/abi.h."""
_PANELS_AT_ONCE = 64  # Bounds the temporary copies of a large weight.
# A table's integer levels reach this far from zero at most. Finer ones would need coarser
# activations, for sums to fit in 16 bits (native/dot.h).
_LEVELS_REACH = 80

Take = Callable[[int], Tensor]
"""An allocator, which takes a size and returns that many zero bytes."""


@dataclass(frozen=True)
class Matrix:
    """A weight packed for the CPU kernels, with the `abi.Matrix` through which they read it."""

    native: Structure
    outputs: int
    memory: Tensor
    keep: tuple[object, ...] = ()
    """The other objects that `native` points to, held here so that they are not freed."""


@dataclass(frozen=True)
class PackedAdapter:
    """An adapter in the CPU kernels' layout. It stores only the sites that it changes."""

    slot: Structure
    """The `abi.Slot` to install, which still lacks its table of sites."""
    site_numbers: NDArray[np.int32]
    site_rows: NDArray[np.uint8]
    """The bytes of an `abi.Site` for each of `site_numbers`."""
    vocab_size: int
    head: Matrix | None
    head_rows: TableChange
    keep: tuple[object, ...]
    """The objects that `slot` and `site_rows` point to, held here so that they are not freed."""

    def site_table(self, sites: int) -> NDArray[np.uint8]:
        """Build a table with an `abi.Site` for every site of the model, changed or not.

        Only an adapter that is installed in a slot needs this table.
        """
        table = np.zeros((sites, sizeof(abi.Site)), np.uint8)
        table[self.site_numbers] = self.site_rows
        return table


class _Layout(NamedTuple):
    """A quantized weight's codes and scales as its panels hold them."""

    weight: QuantizedWeight
    format: str
    """The key in `abi.QUANTIZED_FORMATS`."""
    scales: Tensor
    block_groups: Tensor
    order: Tensor | None
    blocks: int


class Packer:
    """Packs weights and adapters for a library whose panels have `panel` outputs."""

    def __init__(self, panel: int, dtype: DType) -> None:
        self.panel, self.dtype = panel, dtype
        self._interner = Interner()

    def matrix(self, weight: Weight, take: Take) -> Matrix:
        """Copy a weight, [out, in], into memory from `take`."""
        if isinstance(weight, QuantizedWeight):
            return self._quantized(weight, take)
        panels = self._dense(weight, take)
        return Matrix(_native(panels, *weight.shape), len(weight), panels)

    def _dense(self, weight: Tensor, take: Take) -> Tensor:
        """Copy [..., out, in] into new memory of [..., panels, in, panel]."""
        *stacked, outputs, inputs = weight.shape
        shape = (*stacked, -(-outputs // self.panel), inputs, self.panel)
        dtype = storage_dtype(weight, self.dtype)
        panels = take(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
        self._fill_panels(panels, weight, interleave=dtype == torch.bfloat16)
        return panels

    def _fill_panels(self, panels: Tensor, rows: Tensor, interleave: bool = False) -> None:
        """Copy `rows`, [..., out, n], into `panels`, [..., panels, n, panel].

        With `interleave`, the outputs of a panel's first half alternate with those of its second.
        """
        full, rest = divmod(rows.shape[-2], self.panel)
        if rest:
            last = pad(rows[..., -rest:, :], (0, 0, 0, self.panel - rest))
            self._fill_panels(panels[..., full : full + 1, :, :], last, interleave)
        whole = torch.unflatten(rows[..., : full * self.panel, :], -2, (full, self.panel)).mT
        ways = 2 if interleave else 1
        for way, outputs in enumerate(whole.chunk(ways, -1)):
            panels[..., :full, :, way::ways].copy_(outputs)

    def quantized_bytes(self, weight: QuantizedWeight) -> int:
        """The size of a quantized weight once it is packed, without the outputs that pad it."""
        return self._section_bounds(self._layout(weight))[-1] * weight.shape[0] // self.panel

    def _layout(self, weight: QuantizedWeight) -> _Layout:
        if weight.code == "fp8" and self.dtype != "float32":  # No integer tile can take FP8.
            weight = fp8_as_int8(weight)
        scales = weight.scale_bytes() if weight.code == "fp4" else weight.scales
        format_ = weight.code if weight.levels is None else "table4"
        if weight.code != "fp4" or weight.scales.dtype != torch.float16:
            block_groups, order = weight.blocks(BLOCK)
            return _Layout(weight, format_, scales, block_groups, order, len(block_groups))
        half_groups, order = weight.blocks(BLOCK // 2)
        if len(half_groups) % 2:
            half_groups = pad(half_groups, (0, 1))
            order = None if order is None else pad(order, (0, BLOCK // 2), value=-1)
        return _Layout(weight, "nvfp4", scales, half_groups, order, len(half_groups) // 2)

    def _section_bounds(self, layout: _Layout) -> tuple[int, int, int, int]:
        """Where a panel's scales and zero points end, and where its codes start and end."""
        count = layout.scales.shape[1] * self.panel
        scales_end = count * layout.scales.dtype.itemsize
        zeros_end = scales_end + (0 if layout.weight.zeros is None else count)
        code_bytes = layout.blocks * layout.weight.bits * self.panel * BLOCK // 8
        return scales_end, zeros_end, aligned(zeros_end), aligned(zeros_end) + code_bytes

    def _quantized(self, weight: QuantizedWeight, take: Take) -> Matrix:
        """Pack a weight so that each panel holds its scales, its zero points and its codes."""
        layout = self._layout(weight)
        weight, format_, scales, block_groups, order, blocks = layout
        (outputs, inputs), panel = weight.shape, self.panel
        block_groups = self._interner.shared(block_groups)
        if order is not None:  # q, k and v mostly share an order, and then x is gathered only once.
            order = self._interner.shared(order)
        scales_end, zeros_end, codes_start, panel_bytes = self._section_bounds(layout)
        memory = take(-(-outputs // panel) * panel_bytes).view(-1, panel_bytes)

        def section(start: int, end: int, dtype: torch.dtype) -> Tensor:
            return torch.unflatten(memory[:, start:end].view(dtype), 1, (-1, panel))

        self._fill_panels(section(0, scales_end, scales.dtype), scales)
        if weight.zeros is not None:
            self._fill_panels(section(scales_end, zeros_end, torch.uint8), weight.zeros)
        steps = section(codes_start, panel_bytes, torch.int32)
        for first in range(0, len(steps), _PANELS_AT_ONCE):
            codes = weight.codes[first * panel : (first + _PANELS_AT_ONCE) * panel]
            self._fill_panels(steps[first:], _steps(codes, order, weight.bits))

        levels = None if weight.levels is None else _levels(tuple(weight.levels.tolist()))
        scale_formats = abi.BYTE_SCALE_FORMATS if weight.code == "fp4" else abi.DENSE_FORMATS
        grouping = abi.Grouping(
            block_groups.data_ptr(),
            None if order is None else order.data_ptr(),
            None if levels is None else addressof(levels),
            blocks,
            scale_formats[weight.scales.dtype],
            0 if weight.zeros is None else scales_end,
            codes_start,
            weight.factor,
            _scale_step(weight.scales) if format_ == "nvfp4" else 0,
        )
        number = abi.QUANTIZED_FORMATS[format_]
        native = abi.Matrix(memory.data_ptr(), addressof(grouping), number, outputs, inputs)
        return Matrix(native, outputs, memory, (grouping, block_groups, order, levels))

    def adapter(
        self, weights: AdapterWeights, embeddings: Sequence[Matrix | None], head: Matrix | None
    ) -> PackedAdapter:
        """Pack an adapter's updates into one allocation, in the order that a step reads them."""
        arena = Arena(allocate(sum(map(self._update_bytes, weights.all_updates))))
        take = arena.take
        keep: list[object] = [arena, *embeddings]

        numbers = sorted({*weights.updates, *weights.expert_updates})
        sites = (abi.Site * len(numbers))()
        for site, number in zip(sites, numbers, strict=True):
            if number in weights.updates:
                site.update = self._update(weights.updates[number], take)
                continue
            stacks = weights.expert_updates[number]
            native = (abi.StackedUpdate * len(stacks))()
            for index, stack in enumerate(stacks):
                experts = self._interner.shared(torch.tensor(stack.experts, dtype=torch.int32))
                native[index] = self._stack(stack, experts, take)
                keep.append(experts)
            site.stacks, site.stack_count = addressof(native), len(stacks)
            keep.append(native)

        slot = abi.Slot()
        for which, (change, whole) in enumerate(zip(weights.embeddings, embeddings, strict=True)):
            ids, rows = change.row_ids.contiguous(), change.rows.contiguous()
            table = whole.native if whole else abi.Matrix()
            slot.embeddings[which] = abi.TableChange(
                table, ids.data_ptr(), abi.floats(rows), len(ids)
            )
            keep += ids, rows
        return PackedAdapter(
            slot=slot,
            site_numbers=np.array(numbers, np.int32),
            site_rows=np.frombuffer(bytes(sites), np.uint8).reshape(-1, sizeof(abi.Site)),
            vocab_size=weights.vocab_size,
            head=head,
            head_rows=replace(weights.head, whole=None),
            keep=tuple(keep),
        )

    def _update(self, update: Update | StackedUpdate, take: Take) -> Structure:
        """Copy an update's tensors into memory from `take`, and return its `abi.Update`.

        For a `StackedUpdate`, the result describes the first expert.
        """
        native = abi.Update(scale=update.scale)
        if update.a is not None and update.b is not None:
            a = _copy(update.a, storage_dtype(update.a, self.dtype), take)
            native.a = _native(a, *update.a.shape[-2:])
            native.b = _native(self._dense(update.b, take), *update.b.shape[-2:])
        if update.whole is not None:
            whole = finest_whole(update.whole, self.dtype)
            native.b = _native(self._dense(whole, take), *whole.shape[-2:])
        if update.gain is not None:
            native.gain = _copy(update.gain, torch.float32, take).data_ptr()
        if update.bias is not None:
            native.bias = _copy(update.bias, torch.float32, take).data_ptr()
        return native

    def _stack(self, stack: StackedUpdate, experts: Tensor, take: Take) -> Structure:
        """Copy a stack's values, and return its `abi.StackedUpdate`."""
        native = abi.StackedUpdate(self._update(stack, take), experts.data_ptr(), len(experts))
        native.a_bytes, native.b_bytes = (
            size // len(half) if half is not None and len(half) > 1 else 0
            for half, size in zip(_halves(stack), self._pair_bytes(stack), strict=True)
        )
        for vectors in (stack.gain, stack.bias):
            if vectors is not None:
                native.outputs = vectors.shape[1]
        return native

    def _pair_bytes(self, update: Update | StackedUpdate) -> tuple[int, int]:
        """The packed sizes of A and of B, whose outputs are padded to whole panels."""
        a, b = _halves(update)
        if b is None:
            return 0, 0
        *stacked, outputs, lora_rank = b.shape
        b_values = math.prod(stacked) * (outputs + -outputs % self.panel) * lora_rank
        a_bytes = 0 if a is None else a.numel() * storage_dtype(a, self.dtype).itemsize
        return a_bytes, b_values * storage_dtype(b, self.dtype).itemsize

    def _update_bytes(self, update: Update | StackedUpdate) -> int:
        vectors = [4 * v.numel() for v in (update.gain, update.bias) if v is not None]
        return sum(map(aligned, [*self._pair_bytes(update), *vectors]))


def _halves(update: Update | StackedUpdate) -> tuple[Tensor | None, Tensor | None]:
    """The A and B of an `abi.Update`, in which a whole matrix is a B without an A."""
    return update.a, update.b if update.whole is None else update.whole


def _native(values: Tensor, outputs: int, inputs: int) -> Structure:
    """The `abi.Matrix` of dense values that are already in their layout."""
    return abi.Matrix(values.data_ptr(), None, abi.DENSE_FORMATS[values.dtype], outputs, inputs)


@cache
def _levels(exact: tuple[float, ...]) -> Structure:
    """The `abi.Levels` of a table, which all weights with that table share."""
    integers, step = integer_levels(torch.tensor(exact), _LEVELS_REACH)
    middle = int(integers.abs().max())
    return abi.Levels(exact, tuple((integers + middle).tolist()), middle, step)


def _scale_step(scales: Tensor) -> float:
    """The least power of two of which NVFP4's scales are fewer than 2 ** 15.

    Scales down to a 2048th of the largest are exact multiples. None has bits below 2 ** -9.
    """
    return 2.0 ** max(math.frexp(scales.max())[1] - 15, -9)


def _steps(codes: Tensor, order: Tensor | None, bits: int) -> Tensor:
    """Pack each row's quantized codes into 32-bit words, like `Codes` in native/panels.h."""
    codes = pad(codes, (0, -codes.shape[1] % BLOCK)) if order is None else codes[:, order]
    blocks = codes.contiguous().view(len(codes), -1, BLOCK)
    if bits == 4:
        blocks = blocks[..., : BLOCK // 2] | blocks[..., BLOCK // 2 :] << 4
    return blocks.view(torch.int32).flatten(1)


def _copy(values: Tensor, dtype: torch.dtype, take: Take) -> Tensor:
    return take(values.numel() * dtype.itemsize).view(dtype).view(values.shape).copy_(values)
