"""Rotary frequencies. transformers computes the scaled ones, so they match it to the bit."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import ModelError

# `dynamic` changes nothing within the model's own length, which is all that is served.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[tuple[float, ...], ...]
    """One set, or LongRoPE's short and long sets."""
    gain: float = 1.0
    long_after: int | None = None
    reach: int = 0
    """The length to which the scaling stretches the model, where the config leaves that out."""


def read_rope(config: Any, head_size: int, layer_type: str | None = None) -> Rope:
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in ROPE_TYPES:
        raise ModelError(
            f'The RoPE type "{kind}" is not supported; these are: {", ".join(ROPE_TYPES)}.'
        )
    if kind in ("default", "dynamic"):
        size = int(head_size * parameters.get("partial_rotary_factor", 1.0))
        plain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        return Rope((tuple(plain.tolist()),))

    def scaled(length: int | None = None) -> tuple[tuple[float, ...], float]:
        values, gain = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
        return tuple(values.tolist()), gain

    frequencies, gain = scaled()
    trained = parameters.get("original_max_position_embeddings") or 0
    if kind == "longrope":
        return Rope((frequencies, scaled(trained + 1)[0]), gain, long_after=trained)
    reach = int(trained * (parameters.get("factor") or 0)) if kind == "yarn" else 0
    return Rope((frequencies,), gain, reach=reach)
