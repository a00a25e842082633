"""Matrix multiplication by the base's packed weights, which are dequantized in registers."""

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..abi import CODES, OUTPUTS, ROW_UNIT, SCALES, ZEROS, tiles_for
from ..device import Device
from .decoding import (
    FP4_GAIN,
    decode_pairs,
    exact_levels,
    exact_values,
    load_scale_bytes,
    load_scales,
    load_table,
    load_words,
    split_factor,
    unchanged,
)
from .packing import MOST_OUTPUTS, PANEL, QUAD, Matrix

_UNPACKED_ROWS = 64
_FEW_ROWS = tl.constexpr(32)  # Up to here, a tile has registers to spare for a second set of sums.


@triton.jit
def _height(outputs: tl.tensor) -> tl.tensor:
    return (outputs + PANEL - 1) // PANEL * PANEL


@triton.jit
def read_values(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    wanted: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """The exact values at some `rows` and stored `columns` of a matrix, in float32.

    The first six arguments are fields of a `Matrix`. A value that is not `wanted` is zero.
    """
    CODE: tl.constexpr = FORMAT.code
    if CODE == "dense":
        width = (inputs + ROW_UNIT - 1) // ROW_UNIT * ROW_UNIT
        values = tl.load(codes + rows * width + columns, wanted, 0.0).to(tl.float32)
    else:
        DEPTH: tl.constexpr = FORMAT.depth
        BLOCKS: tl.constexpr = FORMAT.blocks
        WORDS: tl.constexpr = FORMAT.words
        row, place = columns // DEPTH * _height(outputs) + rows, (columns % DEPTH).to(tl.int32)
        turn, word = place // 2 // WORDS, place // 2 % WORDS
        in_panel = (word // QUAD * PANEL + row % PANEL) * QUAD + word % QUAD
        words = tl.load(codes + row // PANEL * PANEL * WORDS + in_panel, wanted, 0)
        code = words >> turn * FORMAT.turn_shift + place % 2 * FORMAT.second_shift
        block = row * BLOCKS + place * BLOCKS // DEPTH if BLOCKS else rows
        factor, scales = split_factor(scales, FORMAT)
        scale, zero = load_scales(scales, zeros, tl.where(wanted, block, 0), FORMAT)
        values = tl.where(wanted, exact_levels(code, zero, levels, FORMAT) * (scale * factor), 0.0)
    return values


@triton.jit
def _tile_scales(
    scales: tl.tensor,
    zeros: tl.tensor,
    FORMAT: tl.constexpr,
    OUTS: tl.constexpr,
    REPEATS: tl.constexpr = 1,
) -> tuple[tl.tensor, tl.tensor]:
    """The scales and zero points of a tile in one slice, as [OUTS, blocks * REPEATS]."""
    COLUMNS: tl.constexpr = (FORMAT.blocks or 1) * REPEATS
    scale, zero = load_scales(scales, zeros, tl.arange(0, OUTS * COLUMNS) // REPEATS, FORMAT)
    if COLUMNS == 1:
        scale, zero = scale[:, None], zero[:, None]
    else:
        scale, zero = tl.reshape(scale, (OUTS, COLUMNS)), tl.reshape(zero, (OUTS, COLUMNS))
    return scale, zero


@triton.jit(do_not_specialize=["outputs"])
def unpack(
    out: tl.tensor,
    out_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    outputs: tl.tensor,
    FORMAT: tl.constexpr,
    OUTS: tl.constexpr,
) -> None:
    """Dequantize a matrix into rows. The grid is (tiles of outputs, slices)."""
    DEPTH: tl.constexpr = FORMAT.depth
    BLOCKS: tl.constexpr = FORMAT.blocks
    first = tl.program_id(0).to(tl.int64) * OUTS
    stored = tl.program_id(1).to(tl.int64) * _height(outputs) + first
    block = stored * BLOCKS if BLOCKS else first
    if zeros is not None:
        zeros += block
    factor, scales = split_factor(scales, FORMAT)
    scale, zero = _tile_scales(scales + block, zeros, FORMAT, OUTS)
    words = load_words(codes + stored * FORMAT.words, FORMAT, OUTS)
    rows = first + tl.arange(0, OUTS)[:, None]
    out += rows * out_stride + (tl.program_id(1) * DEPTH + tl.arange(0, DEPTH))[None, :]
    tl.store(out, exact_values(words, scale * factor, zero, levels, FORMAT), rows < outputs)


def dense_rows(device: Device, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """A matrix as cuBLAS takes it: [outputs, matrix.inputs] of `dtype`, with aligned rows.

    A dense matrix of that type gives a view. Any other is decoded into scratch by one kernel. The
    columns stay in their stored order, so with an act-order x must first go through `reorder`.
    """
    if matrix.format.code == "dense":
        return matrix.codes.to(dtype)[:, : matrix.inputs]
    slices = len(matrix.codes)
    out = matrix.codes.new_empty(matrix.outputs, slices * matrix.format.depth, dtype=dtype)
    device.launch(
        unpack,
        (tiles_for(matrix.outputs, _UNPACKED_ROWS), slices),
        *(out, out.stride(0), matrix.codes, matrix.scales, matrix.zeros, matrix.levels),
        matrix.outputs,
        FORMAT=matrix.format,
        OUTS=_UNPACKED_ROWS,
    )
    return out[:, : matrix.inputs]


@triton.jit
def _address(field: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(TYPE)), 16)


@triton.jit
def _multiply_dense(
    x: tl.tensor,
    live: tl.tensor,
    inputs: tl.tensor,
    part: tl.tensor,
    rows: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    FORMAT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The product by some `rows` of a dense weight, over its slices from `begin` to `end`."""
    CODE_TYPE: tl.constexpr = FORMAT.code_type
    width, step = (inputs + ROW_UNIT - 1) // ROW_UNIT * ROW_UNIT, tl.arange(0, DEPTH)
    codes = _address(part + CODES, CODE_TYPE) + (rows * width + step[None, :])
    x += step[:, None]
    sums = tl.full((rows.shape[0], x.shape[1]), 0, tl.float32)
    for start in range(begin * DEPTH, end * DEPTH, DEPTH):
        start = tl.multiple_of(start, DEPTH)
        weights = tl.load(codes + start, step[None, :] < width - start, 0.0)
        values = tl.load(x + start, live & (step[:, None] < inputs - start), 0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
    return sums


@triton.jit
def _multiply_packed(
    x: tl.tensor,
    live: tl.tensor,
    inputs: tl.tensor,
    part: tl.tensor,
    levels: tl.tensor,
    first: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    FORMAT: tl.constexpr,
    OUTS: tl.constexpr,
) -> tl.tensor:
    """The product by OUTS outputs of a quantized weight, over its slices from `begin` to `end`.

    With pairs, a scale multiplies the float32 sums where it serves all inputs, or a whole slice
    of a small tile. Otherwise it multiplies the levels.
    """
    tl.static_assert(OUTS <= MOST_OUTPUTS)
    TYPE: tl.constexpr = x.dtype.element_ty
    ROWS: tl.constexpr = x.shape[1]
    DEPTH: tl.constexpr = FORMAT.depth
    BLOCKS: tl.constexpr = FORMAT.blocks
    WORDS: tl.constexpr = FORMAT.words
    PTX: tl.constexpr = FORMAT.ptx
    SCALE_TYPE: tl.constexpr = FORMAT.scale_type
    IS_FP4_PAIRS: tl.constexpr = PTX and FORMAT.code == "fp4"
    IS_SMALL: tl.constexpr = PTX and ROWS <= _FEW_ROWS
    # Triton fetches a scale ahead only if the weights depend on it, as they do on its zero point.
    IS_FETCHED: tl.constexpr = FORMAT.zeros == "in scales" and OUTS >= 128
    ON_SUMS: tl.constexpr = IS_SMALL and BLOCKS == 1 and IS_FETCHED
    ON_LEVELS: tl.constexpr = BLOCKS > 0 and not ON_SUMS
    # Triton fetches a tile with fewer values than threads very badly, so a lone scale comes twice.
    REPEATS: tl.constexpr = 2 if BLOCKS == 1 and not ON_SUMS else 1

    height = _height(tl.load(part + OUTPUTS).to(tl.int32))
    stored = begin.to(tl.int64) * height + first
    block = stored * BLOCKS if BLOCKS else first
    codes = _address(part + CODES, tl.uint32) + stored * WORDS
    factor, scales = split_factor(_address(part + SCALES, SCALE_TYPE), FORMAT)
    scales += block
    zeros = _address(part + ZEROS, tl.int32) + block
    table = load_table(levels, FORMAT)
    if not BLOCKS:
        scale, zero = _tile_scales(scales, zeros, FORMAT, OUTS)
    step = tl.arange(0, DEPTH)[:, None]
    x += step + begin * DEPTH
    left = inputs - begin * DEPTH
    sums = tl.full((OUTS, ROWS), 0, tl.float32)
    for _ in range(end - begin):
        values = tl.load(x, live & (step < left), 0.0)
        x, left = x + DEPTH, left - DEPTH
        if IS_FP4_PAIRS:
            scale, zero = load_scale_bytes(scales, FORMAT, OUTS), 0
        elif BLOCKS:
            scale, zero = _tile_scales(scales, zeros, FORMAT, OUTS, REPEATS)
        if BLOCKS:
            scales, zeros = scales + height * BLOCKS, zeros + height * BLOCKS
        words = load_words(codes, FORMAT, OUTS)
        codes += height * WORDS
        if PTX:
            weights = decode_pairs(words, scale, zero, table, FORMAT, TYPE, ON_LEVELS)
        else:
            weights = exact_values(words, scale * factor, zero, levels, FORMAT).to(TYPE)
        if ON_SUMS:
            sums = tl.fma(tl.dot(weights, values), scale, sums)
        else:
            sums = tl.dot(weights, values, sums, input_precision="ieee")
            if IS_SMALL:
                sums = unchanged(sums)
    if PTX and not BLOCKS:
        sums *= scale
    if IS_FP4_PAIRS:
        sums *= factor * FP4_GAIN
    return sums


@triton.jit
def multiply_tile(
    x: tl.tensor,
    live: tl.tensor,
    inputs: tl.tensor,
    part: tl.tensor,
    levels: tl.tensor,
    first: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTS: tl.constexpr,
    DEPTH: tl.constexpr = 0,
) -> tl.tensor:
    """One split's share of W[first : first + OUTS] @ x.T, as float32 [OUTS, ROWS].

    x: [1, ROWS] pointers to the tokens' rows, of which only the `live` are read. `part` points to
    the weight's row of a projection's table. The weight is the left operand, which tensor cores
    can take from registers. Outputs past the weight's last are arbitrary. DEPTH is the number of
    inputs to read at a time from a dense weight, or 0 for its format's.
    """
    IS_DENSE: tl.constexpr = FORMAT.code == "dense"
    SLICE: tl.constexpr = DEPTH if DEPTH and IS_DENSE else FORMAT.depth
    slices = (inputs + SLICE - 1) // SLICE
    begin, end = split * slices // splits, (split + 1) * slices // splits
    if IS_DENSE:
        rows = tl.minimum(first + tl.arange(0, OUTS), tl.load(part + OUTPUTS) - 1)[:, None]
        sums = _multiply_dense(x, live, inputs, part, rows, begin, end, FORMAT, SLICE)
    else:
        sums = _multiply_packed(x, live, inputs, part, levels, first, begin, end, FORMAT, OUTS)
    return sums


@triton.jit(do_not_specialize=["rows"])
def reorder(
    x: tl.tensor,
    x_stride: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Permute the columns of x into a quantized weight's act-order.

    out[t, i] = x[t, order[i]], or zero where order[i] is -1. out: [rows, width].
    """
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sources = tl.load(order + columns, columns < width, -1)
    values = tl.load(x + tokens * x_stride + sources, (tokens < rows) & (sources >= 0), 0.0)
    tl.store(out + tokens * width + columns, values, (tokens < rows) & (columns < width))
