"""The CPU back end, which turns ops into commands for the native library.

A recorded step is replayed in one call. The library gets raw addresses, and owns none of the memory
behind them. So:

- A command is kept together with every tensor and struct that it points to.
- A slot's struct points into its adapter and its table of sites. Both are held until the slot
  changes.
- Slots change only between steps, and only one thread runs steps.
"""

import weakref
from array import array
from collections.abc import Collection, Sequence
from ctypes import Array, Structure, addressof, byref
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..batch import BASE_SLOT, PAGE_SIZE, Batch, Floats
from ..grouped_head import OwnHead, grouped_logits, host_head
from ..interface import (
    PLAIN_LOOKUP,
    Activation,
    Attention,
    Backend,
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    Experts,
    Head,
    Lookup,
    Norm,
    PagedCache,
    Part,
    StateCache,
    Step,
)
from ..sampling import Picks
from ..tape import Recorder
from ..weights import AdapterWeights, DType, QuantizedWeight, TableChange, Weight, in_float16_range
from . import abi
from .library import Library
from .memory import Arena, allocate
from .packing import Matrix, PackedAdapter, Packer

# An op's struct of arguments, and the objects that it points to.
_Command = tuple[Structure, object]


def _native_part(part: Part[Matrix]) -> Structure:
    return abi.Part(part.weight.native, abi.floats(part.bias), part.site)


def _replaceable(part: Part[Tensor] | Norm | Convolution) -> Structure:
    return abi.Replaceable(abi.floats(part.weight), part.site)


def _native_states(cache: StateCache) -> Structure:
    return abi.StateCache(abi.rows(cache.values), cache.block_table.data_ptr())


class CpuBackend(Backend[Matrix, PackedAdapter]):
    """The native CPU kernels, on a pool of threads of their own. Activations are float32."""

    def __init__(
        self, library: Library, dtype: DType, *, slots: int, sites: int, threads: int
    ) -> None:
        super().__init__(dtype, slots)
        self.name = f"cpu ({library.isa})"
        self._library = library.functions
        self._machine = self._library.lf_open(threads)
        self._stop = weakref.finalize(self, self._library.lf_close, self._machine)
        self._stop.atexit = False  # A daemon thread may still be inside a step.
        self._packer = Packer(library.panel, dtype)
        self._arena = Arena()
        self._sites = sites
        self._slots: Array[Structure] = (abi.Slot * slots)()
        self._site_tables: dict[int, NDArray[np.uint8]] = {}
        self._recorder: Recorder[_Command] = Recorder()

    def close(self) -> None:
        super().close()
        self._stop()
        self._arena = Arena()  # The old arena would keep the last block of weights alive.

    def torch_threads(self, cores: int) -> int:
        return 1  # OpenMP's threads would spin against ours after each torch call.

    def pack(self, weight: Weight) -> Matrix:
        return self._packer.matrix(weight, self._arena.take)

    def packed_bytes(self, weight: QuantizedWeight) -> int:
        return self._packer.quantized_bytes(weight)

    def pack_adapter(self, weights: AdapterWeights) -> PackedAdapter:
        def whole(change: TableChange) -> Matrix | None:
            if change.whole is None:
                return None
            return self._shared(change.whole, lambda table: self._packer.matrix(table, allocate))

        if self.dtype == "float16":
            weights = in_float16_range(weights)
        embeddings = [whole(change) for change in weights.embeddings]
        return self._packer.adapter(weights, embeddings, whole(weights.head))

    def install(self, slot: int, adapter: PackedAdapter | None) -> None:
        if adapter:
            self._slots[slot] = adapter.slot
            self._site_tables[slot] = adapter.site_table(self._sites)
            self._slots[slot].sites = self._site_tables[slot].ctypes.data
        else:
            self._slots[slot] = abi.Slot()
            self._site_tables.pop(slot, None)
        super().install(slot, adapter)

    def page_bytes(self, attention: Attention) -> int:
        size = attention.head_size
        values = size + -size % self._packer.panel
        return PAGE_SIZE * attention.kv_heads * (size + values) * self.cache_dtype.itemsize

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        return allocate(pages * self.page_bytes(attention))

    def new_states(self, size: int, states: int) -> Tensor:
        return allocate(4 * size * states).view(torch.float32).view(states, size)

    def record(self, step: Step, common_sites: Collection[int] = ()) -> Step:
        tape = self._recorder.record(step)
        steps = [self._compile(entry) if isinstance(entry, list) else entry for entry in tape]

        def replay(batch: Batch) -> None:
            for run in steps:
                run(batch)

        return replay

    def call(self, step: Step, batch: Batch) -> None:
        self._recorder.call(step, batch)

    def _issue(self, arguments: Structure, batch: Batch, *keep: object) -> None:
        """Record an op or run it now. `keep` holds whatever `arguments` points to."""
        if self._recorder.is_recording:
            self._recorder.add((arguments, keep))
        else:
            self._run(byref(abi.Command(abi.OPS[type(arguments)], addressof(arguments))), 1, batch)

    def _compile(self, commands: list[_Command]) -> Step:
        """Return a step that runs all of `commands` in one call to the library."""
        entries = (abi.Command(abi.OPS[type(op)], addressof(op)) for op, _ in commands)
        program = (abi.Command * len(commands))(*entries)
        return lambda batch: self._run(program, len(commands), batch)

    def _run(self, program: object, commands: int, batch: Batch) -> None:
        if not self._stop.alive:
            raise RuntimeError("The back end is closed.")
        segments = array("i", chain.from_iterable(batch.segments))
        native = abi.Batch(len(batch), len(batch.segments), len(batch.chunks))
        native.segments, native.slots = segments.buffer_info()[0], addressof(self._slots)
        if len(batch.token_ids):  # Otherwise the batch has only slots.
            native.token_ids = abi.address(batch.resolved_ids)
            native.positions = abi.address(batch.positions)
            native.rotary_sets = abi.address(batch.rotary_sets)
            native.lookahead = abi.address(batch.lookahead)
            native.chunks = abi.address(batch.chunks)
        if not self._library.lf_run(self._machine, program, commands, addressof(native)):
            raise MemoryError("The CPU kernels ran out of memory.")

    def embed(
        self,
        table: Part[Matrix],
        scale: float,
        batch: Batch,
        out: Tensor,
        lookup: Lookup = PLAIN_LOOKUP,
    ) -> None:
        aliases, ids = np.array(lookup.aliases, np.int32), lookup.ids
        arguments = abi.Embed(
            *(table.weight.native, abi.rows(out), abi.address(aliases), len(aliases)),
            *(lookup.which, table.site, ids.start, ids.stop, scale),
        )
        self._issue(arguments, batch, table, aliases, out)

    def add(self, x: Tensor, y: Tensor, scale: float, batch: Batch) -> None:
        self._issue(abi.Add(abi.rows(x), abi.rows(y), scale), batch, x, y)

    def overlay(
        self, x: Tensor, rows: Tensor, marks: Tensor, batch: Batch, add: bool = False
    ) -> None:
        arguments = abi.Overlay(abi.rows(x), abi.rows(rows), abi.rows(marks), add)
        self._issue(arguments, batch, x, rows, marks)

    def normalize(
        self, x: Tensor, norm: Norm, batch: Batch, out: Tensor, add: Tensor | None = None
    ) -> None:
        buffers = abi.rows(x), abi.rows(add), abi.rows(out)
        arguments = abi.Normalize(*buffers, _replaceable(norm), len(norm.weight), norm.epsilon)
        self._issue(arguments, batch, x, norm, out, add)

    def project(self, x: Tensor, parts: Sequence[Part[Matrix]], batch: Batch, out: Tensor) -> None:
        native = (abi.Part * len(parts))(*map(_native_part, parts))
        exact = self.dtype == "float32"
        arguments = abi.Project(abi.rows(x), abi.rows(out), addressof(native), len(parts), exact)
        self._issue(arguments, batch, x, parts, native, out)

    def angles(self, frequencies: Tensor, gain: float, batch: Batch, out: Tensor) -> None:
        arguments = abi.Angles(abi.rows(out), abi.floats(frequencies), gain)
        self._issue(arguments, batch, frequencies, out)

    def rotate(self, x: Tensor, angles: Tensor, head_size: int, batch: Batch) -> None:
        self._issue(abi.Rotate(abi.rows(x), abi.rows(angles), head_size), batch, x, angles)

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: PagedCache,
        batch: Batch,
        out: Tensor,
        sinks: Part[Tensor] | None = None,
    ) -> None:
        arguments = abi.Attend(
            abi.rows(qkv),
            abi.rows(out),
            cache.pages.data_ptr(),
            cache.block_table.data_ptr(),
            _replaceable(sinks) if sinks else abi.Replaceable(),
            abi.DENSE_FORMATS[self.cache_dtype],
            attention.heads,
            attention.kv_heads,
            attention.head_size,
            attention.window or 0,
            attention.looks_ahead,
            attention.scale,
            attention.soft_cap or 0.0,
        )
        self._issue(arguments, batch, qkv, cache, out, sinks)

    def convolve(
        self, x: Tensor, convolution: Convolution, cache: StateCache, batch: Batch, out: Tensor
    ) -> None:
        arguments = abi.Convolve(
            abi.rows(x),
            abi.rows(out),
            _native_states(cache),
            _replaceable(convolution),
            len(convolution.weight),
            abi.ACTIVATIONS[convolution.activation],
        )
        self._issue(arguments, batch, x, convolution, cache, out)

    def delta_rule(
        self, qkv: Tensor, ba: Tensor, rule: DeltaRule, cache: StateCache, batch: Batch, out: Tensor
    ) -> None:
        buffers = abi.rows(qkv), abi.rows(ba), abi.rows(out), _native_states(cache)
        decay = _replaceable(rule.rates), _replaceable(rule.step_bias)
        sizes = rule.key_heads, rule.value_heads, rule.key_size, rule.value_size
        self._issue(abi.DeltaRule(*buffers, *decay, *sizes), batch, qkv, ba, rule, cache, out)

    def activate(self, x: Tensor, activation: Activation, batch: Batch, out: Tensor) -> None:
        arguments = abi.Activate(abi.rows(x), abi.rows(out), abi.ACTIVATIONS[activation])
        self._issue(arguments, batch, x, out)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation, batch: Batch) -> None:
        arguments = abi.Gate(abi.rows(x), abi.rows(gates), abi.ACTIVATIONS[activation])
        self._issue(arguments, batch, x, gates)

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
        native = (abi.Expert * len(experts))()
        for expert in range(len(experts)):
            native[expert] = abi.Expert(*map(_native_part, experts.parts_of(expert)))
        arguments = abi.MixExperts(
            *map(abi.rows, (x, scores, out, shared)),
            experts=addressof(native),
            count=len(experts),
            size=experts.gate.weight[0].outputs,
            chosen=experts.routing.chosen,
            renormalize=experts.routing.renormalize,
            exact=self.dtype == "float32",
        )
        if experts.scales:
            arguments.scales = _replaceable(experts.scales)
        if isinstance(experts.activation, ClampedSwiglu):
            arguments.clamped = True
            arguments.alpha, arguments.limit = experts.activation.alpha, experts.activation.limit
        else:
            arguments.activation = abi.ACTIVATIONS[experts.activation]
        self._issue(arguments, batch, x, scores, experts, native, out, shared)

    def record_head(self, x: Tensor, head: Part[Matrix], soft_cap: float | None) -> Head:
        return host_head(partial(self._logits, head, soft_cap), x)

    def _logits(
        self, head: Part[Matrix], soft_cap: float | None, x: Tensor, batch: Batch
    ) -> Tensor:
        logits = grouped_logits(self, x, head, head.weight.outputs, batch, self._head_of)
        if soft_cap:
            self._issue(abi.SoftCap(abi.rows(logits), soft_cap), batch)
        return logits

    def _head_of(self, slot: int) -> OwnHead[Matrix] | None:
        held = self._adapter(slot)
        return OwnHead(held.vocab_size, held.head, held.head_rows) if held else None

    def likeliest(self, logits: Tensor) -> Tensor:
        tokens, peaks = self._choose(logits, None)
        drawn = np.empty((len(tokens), 2), np.float32)
        drawn[:, 0], drawn[:, 1] = tokens, peaks
        return torch.from_numpy(drawn)

    def sample(self, logits: Tensor, picks: Picks) -> Tensor:
        return torch.from_numpy(self._choose(logits, abi.address(picks))[0])

    def _choose(self, logits: Tensor, picks: int | None) -> tuple[NDArray[np.int64], Floats]:
        """Choose a token from each row of logits. Returns the tokens and each row's largest logit.

        `picks` is the address of a `Picks` array, or None to choose greedily.
        """
        rows = logits.shape[0]
        tokens, peaks = np.empty(rows, np.int64), np.empty(rows, np.float32)
        arguments = abi.Sample(abi.rows(logits), picks, abi.address(tokens), abi.address(peaks))
        self._issue(arguments, Batch([BASE_SLOT] * rows))
        return tokens, peaks
