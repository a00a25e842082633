"""The tiles of attention's two launches: for short chunks, which mostly decode, and long ones.

No guess depends on the batch's rows. So a model compiles one kernel for each launch, and the order
of a token's sums is the same in any batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..abi import power_of_two
from ..tuning import Target, Tunable


class AttentionCase(NamedTuple):
    rows: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def width(self) -> int:
        """The head's size, padded for the tensor cores."""
        return max(16, power_of_two(self.head_size))


class AttentionTile(NamedTuple):
    queries: int
    """The rows that a program takes at a time. A row is one query head at one token."""
    keys: int
    """The keys in one turn of a program's loop, a multiple of the page's size."""
    warps: int
    stages: int
    occupancy: int
    """The most programs to launch for each multiprocessor. The interpreter's 0 gives two in all."""
    branch: bool = False
    """Whether a branch skips the mask for blocks of keys that all rows see.

    The branch hides from Triton that one product feeds the next. With the matrix instructions of
    GPUs before Hopper, it then passes the weights through shared memory, which costs more.
    """


def _guess_decode(target: Target, case: AttentionCase) -> AttentionTile:
    """Decoding is bound by memory, so several programs share a multiprocessor's loads."""
    if target.architecture == "interpreter":
        return AttentionTile(64, 256, 4, 1, 0)
    if target.itemsize == 4:
        stages = 1 if target.architecture == "amd" and case.width > 256 else 2  # It has 64 KiB.
        return AttentionTile(16, 16, 8 if case.width > 64 else 4, stages, 2)
    keys = min(max(8192 // case.width, 16), 128)
    if target.architecture == "amd":
        return AttentionTile(16, min(keys, 64), 4, 1, 4)
    return AttentionTile(16, keys, 4, 3, 2 if target.architecture == "ampere" else 3)


def _guess_prefill(target: Target, case: AttentionCase) -> AttentionTile:
    """Prefill is bound by arithmetic, so its tiles are the largest that the registers hold."""
    if target.architecture == "interpreter":
        return AttentionTile(256, 256, 4, 1, 0, branch=True)
    if target.itemsize == 4 or case.width > (256 if target.architecture == "amd" else 512):
        return _guess_decode(target, case)
    if case.width == 512:  # With more rows, the sums spill from the registers.
        return AttentionTile(32, 32, 8, 2, 1)
    if target.architecture == "amd":
        return AttentionTile(64, 32, 4, 1, 2)
    return _PREFILL[target.architecture][max(case.width, 64)]


_PREFILL = {
    "ampere": {
        64: AttentionTile(128, 64, 8, 3, 1),
        128: AttentionTile(128, 64, 8, 3, 1),
        256: AttentionTile(32, 32, 4, 3, 1),
    },
    "hopper": {
        64: AttentionTile(64, 128, 4, 3, 2, branch=True),
        128: AttentionTile(128, 64, 8, 3, 1, branch=True),  # Some models spill with 128 keys.
        256: AttentionTile(128, 32, 8, 3, 1, branch=True),
    },
    "blackwell": {
        64: AttentionTile(128, 64, 8, 3, 2, branch=True),
        128: AttentionTile(128, 64, 8, 3, 1, branch=True),
        256: AttentionTile(128, 32, 8, 2, 1, branch=True),
    },
}


def _decode_choices(case: AttentionCase) -> Mapping[str, Sequence[Any]]:
    return {
        "occupancy": (1, 2, 3, 4, 6, 16),
        "keys": (32, 64, 128),
        "stages": (2, 3, 4, 5),
        "warps": (2, 4, 8),
    }


def _prefill_choices(case: AttentionCase) -> Mapping[str, Sequence[Any]]:
    return {
        "keys": (32, 64, 128),
        "stages": (2, 3, 4),
        "warps": (4, 8),
        "queries": (64, 128),
        "occupancy": (1, 2, 3, 16),
        "branch": (False, True),
    }


DECODE_ATTENTION = Tunable("decode_attention", _guess_decode, _decode_choices)
PREFILL_ATTENTION = Tunable("prefill_attention", _guess_prefill, _prefill_choices)
