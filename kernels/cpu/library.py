"""Finds the compiled library that suits this processor."""

import ctypes
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from ..errors import KernelsUnavailable

InstructionSet = Literal["auto", "avx512", "avx512bw", "avx2", "portable"]
"""The instruction set for which a build of the CPU kernels is compiled.

`avx512` needs the VNNI extension, and `avx512bw` does not.
"""

_BY_LEVEL: tuple[InstructionSet, ...] = ("portable", "avx2", "avx512bw", "avx512")
"""The instruction sets, indexed by what `lf_processor_level` returns."""


@dataclass(frozen=True)
class Library:
    """The native kernels, as they were compiled for one instruction set."""

    isa: InstructionSet
    functions: ctypes.CDLL
    """The entry points of native/library.cpp. ctypes releases the GIL around each call."""

    @property
    def panel(self) -> int:
        """The number of outputs in a panel: a group of a weight's rows that are packed together."""
        return int(self.functions.lf_panel())


def _path(isa: InstructionSet) -> str | None:
    spec = find_spec(f"._{isa}", __package__)
    return spec.origin if spec else None


def usable_instruction_sets() -> list[InstructionSet]:
    """The instruction sets that were built and that this processor has, the fastest last."""
    portable = _path("portable")
    if portable is None:
        return []
    level = ctypes.CDLL(portable).lf_processor_level()
    return [isa for isa in _BY_LEVEL[: level + 1] if _path(isa)]


def load_library(isa: InstructionSet = "auto") -> Library:
    """Load the kernels for an instruction set, or for the fastest that is usable."""
    usable = usable_instruction_sets()
    if not usable:
        raise KernelsUnavailable(
            "the native CPU kernels were not built; install a C++ compiler and reinstall lorafleet"
        )
    if isa == "auto":
        isa = usable[-1]
    elif isa not in usable:
        raise KernelsUnavailable(f"the {isa} kernels cannot run here; use {' or '.join(usable)}")
    functions = ctypes.CDLL(_path(isa))
    functions.lf_open.restype = ctypes.c_void_p
    functions.lf_close.argtypes = [ctypes.c_void_p]
    functions.lf_run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    functions.lf_run.restype = ctypes.c_bool
    return Library(isa, functions)
