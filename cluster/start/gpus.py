"""Whether the replicas will run on GPUs, found without taking any GPU's memory."""

import ray
import torch

from ...kernels.select import NO_GPU, gpu_fault, wants_gpu, warn_of_cpu
from ...worker.sizes import GIB
from ..errors import StartError
from ..settings import Settings

_CONTEXT = GIB  # About what CUDA takes of a device for each process.
_PATIENCE = 120


def gpu_bytes(settings: Settings) -> int | None:
    """About what the smallest of the ranks' GPUs has free, or None if replicas run on the CPU.

    With `ray_address`, Ray must have been joined: the GPUs may all be on other nodes.
    """
    if not wants_gpu(settings.kernels, settings.cpu_isa):
        return None
    joined, needed = bool(settings.ray_address), settings.most_replicas * settings.ranks
    count, found = _ask_cluster(settings) if joined else _ask_machine(needed)
    if isinstance(found, str):
        if settings.kernels == "auto":
            warn_of_cpu(found)
        elif found != NO_GPU:
            raise StartError(f"The kernels that were asked for cannot run: {found}.")
        return None
    if count < needed:
        raise StartError(
            f"Each rank of each replica takes a GPU. That makes {needed}, and there are {count}; "
            "ask for fewer, or use --kernels cpu."
        )
    return found


def _ask_cluster(settings: Settings) -> tuple[int, int | str]:
    """The number of the cluster's GPUs, and what one of them has free or why it is of no use."""
    if not (count := int(ray.cluster_resources().get("GPU", 0))):
        return 0, NO_GPU
    try:
        _, found = ray.get(ray.remote(num_gpus=1)(_ask_machine).remote(1), timeout=_PATIENCE)
    except ray.exceptions.GetTimeoutError:
        raise StartError(f"The Ray cluster at {settings.ray_address} has no free GPU.") from None
    return count, found


def _ask_machine(needed: int) -> tuple[int, int | str]:
    """The number of this machine's GPUs, and what the needed ones have free or why none works."""
    if fault := gpu_fault():
        return 0, fault
    count = torch.cuda.device_count()
    devices = map(torch.cuda.get_device_properties, range(min(count, needed)))
    return count, min(int(each.total_memory) for each in devices) - _CONTEXT
