"""Lays weights out as native/tiles.h describes."""

from collections.abc import Callable
from ctypes import Array, Structure, addressof
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..weights import GROUP, AdapterWeights, DType, IntWeight, TableChange, Weight, storage_dtype
from . import abi
from .memory import Arena, aligned

Take = Callable[[int], Tensor]


@dataclass(frozen=True)
class Matrix:
    native: Structure
    memory: Tensor
    outputs: int


@dataclass(frozen=True)
class PackedAdapter:
    slot: Structure
    vocab_size: int
    head: Matrix | None
    head_rows: TableChange
    keep: tuple[object, ...]
    """What `slot` points to."""


@dataclass(frozen=True)
class Packer:
    panel: int
    dtype: DType

    def matrix(self, weight: Weight, take: Take) -> Matrix:
        outputs, inputs = weight.shape
        if isinstance(weight, IntWeight):
            memory, format_ = self._integers(weight, take), abi.INT_FORMATS[weight.bits]
        else:
            dtype = storage_dtype(weight, self.dtype)
            memory = _copy(self._panels(weight).transpose(1, 2), dtype, take)
            format_ = abi.DENSE_FORMATS[dtype]
        return Matrix(abi.Matrix(memory.data_ptr(), format_, outputs, inputs), memory, outputs)

    def _panels(self, rows: Tensor) -> Tensor:
        """[out, n] as [panels, panel, n]."""
        if missing := -len(rows) % self.panel:
            rows = pad(rows, (0, 0, 0, missing))
        return torch.unflatten(rows, 0, (-1, self.panel))

    def _integers(self, weight: IntWeight, take: Take) -> Tensor:
        codes = self._panels(weight.codes).unflatten(2, (-1, GROUP))
        if weight.bits == 4:
            codes = codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
        steps = codes.view(torch.int32).permute(0, 2, 3, 1)  # [panels, groups, step, panel]
        panels, groups = steps.shape[:2]
        code_bytes = weight.bits * self.panel * 4
        memory = take(panels * groups * (code_bytes + self.panel * 2)).view(panels, groups, -1)
        memory[..., :code_bytes].view(torch.int32).unflatten(2, (-1, self.panel)).copy_(steps)
        scales = self._panels(weight.scales).transpose(1, 2)
        memory[..., code_bytes:].view(torch.float16).copy_(scales)
        return memory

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
                a = abi.Matrix(address, abi.DENSE_FORMATS[dtype], *update.a.shape)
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


def _copy(values: Tensor, dtype: torch.dtype, take: Take) -> Tensor:
    return take(values.numel() * dtype.itemsize).view(dtype).view(values.shape).copy_(values)
