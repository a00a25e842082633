"""Lays weights out as native/panels.h describes."""

from collections.abc import Callable
from ctypes import Array, Structure, addressof
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..weights import AdapterWeights, DType, QuantizedWeight, TableChange, Weight, storage_dtype
from . import abi
from .memory import Arena, aligned

BLOCK = 32
_PANELS_AT_ONCE = 64  # Bounds the temporary copies of a large weight.

Take = Callable[[int], Tensor]
"""Returns that many zero bytes."""


@dataclass(frozen=True)
class Matrix:
    native: Structure
    outputs: int
    memory: Tensor
    keep: tuple[object, ...] = ()
    """What else `native` points to."""


@dataclass(frozen=True)
class PackedAdapter:
    slot: Structure
    vocab_size: int
    head: Matrix | None
    head_rows: TableChange
    keep: tuple[object, ...]
    """What `slot` points to."""


class Packer:
    def __init__(self, panel: int, dtype: DType) -> None:
        self.panel, self.dtype = panel, dtype
        self._last_order = torch.empty(0, dtype=torch.int32)

    def matrix(self, weight: Weight, take: Take) -> Matrix:
        if isinstance(weight, QuantizedWeight):
            return self._quantized(weight, take)
        dtype, (outputs, inputs) = storage_dtype(weight, self.dtype), weight.shape
        memory = take((outputs + -outputs % self.panel) * inputs * dtype.itemsize)
        panels = memory.view(dtype).view(-1, inputs, self.panel)
        self._fill_panels(panels, weight, interleave=dtype == torch.bfloat16)
        native = abi.Matrix(memory.data_ptr(), None, abi.DENSE_FORMATS[dtype], outputs, inputs)
        return Matrix(native, outputs, memory)

    def _fill_panels(self, panels: Tensor, rows: Tensor, interleave: bool = False) -> None:
        """Copy [out, n] into [panels, n, panel]. It may interleave each panel's halves."""
        full, rest = divmod(len(rows), self.panel)
        if rest:
            last = pad(rows[-rest:], (0, 0, 0, self.panel - rest))
            self._fill_panels(panels[full : full + 1], last, interleave)
        whole = rows[: full * self.panel].reshape(full, self.panel, rows.shape[1]).transpose(1, 2)
        ways = 2 if interleave else 1
        for way, outputs in enumerate(whole.chunk(ways, 2)):
            panels[:full, :, way::ways].copy_(outputs)

    def _quantized(self, weight: QuantizedWeight, take: Take) -> Matrix:
        (outputs, inputs), scales, panel = weight.shape, weight.scales, self.panel
        block_groups, order = weight.blocks(BLOCK)
        if order is not None:  # q, k and v mostly have one, and then x is gathered only once.
            same = torch.equal(order, self._last_order)
            order = self._last_order = self._last_order if same else order
        scales_end = scales.shape[1] * panel * scales.dtype.itemsize
        zeros_end = scales_end + (0 if weight.zeros is None else scales.shape[1] * panel)
        codes_start = aligned(zeros_end)
        panel_bytes = codes_start + len(block_groups) * weight.bits * panel * 4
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

        grouping = abi.Grouping(
            block_groups.data_ptr(),
            None if order is None else order.data_ptr(),
            abi.floats(weight.levels),
            len(block_groups),
            abi.DENSE_FORMATS[scales.dtype],
            0 if weight.zeros is None else scales_end,
            codes_start,
        )
        format_ = abi.QUANTIZED_FORMATS[weight.code]
        native = abi.Matrix(memory.data_ptr(), addressof(grouping), format_, outputs, inputs)
        return Matrix(native, outputs, memory, (grouping, block_groups, order, weight.levels))

    def adapter(
        self, weights: AdapterWeights, sites: int, embedding: Matrix | None, head: Matrix | None
    ) -> PackedAdapter:
        """Put every update in one allocation, in the order in which a step reads them."""
        arena = Arena(self._update_bytes(weights))
        pieces: list[Tensor] = []

        def take(size: int) -> Tensor:
            pieces[:] = [arena.take(size)]  # Any piece keeps the whole allocation alive.
            return pieces[0]

        def vector(values: Tensor | None) -> int | None:
            return None if values is None else _copy(values, torch.float32, take).data_ptr()

        updates: Array[Structure] = (abi.Update * sites)()
        for site, update in sorted(weights.updates.items()):
            a = b = abi.Matrix()
            if update.a is not None and update.b is not None:
                dtype = storage_dtype(update.a, self.dtype)
                address = _copy(update.a, dtype, take).data_ptr()
                a = abi.Matrix(address, None, abi.DENSE_FORMATS[dtype], *update.a.shape)
                b = self.matrix(update.b, take).native
            updates[site] = abi.Update(a, b, vector(update.gain), vector(update.bias), update.scale)

        ids, rows = weights.embedding.row_ids.contiguous(), weights.embedding.rows.contiguous()
        table = embedding.native if embedding else abi.Matrix()
        slot = abi.Slot(addressof(updates), table, ids.data_ptr(), abi.floats(rows), len(ids))
        keep = (updates, pieces, embedding, ids, rows)
        return PackedAdapter(
            slot, weights.vocab_size, head, replace(weights.head, whole=None), keep
        )

    def _update_bytes(self, weights: AdapterWeights) -> int:
        total = 0
        for update in weights.updates.values():
            if update.a is not None and update.b is not None:
                outputs, lora_rank = update.b.shape
                padded = (outputs + -outputs % self.panel) * lora_rank
                total += aligned(update.a.numel() * storage_dtype(update.a, self.dtype).itemsize)
                total += aligned(padded * storage_dtype(update.b, self.dtype).itemsize)
            total += sum(aligned(4 * len(v)) for v in (update.gain, update.bias) if v is not None)
        return total


def _steps(codes: Tensor, order: Tensor | None, bits: int) -> Tensor:
    """Each row's codes as the 32-bit words of its blocks."""
    codes = pad(codes, (0, -codes.shape[1] % BLOCK)) if order is None else codes[:, order]
    blocks = codes.contiguous().view(len(codes), -1, BLOCK)
    if bits == 4:
        blocks = blocks[..., : BLOCK // 2] | blocks[..., BLOCK // 2 :] << 4
    return blocks.view(torch.int32).flatten(1)


def _copy(values: Tensor, dtype: torch.dtype, take: Take) -> Tensor:
    return take(values.numel() * dtype.itemsize).view(dtype).view(values.shape).copy_(values)
