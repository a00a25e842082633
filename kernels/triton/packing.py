"""Packs weights and adapters, on the host, into the layout that the Triton kernels read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ..weights import AdapterWeights, Interner, QuantizedWeight, StackedUpdate, Update, Weight
from . import abi
from .abi import padded
from .tiling import Tiling

_ALIGNMENT = 16
# The factor by which padding may enlarge a quantized weight, to allow longer blocks.
_MOST_PADDING = 1.06

Staging = Callable[[int], Tensor]
"""`Device.staging`, which allocates host bytes that the device can copy from."""


class Format(NamedTuple):
    """The properties of a matrix's storage that a kernel needs at compile time."""

    code: str
    """The kind of the matrix's codes: `dense`, or a `QuantizedWeight.code`."""
    block: int
    codes: torch.dtype
    scales: torch.dtype = torch.float32
    has_zeros: bool = False

    def constants(self) -> dict[str, object]:
        """The format as the constant arguments of `multiply`."""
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
    """A packed weight, whose inputs are cut into blocks.

    A block lies within one quantization group, so it has one scale for each output.

    codes: [blocks, height, block], or half as wide for 4 bits: then a byte's low half belongs to
    the block's first half. scales, zeros: [blocks, height].
    order: int32 [blocks * block], the input at each place or -1; None if no input has moved.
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
        """The number of outputs, padded to a multiple of `Tiling.panel`."""
        return self.codes.shape[1]


class Packer:
    """Packs matrices for a device whose activations have the type `compute`."""

    def __init__(self, compute: torch.dtype, place: torch.device, tiling: Tiling) -> None:
        self._compute, self._place, self._tiling = compute, place, tiling
        self._interner = Interner(place)

    def matrix(self, weight: Weight) -> Matrix:
        """Pack one of the base's weights, and put it on the device."""
        if isinstance(weight, QuantizedWeight):
            return self._quantized(weight)
        # A float32 run widens 16-bit weights in the kernel, so they take no more memory.
        exact = self._compute == torch.float32 and weight.dtype.itemsize == 2
        host = self.table(weight, dtype=weight.dtype if exact else self._compute)
        return replace(host, codes=host.codes.to(self._place))

    def table(
        self, weight: Tensor, staging: Staging | None = None, dtype: torch.dtype | None = None
    ) -> Matrix:
        """Pack a dense weight on the host, in `staging` memory if that is given."""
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
            self._shared(weight.levels),
            self._shared(order),
        )

    def _block(self, weight: QuantizedWeight) -> int:
        """The largest block size to which the weight's groups can be padded at little cost."""
        sizes = weight.groups.bincount()
        for block in self._tiling.packed_blocks:
            if (sizes + -sizes % block).sum() <= _MOST_PADDING * weight.shape[1]:
                return block
        return self._tiling.packed_blocks[-1]

    def _shared(self, values: Tensor | None) -> Tensor | None:
        """Return the device's shared copy of an act-order or a table of levels.

        Parts of a projection can be multiplied in one launch only if they share these tensors.
        """
        return None if values is None else self._interner.shared(values)

    def _in_blocks(self, rows: Tensor, block: int) -> Tensor:
        """Rearrange [out, n] as [n / block, height, block]."""
        tall = pad(rows, (0, 0, 0, -len(rows) % self._tiling.panel))
        return torch.unflatten(tall, 1, (-1, block)).transpose(0, 1)


class Span(NamedTuple):
    """The byte offset, shape and type of one tensor within `PackedAdapter.values`."""

    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.start + self.nbytes

    def of(self, values: Tensor) -> Tensor:
        return values[self.start : self.end].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Directory:
    """An adapter's directory of updates (see abi.py), stored as only its non-empty rows."""

    length: int
    """The number of rows in the whole directory."""
    numbers: NDArray[np.int32]
    rows: NDArray[np.int64]

    @property
    def nbytes(self) -> int:
        """The size of the whole directory."""
        return _directory_bytes(self.length)

    def whole(self, staging: Staging) -> Tensor:
        """Build the whole directory, empty rows included, in `staging` memory.

        Only an adapter that is installed in a slot needs the whole directory.
        """
        memory = staging(self.nbytes).zero_()
        memory.numpy().view(np.int64).reshape(self.length, -1)[self.numbers] = self.rows
        return memory


@dataclass(frozen=True)
class PackedAdapter:
    """An adapter packed for the Triton kernels, in host memory.

    It holds offsets and no addresses, so it can be copied anywhere. On the device, `values` follows
    the whole directory in one allocation.
    """

    directory: Directory
    values: Tensor
    vocab_size: int
    lora_rank: int
    """The highest LoRA rank among the adapter's updates."""
    embedding: Matrix | None
    embedding_rows: tuple[Span, Span]
    head: Matrix | None
    head_rows: tuple[Span, Span, Span]


def _directory_bytes(rows: int) -> int:
    return rows * int(abi.FIELDS.value) * 8


class _Values:
    """Plans where an adapter's tensors lie, and then copies them there."""

    def __init__(self, compute: torch.dtype, offset: int) -> None:
        """Start an empty plan for values that will lie `offset` bytes into the allocation."""
        self._compute, self._offset = compute, offset
        self._contents: list[tuple[Span, Tensor]] = []
        self._end = 0

    def add(self, values: Tensor, dtype: torch.dtype = torch.float32, unit: int = 1) -> Span:
        """Reserve a tensor's place, with each row padded to a multiple of `unit`."""
        shape = (*values.shape[:-1], padded(values.shape[-1], unit))
        span = Span(padded(self._end, _ALIGNMENT), shape, dtype)
        self._contents.append((span, values))
        self._end = span.end
        return span

    def add_update(self, update: Update | StackedUpdate, count: int = 1) -> NDArray[np.int64]:
        """Reserve space for an update's tensors, and return its rows of the directory.

        A plain update has one row. A stack has `count` rows, one for each expert.
        """
        rows = np.zeros((count, abi.FIELDS.value), np.int64)
        spans = {}
        if update.a is not None and update.b is not None:
            spans[abi.A.value] = self.add(update.a, self._compute, abi.ROW_UNIT.value)
            spans[abi.B.value] = self.add(update.b.mT, self._compute, abi.ROW_UNIT.value)
            rows[:, [abi.LORA_RANK.value, abi.A_WIDTH.value]] = spans[abi.A.value].shape[-2:]
            rows[:, abi.SCALE.value] = np.float32(update.scale).view(np.int32)
        if update.gain is not None:
            spans[abi.GAIN.value] = self.add(update.gain)
        if update.bias is not None:
            spans[abi.BIAS.value] = self.add(update.bias)
        for field, span in spans.items():
            rows[:, field] = self._offset + span.start + np.arange(count) * (span.nbytes // count)
        return rows

    def copy(self, staging: Staging) -> Tensor:
        memory = staging(self._end).zero_()
        for span, values in self._contents:
            span.of(memory)[..., : values.shape[-1]] = values
        return memory


def pack_adapter(
    weights: AdapterWeights,
    tables: tuple[Matrix | None, Matrix | None],
    sites: int,
    compute: torch.dtype,
    staging: Staging,
) -> PackedAdapter:
    """Pack an adapter on the host, with each update at its own LoRA rank.

    `tables` holds the adapter's whole embedding and head, already packed.
    """
    expert_rows = {
        site: max((stack.experts[-1] + 1 for stack in stacks), default=0)
        for site, stacks in weights.expert_updates.items()
    }
    directory = np.zeros((sites + sum(expert_rows.values()), abi.FIELDS.value), np.int64)
    values = _Values(compute, _directory_bytes(len(directory)))
    for site, update in sorted(weights.updates.items()):
        directory[site] = values.add_update(update)[0]
    first_row = sites
    for site, count in sorted(expert_rows.items()):
        directory[site, [abi.FIRST_EXPERT_ROW.value, abi.EXPERT_ROWS.value]] = first_row, count
        for stack in weights.expert_updates[site]:
            numbers = first_row + np.array(stack.experts)
            directory[numbers] = values.add_update(stack, len(numbers))
        first_row += count

    embedding, head = weights.embedding, weights.head
    embedding_rows = values.add(embedding.row_ids, torch.int32), values.add(embedding.rows)
    head_rows = (
        values.add(head.row_ids, torch.int64),
        values.add(head.rows),
        values.add(head.row_bias),
    )
    used = np.flatnonzero(directory.any(1)).astype(np.int32)
    return PackedAdapter(
        directory=Directory(len(directory), used, directory[used]),
        values=values.copy(staging),
        vocab_size=weights.vocab_size,
        lora_rank=int(directory[:, abi.LORA_RANK.value].max()),
        embedding=tables[0],
        embedding_rows=embedding_rows,
        head=tables[1],
        head_rows=head_rows,
    )
