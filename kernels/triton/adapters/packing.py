"""Packs adapters, on the host, into the layout that the Triton kernels read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...weights import AdapterWeights, StackedUpdate, Update
from .. import abi
from ..abi import padded
from ..linear.packing import Matrix

_ALIGNMENT = 16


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

    def whole(self) -> Tensor:
        """Build the bytes of the whole directory, empty rows included.

        Only an adapter that is installed in a slot needs the whole directory.
        """
        memory = torch.zeros(self.nbytes, dtype=torch.uint8)
        memory.numpy().view(np.int64).reshape(self.length, -1)[self.numbers] = self.rows
        return memory


class PackedTable(NamedTuple):
    """A whole embedding or head, with the digest by which adapters share it."""

    digest: str
    matrix: Matrix


@dataclass(frozen=True)
class PackedAdapter:
    """An adapter packed for the Triton kernels, in host memory.

    It holds offsets and no addresses, so it can be copied anywhere. On the device, `values` follows
    the whole directory in one block.
    """

    directory: Directory
    values: Tensor
    vocab_size: int
    lora_rank: int
    """The highest LoRA rank among the adapter's updates."""
    sites: int
    """The sites at which the adapter has an update, as a bit for each site's number."""
    whole_sites: int
    """The sites at which the adapter has a whole matrix, for any expert."""
    embeddings: Sequence[PackedTable | None]
    embedding_rows: Sequence[tuple[Span, Span]]
    """The ids and the values of the rows that the adapter replaces, in each embedding."""
    head: PackedTable | None
    head_rows: tuple[Span, Span, Span]

    @property
    def nbytes(self) -> int:
        """The size of the adapter's block on the device, which does not hold its whole tables."""
        return self.directory.nbytes + len(self.values)

    @cached_property
    def tables(self) -> dict[str, Matrix]:
        """The adapter's whole tables, by digest."""
        return dict(table for table in (*self.embeddings, self.head) if table)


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
        if update.whole is not None:
            spans[abi.WHOLE.value] = self.add(update.whole, self._compute, abi.ROW_UNIT.value)
            rows[:, abi.A_WIDTH.value] = spans[abi.WHOLE.value].shape[-1]
        if update.gain is not None:
            spans[abi.GAIN.value] = self.add(update.gain)
        if update.bias is not None:
            spans[abi.BIAS.value] = self.add(update.bias)
        for field, span in spans.items():
            stride = span.nbytes // count if span.shape[0] == count else 0  # Experts may share one.
            rows[:, field] = self._offset + span.start + np.arange(count) * stride
        return rows

    @property
    def nbytes(self) -> int:
        return self._end

    def copy(self) -> Tensor:
        memory = torch.zeros(self._end, dtype=torch.uint8)
        for span, values in self._contents:
            span.of(memory)[..., : values.shape[-1]] = values
        return memory


class _Layout(NamedTuple):
    """Where each part of an adapter will lie, before anything is copied."""

    directory: NDArray[np.int64]
    values: _Values
    embedding_rows: Sequence[tuple[Span, Span]]
    head_rows: tuple[Span, Span, Span]


def _lay_out(weights: AdapterWeights, sites: int, compute: torch.dtype) -> _Layout:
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

    embedding_rows = [
        (values.add(embedding.row_ids, torch.int32), values.add(embedding.rows))
        for embedding in weights.embeddings
    ]
    head = weights.head
    head_rows = (
        values.add(head.row_ids, torch.int64),
        values.add(head.rows),
        values.add(head.row_bias),
    )
    return _Layout(directory, values, embedding_rows, head_rows)


def packed_bytes(weights: AdapterWeights, sites: int, compute: torch.dtype) -> int:
    """The `nbytes` that an adapter will have once it is packed. A shard of it has no more."""
    layout = _lay_out(weights, sites, compute)
    return layout.directory.nbytes + layout.values.nbytes


def pack_adapter(
    weights: AdapterWeights,
    tables: Sequence[PackedTable | None],
    sites: int,
    compute: torch.dtype,
) -> PackedAdapter:
    """Pack an adapter on the host, with each update at its own LoRA rank.

    `tables` holds the adapter's whole embeddings and then its head, already packed.
    """
    directory, values, embedding_rows, head_rows = _lay_out(weights, sites, compute)
    used = np.flatnonzero(directory.any(1)).astype(np.int32)
    return PackedAdapter(
        directory=Directory(len(directory), used, directory[used]),
        values=values.copy(),
        vocab_size=weights.vocab_size,
        lora_rank=int(directory[:, abi.LORA_RANK.value].max()),
        sites=sum(1 << site for site in used[used < sites].tolist()),
        whole_sites=sum(1 << site for site in weights.whole_sites),
        embeddings=tables[:-1],
        embedding_rows=embedding_rows,
        head=tables[-1],
        head_rows=head_rows,
    )
