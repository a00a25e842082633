"""The layout of the int64 tables through which the Triton kernels find weights.

An address or offset of 0 means that the tensor is absent. Kernels read the tables while they run,
so a captured CUDA graph stays valid when slots change.
"""

import torch

import triton.language as tl

FIELDS = tl.constexpr(8)
"""The number of fields in a row of any of the tables."""

# A projection's table has a row for each part. The fields are the part's site, its number of
# outputs, and the addresses of its codes, scales and zero points. Experts add that of their bias.
SITE, OUTPUTS, CODES, SCALES, ZEROS, BASE_BIAS = map(tl.constexpr, range(6))

# The table of slots has row 0 for the base, then a row for each slot. The fields are the address of
# the adapter's allocation, the address and height of its whole embedding, and the ids, values and
# number of the embedding rows that it replaces. There is one such table for each embedding.
ADAPTER, TABLE, TABLE_HEIGHT, ROW_IDS, ROW_VALUES, ROW_COUNT = map(tl.constexpr, range(6))

# An adapter's allocation starts with its directory: a row for each site, whose offsets are in bytes
# from that start. A is [lora_rank, A_WIDTH] and B is [lora_rank, out]. SCALE is a float32's bits.
# WHOLE is a matrix that takes the place of the base's, [out, A_WIDTH]. Its LORA_RANK is 0.
A, B, LORA_RANK, A_WIDTH, SCALE, GAIN, BIAS, WHOLE = map(tl.constexpr, range(8))

# At a site of experts, the site's own row holds no update. It points to a run of further rows of
# the directory, one for each expert up to the last that the adapter changes.
FIRST_EXPERT_ROW, EXPERT_ROWS = A, B

ROW_UNIT = tl.constexpr(16)
"""The multiple to which rows of A and B are padded with zeros, so that loads are wide."""


def address(values: torch.Tensor | None) -> int:
    """A table's field for a tensor that may be absent."""
    return 0 if values is None else values.data_ptr()


def element(dtype: torch.dtype) -> tl.dtype:
    """Triton's type for a torch type."""
    return getattr(tl, str(dtype).removeprefix("torch."))


def padded(size: int, unit: int) -> int:
    """`size`, rounded up to a multiple of `unit`."""
    return size + -size % unit


def tiles_for(size: int, tile: int) -> int:
    """The number of tiles that cover `size`."""
    return -(-size // tile)


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()
