"""Picks the back end that a setting names."""

import logging
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Literal

import torch

from .cpu.backend import CpuBackend
from .cpu.library import InstructionSet, load_library
from .errors import KernelsUnavailable
from .interface import AnyBackend
from .reference import ReferenceBackend
from .weights import DType

logger = logging.getLogger(__name__)

Kernels = Literal["auto", "cpu", "triton", "reference"]
"""The back end that a user asks for. `auto` is Triton on a GPU, and otherwise the CPU's."""

NO_GPU = "torch finds no GPU"


@dataclass(frozen=True)
class Sizes:
    """The sizes that a back end is made for."""

    slots: int
    """The most adapters that are installed at once."""
    sites: int
    """The number of the model's weights that an adapter can change."""
    threads: int
    tokens: int
    """The most tokens in a step."""
    sequences: int
    """The most sequences in a step."""


def wants_gpu(kernels: Kernels, isa: InstructionSet) -> bool:
    """Whether these settings would use a GPU if the machine had one."""
    wants_triton = kernels == "triton" or (kernels == "auto" and isa == "auto")
    if not wants_triton or not find_spec("triton"):
        return False
    from triton import knobs

    return not knobs.runtime.interpret


def gpu_fault() -> str | None:
    """The reason why torch cannot use a GPU in this process, or None if it can.

    The check allocates no GPU memory.
    """
    with warnings.catch_warnings():
        # torch's warning is a whole paragraph, with its source line.
        warnings.simplefilter("ignore")
        if torch.cuda.is_available():
            return None
        if not torch.cuda.device_count():  # NVML counts GPUs even under a driver that is too old.
            return NO_GPU
        try:
            torch.cuda.get_device_properties(0)
        except (RuntimeError, AssertionError) as cause:
            reason = str(cause).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            return (
                f'torch {torch.__version__} cannot use the GPU ("{reason}"); update the driver, or '
                "install a build of torch that fits it"
            )
    return None


@cache
def warn_of_cpu(fault: str) -> None:
    """Warn, once, that `auto` runs on the CPU although the machine has a GPU, and say why."""
    if fault != NO_GPU:
        logger.warning("The model runs on the CPU, since %s.", fault)


def uses_gpu(kernels: Kernels, isa: InstructionSet) -> bool:
    """Whether these settings want a GPU and torch can use one."""
    if not wants_gpu(kernels, isa):
        return False
    fault = gpu_fault()
    if fault and kernels == "auto":
        warn_of_cpu(fault)
    return fault is None


def choose_backend(
    kernels: Kernels,
    isa: InstructionSet,
    dtype: DType,
    sizes: Sizes,
    rank: int = 0,
    may_use_gpu: bool = True,
) -> AnyBackend:
    """Open the back end that the settings name, or raise KernelsUnavailable.

    If the native kernels were not built, `auto` gives the reference, under a name that says so.
    """
    if kernels == "reference":
        return ReferenceBackend(dtype, sizes.slots)
    if kernels == "triton" or (may_use_gpu and uses_gpu(kernels, isa)):
        return _triton(dtype, sizes, rank, may_use_gpu)
    try:
        library = load_library(isa)
    except KernelsUnavailable as cause:
        if kernels == "cpu" or isa != "auto":
            raise
        backend = ReferenceBackend(dtype, sizes.slots)
        backend.name += f" (slow: {cause})"
        return backend
    return CpuBackend(library, dtype, slots=sizes.slots, sites=sizes.sites, threads=sizes.threads)


def _triton(dtype: DType, sizes: Sizes, rank: int, may_use_gpu: bool) -> AnyBackend:
    """Open the Triton back end. Its modules are imported only here, since Triton is optional."""
    if not find_spec("triton"):
        raise KernelsUnavailable("Triton is not installed")
    gpu = wants_gpu("triton", "auto")
    if gpu:
        _require_gpu(may_use_gpu)
    from .triton.backend import TritonBackend
    from .triton.cuda import Gpu
    from .triton.device import Device

    device = Gpu(rank) if gpu else Device()
    return TritonBackend(device, dtype, sizes.slots, sizes.sites, sizes.tokens, sizes.sequences)


def _require_gpu(may_use_gpu: bool) -> None:
    fault = gpu_fault()
    if fault == NO_GPU:
        raise KernelsUnavailable(
            f"{NO_GPU}; TRITON_INTERPRET=1 runs the Triton kernels without one, slowly"
        )
    if fault:
        raise KernelsUnavailable(fault)
    if not may_use_gpu:
        raise KernelsUnavailable(
            "this replica was given no GPU; ask for one with num_gpus in its ray_actor_options"
        )
