"""The memory plan that `lorafleet serve` expects of its replicas, before any of them runs.

The estimate refuses early what cannot fit. The replicas' own plan replaces it once they answer.
"""

from contextlib import closing
from dataclasses import replace

import ray

from ...models.checkpoint.base import Architecture
from ...models.errors import refusing
from ...worker.engine.memory_plan import (
    MemoryPlan,
    available_memory,
    plan_memory,
    require_room_for_weights,
)
from ...worker.scheduler.slots import Capacity
from ...worker.sizes import GIB, size
from ..base_model import ServedModel, engine_settings
from ..errors import StartError
from ..registry.registry import Registry
from ..settings import Settings
from .gpus import gpu_bytes

_PROCESS_BYTES = GIB // 4  # The least that a rank takes, with torch and Ray and no weights.


def require_room_here(settings: Settings, base: Architecture) -> None:
    """Refuse what this machine cannot hold or run, before the weights have been downloaded."""
    if settings.ray_address:  # The replicas' machines are not known yet.
        return
    gpu, free = gpu_bytes(settings), available_memory()
    require_room_for_weights(base, engine_settings(settings, gpu=gpu is not None), free, gpu)
    _require_room_for_processes(settings.replicas * settings.ranks, free)


def estimate_plan(served: ServedModel, gpu: int | None) -> MemoryPlan:
    """With `ray_address`, Ray must have been joined."""
    settings, free = served.settings, available_memory()
    engine = engine_settings(settings, gpu=gpu is not None)
    if settings.ray_address:  # Each replica may have a node to itself, and a larger one than this.
        engine, free = replace(engine, memory_share=1.0), max(free, _largest_node())
    # The reference's pages are as large as Triton's, and it takes nothing of a GPU.
    measured = engine if gpu is None else replace(engine, kernels="reference")
    with closing(measured.backend(served.base)) as backend:
        memory = plan_memory(served.base, backend, engine, free, gpu)
    if not settings.ray_address:
        _require_room_for_processes(settings.replicas * settings.ranks, free)
    return memory


def _largest_node() -> int:
    nodes = [each["Resources"] for each in ray.nodes() if each["Alive"]]
    return int(max(each.get("memory", 0) + each.get("object_store_memory", 0) for each in nodes))


def _require_room_for_processes(ranks: int, free: int) -> None:
    """With a small model it is these that fill the memory, which the plan does not count."""
    if (needed := ranks * _PROCESS_BYTES) > free:
        raise StartError(
            f"The replicas' processes need at least {size(needed)} of memory, and there is "
            f"{size(free)}; run fewer replicas or ranks."
        )


async def confirm_startup_adapters(settings: Settings, registry: Registry, room: Capacity) -> None:
    """Refuse an `--adapter` that fitted the estimate, but does not fit the replicas' plan."""
    for name, _ in settings.startup_adapters:
        if version := await registry.resolve(name):
            with refusing(name):
                room.require_room(version.content.footprint(settings.dtype == "float32"))
