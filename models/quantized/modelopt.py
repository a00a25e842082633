"""Reads the NVFP4 and FP8 checkpoints of NVIDIA's ModelOpt, in which modules may be of either."""

from collections.abc import Mapping
from typing import Any

from ...kernels.weights import QuantizedWeight
from ..errors import ModelError
from .floats import read_fp8_blocks, read_nvfp4, tensor_scale
from .stored import Stored

_ALGORITHMS = (
    "NVFP4",
    "W4A16_NVFP4",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MIXED_PRECISION",
)
_FP8_BLOCK = 128, 128  # That of FP8_PB_WO.


def quantizes_no_weights(config: Mapping[str, Any]) -> bool:
    """Whether the algorithm is null, as it is if only the KV cache was quantized."""
    settings = config.get("quantization", config)
    return isinstance(settings, dict) and settings.get("quant_algo", "") is None


class ModelOpt:
    """The `Format` of ModelOpt checkpoints."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        settings = config.get("quantization", config)  # As hf_quant_config.json nests them.
        layers = (settings.get("quantized_layers") or {}) if isinstance(settings, dict) else None
        if not isinstance(layers, dict) or not all(isinstance(s, dict) for s in layers.values()):
            raise ModelError("ModelOpt's quantization and quantized_layers must be JSON objects.")
        for scheme in (settings, *layers.values()):
            algorithm = scheme.get("quant_algo")
            if algorithm and str(algorithm).upper() not in _ALGORITHMS:
                raise ModelError(
                    f'ModelOpt\'s "{algorithm}" is not read; these are: {", ".join(_ALGORITHMS)}.'
                )

    def holds(self, stored: Stored) -> bool:
        return stored.dtype("weight") in ("U8", "F8_E4M3") or bool(stored.dtype("weight_scale"))

    def read(self, stored: Stored) -> QuantizedWeight:
        if stored.dtype("pre_quant_scale"):
            raise stored.fault("pre_quant_scale", "scales the layer's inputs, which is not done")
        if stored.dtype("weight") == "U8":
            return read_nvfp4(stored, "weight", tensor_scale(stored, "weight_scale_2"))
        return read_fp8_blocks(stored, "weight_scale", _FP8_BLOCK)
