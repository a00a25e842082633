"""Weights as the kernels receive them, before a back end lays them out in its own way."""

import hashlib
import math
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

DType = Literal["auto", "float32", "bfloat16", "float16"]
"""The precision that a user asks for. `auto` is the back end's fast type, and float32 is exact."""


def storage_dtype(weight: Tensor, dtype: DType) -> torch.dtype:
    """The type in which the CPU and reference back ends store a dense weight.

    A 16-bit weight keeps its own type. Any other takes `dtype`, where `auto` means bfloat16.
    """
    if weight.dtype in (torch.float16, torch.bfloat16):
        return weight.dtype
    chosen: torch.dtype = getattr(torch, "bfloat16" if dtype == "auto" else dtype)
    return chosen


def finest_whole(whole: Tensor, dtype: DType) -> Tensor:
    """An adapter's whole matrix as the CPU and reference back ends should store it.

    Training may move a float32 weight by less than bfloat16's step. So `auto` takes float16, which
    has three more bits, if the matrix lies well within its range.
    """
    if dtype != "auto" or whole.element_size() == 2:
        return whole
    peak = max(abs(bound.item()) for bound in whole.aminmax())
    return whole.half() if 2**-8 < peak < 2**15 else whole


Code = Literal["int4", "int8", "fp8", "fp4", "table4"]
"""The number format of a quantized weight's stored values, which are called its *codes*."""
E2M1 = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
"""The levels of FP4's codes."""
Index = Tensor | slice
EVERY = slice(None)
"""The index that keeps all rows, or all columns."""


@dataclass(frozen=True)
class QuantizedWeight:
    """A quantized weight, in the one form that every checkpoint format is read into.

    W[o, i] = level(codes[o, i]) * (scales[o, groups[i]] * factor).

    The level of an integer code is the code less its group's zero point, which is the middle code
    unless `zeros` is given. fp8 is e4m3, with scales below 256. fp4 and table4 look up `levels`.
    Those of fp4 are `E2M1`, and its scales have 16 bits of which only `scale_bytes` may be set.

    codes: uint8 [out, in]. scales: [out, groups], in the checkpoint's type. groups: int64 [in].
    zeros: uint8 [out, groups]. levels: float32 [16].
    """

    code: Code
    codes: Tensor
    scales: Tensor
    groups: Tensor
    zeros: Tensor | None = None
    levels: Tensor | None = None
    factor: float = 1.0

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def bits(self) -> int:
        return 4 if self.code.endswith("4") else 8

    def scale_bytes(self) -> Tensor:
        """The eight bits that follow the sign in each of fp4's scales, as uint8.

        MXFP4's scales are bfloat16, and these bits are their exponents. NVFP4's are float16, and
        these bits hold any e4m3.
        """
        return (self.scales.view(torch.int16) >> 7).to(torch.uint8)

    def __getitem__(self, index: tuple[Index, Index]) -> "QuantizedWeight":
        """Select some outputs and inputs of the weight.

        If only some inputs of a quantization group are selected, they keep the group's scale.
        """
        rows, columns = index
        kept, groups = self.groups[columns].unique(return_inverse=True)
        kept = EVERY if len(kept) == self.scales.shape[1] else kept
        zeros = None if self.zeros is None else self.zeros[rows][:, kept]
        codes, scales = self.codes[rows][:, columns], self.scales[rows][:, kept]
        return replace(self, codes=codes, scales=scales, groups=groups, zeros=zeros)

    def blocks(self, size: int) -> tuple[Tensor, Tensor | None]:
        """Sort the inputs by quantization group, and pad each group to blocks of `size` inputs.

        Returns each block's group, and the order: the input at each place, or -1 for padding.
        The order is None if no input has moved.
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
        """Dequantize some rows of the weight to float32."""
        codes = self.codes[rows]
        if self.levels is not None:
            levels = self.levels[codes.int()]
        elif self.code == "fp8":
            levels = codes.view(torch.float8_e4m3fn).float()
        elif self.zeros is not None:
            levels = codes.float().sub_(self.zeros[rows][:, self.groups])
        else:
            levels = codes.float().sub_(2 ** (self.bits - 1))
        return levels.mul_((self.scales[rows].float() * self.factor)[:, self.groups])


Weight = Tensor | QuantizedWeight


def floats(weight: Weight, rows: Index = EVERY) -> Tensor:
    """The values of some rows of a dense or a quantized weight, in float32."""
    return weight.decode(rows) if isinstance(weight, QuantizedWeight) else weight[rows].float()


class Interner:
    """Keeps one copy of equal small tensors, such as the act-orders of q, k and v."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._copies: WeakValueDictionary[object, Tensor] = WeakValueDictionary()
        self._lock = threading.Lock()

    def shared(self, values: Tensor) -> Tensor:
        """Return a copy of the host vector `values` on the device, shared among equal vectors.

        The copy lasts as long as anything holds it.
        """
        key = values.dtype, hashlib.sha256(values.numpy().tobytes()).digest()
        with self._lock:
            copy = self._copies.get(key)
            if copy is None:
                copy = self._copies[key] = values.to(self._device, copy=True)
        return copy


@dataclass(frozen=True)
class Update:
    """The change that an adapter makes to one site's output. Every field is optional.

    At a linear layer: y = gain * (x @ W.T + scale * (x @ a.T) @ b.T) + bias, and then the base's
    own bias. The embedding is the linear layer of a one-hot token. At a norm, gain is the weight.

    `whole` is a matrix that takes the place of W. It never comes with a pair, or at the embedding
    or the head, which have a `TableChange` for that.

    a: [lora_rank, in]. b: [out, lora_rank]. gain, bias: float32 [out]. whole: [out, in].
    """

    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    gain: Tensor | None = None
    bias: Tensor | None = None
    whole: Tensor | None = None


@dataclass(frozen=True)
class StackedUpdate:
    """The `Update`s of n experts at one site, which have one rank and one scale.

    experts: the n experts' numbers, ascending. a: [n, lora_rank, in]. b: [n, out, lora_rank].
    gain, bias: float32 [n, out]. If the experts share their a or their b, it has 1 in place of n.
    whole: [n, out, in].
    """

    experts: tuple[int, ...]
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    gain: Tensor | None = None
    bias: Tensor | None = None
    whole: Tensor | None = None

    def at(self, index: int) -> Update:
        """The update of `experts[index]`, as views of the stack."""
        a, b, *others = (None if t is None else t[index % len(t)] for t in _tensors(self))
        return Update(a, b, self.scale, *others)

    def unstack(self) -> Iterator[tuple[int, Update]]:
        """Yield each expert's number and update."""
        for index, expert in enumerate(self.experts):
            yield expert, self.at(index)


AnyUpdate = TypeVar("AnyUpdate", Update, StackedUpdate)


def _tensors(update: Update | StackedUpdate) -> tuple[Tensor | None, ...]:
    return update.a, update.b, update.gain, update.bias, update.whole


def stack_updates(by_expert: Mapping[int, Update]) -> tuple[StackedUpdate, ...]:
    """Stack the experts' updates at one site.

    Updates that differ in rank, scale or types go into separate stacks.
    """
    alike: dict[object, list[int]] = {}
    for expert, update in sorted(by_expert.items()):
        forms = tuple(None if t is None else (t.shape, t.dtype) for t in _tensors(update))
        alike.setdefault((update.scale, forms), []).append(expert)
    stacks = []
    for experts in alike.values():
        fields = zip(*(_tensors(by_expert[expert]) for expert in experts), strict=True)
        a, b, *others = (None if column[0] is None else torch.stack(column) for column in fields)
        stacks.append(StackedUpdate(tuple(experts), a, b, by_expert[experts[0]].scale, *others))
    return tuple(stacks)


@dataclass(frozen=True)
class Table:
    """A whole embedding or head, [vocabulary, hidden]. Equal tables have equal digests."""

    digest: str
    values: Tensor


@dataclass(frozen=True)
class TableChange:
    """How an adapter's embedding or head differs from the base's.

    The adapter may bring a `whole` table, and may replace single rows, as for trained tokens.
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
        """Compute the logits of the head's replaced rows from x, and write them to `logits`."""
        if len(self.row_ids):
            logits[:, self.row_ids] = torch.addmm(self.row_bias, x.float(), self.rows.T)


@dataclass(frozen=True)
class AdapterWeights:
    """All that an adapter changes in the decoder, whichever way it was saved."""

    updates: Mapping[int, Update]
    """The updates by site, which is the number that the model gives to each of its weights."""
    vocab_size: int
    embedding: TableChange = field(default_factory=TableChange)
    head: TableChange = field(default_factory=TableChange)
    expert_updates: Mapping[int, Sequence[StackedUpdate]] = field(default_factory=dict)
    """The updates of experts' weights, by site. Each expert is in at most one stack of a site."""
    layer_embedding: TableChange = field(default_factory=TableChange)
    """The change to a second embedding, from which a base may give each layer an input."""

    @property
    def embeddings(self) -> tuple[TableChange, TableChange]:
        """The changes to both embeddings, in the order by which `Backend.embed` numbers them."""
        return self.embedding, self.layer_embedding

    @property
    def table_changes(self) -> tuple[TableChange, ...]:
        return *self.embeddings, self.head

    def update_at(self, site: int, expert: int | None = None) -> Update:
        """The adapter's update of a site, or of one expert at that site.

        Where the adapter changes nothing, the result is an empty `Update`.
        """
        if expert is None:
            return self.updates.get(site, Update())
        for stack in self.expert_updates.get(site, ()):
            if expert in stack.experts:
                return stack.at(stack.experts.index(expert))
        return Update()

    @property
    def all_updates(self) -> list[Update | StackedUpdate]:
        stacks = [stack for stacks in self.expert_updates.values() for stack in stacks]
        return [*self.updates.values(), *stacks]

    @property
    def whole_sites(self) -> set[int]:
        """The sites at which the adapter has a whole matrix, for any expert."""
        sites = {site for site, update in self.updates.items() if update.whole is not None}
        for site, stacks in self.expert_updates.items():
            if any(stack.whole is not None for stack in stacks):
                sites.add(site)
        return sites

    @property
    def tables(self) -> tuple[Table, ...]:
        """The whole embeddings and head that the adapter brings. A tied pair is one table."""
        tables = (change.whole for change in self.table_changes)
        return tuple({table.digest: table for table in tables if table}.values())

    def footprint(self, dtype: DType) -> "Footprint":
        """The memory that the adapter takes once it is packed.

        A back end adds only padding, and about 100 bytes for each update. The back end's table with
        a row for every site is not counted: it belongs to the slot, and is made when the adapter is
        installed.
        """

        def stored_bytes(weight: Tensor) -> int:
            return weight.numel() * storage_dtype(weight, dtype).itemsize

        total = sum(change.row_bytes for change in self.table_changes)
        for update in self.all_updates:
            matrices = update.a, update.b, update.whole
            total += sum(stored_bytes(matrix) for matrix in matrices if matrix is not None)
            total += sum(
                vector.nbytes for vector in (update.gain, update.bias) if vector is not None
            )
        return Footprint(total, {table.digest: stored_bytes(table.values) for table in self.tables})


@dataclass(frozen=True)
class Footprint:
    """The bytes of memory that a loaded adapter takes.

    Whole embeddings and heads are counted separately, because adapters share equal ones.
    """

    own_bytes: int
    """The bytes that the adapter shares with no other."""
    table_bytes: Mapping[str, int] = field(default_factory=dict)
    """The bytes of each of its whole tables, by digest."""

    @staticmethod
    def total(footprints: "Collection[Footprint]") -> int:
        """The bytes that some adapters take together, with each table counted once."""
        tables: dict[str, int] = {}
        for footprint in footprints:
            tables.update(footprint.table_bytes)
        return sum(footprint.own_bytes for footprint in footprints) + sum(tables.values())


def slot_growth(dtype: DType) -> Fraction:
    """The bytes of a GPU's memory that are reserved for each byte of the slots' footprints.

    A footprint counts 16-bit weights as 2 bytes, even if they are widened to float32. The rest is
    for padding and directories, and leaves gaps so that adapters seldom have to be moved together.
    """
    return (2 if dtype == "float32" else 1) * Fraction(17, 16)


_LOWEST, _HIGHEST = -14, 8
"""The powers of two between which a LoRA rank's largest values in A and B are safe in float16."""


def in_float16_range(weights: AdapterWeights) -> AdapterWeights:
    """The same adapter, with LoRA pairs that keep their values when they are stored in float16.

    A pair with very large or very small values is rescaled by powers of two, which leaves its
    product exactly as it was. Ordinary pairs are not changed.
    """
    updates = {site: _balanced(update) for site, update in weights.updates.items()}
    stacks = {site: list(map(_balanced, held)) for site, held in weights.expert_updates.items()}
    return replace(weights, updates=updates, expert_updates=stacks)


def _balanced(update: AnyUpdate) -> AnyUpdate:
    if update.a is None or update.b is None:
        return update
    a_peaks, b_peaks = update.a.abs().amax(-1).double(), update.b.abs().amax(-2).double()
    peaks = torch.cat([a_peaks.flatten(), b_peaks.flatten()])
    if not ((peaks > 2**_HIGHEST) | ((peaks > 0) & (peaks < 2**_LOWEST))).any():
        return update
    # Bring each column of B near 1, so that x @ A.T has about the size of the output. The row of A
    # that belongs to the column takes the opposite factor, and `scale` takes A's overall size.
    if len(a_peaks) < len(b_peaks):  # An A that experts share can take only one set of factors.
        b_peaks = b_peaks.amax(0, keepdim=True)
    exponents = b_peaks.frexp().exponent
    b_factors = 2 ** (exponents.clamp(0, _HIGHEST) - exponents).double()
    a_factors = (b_peaks > 0) / b_factors  # A row whose column is zero has no effect.
    overall = 2.0 ** (math.frexp((a_peaks * a_factors).max())[1] - _HIGHEST)
    return replace(
        update,
        a=(update.a * (a_factors / overall)[..., :, None]).to(update.a.dtype),
        b=(update.b * b_factors[..., None, :]).to(update.b.dtype),
        scale=update.scale * overall,
    )
