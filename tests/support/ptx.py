"""Evaluates the kernels' few lines of inline PTX in Triton's interpreter, which cannot run them.

Each function follows the instruction's definition in NVIDIA's PTX ISA, on arrays of uint32.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from lorafleet.kernels.triton.linear.decoding import (
    decode_pairs,
    load_scale_bytes,
    load_scales,
    load_table,
    load_words,
    split_factor,
)


def _halves(pairs, dtype):
    return torch.from_numpy(pairs[..., None].view(np.int16)).view(dtype).double()


def _pairs(halves, dtype):
    return halves.to(dtype).view(torch.int32).numpy()[..., 0].view(np.uint32)


def _fma(dtype, a, b, c):
    return _pairs(_halves(a, dtype) * _halves(b, dtype) + _halves(c, dtype), dtype)


def _from_floats(dtype, upper, lower):
    return _pairs(torch.from_numpy(np.stack([lower, upper], -1).view(np.float32)), dtype)


def _from_fp8(codes):
    both = np.stack([codes & 255, codes >> 8], -1).astype(np.uint8)
    return _pairs(torch.from_numpy(both).view(torch.float8_e4m3fn), torch.float16)


def _lop3(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _prmt(a, b, selectors):
    source, result = a.astype(np.uint64) | b.astype(np.uint64) << 32, np.zeros_like(a)
    for place in range(4):
        selector = selectors >> 4 * place & 15
        byte = (source >> 8 * (selector & 7) & 255).astype(np.uint32)
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


INSTRUCTIONS = {
    "fma.rn.bf16x2": partial(_fma, torch.bfloat16),
    "fma.rn.f16x2": partial(_fma, torch.float16),
    "cvt.rn.bf16x2.f32": partial(_from_floats, torch.bfloat16),
    "cvt.rn.f16x2.f32": partial(_from_floats, torch.float16),
    "cvt.rn.f16x2.e4m3x2": _from_fp8,
    "mov.b32": lambda bits: bits,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
}


def evaluate(line, constraints, values, *_):
    """Stands in for the interpreter's `create_inline_asm`, for one instruction with one result."""
    name, _, operands = line.removesuffix(";").partition(" ")
    target, *sources = operands.split(", ")
    result, *registers = constraints.split(",")
    assert (target, result) == ("$0", "=r")
    arrays = [
        np.array(value.data).view({"r": np.uint32, "h": np.uint16}[register])
        for value, register in zip(values, registers, strict=True)
    ]
    assert len({array.shape for array in arrays}) == 1, "a value does not fit its register"
    given = [arrays[int(s[1:]) - 1] if s.startswith("$") else int(s, 0) for s in sources]
    handle = TensorHandle(INSTRUCTIONS[name](*given), tl.uint32)
    return SimpleNamespace(get_result=lambda index: handle)


@triton.jit
def decode_tile(out, codes, scales, zeros, levels, FORMAT: tl.constexpr, TYPE: tl.constexpr):
    """Decode 64 x 128 weights by pairs, into the bits of their levels and then of their values."""
    BLOCKS: tl.constexpr = FORMAT.blocks or 1
    rows = tl.arange(0, 64)[:, None]
    scale, zero = load_scales(scales, zeros, rows * BLOCKS + tl.arange(0, BLOCKS)[None, :], FORMAT)
    words, table = load_words(codes, FORMAT, 64), load_table(levels, FORMAT)
    for SCALED in tl.static_range(2):
        values = decode_pairs(words, scale, zero, table, FORMAT, TYPE, SCALED)
        places = (SCALED * 64 + rows) * 128 + tl.arange(0, 128)[None, :]
        tl.store(out + places, values.to(tl.int16, bitcast=True))


@triton.jit
def decode_fp4_tile(out, codes, scales, FORMAT: tl.constexpr, TYPE: tl.constexpr):
    """Decode one slice of 64 outputs by pairs, into the bits of their values."""
    _, scales = split_factor(scales, FORMAT)
    words, scale = load_words(codes, FORMAT, 64), load_scale_bytes(scales, FORMAT, 64)
    values = decode_pairs(words, scale, 0, (), FORMAT, TYPE, True)
    places = tl.arange(0, 64)[:, None] * FORMAT.depth + tl.arange(0, FORMAT.depth)[None, :]
    tl.store(out + places, values.to(tl.int16, bitcast=True))
