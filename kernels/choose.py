"""Picks the back end that a setting names."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

import torch

from .cpu.backend import CpuBackend
from .cpu.library import InstructionSet, load_library
from .errors import KernelsUnavailable
from .interface import AnyBackend
from .reference import ReferenceBackend
from .weights import DType

Kernels = Literal["auto", "cpu", "triton", "reference"]


@dataclass(frozen=True)
class Sizes:
    slots: int
    sites: int
    threads: int
    tokens: int
    """The most in a step, as is the next."""
    sequences: int


def wants_gpu(kernels: Kernels, isa: InstructionSet) -> bool:
    """Whether these settings would take a GPU, given one."""
    if kernels != "triton" and (kernels, isa) != ("auto", "auto"):
        return False
    if not find_spec("triton"):
        return False
    from triton import knobs

    return not knobs.runtime.interpret


def uses_gpu(kernels: Kernels, isa: InstructionSet) -> bool:
    return torch.cuda.is_available() and wants_gpu(kernels, isa)


def choose_backend(
    kernels: Kernels, isa: InstructionSet, dtype: DType, sizes: Sizes, rank: int = 0
) -> AnyBackend:
    """Only `auto` falls back to the reference, and then the back end's name says why."""
    if kernels == "reference":
        return ReferenceBackend(dtype, sizes.slots)
    if kernels == "triton" or uses_gpu(kernels, isa):
        return _triton(dtype, sizes, rank)
    try:
        library = load_library(isa)
    except KernelsUnavailable as cause:
        if kernels == "cpu" or isa != "auto":
            raise
        backend = ReferenceBackend(dtype, sizes.slots)
        backend.name += f" (slow: {cause})"
        return backend
    return CpuBackend(library, dtype, slots=sizes.slots, sites=sizes.sites, threads=sizes.threads)


def _triton(dtype: DType, sizes: Sizes, rank: int) -> AnyBackend:
    if not find_spec("triton"):
        raise KernelsUnavailable("Triton is not installed")
    gpu = wants_gpu("triton", "auto")
    if gpu and not torch.cuda.is_available():
        raise KernelsUnavailable(
            "torch finds no GPU; TRITON_INTERPRET=1 runs the Triton kernels without one, slowly"
        )
    from .triton.backend import TritonBackend
    from .triton.cuda import Gpu
    from .triton.device import Device

    device, limits = Gpu(rank) if gpu else Device(), (sizes.tokens, sizes.sequences)
    return TritonBackend(device, dtype, sizes.slots, sizes.sites, *limits)
