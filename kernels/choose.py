"""Picks the back end that a setting names."""

from typing import Literal

from .cpu.backend import CpuBackend
from .cpu.library import InstructionSet, KernelsUnavailable, load_library
from .interface import AnyBackend
from .reference import ReferenceBackend
from .weights import DType

Kernels = Literal["auto", "cpu", "reference"]


def choose_backend(
    kernels: Kernels, isa: InstructionSet, dtype: DType, *, slots: int, sites: int, threads: int
) -> AnyBackend:
    """Only `auto` falls back to the reference, and then the back end's name says why."""
    if kernels == "reference":
        return ReferenceBackend(dtype, slots)
    try:
        library = load_library(isa)
    except KernelsUnavailable as cause:
        if kernels == "cpu" or isa != "auto":
            raise
        backend = ReferenceBackend(dtype, slots)
        backend.name += f" (slow: {cause})"
        return backend
    return CpuBackend(library, dtype, slots=slots, sites=sites, threads=threads)
