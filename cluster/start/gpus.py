"""Whether the replicas will run on GPUs, found without taking any GPU's memory."""

import ray
import torch

from ...kernels.choose import wants_gpu
from ...worker.sizes import GIB
from ..errors import StartError
from ..settings import Settings

_CONTEXT = GIB  # About what CUDA takes of a device for each process.
_PATIENCE = 120


def gpu_bytes(settings: Settings) -> int | None:
    """What each rank will find free on its GPU, or None if replicas run on the CPU.

    With `ray_address`, Ray must have been joined: the GPUs may all be on other nodes.
    """
    if not wants_gpu(settings.kernels, settings.cpu_isa):
        return None
    joined = bool(settings.ray_address)
    count = int(ray.cluster_resources().get("GPU", 0)) if joined else torch.cuda.device_count()
    if not count:
        return None
    if count < (needed := settings.most_replicas * settings.ranks):
        raise StartError(
            f"Each rank of each replica takes a GPU. That makes {needed}, and there are {count}; "
            "ask for fewer, or use --kernels cpu."
        )
    if not joined:
        return _free_bytes()
    try:
        return ray.get(ray.remote(num_gpus=1)(_free_bytes).remote(), timeout=_PATIENCE)
    except ray.exceptions.GetTimeoutError:
        raise StartError(f"The Ray cluster at {settings.ray_address} has no free GPU.") from None


def _free_bytes() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory) - _CONTEXT
