"""The row-wise ops that `finish` can do on a projection's outputs before it stores them.

Each has a jit function, that function's operands, and an `Epilogue` that launches it. The function
gets the `live` tokens from `token` on, and some `lanes` of a `block` of BLOCK lanes. A lane is an
output, or a pair of outputs that the op combines.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

import triton
import triton.language as tl

from ..abi import power_of_two, tiles_for
from ..device_batch import DeviceBatch
from ..rowwise import PAGE, Activate, Normalize, Rotate, WritePages, gated, norm_weights, page_rows
from .finish import Terms, complete, fetch
from .product import locate

QUERIES, KEYS, VALUES = map(tl.constexpr, range(3))
"""The numbers of the first parts of attention's projection."""


class Epilogue(ABC):
    """A way for `finish` to end."""

    name: ClassVar[str]
    function: ClassVar[Any]
    ops: Sequence[Callable[[DeviceBatch], None]] = ()
    """The ops that this epilogue stands for, which give the same result after a plain one."""
    least_lanes = 16
    """The fewest lanes that a program may take."""

    @abstractmethod
    def operands(self, batch: DeviceBatch) -> tuple[Any, ...]:
        """The `op` argument of the function."""

    def blocks(self, outputs: Sequence[int], lanes: int) -> int:
        """The number of blocks of this many lanes in parts with these numbers of outputs."""
        return sum(tiles_for(count, lanes) for count in outputs)


class _Stored(NamedTuple):
    out: Any
    out_stride: Any


@triton.jit
def _store(
    terms: Terms,
    op: _Stored,
    token: tl.tensor,
    live: tl.tensor,
    block: tl.tensor,
    lanes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    part, start, outputs, first = locate(block, terms.ends, BLOCK)
    tokens, columns = token + tl.arange(0, live.shape[0])[:, None], first + lanes
    y = complete(terms, fetch(terms, token, live, part, start, outputs, columns))
    tl.store(op.out + tokens * op.out_stride + (start + columns), y, live & (columns < outputs))


class Plain(Epilogue):
    """Stores the outputs as they are."""

    name, function = "plain", _store

    def __init__(self, out: Tensor) -> None:
        self._out = out

    def operands(self, batch: DeviceBatch) -> _Stored:
        return _Stored(self._out, self._out.stride(0))


class _Activated(NamedTuple):
    out: Any
    out_stride: Any
    ACTIVATION: tl.constexpr


@triton.jit
def _activate(
    terms: Terms,
    op: _Activated,
    token: tl.tensor,
    live: tl.tensor,
    block: tl.tensor,
    lanes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    tokens, columns = token + tl.arange(0, live.shape[0])[:, None], block * BLOCK + lanes
    gate = fetch(terms, token, live, 0, 0, terms.ends[0], columns)
    up = fetch(terms, token, live, 1, terms.ends[0], terms.ends[0], columns)
    y = gated(complete(terms, gate), complete(terms, up), op.ACTIVATION)
    tl.store(op.out + tokens * op.out_stride + columns, y, live & (columns < terms.ends[0]))


class Gated(Epilogue):
    """The gated activation of a projection whose two parts are the gate and the up."""

    name, function = "gated", _activate

    def __init__(self, activate: Activate) -> None:
        self.ops, self._activate = [activate], activate

    def operands(self, batch: DeviceBatch) -> _Activated:
        out = self._activate.out
        return _Activated(out, out.stride(0), tl.constexpr(self._activate.activation))

    def blocks(self, outputs: Sequence[int], lanes: int) -> int:
        return tiles_for(outputs[0], lanes)


class _Norms(NamedTuple):
    table: Any
    """Each norm's site and the address of its weight, int64 [norms, 2]."""
    slots: Any
    epsilon: Any

    @staticmethod
    def of(ops: Sequence[Normalize]) -> "_Norms":
        rows = [(op.norm.site, op.norm.weight.data_ptr()) for op in ops]
        table = ops[0].device.upload(np.array(rows, np.int64))
        return _Norms(table, ops[0].slots, float(ops[0].norm.epsilon))


@triton.jit
def _weights_of(
    terms: Terms, norms: _Norms, which: tl.tensor, tokens: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Each token's pointer to the weight of one of the norms."""
    site, address = tl.load(norms.table + which * 2), tl.load(norms.table + which * 2 + 1)
    return norm_weights(norms.slots, tl.load(terms.token_slots + tokens, live, 0), site, address)


class _Pages(NamedTuple):
    cache: Any
    block_table: Any
    page_entries: Any
    positions: Any
    KV_HEADS: tl.constexpr


class _Turned(NamedTuple):
    out: Any
    out_stride: Any
    turns: Any
    turns_stride: Any
    pages: _Pages | None
    norms: _Norms | None
    NORMED: tl.constexpr
    """The number of parts, from the first on, whose heads have the norm of the same number."""
    FROM_KEYS: tl.constexpr
    """Whether the values are no part of their own, but the keys under the last norm."""
    SIZE: tl.constexpr
    TURNED: tl.constexpr
    """The number of a head's pairs that RoPE turns."""
    WIDTH: tl.constexpr
    """The lanes of one head: its pairs, rounded up to a power of two."""


@triton.jit
def _store_pairs(
    heads: tl.tensor, places: tl.tuple, low: tl.tensor, high: tl.tensor, wanted: tl.tensor
) -> None:
    tl.store(heads + places[0], low, wanted)
    tl.store(heads + places[1], high, wanted)


@triton.jit
def _turn_heads(
    terms: Terms,
    op: _Turned,
    token: tl.tensor,
    live: tl.tensor,
    block: tl.tensor,
    lanes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = op.SIZE
    part, start, outputs, first = locate(block, terms.ends, BLOCK // op.WIDTH * SIZE)
    tokens = token + tl.arange(0, live.shape[0])[:, None]
    heads, pairs = first // SIZE + lanes // op.WIDTH, lanes % op.WIDTH
    places = pairs, pairs + SIZE // 2
    if op.TURNED < SIZE // 2:  # The values that RoPE leaves alone are paired among themselves.
        is_still = pairs >= op.TURNED
        places = (
            pairs + tl.where(is_still, op.TURNED, 0),
            pairs + tl.where(is_still, SIZE // 2, op.TURNED),
        )
    inside = live & (pairs < SIZE // 2) & (heads * SIZE < outputs)
    first_half = fetch(terms, token, live, part, start, outputs, heads * SIZE + places[0])
    second_half = fetch(terms, token, live, part, start, outputs, heads * SIZE + places[1])

    turned = inside & (pairs < tl.where(part <= KEYS, op.TURNED, 0))
    turns = op.turns + tokens * op.turns_stride + pairs
    cos = tl.load(turns, turned, 1.0).to(tl.float32)
    sin = tl.load(turns + op.TURNED, turned, 0.0).to(tl.float32)
    if op.pages is not None:
        pages, is_kept = op.pages, (part == KEYS) | (part == VALUES)
        rows, is_cached = page_rows(
            *(pages.block_table, pages.page_entries, pages.positions, tokens),
            tl.where(is_kept, live, False),
            *(tl.where(part == VALUES, pages.KV_HEADS, 0) + heads, pages.KV_HEADS),
        )
        cached = pages.cache + rows * SIZE
    if op.norms is not None:
        weights = _weights_of(terms, op.norms, tl.minimum(part, op.NORMED - 1), tokens, live)
        low_weights = tl.load(weights + places[0], inside, 0.0)
        high_weights = tl.load(weights + places[1], inside, 0.0)

    low, high = complete(terms, first_half), complete(terms, second_half)
    out = op.out + tokens * op.out_stride + (start + heads * SIZE)
    if op.norms is not None:
        squares = tl.where(inside, low * low + high * high, 0.0)
        by_head = tl.reshape(squares, (low.shape[0], low.shape[1] // op.WIDTH, op.WIDTH))
        scales = tl.rsqrt(tl.sum(by_head, 2, keep_dims=True) / SIZE + op.norms.epsilon)
        scales = tl.reshape(tl.broadcast_to(scales, by_head.shape), low.shape)
        if op.FROM_KEYS and part == KEYS:
            gains = _weights_of(terms, op.norms, VALUES, tokens, live)
            low_values = (low * scales * tl.load(gains + places[0], inside, 0.0)).to(terms.TYPE)
            high_values = (high * scales * tl.load(gains + places[1], inside, 0.0)).to(terms.TYPE)
            cached_values = cached + pages.KV_HEADS * PAGE * SIZE
            _store_pairs(out + outputs, places, low_values, high_values, inside)
            _store_pairs(cached_values, places, low_values, high_values, inside & is_cached)
        low = tl.where(part < op.NORMED, low * scales * low_weights, low)
        high = tl.where(part < op.NORMED, high * scales * high_weights, high)
    low, high = (low * cos - high * sin).to(terms.TYPE), (high * cos + low * sin).to(terms.TYPE)
    _store_pairs(out, places, low, high, inside)
    if op.pages is not None:
        _store_pairs(cached, places, low, high, inside & is_cached)


class Heads(Epilogue):
    """The norms of heads, RoPE and the KV cache's write, after attention's first projection.

    Its parts are q, k and v, and then any others, which are stored as they are. Without a `write`
    it has only q. `norms` has the norms of its first parts. If it has one more than there are
    parts, the values are that norm of the keys.
    """

    name, function = "heads", _turn_heads

    def __init__(
        self, parts: int, norms: Sequence[Normalize], rotate: Rotate, write: WritePages | None
    ) -> None:
        self._from_keys, self._normed = len(norms) > parts, min(len(norms), parts)
        # Values must be taken from the keys before those are normalized in place.
        self.ops = [*reversed(norms), rotate, *filter(None, [write])]
        self._rotate, self._write = rotate, write
        self._norms = _Norms.of(norms) if norms else None
        self._width = power_of_two(rotate.head_size // 2)
        self.least_lanes = max(16, self._width)

    def operands(self, batch: DeviceBatch) -> _Turned:
        out, turns, pages = self._rotate.x, self._rotate.turns, None
        if self._write:
            cache, kv_heads = self._write.cache, tl.constexpr(self._write.attention.kv_heads)
            pages = _Pages(
                cache.pages, cache.block_table, batch.page_entries, batch.positions, kv_heads
            )
        return _Turned(
            *(out, out.stride(0), turns, turns.stride(0), pages, self._norms),
            NORMED=tl.constexpr(self._normed),
            FROM_KEYS=tl.constexpr(self._from_keys),
            SIZE=tl.constexpr(self._rotate.head_size),
            TURNED=tl.constexpr(turns.shape[1] // 2),
            WIDTH=tl.constexpr(self._width),
        )

    def blocks(self, outputs: Sequence[int], lanes: int) -> int:
        return super().blocks(outputs, lanes // self._width * self._rotate.head_size)


class _Normalized(NamedTuple):
    x: Any
    x_stride: Any
    out: Any
    out_stride: Any
    norms: _Norms
    arrivals: Any
    """For each token, the number of its blocks that are done. It is zero between launches."""
    ADDS: tl.constexpr
    SIZE: tl.constexpr
    WIDTH: tl.constexpr


@triton.jit
def _add_and_normalize(
    terms: Terms,
    op: _Normalized,
    token: tl.tensor,
    live: tl.tensor,
    block: tl.tensor,
    lanes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = op.SIZE
    tokens, columns = token + tl.arange(0, live.shape[0])[:, None], block * BLOCK + lanes
    fetched = fetch(terms, token, live, 0, 0, terms.ends[0], columns)
    x, inside = op.x + tokens * op.x_stride, live & (columns < SIZE)
    if op.ADDS:
        residual = tl.load(x + columns, inside, 0.0)
    weights = _weights_of(terms, op.norms, 0, tokens, live)
    y = complete(terms, fetched).to(terms.TYPE)  # Rounded, as a projection alone would store it.
    if op.ADDS:
        y = y.to(tl.float32) + residual.to(tl.float32)
    tl.store(x + columns, y, inside)

    # One thread does the atomic, so the barrier must put every thread's store before it.
    tl.debug_barrier()
    if tl.atomic_add(op.arrivals + token, 1, sem="acq_rel") == (SIZE - 1) // BLOCK:
        tl.store(op.arrivals + token, 0)
        row = tl.arange(0, op.WIDTH)[None, :]
        wanted = live & (row < SIZE)
        gains = tl.load(weights + row, wanted, 0.0)
        values = tl.load(x + row, wanted, 0.0, cache_modifier=".cg").to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + op.norms.epsilon)
        tl.store(op.out + tokens * op.out_stride + row, values * gains, wanted)


class Normalized(Epilogue):
    """The residual's sum and RMSNorm, after a projection of one part.

    A norm needs a whole row, but one program for each row would leave most of the GPU idle. So each
    program adds its own block to the residual, and the last to arrive normalizes the row. It reads
    the row afresh, so the result does not depend on which one is last. No program waits.
    """

    name, function = "norm", _add_and_normalize

    def __init__(self, normalize: Normalize) -> None:
        self.ops, self._normalize, self._norms = [normalize], normalize, _Norms.of([normalize])
        self._arrivals = normalize.x.new_zeros(len(normalize.x), dtype=torch.int32)

    def operands(self, batch: DeviceBatch) -> _Normalized:
        x, out = self._normalize.x, self._normalize.out
        return _Normalized(
            *(x, x.stride(0), out, out.stride(0), self._norms, self._arrivals),
            ADDS=tl.constexpr(self._normalize.add is not None),
            SIZE=tl.constexpr(x.shape[1]),
            WIDTH=tl.constexpr(power_of_two(x.shape[1])),
        )
