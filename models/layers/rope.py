"""Rotary position embeddings (RoPE): their frequencies, and the angles of a step's tokens.

transformers computes the scaled frequencies, so they match its own to the bit.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...kernels.batch import Batch
from ...kernels.interface import AnyBackend
from ..errors import ModelError

# `dynamic` changes nothing within the model's own length, which is all that is served.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn")


@dataclass(frozen=True)
class Rope:
    """The rotary frequencies of one kind of layer."""

    frequencies: tuple[tuple[float, ...], ...]
    """The sets of frequencies: one, or two for LongRoPE's short and long sequences."""
    gain: float = 1.0
    """The factor on cosines and sines, which transformers calls the attention scaling."""
    long_after: int | None = None
    """The length past which a sequence uses LongRoPE's long set."""
    reach: int = 0
    """The context length that YaRN scaling gives the model, or 0 for other kinds of RoPE.

    A config's max_position_embeddings may not include the scaling.
    """


class RotaryAngles:
    """The cosines and sines of a step's tokens under one `Rope`, which its layers share."""

    def __init__(self, rope: Rope, ops: AnyBackend, max_tokens: int) -> None:
        self._gain = rope.gain
        self._frequencies = torch.tensor(rope.frequencies).to(ops.device)
        self.values = ops.buffer(max_tokens, 2 * len(rope.frequencies[0]), exact=True)
        """The cosines and sines, [tokens, 2 * frequencies], as `ops.rotate` reads them."""

    def compute(self, ops: AnyBackend, batch: Batch) -> None:
        """Fill `values` from the tokens' positions."""
        ops.angles(self._frequencies, self._gain, batch, self.values)

    def at(self, positions: Tensor, rotary_sets: Tensor) -> Tensor:
        """The rows of `values` for tokens with a position for each frequency, as under M-RoPE.

        positions: [tokens, frequencies].
        """
        angles = positions * self._frequencies[rotary_sets]
        return self._gain * torch.cat([angles.cos(), angles.sin()], 1)


def read_rope(
    config: Any, head_size: int, layer_type: str | None = None, partial: bool = False
) -> Rope:
    """Read the `Rope` from a transformers config.

    `layer_type` chooses the RoPE in a config that has one for each type of layer. `partial`
    says that the family's unscaled RoPE obeys partial_rotary_factor, which most ignore.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in ROPE_TYPES:
        raise ModelError(
            f'The RoPE type "{kind}" is not supported; these are: {", ".join(ROPE_TYPES)}.'
        )
    if kind in ("default", "dynamic"):
        share = parameters.get("partial_rotary_factor", 1.0) if partial else 1.0
        size = int(head_size * share)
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
