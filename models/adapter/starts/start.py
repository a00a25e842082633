"""A starting pair: the part of a base's weight that PiSSA or OLoRA cut out, and then trained.

Starting pairs depend only on the base. Registration works them out (`finder.py`) and keeps them in
a file (`file.py`). A replica only reads that file, and `methods/pissa.py` subtracts them.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...sites import Module

Init = Literal["pissa", "olora"]
"""The values of init_lora_weights that have starting pairs."""


class Pair(NamedTuple):
    """The factors of the low-rank matrix b @ a."""

    a: Tensor
    b: Tensor


class Start(NamedTuple):
    """A starting pair that an adapter needs."""

    init: Init
    module: Module
    rank: int

    @property
    def key(self) -> str:
        """The pair's name in a file. It leaves out the rank: a lower rank's pair is a prefix."""
        return f"{self.init}/{self.module.name}"


FindStart = Callable[[Start], Pair]
"""A function that gives a starting pair, as PEFT would make it at a scale of 1."""


def zero_pair(start: Start) -> Pair:
    """A pair of zeros, with which an adapter can be checked before its starts are worked out."""
    outputs, inputs = start.module.shape
    return Pair(torch.zeros(start.rank, inputs), torch.zeros(outputs, start.rank))
