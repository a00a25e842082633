"""Reads AWQ checkpoints in AutoAWQ's GEMM layout.

AWQ's activation scales are already folded into other weights.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...kernels.weights import QuantizedWeight
from ..errors import ModelError
from .stored import Stored, integers, packed_length, unpack


class Awq:
    """The `Format` of AWQ checkpoints."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        layout = str(config.get("version") or config.get("format") or "gemm").lower()
        if config.get("backend") == "llm-awq":
            layout = "llm-awq"
        if layout != "gemm":
            raise ModelError(f'The AWQ layout "{layout}" is not read; only gemm is.')
        if config.get("bits", 4) != 4:
            raise ModelError(f"AWQ with {config['bits']} bits is not read; only 4 bits are.")
        self._group_sizes = [config.get("group_size") or -1]

    def holds(self, stored: Stored) -> bool:
        return bool(stored.dtype("qweight"))

    def read(self, stored: Stored) -> QuantizedWeight:
        words = packed_length(stored.outputs, 4)
        scales = stored.scales("scales", None, stored.outputs)
        codes = _by_output(stored.words("qweight", stored.inputs, words), stored.outputs)
        zeros = _by_output(stored.words("qzeros", len(scales), words), stored.outputs)
        groups = stored.groups(len(scales), self._group_sizes)
        return integers(codes, 4, scales.T, groups, zeros)


def _by_output(words: Tensor, outputs: int) -> Tensor:
    """Unpack [n, out / 8] words as [out, n] codes.

    A word's nibbles hold the outputs 0, 2, 4, 6, 1, 3, 5 and 7.
    """
    nibbles = unpack(words, 4, 8 * words.shape[1]).view(len(words), -1, 2, 4)
    return nibbles.permute(1, 3, 2, 0).reshape(-1, len(words))[:outputs]
