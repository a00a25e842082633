"""Reads `quant_method: fp8`, the format of Qwen's, DeepSeek's and Mistral's own FP8 releases."""

from collections.abc import Mapping
from typing import Any

from ...kernels.weights import QuantizedWeight
from ..errors import ModelError
from .floats import checked_block, read_fp8_blocks
from .stored import Stored


class Fp8:
    """The `Format` of FP8 checkpoints whose scales are by block or by tensor."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        for field, known in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
            if (config.get(field) or known) != known:
                raise ModelError(f'FP8 with the {field} "{config[field]}" is not read; {known} is.')
        sizes = config.get("weight_block_size", [128, 128])
        self._block = None if sizes is None else checked_block(sizes, "weight_block_size")

    def holds(self, stored: Stored) -> bool:
        return stored.dtype("weight") == "F8_E4M3" or bool(stored.dtype(_scales_suffix(stored)))

    def read(self, stored: Stored) -> QuantizedWeight:
        return read_fp8_blocks(stored, _scales_suffix(stored), self._block)


def _scales_suffix(stored: Stored) -> str:
    """The name of the module's scales. Under either name, they multiply the codes."""
    return "weight_scale" if stored.dtype("weight_scale") else "weight_scale_inv"
