"""Turns a quantized weight's words of codes into numbers, in registers. `Matrix` has the layout.

There are two ways. `exact_values` takes one code at a time in float32, on any device. A product by
packed weights would be bound by its instructions, so on NVIDIA's GPUs `decode_pairs` works on
*pairs*: two 16-bit floats in one uint32. The compiler does not find the instructions for pairs by
itself, so each is a line of inline PTX. The interpreter cannot run those, and the tests evaluate
them in its place.
"""

import triton
import triton.language as tl

from .packing import FACTOR_BYTES, PANEL, QUAD, TABLE_LEVELS

_BOTH = tl.constexpr(0x10001)  # The factor that repeats 16 bits in both halves of a pair.
FP4_GAIN = tl.constexpr(2.0**14)
"""The factor that FP4's values lack, when `decode_pairs` has made them."""


@triton.jit
def load_words(codes: tl.tensor, FORMAT: tl.constexpr, OUTS: tl.constexpr) -> tl.tensor:
    """The words of OUTS outputs in one slice, as uint32 [OUTS, words], from their first word."""
    WORDS: tl.constexpr = FORMAT.words
    words = tl.load(codes + tl.arange(0, OUTS * WORDS)).to(tl.uint32)
    words = tl.reshape(words, (OUTS // PANEL, WORDS // QUAD, PANEL, QUAD))
    return tl.reshape(tl.permute(words, (0, 2, 1, 3)), (OUTS, WORDS))


@triton.jit
def split_factor(scales: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The factor of all of a matrix's scales, and where they start, from `Matrix.scales`."""
    IS_FP4: tl.constexpr = FORMAT.code == "fp4"
    if IS_FP4:
        factor = tl.load(scales.to(tl.pointer_type(tl.float32)))
        scales += FACTOR_BYTES
    else:
        factor = 1.0
    return factor, scales


@triton.jit
def load_scale_bytes(scales: tl.tensor, FORMAT: tl.constexpr, OUTS: tl.constexpr) -> tl.tensor:
    """FP4's scales of OUTS outputs in one slice, as uint32 [OUTS, blocks] for `decode_pairs`.

    Triton fetches ahead only four bytes or more for each thread. So the scales are read as words,
    and a row's lone word comes twice.
    """
    BLOCKS: tl.constexpr = FORMAT.blocks
    if BLOCKS >= 4:
        words = tl.load(
            scales.to(tl.pointer_type(tl.uint32)) + tl.arange(0, 2 * OUTS) * BLOCKS // 8
        )
        words = tl.reshape(words, (OUTS, 2, 1))
        index = tl.reshape(tl.arange(0, BLOCKS) % 4, (1, 2, BLOCKS // 2))
        pairs = tl.reshape(_permute(words, 0, 0x4040 + 0x0101 * index), (OUTS, BLOCKS))
    else:
        found = tl.load(scales + tl.arange(0, OUTS * BLOCKS)).to(tl.uint32)
        pairs = tl.reshape(found, (OUTS, BLOCKS)) * _BOTH
    return pairs


@triton.jit
def load_scales(
    scales: tl.tensor, zeros: tl.tensor, at: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scales at some indices in float32, without the factor, and their int32 zero points."""
    ZEROS: tl.constexpr = FORMAT.zeros
    IS_FP4: tl.constexpr = FORMAT.code == "fp4"
    scale = tl.load(scales + at)
    if IS_FP4:
        scale = _float(scale.to(tl.int32) << 7, tl.float16)
    scale = scale.to(tl.float32)
    if ZEROS == "in scales":
        bits = scale.to(tl.int32, bitcast=True)
        scale, zero = (bits & -256).to(tl.float32, bitcast=True), bits & 255
    elif ZEROS == "apart":
        zero = tl.load(zeros + at)
    else:
        MIDDLE: tl.constexpr = 2 ** (FORMAT.bits - 1)
        zero = tl.full(at.shape, MIDDLE, tl.int32)
    return scale, zero


@triton.jit
def _by_turn(words: tl.tensor, TURNS: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Shift words right by BITS for each turn, into [outputs, TURNS, words]."""
    return words[:, None, :] >> (tl.arange(0, TURNS) * BITS).to(tl.uint32)[None, :, None]


@triton.jit
def _by_block(values: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """Reshape a slice's values, which are in the inputs' order, as [outputs, BLOCKS, the rest]."""
    return tl.reshape(values, (values.shape[0], BLOCKS, values.numel // values.shape[0] // BLOCKS))


@triton.jit
def _float(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The 16-bit float with the low half of `bits`."""
    return bits.to(tl.uint16).to(TYPE, bitcast=True)


@triton.jit
def exact_levels(
    codes: tl.tensor, zero: tl.tensor, levels: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """The float32 level of the code in the lowest bits of each value."""
    CODE: tl.constexpr = FORMAT.code
    MASK: tl.constexpr = 2**FORMAT.bits - 1
    codes = codes.to(tl.int32) & MASK
    if CODE == "table4":
        level = tl.load(levels + codes)
    elif CODE == "fp8":  # Build float16 bits, since not every GPU converts e4m3.
        level = _float((codes & 127) << 7 | (codes & 128) << 8, tl.float16).to(tl.float32) * 256
    elif CODE == "fp4":
        level = _float((codes & 7) << 9 | (codes & 8) << 12, tl.float16).to(tl.float32) * FP4_GAIN
    else:  # Build the bits of 2 ** 23 + code: converting an integer is several times slower.
        level = (codes | 0x4B000000).to(tl.float32, bitcast=True)
        level -= (zero | 0x4B000000).to(tl.float32, bitcast=True)
    return level


@triton.jit
def exact_values(
    words: tl.tensor, scale: tl.tensor, zero: tl.tensor, levels: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """The checkpoint's values of a slice, as float32 [outputs, depth].

    words: [outputs, words]. scale, zero: [outputs, blocks].
    """
    first = _by_turn(words, FORMAT.turns, FORMAT.turn_shift)
    SECOND: tl.constexpr = FORMAT.second_shift
    codes = _by_block(tl.join(first, first >> SECOND), scale.shape[1])
    values = exact_levels(codes, zero[:, :, None], levels, FORMAT) * scale[:, :, None]
    return tl.reshape(values, (words.shape[0], FORMAT.depth))


@triton.jit
def _ptx(LINE: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """One instruction on three registers of 32 bits."""
    return tl.inline_asm_elementwise(LINE, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """a * b + c, on pairs."""
    if tl.bfloat16 == TYPE:
        pairs = _ptx("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)
    else:
        pairs = _ptx("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)
    return pairs


@triton.jit
def _mask_xor(bits: tl.tensor, MASK: tl.constexpr, other: tl.tensor) -> tl.tensor:
    """(bits & MASK) ^ other. As plain ops, that takes two instructions if `other` is a constant."""
    return _ptx("lop3.b32 $0, $1, $2, $3, 0x6a;", bits, MASK, other)


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Pick four of the eight bytes of (low, high), by the four lowest nibbles of `selectors`."""
    return _ptx("prmt.b32 $0, $1, $2, $3;", low, high, selectors)


@triton.jit
def _twice(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Round each float32 into both halves of a pair."""
    if tl.bfloat16 == TYPE:
        pairs = _ptx("cvt.rn.bf16x2.f32 $0, $1, $2;", values, values, 0)
    else:
        pairs = _ptx("cvt.rn.f16x2.f32 $0, $1, $2;", values, values, 0)
    return pairs


@triton.jit
def unchanged(sums: tl.tensor) -> tl.tensor:
    """The same float32 sums, through a move that the assembler drops.

    If nothing in a loop reads a product's sums, Triton cuts the product into one for each 16 inputs
    on Hopper, each with seven more instructions. That pays only in large tiles.
    """
    return _ptx("mov.b32 $0, $1;", sums, 0, 0).to(tl.float32, bitcast=True)


@triton.jit
def _integer_pairs(
    words: tl.tensor, zero: tl.tensor, FORMAT: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Integer codes less their zero points.

    A code is put into the mantissa of BASE, the float whose last place is worth one.
    """
    BITS: tl.constexpr = FORMAT.bits
    ZEROS: tl.constexpr = FORMAT.zeros
    IS_BFLOAT: tl.constexpr = tl.bfloat16 == TYPE
    BASE: tl.constexpr = (0x4300 if IS_BFLOAT else 0x6400) * _BOTH
    MINUS_ONE: tl.constexpr = (0xBF80 if IS_BFLOAT else 0xBC00) * _BOTH
    codes, zero = _by_block(_by_turn(words, 16 // BITS, BITS), zero.shape[1]), zero[:, :, None]
    if BITS == 8 and IS_BFLOAT:
        # Only seven bits fit. The eighth goes into an exponent, to subtract 128 if set, or 256.
        top = _mask_xor(codes, 0x80 * _BOTH, BASE | 0x80 * _BOTH)
        pairs = _fma(top, MINUS_ONE, _mask_xor(codes, 0x7F * _BOTH, BASE), TYPE)
        if ZEROS != "none":
            pairs = _fma(_twice((zero - 128).to(tl.float32), TYPE), MINUS_ONE, pairs, TYPE)
    else:
        raised = _mask_xor(codes, (2**BITS - 1) * _BOTH, BASE)
        pairs = _fma(zero * _BOTH + BASE, MINUS_ONE, raised, TYPE)
    return pairs


@triton.jit
def _fp8_pairs(words: tl.tensor, FORMAT: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """FP8 codes, converted by the hardware or else by moving their bits."""
    NATIVE: tl.constexpr = FORMAT.native
    IS_BFLOAT: tl.constexpr = tl.bfloat16 == TYPE
    if NATIVE:
        codes = _by_turn(words, 2, 16).to(tl.uint16)
        pairs = tl.inline_asm_elementwise(
            "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [codes], tl.uint32, True, 1
        )
        if IS_BFLOAT:  # A level has four significant bits, so it fits a float32's upper half.
            first = _float(pairs, tl.float16).to(tl.float32)
            pairs = _permute(first, _float(pairs >> 16, tl.float16).to(tl.float32), 0x7632)
    else:  # The factor makes up for the wider exponent's bias, which also mends subnormal codes.
        SHIFT: tl.constexpr = 4 if IS_BFLOAT else 7
        FACTOR: tl.constexpr = (0x7B80 if IS_BFLOAT else 0x5C00) * _BOTH  # 2 ** 120, or 2 ** 8.
        on_top = words[:, None, :] << (8 - 8 * tl.arange(0, 2)).to(tl.uint32)[None, :, None]
        moved = _mask_xor(on_top, 0x8000 * _BOTH, on_top >> 8 - SHIFT & (0x7F << SHIFT) * _BOTH)
        pairs = _fma(moved, FACTOR, 0, TYPE)
    return pairs


@triton.jit
def _fp4_pairs(words: tl.tensor, scale: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """FP4 codes times their scales, exactly but for FP4_GAIN. `scale` is `load_scale_bytes`'s.

    A code's bits are moved into a float's fields. In bfloat16 they read as 2 ** -112 of what they
    do in float16, and the scale's exponent makes up for that.
    """
    if tl.bfloat16 == TYPE:
        # One multiplication moves a lone code twice: its sign to bit 15, and the rest to bit 6.
        halves = _by_turn(words, 2, 8)[:, :, None, :]
        nibble = (4 * tl.arange(0, 2)).to(tl.uint32)[None, None, :, None]
        moved = (halves & (15 * _BOTH) << nibble) * (0x1040 >> nibble) & 0x81C0 * _BOTH
        scale = scale * 16 + (224 << 7) * _BOTH
    else:
        on_top = words[:, None, :] << (12 - 4 * tl.arange(0, 4)).to(tl.uint32)[None, :, None]
        moved = _mask_xor(on_top, 0x8000 * _BOTH, on_top >> 3 & 0x0E00 * _BOTH)
        scale = scale * 128
    return _fma(_by_block(moved, scale.shape[1]), scale[:, :, None], 0, TYPE)


@triton.jit
def load_table(levels: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """The bytes of a table's 16-bit levels in eight words, for `decode_pairs`, if it needs them."""
    IS_NEEDED: tl.constexpr = FORMAT.code == "table4" and FORMAT.ptx
    table: tl.tuple = ()
    if IS_NEEDED:
        for index in tl.static_range(8):
            table += (tl.load(levels + TABLE_LEVELS + index).to(tl.uint32, bitcast=True),)
    return table


@triton.jit
def _table_pairs(words: tl.tensor, table: tl.tuple) -> tl.tensor:
    """The levels of 4-bit codes, four at a time: first their low bytes, and then their high bytes.

    A permute looks up eight bytes, so each half of the table takes one, and a third picks the half.
    """
    index = _by_turn(words & 0x77777777, 2, 16)
    half = _by_turn(_mask_xor(words >> 1, 0x44444444, 0x32103210), 2, 16)
    low = _permute(_permute(table[0], table[1], index), _permute(table[2], table[3], index), half)
    high = _permute(_permute(table[4], table[5], index), _permute(table[6], table[7], index), half)
    pairs = tl.join(_permute(low, high, 0x5140), _permute(low, high, 0x7362))
    return tl.permute(pairs, (0, 1, 3, 2))


@triton.jit
def decode_pairs(
    words: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    table: tl.tuple,
    FORMAT: tl.constexpr,
    TYPE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """The levels of a slice, as [outputs, depth] of a 16-bit TYPE, times their scales if SCALED.

    The arguments are as for `exact_values`. The levels of integer and FP8 codes are exact. A
    table's levels are rounded to TYPE, and so are the scales. FP4 is as `_fp4_pairs` has it.
    """
    CODE: tl.constexpr = FORMAT.code
    if CODE == "table4":
        pairs = _table_pairs(words, table)
    elif CODE == "fp8":
        pairs = _fp8_pairs(words, FORMAT, TYPE)
    elif CODE == "fp4":
        pairs = _fp4_pairs(words, scale, TYPE)
    else:
        pairs = _integer_pairs(words, zero, FORMAT, TYPE)
    if SCALED and CODE != "fp4":
        pairs = _fma(_by_block(pairs, scale.shape[1]), _twice(scale, TYPE)[:, :, None], 0, TYPE)
    halves = tl.join(_float(pairs, TYPE), _float(pairs >> 16, TYPE))
    return tl.reshape(halves, (words.shape[0], FORMAT.depth))
