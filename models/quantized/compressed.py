"""Reads compressed-tensors checkpoints with FP8, FP4, int8 or packed integer weights.

A checkpoint's quantization of activations is not applied.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...kernels.weights import QuantizedWeight
from ..errors import ModelError
from .floats import Block, checked_block, read_fp8, read_mxfp4, read_nvfp4, tensor_scale
from .stored import Stored, packed_length, unpack, width_of

_FP4_LAYOUTS = "nvfp4-pack-quantized", "mxfp4-pack-quantized"
_LAYOUTS = "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", *_FP4_LAYOUTS


class CompressedTensors:
    """The `Format` of compressed-tensors checkpoints, which llm-compressor writes."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config.get("transform_config"):
            raise ModelError("compressed-tensors with a transform_config (rotations) is not read.")
        sparse = (config.get("sparsity_config") or {}).get("format", "dense")
        if sparse != "dense":
            raise ModelError(f'The compressed-tensors layout "{sparse}" is not read.')
        self._group_sizes: list[int] = []
        self._block_heights: list[int] = []
        symmetries = set()
        for scheme in (config.get("config_groups") or {}).values():
            if not isinstance(scheme, Mapping) or not scheme.get("weights"):
                continue
            weights, layout = scheme["weights"], scheme.get("format") or config.get("format")
            if layout not in _LAYOUTS:
                raise ModelError(
                    f'The compressed-tensors layout "{layout}" is not read; these are: '
                    f"{', '.join(_LAYOUTS)}."
                )
            kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
            if kind not in (("float4",) if layout in _FP4_LAYOUTS else ("int4", "int8", "float8")):
                raise ModelError(f'compressed-tensors {kind} weights are not read in "{layout}".')
            height, width = _block(weights)
            self._block_heights.append(height)
            self._group_sizes.append(width)
            if kind.startswith("int"):
                symmetries.add(weights.get("symmetric") is not False)
        self._needs_zeros = symmetries == {False}
        """Whether all integer weights are asymmetric, so that none may lack its zero points."""

    def holds(self, stored: Stored) -> bool:
        return bool(stored.dtype("weight_scale") or stored.dtype("weight_packed"))

    def read(self, stored: Stored) -> QuantizedWeight:
        if stored.dtype("weight_packed") == "U8":
            return _read_fp4(stored)
        scales = self._by_output(stored, "weight_scale", stored.scales("weight_scale"))
        groups = stored.groups(scales.shape[1], self._group_sizes)
        if stored.dtype("weight_packed"):
            words = stored.words("weight_packed", stored.outputs, None)
            bits = width_of(stored, "weight_packed", words.shape[1])
            zeros = self._zeros(stored, bits, scales)
            codes = unpack(words[stored.rows], bits, stored.inputs, stored.columns)
            return stored.integers(codes, bits, scales, groups, zeros)
        if stored.dtype("weight") == "I8":
            values = stored.mapped("weight", stored.outputs, stored.inputs)
            codes = values.view(torch.uint8)[stored.rows][:, stored.columns]
            return stored.integers(codes ^ 0x80, 8, scales, groups, self._zeros(stored, 8, scales))
        _refuse_zero_points(stored)
        return read_fp8(stored, scales, groups)

    def _zeros(self, stored: Stored, bits: int, scales: Tensor) -> Tensor | None:
        """The zero points as unsigned codes, [out, groups], or None if none were saved."""
        suffix = "weight_zero_point"
        if stored.dtype(suffix) == "I32":
            words = stored.words(suffix, packed_length(stored.outputs, bits), scales.shape[1])
            return unpack(words.T, bits, stored.outputs).T
        if not stored.dtype(suffix) and not self._needs_zeros:
            return None
        zeros = self._by_output(stored, suffix, stored.read(suffix))
        if zeros.shape != scales.shape:
            raise stored.fault(suffix, "does not have the shape of its scales")
        return zeros.int().add(2 ** (bits - 1)).to(torch.uint8)

    def _by_output(self, stored: Stored, suffix: str, values: Tensor) -> Tensor:
        """Expand values saved for the whole tensor, or for blocks of rows, to [out, groups]."""
        values = values.reshape(len(values) if values.ndim else 1, -1)
        for height in (1, *self._block_heights, stored.outputs):
            if -(-stored.outputs // height) == len(values):
                return values.repeat_interleave(height, 0)[: stored.outputs]
        raise stored.fault(suffix, f"has {len(values)} rows, for {stored.outputs} outputs")


def _block(weights: Mapping[str, Any]) -> Block:
    """The outputs and the inputs that share a scale. Older configs spell a block as "128x128"."""
    sizes = weights.get("block_structure")
    if not sizes:
        return 1, weights.get("group_size") or -1
    if isinstance(sizes, str) and (found := re.fullmatch(r"(\d+)x(\d+)", sizes)):
        sizes = list(map(int, found.groups()))
    return checked_block(sizes, "block_structure")


def _read_fp4(stored: Stored) -> QuantizedWeight:
    """Read NVFP4, or MXFP4, which has no scale for the whole weight."""
    _refuse_zero_points(stored)
    if stored.input_order() is not None:
        raise stored.fault("weight_g_idx", "gives FP4 an act-order, which is not read")
    is_power = stored.dtype("weight_scale") in ("U8", "F8_E8M0")
    if is_power and not stored.dtype("weight_global_scale"):
        return read_mxfp4(stored, "weight_packed", "weight_scale")
    return read_nvfp4(stored, "weight_packed", 1 / tensor_scale(stored, "weight_global_scale"))


def _refuse_zero_points(stored: Stored) -> None:
    if stored.dtype("weight_zero_point") and stored.read("weight_zero_point").float().any():
        raise stored.fault("weight_zero_point", "is not zero, which FP8 and FP4 do not allow")
