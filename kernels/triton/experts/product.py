"""The kernels of the experts' base product, which is grouped by expert and knows no adapter."""

import triton
import triton.language as tl

from ..abi import BASE_BIAS, FIELDS, ROW_UNIT
from ..linear.matmul import multiply_tile
from ..rowwise import gated
from .routing import FIRST_PAIR, FIRST_TILE, PAIR_COUNT, TILE_EXPERT, TILE_FIELDS

# A stage's table is [experts, parts, PART_FIELDS]. A row starts as a projection's does (abi.py). It
# goes on with the address of the weight's act-order, its number of stored inputs, and the number of
# its kind: experts of one kind are stored alike, and share a launch.
ORDER, INPUTS, KIND, PART_FIELDS = (tl.constexpr(FIELDS.value + index) for index in range(4))


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """An `ExpertActivation` of float32 values. A NaN stays one."""
    if ACTIVATION == "silu" or ACTIVATION == "gelu_tanh":
        y = gated(gate, up, ACTIVATION)
    else:
        LIMIT: tl.constexpr = ACTIVATION.limit
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        y = gate / (1 + tl.exp(-(gate * ACTIVATION.alpha))) * (up + 1)
    return y


@triton.jit
def _linear(
    x: tl.tensor,
    live: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    part: tl.tensor,
    levels: tl.tensor,
    first: tl.tensor,
    FORMAT: tl.constexpr,
    REORDERED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A tile of W @ x.T + bias for one expert's part, as [OUTS, ROWS] in the type of x."""
    if REORDERED:
        inputs = (tl.load(part + INPUTS).to(tl.int32) + ROW_UNIT - 1) // ROW_UNIT * ROW_UNIT
    sums = multiply_tile(x, live, inputs, part, levels, first, 0, 1, FORMAT, ROWS, OUTS, DEPTH)
    bias, columns = tl.load(part + BASE_BIAS), (first + tl.arange(0, OUTS))[:, None]
    if bias != 0:
        sums += tl.load(bias.to(tl.pointer_type(tl.float32)) + columns, columns < outputs, 0.0)
    return sums.to(x.dtype.element_ty)


@triton.jit(do_not_specialize=["kind", "activates"])
def multiply_experts(
    x: tl.tensor,
    x_up: tl.tensor,
    x_stride: tl.tensor,
    pair_tokens: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    levels: tl.tensor,
    up_levels: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    kind: tl.tensor,
    activates: tl.tensor,
    FORMAT: tl.constexpr,
    UP_FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    REORDERED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiply each pair by its expert's weights. The grid is (tiles * tiles of outputs).

    x has a row for each pair, or for each token if `pair_tokens` is given. Without UP_FORMAT, out
    is [pairs, outputs]. With it, a second weight multiplies x_up, and out holds the gated
    activation of both products if `activates`, or else both side by side.
    """
    output_tiles = (outputs + OUTS - 1) // OUTS
    tile = tiles + tl.program_id(0) // output_tiles * TILE_FIELDS
    count = tl.load(tile + PAIR_COUNT)
    part = table + tl.load(tile + TILE_EXPERT) * (1 if UP_FORMAT is None else 2) * PART_FIELDS
    if (count == 0) | (tl.load(part + KIND) != kind):
        return
    # Neighbouring programs share a tile of weights, so that the cache serves all but the first.
    index = tl.program_id(0) - tl.load(tile + FIRST_TILE) * output_tiles
    row_tiles = (count + ROWS - 1) // ROWS
    first = index // row_tiles * OUTS
    offsets = (index % row_tiles * ROWS + tl.arange(0, ROWS))[None, :]
    pairs, live = tl.load(tile + FIRST_PAIR).to(tl.int64) + offsets, offsets < count
    rows = pairs if pair_tokens is None else tl.load(pair_tokens + pairs, live, 0).to(tl.int64)

    columns = (first + tl.arange(0, OUTS))[:, None]
    inside = live & (columns < outputs)
    y = _linear(
        x + rows * x_stride, live, inputs, outputs, part, levels, first,
        FORMAT, REORDERED, ROWS, OUTS, DEPTH,
    )  # fmt: skip
    width = outputs
    if UP_FORMAT is not None:
        up = _linear(
            x_up + rows * x_stride, live, inputs, outputs, part + PART_FIELDS, up_levels, first,
            UP_FORMAT, REORDERED, ROWS, OUTS, DEPTH,
        )  # fmt: skip
        if activates:
            y = activated(y.to(tl.float32), up.to(tl.float32), ACTIVATION).to(y.dtype)
        else:
            width = 2 * outputs
            tl.store(out + pairs * width + outputs + columns, up, inside)
    tl.store(out + pairs * width + columns, y, inside)


@triton.jit(do_not_specialize=["room"])
def reorder_pairs(
    x: tl.tensor,
    x_stride: tl.tensor,
    pair_tokens: tl.tensor,
    keys: tl.tensor,
    live_rows: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    room: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copy each pair's inputs in its expert's act-order, with zeros for padding.

    x is as for `multiply_experts`. out: [parts, room, width]. The grid is (pairs, columns, parts).
    """
    pairs = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = pairs < tl.load(live_rows) * CHOSEN
    rows = pairs if pair_tokens is None else tl.load(pair_tokens + pairs, live, 0).to(tl.int64)
    part = table + (tl.load(keys + pairs, live, 0) % COUNT * PARTS + tl.program_id(2)) * PART_FIELDS
    order, stored = tl.load(part + ORDER), live & (columns < tl.load(part + INPUTS))
    moved = tl.load(order.to(tl.pointer_type(tl.int32)) + columns, stored & (order != 0), 0)
    sources = tl.where(order != 0, moved, columns)
    values = tl.load(x + rows * x_stride + sources, stored & (sources >= 0), 0.0)
    out += (tl.program_id(2) * room + pairs) * width
    tl.store(out + columns, values, live & (columns < width))
