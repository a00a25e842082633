"""The Triton back end, which turns ops into kernel launches."""

import math
import os
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..batch import PAGE_SIZE, Batch, Ints
from ..errors import KernelsUnavailable
from ..interface import (
    PLAIN_LOOKUP,
    SCORED_TOKENS,
    Activation,
    Attention,
    Backend,
    Convolution,
    DeltaRule,
    Download,
    Experts,
    Head,
    Lookup,
    Norm,
    PagedCache,
    Part,
    Stack,
    StateCache,
    Step,
)
from ..sampling import Picks, filtered
from ..tape import Recorder
from ..weights import (
    AdapterWeights,
    DType,
    Footprint,
    QuantizedWeight,
    TableChange,
    Weight,
    in_float16_range,
    slot_growth,
)
from . import rowwise, sampling
from .adapters.arena import block_bytes
from .adapters.packing import PackedAdapter, PackedTable, pack_adapter, packed_bytes
from .adapters.slots import DeviceSlots
from .attention import paged
from .device import Device
from .device_batch import DeviceBatch, HostBatch, Limits, Op
from .embedding import Embedding
from .experts.mixture import Mixture
from .graphs import GraphShapes
from .head import greedy
from .head.head import DeviceHead
from .linear.fusion import Project, fuse
from .linear.packing import Matrix, Packer
from .linear.projection import Projection
from .prologue import Prologue
from .recording import Recording
from .recurrent.convolution import Convolve
from .recurrent.delta_rule import ApplyDeltaRule


class TritonBackend(Backend[Matrix, PackedAdapter]):
    """The Triton kernels, on a GPU or in the interpreter. Activations have the KV cache's type."""

    queues = True

    def __init__(
        self, device: Device, dtype: DType, slots: int, sites: int, tokens: int, sequences: int
    ) -> None:
        """Open the back end for steps of at most `tokens` tokens and `sequences` sequences."""
        super().__init__(dtype, slots)
        self.name, self.device = f"triton ({device.name})", device.place
        if dtype == "auto":
            self.cache_dtype = device.fast_dtype
        if self.cache_dtype == torch.bfloat16 and device.fast_dtype != torch.bfloat16:
            raise KernelsUnavailable("Triton's interpreter cannot multiply bfloat16; use float16")
        if self.cache_dtype == torch.float32 and device.architecture == "blackwell":
            # Triton 3.6 would give float32 to these tensor cores, which round it to TF32.
            os.environ["DISABLE_MMA_V5"] = "1"
        self._device, self._sites = device, sites
        self._limits = Limits(tokens, min(sequences, tokens), slots)
        self._packer = Packer(self.cache_dtype, device)
        self._slots = DeviceSlots(device, slots, sites)
        self._drawn = torch.zeros(max(sequences, SCORED_TOKENS), 2, device=device.place)
        self._prologue = Prologue(device, self._drawn)
        self._head: DeviceHead | None = None
        self._recorder: Recorder[Op] = Recorder()
        self._recordings: list[Recording] = []
        self._laid_out: tuple[Batch, DeviceBatch] | None = None
        self._closed = False

    def close(self) -> None:
        super().close()
        self._closed, self._laid_out, self._head = True, None, None
        for recording in self._recordings:
            recording.close()
        self._slots.close()
        self._device.close()

    def torch_threads(self, cores: int) -> int:
        return 1

    def free_bytes(self) -> int | None:
        return self._device.free_bytes()

    def buffer(self, rows: int, width: int, exact: bool = False) -> Tensor:
        dtype = torch.float32 if exact else self.cache_dtype
        return torch.zeros(rows, width, dtype=dtype, device=self.device)

    def upload(self, values: NDArray[Any]) -> Tensor:
        return self._device.upload(values)

    def download_later(self, values: Tensor) -> Download:
        return self._device.download_later(values)

    def write_entries(self, table: Tensor, entries: Ints, values: Ints) -> None:
        self._prologue.write_entries(table, entries, values)

    def pack(self, weight: Weight) -> Matrix:
        return self._packer.stack([weight])[0]

    def packed_bytes(self, weight: QuantizedWeight) -> int:
        return self._packer.quantized_bytes(weight)

    def pack_stack(self, weights: Iterable[Weight]) -> Stack[Matrix]:
        return self._packer.stack(weights)

    def pack_adapter(self, weights: AdapterWeights) -> PackedAdapter:
        def whole(change: TableChange) -> PackedTable | None:
            if change.whole is None:
                return None
            return PackedTable(change.whole.digest, self._shared(change.whole, self._packer.table))

        if self.cache_dtype == torch.float16:
            weights = in_float16_range(weights)
        tables = [whole(change) for change in weights.table_changes]
        return pack_adapter(weights, tables, self._sites, self.cache_dtype)

    def reserve_slots(self, size: int) -> None:
        self._slots.reserve(size)

    def slot_footprint(self, weights: AdapterWeights, footprint: Footprint) -> Footprint:
        if not self._slots.is_reserved:
            return footprint

        def counted(usual: int, packed: int) -> int:
            return max(usual, math.ceil(block_bytes(packed) / slot_growth(self.dtype)))

        own = counted(footprint.own_bytes, packed_bytes(weights, self._sites, self.cache_dtype))
        tables = {table.digest: self._packer.table_bytes(table.values) for table in weights.tables}
        usual = footprint.table_bytes
        return Footprint(own, {key: counted(usual[key], size) for key, size in tables.items()})

    def install(self, slot: int, adapter: PackedAdapter | None) -> None:
        self._laid_out = None
        self._slots.empty(slot)
        if adapter:
            self._slots.fill(slot, adapter)

    def is_filling(self, slot: int) -> bool:
        return self._slots.is_filling(slot)

    def page_bytes(self, attention: Attention) -> int:
        return 2 * PAGE_SIZE * attention.kv_heads * attention.head_size * self.cache_dtype.itemsize

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        shape = (pages, 2, attention.kv_heads, PAGE_SIZE, attention.head_size)
        return torch.empty(shape, dtype=self.cache_dtype, device=self.device)

    def record(self, step: Step, common_sites: Collection[int] = ()) -> Step:
        return self._record(step, common_sites, self._limits)

    def record_tail(self, step: Step, common_sites: Collection[int] = ()) -> Step:
        tokens = self.tail_tokens(self._limits.tokens)
        return self._record(step, common_sites, self._limits._replace(tokens=tokens))

    def tail_tokens(self, step_tokens: int) -> int:
        return min(len(self._drawn), step_tokens)

    def _record(self, step: Step, common_sites: Collection[int], limits: Limits) -> Step:
        def whole_step(batch: Batch) -> None:
            self._recorder.add(self._prologue.launch)
            step(batch)

        tape = self._recorder.record(whole_step)
        tape = [fuse(entry) if isinstance(entry, list) else entry for entry in tape]
        pieces = [entry for entry in tape if isinstance(entry, list)]
        recurrent = any(isinstance(op, Convolve | ApplyDeltaRule) for ops in pieces for op in ops)
        common = sum(1 << site for site in set(common_sites))
        shapes = GraphShapes(limits, common, len(pieces), recurrent)
        recording = Recording(self._device, tape, shapes)
        self._recordings.append(recording)
        return lambda batch: recording.run(self._on_host(batch, recurrent))

    def call(self, step: Step, batch: Batch) -> None:
        self._recorder.call(step, batch)

    def _on_host(self, batch: Batch, recurrent: bool) -> HostBatch:
        """Cut the batch into tiles, and make later kernels wait until its adapters are copied."""
        if self._closed:
            raise RuntimeError("The back end is closed.")
        changes, writes = self._slots.use(batch), self._prologue.hand_over(batch)
        return HostBatch.of(batch, changes, writes, recurrent)

    def _issue(self, op: Op, batch: Batch, *activations: Tensor | None) -> None:
        """Record an op or launch it now, after checking its buffers."""
        for buffer in activations:
            if buffer is not None and (buffer.dtype != self.cache_dtype or buffer.stride(1) != 1):
                name = str(self.cache_dtype).removeprefix("torch.")
                raise ValueError(f"Activations must be {name}, with contiguous rows.")
        if self._recorder.is_recording:
            self._recorder.add(op)
        else:
            op(self._layout(batch))

    def _layout(self, batch: Batch) -> DeviceBatch:
        """Upload the batch as a `DeviceBatch`. Consecutive ops on one batch share one upload."""
        if not (self._laid_out and self._laid_out[0] is batch):
            host = self._on_host(batch, recurrent=True)
            layout = DeviceBatch.over(host.shape, self.upload(host.encode(host.shape)))
            if host.writes or batch.drawn is not None:
                self._prologue.launch(layout)
            self._laid_out = batch, layout
        return self._laid_out[1]

    def embed(
        self,
        table: Part[Matrix],
        scale: float,
        batch: Batch,
        out: Tensor,
        lookup: Lookup = PLAIN_LOOKUP,
    ) -> None:
        embedding = Embedding(self._device, self._slots.by_embedding[lookup.which], table, lookup)
        self._issue(partial(embedding.run, scale, out), batch, out)

    def take_rows(self, x: Tensor, batch: Batch, out: Tensor) -> None:
        self._issue(partial(rowwise.take_rows, x, out), batch, x, out)

    def add(self, x: Tensor, y: Tensor, scale: float, batch: Batch) -> None:
        self._issue(rowwise.Add(self._device, x, y, scale), batch, x, y)

    def overlay(
        self, x: Tensor, rows: Tensor, marks: Tensor, batch: Batch, add: bool = False
    ) -> None:
        self._issue(partial(rowwise.overlay, self._device, x, rows, marks, add), batch)

    def normalize(
        self, x: Tensor, norm: Norm, batch: Batch, out: Tensor, add: Tensor | None = None
    ) -> None:
        op = rowwise.Normalize(self._device, self._slots.table, x, norm, out, add)
        self._issue(op, batch, x, out, add)

    def project(self, x: Tensor, parts: Sequence[Part[Matrix]], batch: Batch, out: Tensor) -> None:
        projection = Projection(self._device, self._slots.table, parts)
        self._issue(Project(projection, x, out), batch, x)

    def angles(self, frequencies: Tensor, gain: float, batch: Batch, out: Tensor) -> None:
        self._issue(partial(rowwise.angles, frequencies, gain, out), batch)

    def rotate(self, x: Tensor, angles: Tensor, head_size: int, batch: Batch) -> None:
        self._issue(rowwise.Rotate(self._device, x, angles, head_size), batch, x)

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: PagedCache,
        batch: Batch,
        out: Tensor,
        sinks: Part[Tensor] | None = None,
    ) -> None:
        if qkv.shape[1] > attention.query_width:
            self._issue(rowwise.WritePages(self._device, qkv, attention, cache), batch, qkv)
        slots = self._slots.table
        op = partial(paged.attend, self._device, slots, qkv, attention, cache, sinks, out)
        self._issue(op, batch, qkv, out)

    def convolve(
        self, x: Tensor, convolution: Convolution, cache: StateCache, batch: Batch, out: Tensor
    ) -> None:
        op = Convolve(self._device, self._slots.table, x, convolution, cache, out)
        self._issue(op, batch, x, out)

    def delta_rule(
        self, qkv: Tensor, ba: Tensor, rule: DeltaRule, cache: StateCache, batch: Batch, out: Tensor
    ) -> None:
        op = ApplyDeltaRule(self._device, self._slots.table, qkv, ba, rule, cache, out)
        self._issue(op, batch, qkv, ba, out)

    def activate(self, x: Tensor, activation: Activation, batch: Batch, out: Tensor) -> None:
        self._issue(rowwise.Activate(self._device, x, activation, out), batch, x, out)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation, batch: Batch) -> None:
        self._issue(rowwise.Gate(self._device, x, gates, activation), batch, x, gates)

    def mix_experts(
        self,
        x: Tensor,
        scores: Tensor,
        experts: Experts[Matrix],
        batch: Batch,
        out: Tensor,
        shared: Tensor | None = None,
    ) -> None:
        experts.check_scores(scores, shared)
        mixture = Mixture(self._device, self._slots.table, experts)
        self._issue(partial(mixture.run, x, scores, shared, out), batch, x, scores, shared, out)

    def record_head(self, x: Tensor, head: Part[Matrix], soft_cap: float | None) -> Head:
        table_format = self._packer.table(torch.zeros(1, x.shape[1])).format
        drawn = self._drawn[: len(x)]
        self._head = DeviceHead(self._device, self._slots, x, head, soft_cap, table_format, drawn)
        # Logits that tensor ranks have joined may have any width.
        self._device.warm_up(partial(greedy.pick, self._device, self.buffer(1, 3, True), drawn))
        tiles = self._device.tiles(self.cache_dtype)
        self._device.warm_up(partial(sampling.warm_up, self._device, tiles, len(drawn)))
        return self._logits

    def _logits(self, batch: Batch, tokens: Sequence[int]) -> Tensor:
        if self._head is None:
            raise RuntimeError("The back end is closed.")
        return self._head.logits(batch, tokens)

    def likeliest(self, logits: Tensor) -> Tensor:
        if self._head and self._head.holds(logits):
            return self._head.likeliest(logits)
        drawn = logits.new_empty(len(logits), 2)
        greedy.pick(self._device, logits, drawn)
        return drawn

    def sample(self, logits: Tensor, picks: Picks) -> Tensor:
        return self._draw(logits, picks).tokens

    def filtered(self, logits: Tensor, picks: Picks, tokens: Tensor) -> Tensor:
        return filtered(logits, picks, tokens, self.upload, self._draw(logits, picks).least_kept)

    def _draw(self, logits: Tensor, picks: Picks) -> sampling.Drawn:
        return sampling.draw(self._device, self._device.tiles(self.cache_dtype), logits, picks)
