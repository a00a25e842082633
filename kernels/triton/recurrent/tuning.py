"""The tiles of the recurrent ops, with first guesses for each kind of device.

No guess depends on the batch's rows, so a model compiles one kernel for each launch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..abi import power_of_two
from ..tuning import Target, Tunable
from .tiles import PIECE


class ConvolutionCase(NamedTuple):
    rows: int
    channels: int
    width: int
    single: bool
    """Whether the launch takes the chunks of one token."""


class ConvolutionTile(NamedTuple):
    tokens: int
    channels: int
    warps: int
    occupancy: int
    """The most programs to launch for each multiprocessor."""


def _guess_convolution(target: Target, case: ConvolutionCase) -> ConvolutionTile:
    if target.architecture == "interpreter":
        return ConvolutionTile(1 if case.single else PIECE, 1024, 4, 0)
    return ConvolutionTile(1, 512, 4, 8) if case.single else ConvolutionTile(16, 128, 4, 8)


def _convolution_choices(case: ConvolutionCase) -> Mapping[str, Sequence[Any]]:
    if case.single:
        return {"channels": (256, 512, 1024), "occupancy": (4, 8, 16)}
    return {"channels": (64, 128, 256), "tokens": (8, 16, 32), "occupancy": (4, 8, 16)}


CONVOLUTION = Tunable("convolution", _guess_convolution, _convolution_choices)


class DeltaCase(NamedTuple):
    rows: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def key_width(self) -> int:
        """The key's size, padded for the tensor cores."""
        return max(16, power_of_two(self.key_size))


class DecodeTile(NamedTuple):
    values: int
    """The rows of a head's state that a program takes at a time, one for each value."""
    warps: int
    occupancy: int
    """The most programs to launch for each multiprocessor."""


def _guess_decode(target: Target, case: DeltaCase) -> DecodeTile:
    """Decoding is bound by memory. A program of one warp adds up its rows without a barrier."""
    if target.architecture == "interpreter":
        return DecodeTile(256, 4, 0)
    return DecodeTile(max(1, 1024 // case.key_width), 1, 24)


def _decode_choices(case: DeltaCase) -> Mapping[str, Sequence[Any]]:
    return {"values": (4, 8, 16, 32), "occupancy": (8, 16, 24, 32, 64), "warps": (1, 2, 4)}


DECODE_DELTA = Tunable("decode_delta", _guess_decode, _decode_choices)


class PrefillTile(NamedTuple):
    tokens: int
    """The tokens of a block, which divide those of a piece."""
    values: int
    """The rows of a head's state that one program of the scan carries."""
    warps: int
    stages: int
    solve_warps: int
    occupancy: int
    """The most programs to launch for each multiprocessor."""


def _guess_prefill(target: Target, case: DeltaCase) -> PrefillTile:
    """The scan is bound by its chain of products, so blocks are as long as the registers allow."""
    if target.architecture == "interpreter":
        return PrefillTile(PIECE, 256, 4, 1, 4, 0)
    if target.itemsize == 4 or case.key_width > 128:
        return PrefillTile(16, 16, 8, 1, 8, 4)
    return _PREFILL[target.architecture]


_PREFILL = {
    "ampere": PrefillTile(32, 32, 4, 3, 4, 4),
    "hopper": PrefillTile(64, 64, 4, 3, 4, 4),
    "blackwell": PrefillTile(64, 32, 8, 3, 4, 4),
    "amd": PrefillTile(32, 64, 4, 1, 4, 4),
}


def _prefill_choices(case: DeltaCase) -> Mapping[str, Sequence[Any]]:
    return {
        "values": (16, 32, 64, 128),
        "tokens": (32, 64),
        "stages": (1, 2, 3),
        "warps": (2, 4, 8),
        "solve_warps": (2, 4, 8),
        "occupancy": (2, 4, 8),
    }


PREFILL_DELTA = Tunable("prefill_delta", _guess_prefill, _prefill_choices)
