"""RMSNorm, RoPE, the gated activation and the KV cache's write. Each computes in float32.

An op is a record of its operands, which launches its kernel when it is called with a batch. Most of
them follow a projection, whose `finish` then does their work instead (see linear/fusion.py).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..batch import PAGE_SIZE
from ..interface import Activation, Attention, Norm, PagedCache
from .abi import ADAPTER, FIELDS, GAIN, power_of_two, tiles_for
from .device import Device
from .device_batch import DeviceBatch

_VALUES = 1024  # How many values one program handles. It takes several rows if they are shorter.

PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def _gain_address(
    slots: tl.tensor, token_slots: tl.tensor, site: tl.tensor, address: tl.tensor
) -> tl.tensor:
    """The address of each slot's gain at `site`, or `address` where it has none."""
    is_adapted = tl.where(site < 0, 0, token_slots) != 0
    adapter = tl.load(slots + token_slots * FIELDS + ADAPTER, is_adapted, 0)
    gain = tl.load(adapter.to(tl.pointer_type(tl.int64)) + site * FIELDS + GAIN, is_adapted, 0)
    return tl.where(gain != 0, adapter + gain, address)


@triton.jit
def replaced(slots: tl.tensor, slot: tl.tensor, site: tl.tensor, values: tl.tensor) -> tl.tensor:
    """A pointer to one slot's float32 vector at `site`: its gain, or else the base's `values`."""
    return _gain_address(slots, slot, site, values.to(tl.int64)).to(tl.pointer_type(tl.float32))


@triton.jit
def norm_weights(
    slots: tl.tensor, token_slots: tl.tensor, site: tl.tensor, address: tl.tensor
) -> tl.tensor:
    """Pointers to a norm's weight for token_slots: [rows, 1]. `address` is that of the base's."""
    chosen = _gain_address(slots, token_slots, site, address)
    return tl.multiple_of(chosen.to(tl.pointer_type(tl.float32)), (16, 16))


@triton.jit(do_not_specialize=["rows", "site"])
def normalize_rows(
    x: tl.tensor,
    x_stride: tl.tensor,
    add: tl.tensor,
    add_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    weight: tl.tensor,
    token_slots: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    site: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    RUNS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The RMSNorm kernel of `Backend.normalize`.

    A token has RUNS groups of SIZE values, each normalized by itself. A program takes ROWS groups.
    """
    indices = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens, columns = indices // RUNS, tl.arange(0, WIDTH)[None, :]
    placed, live = indices % RUNS * SIZE + columns, (tokens < rows) & (columns < SIZE)
    token_slots = tl.load(token_slots + tokens, tokens < rows, 0)
    values = tl.load(x + tokens * x_stride + placed, live, 0.0)
    if gates is not None:
        gate = tl.load(gates + tokens * gates_stride + placed, live, 0.0).to(tl.float32)
    if add is not None:
        added = tl.load(add + tokens * add_stride + placed, live, 0.0)
        values = ((values.to(tl.float32) + added.to(tl.float32)) * scale).to(values.dtype)
        tl.store(x + tokens * x_stride + placed, values, live)

    weights = norm_weights(slots, token_slots, site, weight.to(tl.int64)) + columns
    gains, values = tl.load(weights, live, 0.0), values.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / SIZE + epsilon)
    values *= gains
    if gates is not None:
        values = gated(gate, values, ACTIVATION)
    tl.store(out + tokens * out_stride + placed, values, live)


@dataclass(frozen=True, eq=False)
class Normalize:
    """The op of `Backend.normalize`."""

    device: Device
    slots: Tensor
    x: Tensor
    norm: Norm
    out: Tensor
    add: Tensor | None
    scale: float = 1.0
    """The factor on the sum of x and `add`, from an `Add` that was joined to this op."""
    gate: "Gate | None" = None
    """A gate on `out` that was joined to this op."""

    def __call__(self, batch: DeviceBatch) -> None:
        x, add, out, norm = self.x, self.add, self.out, self.norm
        size, rows = len(norm.weight), batch.shape.rows
        runs, width = x.shape[1] // size, power_of_two(size)
        per_program, gates = max(1, _VALUES // width), self.gate.gates if self.gate else None
        self.device.launch(
            normalize_rows,
            (tiles_for(rows * runs, per_program),),
            *(x, x.stride(0), add, 0 if add is None else add.stride(0), out, out.stride(0)),
            *(gates, 0 if gates is None else gates.stride(0), norm.weight, batch.slots, self.slots),
            *(rows, norm.site, float(norm.epsilon), float(self.scale)),
            ACTIVATION=self.gate and self.gate.activation,
            RUNS=runs,
            SIZE=size,
            WIDTH=width,
            ROWS=per_program,
            num_warps=min(16, max(4, width // 512)),
        )


@triton.jit(do_not_specialize=["rows"])
def add_rows(
    x: tl.tensor,
    x_stride: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The kernel of `Backend.add`. A program changes WIDTH values of ROWS tokens."""
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    live = (tokens < rows) & (columns < size)
    x += tokens * x_stride + columns
    added = tl.load(y + tokens * y_stride + columns, live).to(tl.float32)
    tl.store(x, (tl.load(x, live).to(tl.float32) + added) * scale, live)


@dataclass(frozen=True, eq=False)
class Add:
    """The op of `Backend.add`."""

    device: Device
    x: Tensor
    y: Tensor
    scale: float

    def __call__(self, batch: DeviceBatch) -> None:
        x, y, rows = self.x, self.y, batch.shape.rows
        size = x.shape[1]
        width = min(_VALUES, power_of_two(size))
        self.device.launch(
            add_rows,
            (tiles_for(rows, _VALUES // width), tiles_for(size, width)),
            *(x, x.stride(0), y, y.stride(0), rows, size, float(self.scale)),
            WIDTH=width,
            ROWS=_VALUES // width,
        )


def take_rows(x: Tensor, out: Tensor, batch: DeviceBatch) -> None:
    """The op of `Backend.take_rows`. Padding takes the first row."""
    rows = batch.shape.rows
    torch.index_select(x, 0, batch.token_ids[:rows], out=out[:rows])


@triton.jit(do_not_specialize=["rows"])
def overlay_rows(
    x: tl.tensor,
    x_stride: tl.tensor,
    given: tl.tensor,
    given_stride: tl.tensor,
    marks: tl.tensor,
    marks_stride: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The kernel of `Backend.overlay`. A program changes up to WIDTH values of ROWS tokens."""
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    is_marked = tl.load(marks + tokens * marks_stride, tokens < rows, 0.0) != 0
    live = is_marked & (columns < size)
    x += tokens * x_stride + columns
    values = tl.load(given + tokens * given_stride + columns, live).to(tl.float32)
    if ADD:
        values += tl.load(x, live).to(tl.float32)
    tl.store(x, values, live)


def overlay(
    device: Device, x: Tensor, given: Tensor, marks: Tensor, add: bool, batch: DeviceBatch
) -> None:
    """Launch the kernel of `Backend.overlay`."""
    rows, size = batch.shape.rows, x.shape[1]
    width = min(_VALUES, power_of_two(size))
    device.launch(
        overlay_rows,
        (tiles_for(rows, _VALUES // width), tiles_for(size, width)),
        *(x, x.stride(0), given, given.stride(0), marks, marks.stride(0), rows, size),
        ADD=add,
        WIDTH=width,
        ROWS=_VALUES // width,
    )


def angles(frequencies: Tensor, gain: float, out: Tensor, layout: DeviceBatch) -> None:
    """Compute RoPE's cosines and sines, for `Backend.angles`.

    This uses torch, because it runs only once a step and large positions need an exact sine.
    """
    rows = layout.shape.rows
    turns = layout.positions[:rows, None] * frequencies[layout.rotary_sets[:rows]]
    out[:rows] = gain * torch.cat([turns.cos(), turns.sin()], 1)


@triton.jit(do_not_specialize=["rows"])
def rotate_heads(
    x: tl.tensor,
    x_stride: tl.tensor,
    turns: tl.tensor,
    turns_stride: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The RoPE kernel of `Backend.rotate`.

    A token has HEADS heads of SIZE values, and a program takes ROWS heads.
    """
    indices = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens, pairs = indices // HEADS, tl.arange(0, WIDTH)[None, :]
    live = (tokens < rows) & (pairs < PAIRS)
    turns += tokens * turns_stride + pairs
    cos, sin = tl.load(turns, live).to(tl.float32), tl.load(turns + PAIRS, live).to(tl.float32)
    x += tokens * x_stride + indices % HEADS * SIZE + pairs
    first, second = tl.load(x, live).to(tl.float32), tl.load(x + PAIRS, live).to(tl.float32)
    tl.store(x, first * cos - second * sin, live)
    tl.store(x + PAIRS, second * cos + first * sin, live)


@dataclass(frozen=True, eq=False)
class Rotate:
    """The op of `Backend.rotate`."""

    device: Device
    x: Tensor
    turns: Tensor
    head_size: int

    def __call__(self, batch: DeviceBatch) -> None:
        x, turns, rows = self.x, self.turns, batch.shape.rows
        heads, pairs = x.shape[1] // self.head_size, turns.shape[1] // 2
        per_program = max(1, _VALUES // power_of_two(pairs))
        self.device.launch(
            rotate_heads,
            (tiles_for(rows * heads, per_program),),
            *(x, x.stride(0), turns, turns.stride(0), rows),
            HEADS=heads,
            SIZE=self.head_size,
            PAIRS=pairs,
            WIDTH=power_of_two(pairs),
            ROWS=per_program,
        )


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """activation(gate) * up, for float32 values."""
    inner = gate
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u).
        inner = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return (1.0 if ACTIVATION == "sigmoid" else gate) / (1 + tl.exp(-inner)) * up


@triton.jit(do_not_specialize=["rows"])
def activate_gates(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The kernel of `Backend.activate`. A program computes WIDTH outputs for ROWS tokens."""
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    live = (tokens < rows) & (columns < size)
    x += tokens * x_stride + columns
    gate, up = tl.load(x, live).to(tl.float32), tl.load(x + size, live).to(tl.float32)
    tl.store(out + tokens * out_stride + columns, gated(gate, up, ACTIVATION), live)


@dataclass(frozen=True, eq=False)
class Activate:
    """The op of `Backend.activate`."""

    device: Device
    x: Tensor
    activation: Activation
    out: Tensor

    def __call__(self, batch: DeviceBatch) -> None:
        x, out, rows = self.x, self.out, batch.shape.rows
        size = out.shape[1]
        width = min(_VALUES, power_of_two(size))
        self.device.launch(
            activate_gates,
            (tiles_for(rows, _VALUES // width), tiles_for(size, width)),
            *(x, x.stride(0), out, out.stride(0), rows, size),
            ACTIVATION=self.activation,
            WIDTH=width,
            ROWS=_VALUES // width,
        )


@triton.jit(do_not_specialize=["rows"])
def gate_rows(
    x: tl.tensor,
    x_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    ACTIVATION: tl.constexpr,
    ONE_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The kernel of `Backend.gate`. A program changes WIDTH values of ROWS tokens."""
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    live = (tokens < rows) & (columns < size)
    if ONE_GATE:
        gate = tl.load(gates + tokens * gates_stride, tokens < rows)
    else:
        gate = tl.load(gates + tokens * gates_stride + columns, live)
    x += tokens * x_stride + columns
    tl.store(x, gated(gate.to(tl.float32), tl.load(x, live).to(tl.float32), ACTIVATION), live)


@dataclass(frozen=True, eq=False)
class Gate:
    """The op of `Backend.gate`."""

    device: Device
    x: Tensor
    gates: Tensor
    activation: Activation

    def __call__(self, batch: DeviceBatch) -> None:
        x, gates, rows = self.x, self.gates, batch.shape.rows
        size = x.shape[1]
        width = min(_VALUES, power_of_two(size))
        self.device.launch(
            gate_rows,
            (tiles_for(rows, _VALUES // width), tiles_for(size, width)),
            *(x, x.stride(0), gates, gates.stride(0), rows, size),
            ACTIVATION=self.activation,
            ONE_GATE=gates.shape[1] == 1,
            WIDTH=width,
            ROWS=_VALUES // width,
        )


@triton.jit
def page_rows(
    block_table: tl.tensor,
    page_entries: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    heads: tl.tensor,
    KV_HEADS: tl.constexpr,
) -> tl.tuple:
    """The rows of the KV cache for some tokens' heads, where value heads follow key heads.

    Also returns which of the `live` tokens have such rows, since padding has none.
    """
    entry, position = tl.load(page_entries + tokens, live, 0), tl.load(positions + tokens, live, 0)
    page = tl.load(block_table + entry - 1, entry > 0, 0).to(tl.int64)
    return (page * (2 * KV_HEADS) + heads) * PAGE + position % PAGE, entry > 0


@triton.jit(do_not_specialize=["rows"])
def write_heads(
    keys_values: tl.tensor,
    stride: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    page_entries: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Copy the step's new keys and values into the KV cache.

    A program copies ROWS rows, each of which is one key head or value head of one token.
    """
    index = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens, heads, columns = (
        index // (2 * KV_HEADS),
        index % (2 * KV_HEADS),
        tl.arange(0, WIDTH)[None, :],
    )
    row, is_cached = page_rows(
        block_table, page_entries, positions, tokens, tokens < rows, heads, KV_HEADS
    )
    live = is_cached & (columns < SIZE)
    values = tl.load(keys_values + tokens * stride + heads * SIZE + columns, live)
    tl.store(cache + row * SIZE + columns, values, live)


@dataclass(frozen=True, eq=False)
class WritePages:
    """The first op of `Backend.attend`, which writes the step's keys and values."""

    device: Device
    qkv: Tensor
    attention: Attention
    cache: PagedCache

    def __call__(self, batch: DeviceBatch) -> None:
        qkv, attention, cache = self.qkv, self.attention, self.cache
        rows, size = batch.shape.rows, attention.head_size
        width = power_of_two(size)
        per_program = max(1, _VALUES // width)
        self.device.launch(
            write_heads,
            (tiles_for(rows * 2 * attention.kv_heads, per_program),),
            *(qkv[:, attention.heads * size :], qkv.stride(0), cache.pages, cache.block_table),
            *(batch.page_entries, batch.positions, rows),
            KV_HEADS=attention.kv_heads,
            SIZE=size,
            WIDTH=width,
            ROWS=per_program,
        )
