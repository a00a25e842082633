"""Weights as the kernels receive them, before a back end lays them out in its own way."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

DType = Literal["auto", "float32", "bfloat16", "float16"]


def storage_dtype(weight: Tensor, dtype: DType) -> torch.dtype:
    """16-bit weights stay as they are. Wider ones are narrowed, unless the run is exact."""
    if weight.dtype in (torch.float16, torch.bfloat16):
        return weight.dtype
    chosen: torch.dtype = getattr(torch, "bfloat16" if dtype == "auto" else dtype)
    return chosen


Code = Literal["int4", "int8", "fp8", "table4"]
Index = Tensor | slice
EVERY = slice(None)


@dataclass(frozen=True)
class QuantizedWeight:
    """W[o, i] = level(codes[o, i]) * scales[o, groups[i]]. Every quantizer's format fits this.

    The level of an integer code is the code less its group's zero point, which is the middle code
    unless `zeros` is given. fp8 is e4m3, with scales below 256. table4 looks up `levels`.

    codes: uint8 [out, in]. scales: [out, groups], in the checkpoint's type. groups: int64 [in].
    zeros: uint8 [out, groups]. levels: float32 [16].
    """

    code: Code
    codes: Tensor
    scales: Tensor
    groups: Tensor
    zeros: Tensor | None = None
    levels: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def bits(self) -> int:
        return 4 if self.code in ("int4", "table4") else 8

    def __getitem__(self, index: tuple[Index, Index]) -> "QuantizedWeight":
        """Some outputs and inputs. A group that the cut splits keeps its scale on both sides."""
        rows, columns = index
        kept, groups = self.groups[columns].unique(return_inverse=True)
        kept = EVERY if len(kept) == self.scales.shape[1] else kept
        zeros = None if self.zeros is None else self.zeros[rows][:, kept]
        codes, scales = self.codes[rows][:, columns], self.scales[rows][:, kept]
        return QuantizedWeight(self.code, codes, scales, groups, zeros, self.levels)

    def blocks(self, size: int) -> tuple[Tensor, Tensor | None]:
        """Sort the inputs by group, and pad each group to whole blocks.

        Returns each block's group, and the input at each place or -1, unless none has moved.
        """
        sizes = self.groups.bincount(minlength=self.scales.shape[1])
        blocks = (sizes + size - 1) // size
        padding = blocks * size - sizes
        by_group = self.groups.argsort(stable=True)
        places = torch.arange(len(by_group)) + (padding.cumsum(0) - padding)[self.groups[by_group]]
        block_groups = torch.repeat_interleave(blocks).int()
        if torch.equal(places, by_group):
            return block_groups, None
        order = torch.full((len(block_groups) * size,), -1, dtype=torch.int32)
        order[places] = by_group.int()
        return block_groups, order

    def decode(self, rows: Index = EVERY) -> Tensor:
        codes = self.codes[rows]
        if self.levels is not None:
            levels = self.levels[codes.int()]
        elif self.code == "fp8":
            levels = codes.view(torch.float8_e4m3fn).float()
        elif self.zeros is not None:
            levels = codes.float().sub_(self.zeros[rows][:, self.groups])
        else:
            levels = codes.float().sub_(2 ** (self.bits - 1))
        return levels.mul_(self.scales[rows][:, self.groups])


Weight = Tensor | QuantizedWeight


def floats(weight: Weight, rows: Index = EVERY) -> Tensor:
    """Some rows' values, in float32."""
    return weight.decode(rows) if isinstance(weight, QuantizedWeight) else weight[rows].float()


@dataclass(frozen=True)
class Update:
    """What an adapter does at one site. Every field is optional.

    At a linear layer: y = gain * (x @ W.T + scale * (x @ a.T) @ b.T) + bias, and then the base's
    own bias. The embedding is the linear layer of a one-hot token. At a norm, gain is the weight.

    a: [lora_rank, in]. b: [out, lora_rank]. gain, bias: float32 [out].
    """

    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    gain: Tensor | None = None
    bias: Tensor | None = None


@dataclass(frozen=True)
class Table:
    """A whole embedding or head, [vocabulary, hidden]. Equal tables have equal digests."""

    digest: str
    values: Tensor


@dataclass(frozen=True)
class TableChange:
    """How an adapter's embedding or head differs from the base's.

    `rows` are final: the site's update is already in them. `row_ids` is sorted.

    row_ids: int32 [n]. rows: float32 [n, hidden]. row_bias: float32 [n], for the head.
    """

    whole: Table | None = None
    row_ids: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int32))
    rows: Tensor = field(default_factory=lambda: torch.empty(0, 0))
    row_bias: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def row_bytes(self) -> int:
        return self.row_ids.nbytes + self.rows.nbytes + self.row_bias.nbytes

    def overwrite(self, x: Tensor, logits: Tensor) -> None:
        """Put the logits of the head's own rows in their columns."""
        if len(self.row_ids):
            logits[:, self.row_ids] = torch.addmm(self.row_bias, x.float(), self.rows.T)


@dataclass(frozen=True)
class AdapterWeights:
    updates: Mapping[int, Update]
    """By site: the number that the model gives to each of its weights."""
    vocab_size: int
    embedding: TableChange = field(default_factory=TableChange)
    head: TableChange = field(default_factory=TableChange)

    @property
    def tables(self) -> tuple[Table, ...]:
        changes = (self.embedding, self.head)
        return tuple({c.whole.digest: c.whole for c in changes if c.whole}.values())

    def footprint(self, dtype: DType) -> "Footprint":
        def size(weight: Tensor | None) -> int:
            return 0 if weight is None else weight.numel() * storage_dtype(weight, dtype).itemsize

        updates = self.updates.values()
        pairs = sum(size(u.a) + size(u.b) for u in updates)
        vectors = sum(v.nbytes for u in updates for v in (u.gain, u.bias) if v is not None)
        own = pairs + vectors + self.embedding.row_bytes + self.head.row_bytes
        return Footprint(own, {table.digest: size(table.values) for table in self.tables})


@dataclass(frozen=True)
class Footprint:
    """The memory of a loaded adapter. Tables are apart, because adapters share equal ones."""

    own_bytes: int
    table_bytes: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def total(footprints: "Collection[Footprint]") -> int:
        tables = {digest: size for each in footprints for digest, size in each.table_bytes.items()}
        return sum(each.own_bytes for each in footprints) + sum(tables.values())
