"""Reads `quant_method: mxfp4`, the format of gpt-oss's experts."""

from collections.abc import Mapping
from typing import Any

from ...kernels.weights import QuantizedWeight
from .floats import read_mxfp4
from .stored import Stored


class Mxfp4:
    """The `Format` of MXFP4 checkpoints, whose config has nothing that changes a weight."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        pass

    def holds(self, stored: Stored) -> bool:
        return bool(stored.dtype("blocks") or stored.dtype("scales"))

    def read(self, stored: Stored) -> QuantizedWeight:
        return read_mxfp4(stored, "blocks", "scales", by_group=True)
