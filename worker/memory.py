"""Divides free memory between weights, KV pages and adapters, before anything is loaded."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..kernels.batch import PAGE_SIZE
from ..kernels.interface import AnyBackend
from ..models.base import Base
from ..models.errors import ModelError
from ..models.loading import weight_bytes
from .pages import pages_for
from .settings import EngineSettings
from .sizes import GIB, size
from .slots import Capacity

_USABLE = 0.9  # The rest is for the processes themselves.
_KV_SHARE, _KV_MOST = 0.3, 4 * GIB
_ADAPTER_SHARE = 0.5


@dataclass(frozen=True)
class MemoryPlan:
    """For one replica, with all of its ranks."""

    max_model_len: int
    weight_bytes: int
    pages: int
    page_bytes: int
    capacity: Capacity
    host_bytes: int
    """The host cache's budget. `capacity.bytes` is the slots'."""


def available_memory() -> int:
    """What the machine has free, within a container's limit."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # No cgroup, or a limit of "max".
        group = Path("/sys/fs/cgroup")
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        available = min(available, int((group / "memory.max").read_text()) - int(stats["anon"]))
    return int(available)


def plan_memory(
    base: Base, backend: AnyBackend, settings: EngineSettings, available: int
) -> MemoryPlan:
    spec = base.spec
    length = settings.max_model_len or spec.max_length
    if length > spec.max_length:
        raise ModelError(
            f"--max-model-len is {length}, but the model's limit is {spec.max_length}."
        )
    weights = weight_bytes(
        base, settings.quantization, settings.dtype, settings.parallelism.pipeline
    )
    usable = int(available * settings.memory_share * _USABLE)
    if (left := usable - weights) <= 0:
        raise ModelError(
            f"The model's weights need {size(weights)}, and each replica has {size(usable)}. "
            "Quantize them, or run fewer replicas."
        )
    page_bytes = sum(
        backend.page_bytes(shard.attention(spec.layers[index]))
        for shard in settings.parallelism.shards(spec)
        for index in shard.layers
    )
    one_request = pages_for(length) * page_bytes
    usual = min(int(left * _KV_SHARE), _KV_MOST, one_request * settings.step.sequences * 4)
    kv_bytes = min(settings.kv_cache_bytes or max(usual, one_request), left)
    if one_request > kv_bytes:
        fits = kv_bytes // page_bytes * PAGE_SIZE
        raise ModelError(
            f"One request of {length} tokens needs {size(one_request)} of KV cache, and there is "
            f"{size(kv_bytes)}. Set --max-model-len to {fits} or less."
        )
    adapter_bytes = settings.adapter_cache_bytes or int((left - kv_bytes) * _ADAPTER_SHARE)
    capacity = Capacity(settings.max_loras, settings.max_heads, adapter_bytes)
    return MemoryPlan(length, weights, kv_bytes // page_bytes, page_bytes, capacity, adapter_bytes)
