"""The ctypes copies of the C structs in native/abi.h, which they must match field by field."""

from ctypes import Structure, addressof, c_char, c_float, c_int32, c_uint8, c_void_p
from typing import Any

import torch
from numpy.typing import NDArray

DENSE_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
QUANTIZED_FORMATS = {"int8": 3, "int4": 4, "fp8": 5, "table4": 6, "nvfp4": 7}
BYTE_SCALE_FORMATS = {torch.float16: 8, torch.bfloat16: 9}
ACTIVATIONS = {"silu": 0, "gelu_tanh": 1, "sigmoid": 2}


def _struct(*fields: tuple[str, Any]) -> type[Structure]:
    """A ctypes struct. Each argument is some field names, separated by spaces, and their type."""
    members = [(name, kind) for names, kind in fields for name in names.split()]
    return type("Struct", (Structure,), {"_fields_": members})


Levels = _struct(
    ("exact", c_float * 16), ("bytes", c_uint8 * 16), ("middle", c_int32), ("step", c_float)
)
Grouping = _struct(
    ("block_groups order levels", c_void_p),
    ("blocks scale_format zeros_offset codes_offset", c_int32),
    ("factor scale_step", c_float),
)
Matrix = _struct(("data grouping", c_void_p), ("format outputs inputs", c_int32))
Rows = _struct(("data", c_void_p), ("stride width", c_int32))
Update = _struct(("a b", Matrix), ("gain bias", c_void_p), ("scale", c_float))
StackedUpdate = _struct(
    ("first", Update), ("experts", c_void_p), ("count a_bytes b_bytes outputs", c_int32)
)
Site = _struct(("update", Update), ("stacks", c_void_p), ("stack_count", c_int32))
TableChange = _struct(("whole", Matrix), ("row_ids rows", c_void_p), ("row_count", c_int32))
Slot = _struct(("sites", c_void_p), ("embeddings", TableChange * 2))
Batch = _struct(
    ("tokens segment_count chunk_count", c_int32),
    ("token_ids positions rotary_sets lookahead segments chunks slots", c_void_p),
)
Part = _struct(("weight", Matrix), ("bias", c_void_p), ("site", c_int32))
Replaceable = _struct(("values", c_void_p), ("site", c_int32))
Command = _struct(("op", c_int32), ("arguments", c_void_p))

Embed = _struct(
    ("table", Matrix),
    ("out", Rows),
    ("aliases", c_void_p),
    ("alias_count which site first_id end_id", c_int32),
    ("scale", c_float),
)
Add = _struct(("x y", Rows), ("scale", c_float))
Overlay = _struct(("x rows marks", Rows), ("add", c_int32))
Normalize = _struct(
    ("x add out", Rows), ("weight", Replaceable), ("size", c_int32), ("epsilon", c_float)
)
Project = _struct(("x out", Rows), ("parts", c_void_p), ("part_count exact", c_int32))
Angles = _struct(("out", Rows), ("frequencies", c_void_p), ("gain", c_float))
Rotate = _struct(("x angles", Rows), ("head_size", c_int32))
Attend = _struct(
    ("qkv out", Rows),
    ("cache block_table", c_void_p),
    ("sinks", Replaceable),
    ("format heads kv_heads head_size window looks_ahead", c_int32),
    ("scale soft_cap", c_float),
)
StateCache = _struct(("values", Rows), ("block_table", c_void_p))
Convolve = _struct(
    ("x out", Rows), ("cache", StateCache), ("weight", Replaceable), ("width activation", c_int32)
)
DeltaRule = _struct(
    ("qkv ba out", Rows),
    ("cache", StateCache),
    ("rates step_bias", Replaceable),
    ("key_heads value_heads key_size value_size", c_int32),
)
Activate = _struct(("x out", Rows), ("activation", c_int32))
Gate = _struct(("x gates", Rows), ("activation", c_int32))
Expert = _struct(("gate up down", Part))
MixExperts = _struct(
    ("x scores out shared", Rows),
    ("experts", c_void_p),
    ("scales", Replaceable),
    ("count size activation chosen renormalize exact clamped", c_int32),
    ("alpha limit", c_float),
)
SoftCap = _struct(("logits", Rows), ("cap", c_float))
Sample = _struct(("logits", Rows), ("picks tokens peaks", c_void_p))

# The structs of arguments, in the order of `enum Op`.
_IN_ORDER = (
    Embed,
    Add,
    Overlay,
    Normalize,
    Project,
    Angles,
    Rotate,
    Attend,
    Activate,
    Gate,
    MixExperts,
    Sample,
    Convolve,
    DeltaRule,
    SoftCap,
)
OPS = {arguments: op for op, arguments in enumerate(_IN_ORDER)}


def rows(tensor: torch.Tensor | None) -> Structure:
    """Describe a buffer of activations as a `Rows` struct. None gives a null pointer."""
    if tensor is None:
        return Rows()
    (row_stride, stride), width = tensor.stride(), tensor.shape[1]
    if tensor.dtype != torch.float32 or (stride != 1 and width > 1):
        raise ValueError("Activations must be float32, with contiguous rows.")
    return Rows(tensor.data_ptr(), row_stride, width)


def address(array: NDArray[Any]) -> int | None:
    """The address of a contiguous array, or None if it is empty. `array.ctypes` is far slower."""
    return addressof(c_char.from_buffer(array.data)) if array.size else None


def floats(tensor: torch.Tensor | None) -> int | None:
    """The address of a float32 tensor, or None for None."""
    if tensor is None:
        return None
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise ValueError("Norms, biases and frequencies must be contiguous float32.")
    return tensor.data_ptr()
