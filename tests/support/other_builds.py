"""A pytest plugin that tests the native libraries in the folder NATIVE_BUILDS, not our own.

A sanitizer knows nothing of mapped memory, or of the pieces of an arena. So here each weight and
each cache is an allocation of its own, with no byte to spare.
"""

import os
from pathlib import Path

import torch

import benchmarks  # noqa: F401 (it finds the source in a checkout that is not installed)
from lorafleet.kernels.cpu import library, memory

BUILDS = {path.stem: str(path) for path in Path(os.environ["NATIVE_BUILDS"]).glob("*.so")}


def take(arena, size):
    """As in a real arena, the arena or any piece keeps all pieces alive."""
    vars(arena).pop("_free", None)  # The block that a real arena would cut up.
    piece = memory.allocate(size)
    piece.others = vars(arena).setdefault("pieces", [])
    piece.others.append(piece)
    return piece


library._path = BUILDS.get
memory.allocate = lambda size: torch.zeros(size, dtype=torch.uint8)
memory.Arena.take = take
assert library.usable_instruction_sets(), "nothing was built, so nothing would be tested"
