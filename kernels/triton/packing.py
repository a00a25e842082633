"""Lays weights out for the kernels, on the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..weights import AdapterWeights, QuantizedWeight, Weight
from . import abi
from .abi import padded
from .tiling import Tiling

_ALIGNMENT = 16
_MOST_PADDING = 1.06

Staging = Callable[[int], Tensor]


class Format(NamedTuple):
    """What a kernel is compiled for."""

    code: str
    """`dense`, or a QuantizedWeight's."""
    block: int
    codes: torch.dtype
    scales: torch.dtype = torch.float32
    has_zeros: bool = False

    def constants(self) -> dict[str, object]:
        return {
            "CODE": self.code,
            "BLOCK": self.block,
            "HALVES": 2 if self.code.endswith("4") else 1,
            "CODE_TYPE": abi.element(self.codes),
            "SCALE_TYPE": abi.element(self.scales),
            "HAS_ZEROS": self.has_zeros,
        }


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight in blocks of inputs. A block lies in one group, so it has one scale for an output.

    codes: [blocks, height, block], or half as wide for 4 bits: then a byte's low half belongs to
    the block's first half. scales, zeros: [blocks, height].
    order: int32 [blocks * block], the input at each place or -1, unless they are in their own.
    """

    format: Format
    outputs: int
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    levels: Tensor | None = None
    order: Tensor | None = None

    @property
    def height(self) -> int:
        return self.codes.shape[1]


class Packer:
    def __init__(self, compute: torch.dtype, place: torch.device, tiling: Tiling) -> None:
        self._compute, self._place, self._tiling = compute, place, tiling
        self._last: dict[str, tuple[Tensor, Tensor]] = {}

    def matrix(self, weight: Weight) -> Matrix:
        """One of the base's weights, on the device."""
        if isinstance(weight, QuantizedWeight):
            return self._quantized(weight)
        exact = self._compute == torch.float32 and weight.dtype.itemsize == 2
        host = self.table(weight, dtype=weight.dtype if exact else self._compute)
        return replace(host, codes=host.codes.to(self._place))

    def table(
        self, weight: Tensor, staging: Staging | None = None, dtype: torch.dtype | None = None
    ) -> Matrix:
        """A dense weight, on the host."""
        dtype, block = dtype or self._compute, self._tiling.dense_block
        codes = self._in_blocks(pad(weight.to(dtype), (0, -weight.shape[1] % block)), block)
        memory = staging(codes.nbytes).view(dtype).view(codes.shape) if staging else None
        codes = codes.contiguous() if memory is None else memory.copy_(codes)
        return Matrix(Format("dense", block, dtype), len(weight), codes)

    def _quantized(self, weight: QuantizedWeight) -> Matrix:
        block = self._block(weight)
        block_groups, order = weight.blocks(block)
        codes = weight.codes
        codes = pad(codes, (0, -codes.shape[1] % block)) if order is None else codes[:, order]
        codes = self._in_blocks(codes, block)
        if weight.bits == 4:
            codes = codes[..., : block // 2] | codes[..., block // 2 :] << 4

        def by_block(values: Tensor) -> Tensor:
            blocks = self._in_blocks(values[:, block_groups], 1)
            return blocks.flatten(1).contiguous().to(self._place)

        return Matrix(
            Format(weight.code, block, torch.uint8, weight.scales.dtype, weight.zeros is not None),
            weight.shape[0],
            codes.contiguous().to(self._place),
            by_block(weight.scales),
            None if weight.zeros is None else by_block(weight.zeros),
            self._once("levels", weight.levels),
            self._once("order", order),
        )

    def _block(self, weight: QuantizedWeight) -> int:
        """The longest block to which the groups are padded at little cost."""
        sizes = weight.groups.bincount()
        for block in self._tiling.packed_blocks:
            if (sizes + -sizes % block).sum() <= _MOST_PADDING * weight.shape[1]:
                return block
        return self._tiling.packed_blocks[-1]

    def _once(self, kind: str, values: Tensor | None) -> Tensor | None:
        """Parts that share these share a launch, and q, k and v mostly can."""
        if values is None:
            return None
        if kind not in self._last or not torch.equal(self._last[kind][0], values):
            self._last[kind] = values, values.to(self._place)
        return self._last[kind][1]

    def _in_blocks(self, rows: Tensor, block: int) -> Tensor:
        tall = pad(rows, (0, 0, 0, -len(rows) % self._tiling.panel))
        return torch.unflatten(tall, 1, (-1, block)).transpose(0, 1)


class Span(NamedTuple):
    """Where a tensor lies in an adapter's allocation."""

    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.start + int(np.prod(self.shape)) * self.dtype.itemsize

    def of(self, memory: Tensor) -> Tensor:
        return memory[self.start : self.end].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class PackedAdapter:
    """It holds offsets and no addresses, so one copy puts it anywhere on the device."""

    memory: Tensor
    vocab_size: int
    lora_rank: int
    embedding: Matrix | None
    embedding_rows: tuple[Span, Span]
    head: Matrix | None
    head_rows: tuple[Span, Span, Span]


def pack_adapter(
    weights: AdapterWeights,
    tables: tuple[Matrix | None, Matrix | None],
    sites: int,
    compute: torch.dtype,
    staging: Staging,
) -> PackedAdapter:
    """Every update at its real rank, behind the rows that abi.py describes."""
    directory = np.zeros((sites, abi.FIELDS.value), np.int64)
    contents = [(Span(0, directory.shape, torch.int64), torch.from_numpy(directory))]

    def add(values: Tensor, dtype: torch.dtype = torch.float32, unit: int = 1) -> Span:
        shape = (*values.shape[:-1], padded(values.shape[-1], unit))
        contents.append((Span(padded(contents[-1][0].end, _ALIGNMENT), shape, dtype), values))
        return contents[-1][0]

    for site, update in sorted(weights.updates.items()):
        row = directory[site]
        if update.a is not None and update.b is not None:
            a, b = (add(each, compute, abi.ROW_UNIT.value) for each in (update.a, update.b.T))
            row[abi.A.value], row[abi.B.value] = a.start, b.start
            row[abi.LORA_RANK.value], row[abi.A_WIDTH.value] = a.shape
            row[abi.SCALE.value] = np.float32(update.scale).view(np.int32)
        for field, vector in ((abi.GAIN, update.gain), (abi.BIAS, update.bias)):
            row[field.value] = 0 if vector is None else add(vector).start
    embedding, head = weights.embedding, weights.head
    embedding_rows = add(embedding.row_ids, torch.int32), add(embedding.rows)
    head_rows = add(head.row_ids, torch.int64), add(head.rows), add(head.row_bias)

    memory = staging(contents[-1][0].end).zero_()
    for span, values in contents:
        span.of(memory)[..., : values.shape[-1]] = values
    lora_rank = int(directory[:, abi.LORA_RANK.value].max())
    return PackedAdapter(
        memory, weights.vocab_size, lora_rank, tables[0], embedding_rows, tables[1], head_rows
    )
