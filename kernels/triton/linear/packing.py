"""Packs weights, on the host, into the layout that the Triton kernels read."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

import triton.language as tl

from ...weights import Interner, QuantizedWeight, Weight
from .. import abi
from ..device import Device

# The factor by which padding may enlarge a quantized weight, to allow longer blocks and slices.
_MOST_PADDING = 1.06

_OWN_TENSORS = "codes", "scales", "zeros"  # The fields of a `Matrix` that no other shares.
_ALIGNMENT = 256
_MOST_SHIFT = 64  # FP4's scales move by no more binades, so that its factor stays a float32.
_FP8_CAPABILITY = 89  # The first GPUs that convert FP8.

PANEL, QUAD = tl.constexpr(8), tl.constexpr(4)
"""The outputs in a panel of a quantized weight, and the words in a quad."""
MOST_OUTPUTS = tl.constexpr(512)
"""The most outputs in a kernel's tile of a quantized weight."""
TABLE_LEVELS = tl.constexpr(16)
FACTOR_BYTES = tl.constexpr(32)
"""The bytes that come before FP4's scales, of which the first four are the weight's factor."""


@dataclass(frozen=True)
class Format:
    """The properties of a matrix's storage that a kernel needs at compile time."""

    code: str
    """The kind of the matrix's codes: `dense`, or a `QuantizedWeight.code`."""
    depth: int
    """The inputs in a slice, which a product reads at a time."""
    code_type: tl.dtype = tl.uint32
    blocks: int = 0
    """The blocks in a slice, or 0 if each output has one scale for all its inputs."""
    scale_type: tl.dtype = tl.float32
    zeros: Literal["none", "in scales", "apart"] = "none"
    """Where the zero points are. `in scales` means the last byte of each float32 scale."""
    ptx: bool = False
    """Whether a product decodes by pairs, which takes an NVIDIA GPU and 16-bit activations."""
    native: bool = False
    """Whether that GPU converts these FP8 codes, or looks this table up by byte permutes."""

    @property
    def bits(self) -> int:
        return 4 if self.code.endswith("4") else 8

    @property
    def words(self) -> int:
        """The words of one output in a slice."""
        return self.depth * self.bits // 32

    @property
    def turns(self) -> int:
        """The pairs in a word."""
        return 16 // self.bits

    @property
    def turn_shift(self) -> int:
        """The bits from one of a word's pairs to the next."""
        return 2 * self.bits if self.native else self.bits

    @property
    def second_shift(self) -> int:
        """The bits from a pair's first code to its second."""
        return self.bits if self.native else 16


@dataclass(frozen=True, eq=False)
class Matrix:
    """A packed weight.

    A dense weight is stored by rows, as cuBLAS takes it. codes: [outputs, inputs], with each row
    padded by zeros to a multiple of `abi.ROW_UNIT`.

    A quantized weight's inputs are cut into *slices*, and these into *blocks*. A block lies within
    one quantization group, so it has one scale for each output. Two neighbouring inputs are a
    *pair*, which the tensor cores take in one register. A slice's pairs are dealt out to its words
    in turn, so a thread that loads a word needs all of its codes, and no other thread's.

    Outputs are padded to a height of whole *panels*, and a panel's words are stored a quad at a
    time, so that reading them from shared memory meets no bank twice. A kernel may read up to
    MOST_OUTPUTS outputs from any panel on, without a mask.

    codes: int32 [slices, panels, quads, PANEL, QUAD]. scales, zeros: [slices, height, blocks].
    FP4's scales are bytes, as `QuantizedWeight.scale_bytes` makes of float16, after FACTOR_BYTES.
    levels: float32 [16], and then the low and the high bytes of those levels in 16 bits.
    order: int32 [inputs], the input at each place or -1; None if no input has moved.
    """

    format: Format
    outputs: int
    inputs: int
    """The number of columns that are stored, which is `len(order)` if there is an order."""
    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    levels: Tensor | None = None
    order: Tensor | None = None


class Packer:
    """Packs matrices for a device whose activations have the type `compute`."""

    def __init__(self, compute: torch.dtype, device: Device) -> None:
        self._compute, self._place = compute, device.place
        self._interner = Interner(device.place)
        # Exact products use no tensor cores, and hold a whole slice in registers.
        interpreted = device.architecture == "interpreter"
        short = compute == torch.float32 and not interpreted
        self._depths = (32,) if short else (128, 64, 32)
        # On AMD's GPUs, the levels that a slice looks up pass through shared memory in float32.
        self._table_depths = (32,) if device.architecture == "amd" else self._depths
        self._dense_depth = 32 if short else 128 if interpreted else 64
        self._capability = device.capability if compute.itemsize == 2 else 0

    def stack(self, weights: Iterable[Weight]) -> tuple[Matrix, ...]:
        """Pack some of the base's weights, and put them on the device in one allocation.

        torch's allocator would waste up to a quarter of its memory on matrices of an expert's size.
        """
        matrices = [self._on_host(weight) for weight in weights]
        fields = [
            {name: values for name in _OWN_TENSORS if (values := getattr(matrix, name)) is not None}
            for matrix in matrices
        ]
        size = sum(abi.padded(t.nbytes, _ALIGNMENT) for own in fields for t in own.values())
        if any(matrix.format.code != "dense" for matrix in matrices):
            size += MOST_OUTPUTS.value * self._depths[0]  # Tiles may reach past the last output.
        memory, start = torch.empty(size, dtype=torch.uint8, device=self._place), 0
        for own in fields:
            for name, host in own.items():
                place = memory[start : start + host.nbytes].view(host.dtype).view(host.shape)
                own[name] = place.copy_(host)
                start += abi.padded(host.nbytes, _ALIGNMENT)
        return tuple(replace(matrix, **own) for matrix, own in zip(matrices, fields, strict=True))

    def table(self, weight: Tensor) -> Matrix:
        """Pack a dense weight on the host, in a copy that outlasts the weight's file."""
        return self._dense(weight.to(self._compute, copy=True), self._compute)

    def table_bytes(self, weight: Tensor) -> int:
        """The size of the codes that `table` makes of a weight."""
        outputs, inputs = weight.shape
        return outputs * abi.padded(inputs, abi.ROW_UNIT.value) * self._compute.itemsize

    def quantized_bytes(self, weight: QuantizedWeight) -> int:
        """The size of a quantized weight once it is packed, with its wider scales and padding."""
        matrix = self._quantized(weight)
        return sum(t.nbytes for name in _OWN_TENSORS if (t := getattr(matrix, name)) is not None)

    def _on_host(self, weight: Weight) -> Matrix:
        if isinstance(weight, QuantizedWeight):
            return self._quantized(weight)
        # A float32 run widens 16-bit weights in the kernel, so they take no more memory.
        exact = self._compute == torch.float32 and weight.dtype.itemsize == 2
        return self._dense(weight, weight.dtype if exact else self._compute)

    def _dense(self, weight: Tensor, dtype: torch.dtype) -> Matrix:
        """Pack a dense weight. Its codes are the weight itself if that needs no change."""
        (outputs, inputs), codes = weight.shape, weight.to(dtype)
        if padding := -inputs % abi.ROW_UNIT.value:
            codes = pad(codes, (0, padding))
        stored = Format("dense", self._dense_depth, abi.element(dtype))
        return Matrix(stored, outputs, inputs, codes.contiguous())

    def _quantized(self, weight: QuantizedWeight) -> Matrix:
        if weight.code == "fp4":
            if (matrix := self._fp4(weight)) is not None:
                return matrix
            weight = replace(weight, code="table4")
        if weight.factor != 1:
            weight = replace(weight, scales=weight.scales.float() * weight.factor, factor=1.0)
        sizes = weight.groups.bincount().tolist()
        depths = self._table_depths if weight.code == "table4" else self._depths
        block = _longest(depths, sizes)
        block_groups, order = weight.blocks(block)
        codes = weight.codes if order is None else weight.codes[:, order]
        outputs, inputs = codes.shape
        depth = _longest([depth for depth in depths if depth >= block], [inputs])
        blocks = depth // block if len(sizes) > 1 else 0

        def by_block(values: Tensor) -> Tensor:
            chosen = values[:, block_groups] if blocks else values
            return _in_slices(chosen, max(1, blocks)).transpose(0, 1).contiguous()

        # A kernel fetches ahead only what comes to four bytes or more for each thread.
        is_narrow = blocks == 4 and weight.zeros is None
        scales = by_block(weight.scales if is_narrow else weight.scales.float())
        zeros = None if weight.zeros is None else by_block(weight.zeros.int())
        has_spare_byte = weight.scales.itemsize < scales.itemsize
        if zeros is None and weight.code == "int4" and has_spare_byte:
            zeros = torch.full_like(scales, 8, dtype=torch.int32)  # This allows `ON_SUMS`.
        stored = Format(
            weight.code,
            depth,
            blocks=blocks,
            scale_type=abi.element(scales.dtype),
            zeros="none" if zeros is None else "apart",
            ptx=self._capability > 0,
            native=self._is_native(weight.code),
        )
        if zeros is not None and has_spare_byte:
            scales, zeros = (scales.view(torch.int32) | zeros).view(torch.float32), None
            stored = replace(stored, zeros="in scales")
        shared = self._shared(self._with_bytes(weight.levels)), self._shared(order)
        return Matrix(stored, outputs, inputs, _words(codes, stored), scales, zeros, *shared)

    def _fp4(self, weight: QuantizedWeight) -> Matrix | None:
        """Pack FP4 with a byte for each scale. Returns None if the scales are too far apart.

        The scales are moved to the top of float16's range, since a code's bits read as 2 ** -14 of
        its level there. That leaves them 30 binades, and NVFP4's have 18.
        """
        shift = min(16 - math.frexp(weight.scales.max())[1], _MOST_SHIFT)
        moved = weight.scales.float() * 2.0**shift
        weight = replace(weight, scales=moved.half(), factor=weight.factor * 2.0**-shift)
        scale_bytes = weight.scale_bytes()
        if not torch.equal((scale_bytes.short() << 7).view(torch.float16).float(), moved):
            return None
        block = 16 if weight.groups.bincount().max() <= 16 else 32
        block_groups, order = weight.blocks(block)
        codes = weight.codes if order is None else weight.codes[:, order]
        depth = _longest(self._depths, [codes.shape[1]])
        stored = Format(
            "fp4", depth, blocks=depth // block, scale_type=tl.uint8, ptx=self._capability > 0
        )
        factor = torch.full((FACTOR_BYTES.value // 4,), weight.factor).view(torch.uint8)
        by_slice = _in_slices(scale_bytes[:, block_groups], stored.blocks).transpose(0, 1)
        scales, words = torch.cat([factor, by_slice.flatten()]), _words(codes, stored)
        outputs, inputs = codes.shape
        return Matrix(stored, outputs, inputs, words, scales, order=self._shared(order))

    def _is_native(self, code: str) -> bool:
        if code == "fp8":
            return self._capability >= _FP8_CAPABILITY
        return code == "table4" and self._capability > 0

    def _with_bytes(self, levels: Tensor | None) -> Tensor | None:
        """A table's levels, followed by their low and their high bytes if a kernel needs those."""
        if levels is None or not self._capability:
            return levels
        planes = levels.to(self._compute).view(torch.uint8).view(-1, 2).T.flatten()
        return torch.cat([levels, planes.view(torch.float32)])

    def _shared(self, values: Tensor | None) -> Tensor | None:
        """Return the device's shared copy of an act-order or a table of levels.

        Parts of a projection can be multiplied in one launch only if they share these tensors.
        """
        return None if values is None else self._interner.shared(values)


def _longest(lengths: Sequence[int], sizes: Sequence[int]) -> int:
    """The first length to whose multiples `sizes` can be padded at little cost, else the last."""
    for length in lengths:
        if sum(abi.padded(size, length) for size in sizes) <= _MOST_PADDING * sum(sizes):
            return length
    return lengths[-1]


def _in_slices(rows: Tensor, length: int) -> Tensor:
    """Cut [outputs, n] into [height, slices, length], with zeros for padding."""
    padding = 0, -rows.shape[1] % length, 0, -len(rows) % PANEL.value
    rows = pad(rows, padding) if any(padding) else rows.contiguous()
    return rows.view(len(rows), -1, length)


def _words(codes: Tensor, stored: Format) -> Tensor:
    """Pack uint8 [outputs, inputs] as `Matrix.codes`.

    Codes are moved in the widest type that holds neighbours, since torch is slow on single bytes.
    """
    sliced = _in_slices(codes, stored.depth)
    height, slices, _ = sliced.shape
    turns = sliced.view(height, slices, stored.turns, -1).view(torch.int16)
    if stored.bits == 4 and stored.native:
        parts = (turns | turns >> 4).to(torch.uint8)
    elif stored.bits == 4:
        parts = (turns[:, :, 0::2] | turns[:, :, 1::2] << 4).view(torch.uint8)
    else:
        parts = turns if stored.native else turns.view(torch.uint8)
    words = torch.stack(parts.unbind(2), -1).flatten(2)
    quads = words.view(torch.complex128).view(-1, PANEL.value, slices, stored.words // QUAD.value)
    return quads.permute(2, 0, 3, 1).contiguous()[..., None].view(torch.int32)
