"""Recognises a checkpoint's quantizer from its config."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..checkpoint.textfiles import read_json
from ..errors import ModelError
from .awq import Awq
from .bnb import BitsAndBytes
from .compressed import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .modelopt import ModelOpt, quantizes_no_weights
from .mxfp4 import Mxfp4
from .stored import Format

FORMATS: Mapping[str, Callable[[Mapping[str, Any]], Format]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
"""Each `quant_method` that is read, with the class that takes its quantization_config."""
_CONFIG_FILES = {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}
"""The files in which early AutoGPTQ and ModelOpt declare a format that config.json does not."""


def recognise(folder: Path, config: Mapping[str, Any]) -> Format | None:
    """The checkpoint's quantized format, or None if it is dense. `config` is config.json."""
    holders = (config, config.get("text_config") or {})
    keys = ("quantization_config", "compression_config")
    settings = next((part[key] for part in holders for key in keys if part.get(key)), None)
    for name, writer in _CONFIG_FILES.items():
        if settings is None and (folder / name).exists():
            settings = {"quant_method": writer} | read_json(folder / name, ModelError)
    if settings is None:
        return None
    method = _method(settings) if isinstance(settings, dict) else settings
    if not isinstance(method, str) or method not in FORMATS:
        raise ModelError(
            f'Checkpoints quantized with "{method}" are not read; these are: {", ".join(FORMATS)}.'
        )
    if method == "modelopt" and quantizes_no_weights(settings):
        return None
    for option in ("rotation", "adapter"):  # GPTQModel's, which add steps to the forward pass.
        if settings.get(option):
            raise ModelError(f'Checkpoints quantized with the option "{option}" are not read.')
    return FORMATS[method](settings)


def _method(settings: Mapping[str, Any]) -> str:
    """The `quant_method`. ModelOpt's may be missing, or have a suffix, as in `modelopt_fp4`."""
    method = str(settings.get("quant_method")).lower()
    is_unnamed = method == "none" and ("quant_algo" in settings or "quantization" in settings)
    return "modelopt" if is_unnamed or method.startswith("modelopt") else method
