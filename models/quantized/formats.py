"""Recognises a checkpoint's quantizer from its config."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..checkpoint.textfiles import read_json
from ..errors import ModelError
from .awq import Awq
from .bnb import BitsAndBytes
from .compressed import CompressedTensors
from .gptq import Gptq
from .stored import Format

FORMATS: Mapping[str, Callable[[Mapping[str, Any]], Format]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
}
"""Each `quant_method` that is read, with the class that takes its quantization_config."""


def recognise(folder: Path, config: Mapping[str, Any]) -> Format | None:
    """The checkpoint's quantized format, or None if it is dense. `config` is config.json."""
    holders = (config, config.get("text_config") or {})
    keys = ("quantization_config", "compression_config")
    settings = next((part[key] for part in holders for key in keys if part.get(key)), None)
    apart = folder / "quantize_config.json"  # Early AutoGPTQ wrote only this.
    if settings is None and apart.exists():
        settings = {"quant_method": "gptq"} | read_json(apart, ModelError)
    if settings is None:
        return None
    method = str(settings.get("quant_method")).lower() if isinstance(settings, dict) else settings
    if not isinstance(method, str) or method not in FORMATS:
        raise ModelError(
            f'Checkpoints quantized with "{method}" are not read; these are: {", ".join(FORMATS)}.'
        )
    for option in ("rotation", "adapter"):  # GPTQModel's, which add steps to the forward pass.
        if settings.get(option):
            raise ModelError(f'Checkpoints quantized with the option "{option}" are not read.')
    return FORMATS[method](settings)
