"""The FP8 and FP4 codes that several quantizers share, and their scales.

The quantizers differ in their tensors' names, and in how one scale is made of two.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.weights import E2M1, QuantizedWeight
from ..errors import ModelError
from .stored import Stored, covering

Block = tuple[int, int]
"""The outputs and the inputs that share a scale."""

_NVFP4_GROUP, _MXFP4_GROUP = 16, 32
_FP8_NAN, _E8M0_NAN = 0x7F, 0xFF
_ROWS = 1024  # How many rows are searched for a NaN at a time.


def checked_block(sizes: object, field: str) -> Block:
    """The block that a field of the quantization_config gives. Raises ModelError."""
    match sizes:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise ModelError(f"The checkpoint's {field} must be two positive integers, not {sizes}.")


def read_fp8(stored: Stored, scales: Tensor, groups: Tensor) -> QuantizedWeight:
    """Read the e4m3 codes in `weight`. scales: [out, groups]."""
    values = stored.mapped("weight", stored.outputs, stored.inputs)
    if values.dtype != torch.float8_e4m3fn:
        raise stored.fault("weight", f"has scales and the type {values.dtype}, which is not read")
    codes = values.view(torch.uint8)[stored.rows][:, stored.columns]
    codes = codes.clone(memory_format=torch.contiguous_format)
    has_nan = any((rows & _FP8_NAN).max() == _FP8_NAN for rows in codes.split(_ROWS))
    if has_nan or scales.abs().max() >= 256:
        raise stored.fault("weight", "holds a NaN, or has a scale of 256 or more")
    return stored.part("fp8", codes, scales, groups)


def read_fp8_blocks(stored: Stored, suffix: str, block: Block | None) -> QuantizedWeight:
    """Read an FP8 weight whose scales, in `suffix`, are by tensor, by output or by `block`.

    The last blocks of either axis may be partial.
    """
    outputs, inputs = stored.outputs, stored.inputs
    is_power = stored.dtype(suffix) in ("U8", "F8_E8M0")
    scales = _powers_of_two(stored, suffix) if is_power else stored.scales(suffix)
    saved_shape = list(scales.shape)
    scales = scales.flatten(1) if scales.ndim > 1 else scales.reshape(scales.numel(), 1)
    blocks = [*([block] if block else []), (outputs, inputs), (1, inputs)]
    height, width = block or (outputs, inputs)
    if outputs <= height and outputs % 2 == 0:  # A fused gate and up never share one scale.
        blocks.append((outputs // 2, width))
    for height, width in blocks:
        if scales.shape == (-(-outputs // height), -(-inputs // width)):
            by_output = scales[torch.arange(outputs) // height]
            return read_fp8(stored, by_output, torch.arange(inputs) // width)
    wanted = f"blocks of {block[0]} x {block[1]}" if block else "one scale"
    raise stored.fault(
        suffix, f"has the shape {saved_shape}, which is not {wanted} for {outputs} x {inputs}"
    )


def read_nvfp4(stored: Stored, codes_suffix: str, factor: float) -> QuantizedWeight:
    """Read NVFP4: codes times an e4m3 `weight_scale` for each 16 inputs, times `factor`."""
    suffix = "weight_scale"
    if stored.dtype(suffix) not in (None, "F8_E4M3"):
        raise stored.fault(suffix, f"has the type {stored.dtype(suffix)}, and NVFP4's is F8_E4M3")
    scales = stored.mapped(suffix, stored.outputs, -(-stored.inputs // _NVFP4_GROUP))
    if scales.view(torch.uint8).max() >= _FP8_NAN:
        raise stored.fault(suffix, "holds a NaN or a negative scale")
    pairs = _pairs(stored, codes_suffix, [-(-stored.inputs // 2)])
    return _fp4(stored, pairs, scales.half(), _NVFP4_GROUP, factor)


def read_mxfp4(
    stored: Stored, codes_suffix: str, scales_suffix: str, *, by_group: bool = False
) -> QuantizedWeight:
    """Read MXFP4: codes times a power of two for each 32 inputs.

    With `by_group`, the codes have an axis for the groups, as [out, groups, 16].
    """
    count = -(-stored.inputs // _MXFP4_GROUP)
    scales = _powers_of_two(stored, scales_suffix, stored.outputs, count)
    row = [count, _MXFP4_GROUP // 2] if by_group else [-(-stored.inputs // 2)]
    return _fp4(stored, _pairs(stored, codes_suffix, row), scales, _MXFP4_GROUP, 1.0)


def tensor_scale(stored: Stored, suffix: str) -> float:
    """Read the one positive scale that a whole weight has."""
    scale = stored.scales(suffix)
    if scale.numel() != 1 or scale.item() <= 0:
        raise stored.fault(suffix, "is not one positive number")
    return float(scale)


def _powers_of_two(stored: Stored, suffix: str, *shape: int) -> Tensor:
    """Read E8M0 scales, 2 ** (byte - 127), as bfloat16. The least, about 6e-39, becomes zero."""
    if stored.dtype(suffix) not in (None, "U8", "F8_E8M0"):
        raise stored.fault(suffix, f"has the type {stored.dtype(suffix)}, and not E8M0's bytes")
    exponents = stored.mapped(suffix, *shape).view(torch.uint8)
    if exponents.max() == _E8M0_NAN:
        raise stored.fault(suffix, "holds a NaN")
    return (exponents.short() << 7).view(torch.bfloat16)


def _pairs(stored: Stored, suffix: str, row: Sequence[int]) -> Tensor:
    """View the bytes of two FP4 codes as [out, bytes]. `row` is one output's shape in the file."""
    if stored.dtype(suffix) not in (None, "U8"):
        raise stored.fault(suffix, f"has the type {stored.dtype(suffix)}, and FP4 is packed in U8")
    return stored.mapped(suffix, stored.outputs, *row).flatten(1)


def _fp4(
    stored: Stored, pairs: Tensor, scales: Tensor, size: int, factor: float
) -> QuantizedWeight:
    """Unpack the part that is asked for, from bytes whose low half comes first."""
    run, within = covering(stored.columns, stored.inputs, 2)
    wide = pairs[stored.rows, run].to(torch.int16, memory_format=torch.contiguous_format)
    codes = wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)[:, within]
    groups = torch.arange(stored.inputs) // size
    return replace(stored.part("fp4", codes, scales, groups, levels=E2M1), factor=factor)
