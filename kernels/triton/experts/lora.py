"""The kernels that apply adapters to the experts: `shrink_experts`, and then `expand_experts`.

Between them, `multiply_whole_experts` runs if an adapter has whole matrices there.

They need no list of tiles. The sorted pairs are cut into *windows* of ROWS, and a window into
*runs* of pairs with one key, which is one slot and one expert. Several programs, or *lanes*, share
a window and take its runs in turn. Any order of slots is right, and a sorted batch has fewest runs.
"""

import triton
import triton.language as tl

from ..abi import (
    ADAPTER,
    BASE_BIAS,
    BIAS,
    EXPERT_ROWS,
    FIELDS,
    FIRST_EXPERT_ROW,
    GAIN,
    LORA_RANK,
    SITE,
    WHOLE,
    B,
)
from ..linear.lora import RANKS, load_b, times_a, times_b
from ..linear.whole import WHOLE_OUTS, times_whole
from .product import PART_FIELDS, activated


@triton.jit
def _runs(keys: tl.tensor, pairs: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The key of each of a window's pairs, and the number of its run, or -1 past `count` pairs."""
    live = pairs < count
    own = tl.load(keys + pairs, live, 0)
    before = tl.load(keys + pairs - 1, live & (tl.arange(0, pairs.shape[0]) > 0), -1)
    return own, tl.where(live, tl.cumsum((own != before).to(tl.int32), 0) - 1, -1)


@triton.jit
def _find_update(adapter: tl.tensor, part: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """A pointer to the adapter's update of one expert's part: a row of its directory (abi.py)."""
    directory, row = adapter.to(tl.pointer_type(tl.int64)), tl.load(part + SITE)
    site = directory + row * FIELDS
    has_row = expert < tl.load(site + EXPERT_ROWS)
    return directory + tl.where(has_row, tl.load(site + FIRST_EXPERT_ROW) + expert, row) * FIELDS


@triton.jit(do_not_specialize=["room", "splits"])
def shrink_experts(
    x: tl.tensor,
    x_stride: tl.tensor,
    pair_tokens: tl.tensor,
    shrunk: tl.tensor,
    keys: tl.tensor,
    live_rows: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    room: tl.tensor,
    most_ranks: tl.tensor,
    splits: tl.tensor,
    inputs: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Apply LoRA's A: shrunk = scale * x @ A.T. The grid is (windows, lanes, parts * splits).

    x is as for `multiply_experts`. shrunk: float32 [parts, splits, room, most_ranks].
    """
    pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own_keys, runs = _runs(keys, pairs, tl.load(live_rows) * CHOSEN)
    rows = pairs if pair_tokens is None else tl.load(pair_tokens + pairs, runs >= 0, 0)
    part, split = table + tl.program_id(2) // splits * PART_FIELDS, tl.program_id(2) % splits
    x += rows.to(tl.int64)[:, None] * x_stride
    shrunk += (tl.program_id(2) * room + pairs).to(tl.int64)[:, None] * most_ranks

    for run in range(tl.program_id(1), tl.max(runs) + 1, tl.num_programs(1)):
        key, live = tl.max(tl.where(runs == run, own_keys, 0)), (runs == run)[:, None]
        adapter = tl.load(slots + key // COUNT * FIELDS + ADAPTER)
        update = _find_update(adapter, part, key % COUNT)
        for first in range(0, tl.load(update + LORA_RANK).to(tl.int32), RANKS):
            low = times_a(x, live, inputs, adapter, update, first, split, splits, DEPTH, STAGES)
            tl.store(shrunk + first + tl.arange(0, RANKS)[None, :], low, live)


@triton.jit
def multiply_whole_experts(
    x: tl.tensor,
    x_stride: tl.tensor,
    pair_tokens: tl.tensor,
    products: tl.tensor,
    keys: tl.tensor,
    live_rows: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write over the base's products, with their biases, where an adapter has a whole matrix.

    The grid is (windows, lanes, tiles of outputs * PARTS). products: [pairs, PARTS * outputs].
    """
    pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own_keys, runs = _runs(keys, pairs, tl.load(live_rows) * CHOSEN)
    rows = pairs if pair_tokens is None else tl.load(pair_tokens + pairs, runs >= 0, 0)
    which = tl.program_id(2) % PARTS
    columns = (tl.program_id(2) // PARTS * WHOLE_OUTS + tl.arange(0, WHOLE_OUTS))[None, :]
    x += rows.to(tl.int64)[:, None] * x_stride
    products += (pairs.to(tl.int64)[:, None] * PARTS + which) * outputs + columns

    for run in range(tl.program_id(1), tl.max(runs) + 1, tl.num_programs(1)):
        key, live = tl.max(tl.where(runs == run, own_keys, 0)), (runs == run)[:, None]
        adapter, expert = tl.load(slots + key // COUNT * FIELDS + ADAPTER), key % COUNT
        part = table + (expert * PARTS + which) * PART_FIELDS
        update = _find_update(adapter, part, expert)
        if tl.load(update + WHOLE) != 0:
            y = times_whole(x, live, inputs, adapter, update, columns, outputs)
            bias = tl.load(part + BASE_BIAS)
            if bias != 0:
                y += tl.load(bias.to(tl.pointer_type(tl.float32)) + columns, columns < outputs, 0.0)
            tl.store(products, y, live & (columns < outputs))


@triton.jit
def _adapted(
    product: tl.tensor,
    shrunk: tl.tensor,
    split_stride: tl.tensor,
    splits: tl.tensor,
    adapter: tl.tensor,
    update: tl.tensor,
    part: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    outputs: tl.tensor,
) -> tl.tensor:
    """gain * (base product + shrunk @ B) + biases for one part of a run, in float32.

    product: pointers to the base's product with its bias. shrunk: pointers to the pairs' rows.
    """
    TYPE: tl.constexpr = product.dtype.element_ty
    FLOATS: tl.constexpr = tl.pointer_type(tl.float32)
    inside = columns < outputs
    y = tl.load(product, live & inside, 0.0).to(tl.float32)
    lora_rank = tl.load(update + LORA_RANK).to(tl.int32)
    gain, bias = tl.load(update + GAIN), tl.load(update + BIAS)
    for first in range(0, lora_rank, RANKS):
        weights = load_b(adapter + tl.load(update + B), lora_rank, outputs, first, columns, TYPE)
        ranks = (first + tl.arange(0, RANKS))[None, :]
        low = tl.full((product.shape[0], RANKS), 0, tl.float32)
        for split in range(splits):
            low += tl.load(shrunk + split * split_stride + ranks, live, 0.0)
        y += times_b(low, weights)
    if gain != 0:  # y includes the base's bias, which the gain must not scale.
        address, base_bias = tl.load(part + BASE_BIAS), tl.full(columns.shape, 0, tl.float32)
        if address != 0:
            base_bias = tl.load(address.to(FLOATS) + columns, inside, 0.0)
        y = (y - base_bias) * tl.load((adapter + gain).to(FLOATS) + columns, inside) + base_bias
    if bias != 0:
        y += tl.load((adapter + bias).to(FLOATS) + columns, inside)
    return y


@triton.jit(do_not_specialize=["room", "splits"])
def expand_experts(
    products: tl.tensor,
    out: tl.tensor,
    shrunk: tl.tensor,
    keys: tl.tensor,
    live_rows: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    room: tl.tensor,
    most_ranks: tl.tensor,
    splits: tl.tensor,
    outputs: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTS: tl.constexpr,
) -> None:
    """Apply LoRA's B, gains and biases to the base's products, and then the activation, if any.

    The grid is (windows, lanes, tiles of outputs). out: [pairs, outputs]. With an ACTIVATION,
    `products` has the gate's and the up's side by side. Without one, it is `out` itself.
    """
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own_keys, runs = _runs(keys, pairs, tl.load(live_rows) * CHOSEN)
    rows = pairs.to(tl.int64)[:, None]
    columns = (tl.program_id(2) * OUTS + tl.arange(0, OUTS))[None, :]
    products += rows * PARTS * outputs + columns
    out += rows * outputs + columns
    shrunk += rows * most_ranks
    stride = room.to(tl.int64) * most_ranks

    for run in range(tl.program_id(1), tl.max(runs) + 1, tl.num_programs(1)):
        key, live = tl.max(tl.where(runs == run, own_keys, 0)), (runs == run)[:, None]
        adapter, expert = tl.load(slots + key // COUNT * FIELDS + ADAPTER), key % COUNT
        part = table + expert * PARTS * PART_FIELDS
        update = _find_update(adapter, part, expert)
        if ACTIVATION is not None:
            up_update = _find_update(adapter, part + PART_FIELDS, expert)
            gate = _adapted(
                products, shrunk, stride, splits, adapter, update, part, live, columns, outputs
            )
            up = _adapted(
                products + outputs, shrunk + splits * stride, stride, splits, adapter, up_update,
                part + PART_FIELDS, live, columns, outputs,
            )  # fmt: skip
            tl.store(out, activated(gate, up, ACTIVATION), live & (columns < outputs))
        elif (tl.load(update + LORA_RANK) | tl.load(update + GAIN) | tl.load(update + BIAS)) != 0:
            y = _adapted(
                products, shrunk, stride, splits, adapter, update, part, live, columns, outputs
            )
            tl.store(out, y, live & (columns < outputs))
