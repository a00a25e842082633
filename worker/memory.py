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
from ..models.media.tower import tower_bytes
from ..models.spec import DecoderSpec
from .encoder import CACHE_BYTES
from .pages import pages_for
from .settings import EngineSettings
from .sizes import GIB, size
from .slots import Capacity

_USABLE = 0.9  # The rest is for the processes themselves.
_KV_SHARE, _KV_MOST = 0.3, 4 * GIB
_ADAPTER_SHARE = 0.5
_DEVICE_KV_SHARE = 0.7
_DEVICE_RESERVE = GIB // 2  # For graphs and the kernels' scratch, and half as much for each peer.
_SAMPLING_BYTES = 56  # For each logit, with its sorted copy and two float64 sums.


@dataclass(frozen=True)
class MemoryPlan:
    """For one replica with all of its ranks, or for each of its GPUs."""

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
    base: Base,
    backend: AnyBackend,
    settings: EngineSettings,
    available: int,
    device_free: int | None = None,
) -> MemoryPlan:
    """`available` is the host's memory. `device_free` is one GPU's, where each rank has one."""
    spec = base.spec
    length = settings.max_model_len or spec.max_length
    if length > spec.max_length:
        raise ModelError(
            f"--max-model-len is {length}, but the model's limit is {spec.max_length}."
        )
    shards = settings.parallelism.shards(spec)
    weights = [weight_bytes(base, settings.quantization, settings.dtype, each) for each in shards]
    pages = [
        sum(backend.page_bytes(each.attention(spec.layers[index])) for index in each.layers)
        for each in shards
    ]
    host = int(available * settings.memory_share * _USABLE)
    if spec.tower:
        weights[0] += tower_bytes(base)
        host -= 3 * CACHE_BYTES
    if device_free is None:
        return _on_host(settings, length, sum(weights), sum(pages), host)
    usable = int(device_free * settings.gpu_memory_utilization) - _workspace(spec, settings)
    return _on_devices(settings, length, max(weights), max(pages), usable, host)


def _on_host(
    settings: EngineSettings, length: int, weights: int, page_bytes: int, usable: int
) -> MemoryPlan:
    left = _beside_weights(weights, usable, "replica", "run fewer replicas")
    one_request = pages_for(length) * page_bytes
    usual = min(int(left * _KV_SHARE), _KV_MOST, one_request * settings.step.sequences * 4)
    kv_bytes = _kv_bytes(settings, max(usual, one_request), left, "replica")
    pages = _pages(length, kv_bytes, page_bytes)
    adapter_bytes = settings.adapter_cache_bytes or int((left - kv_bytes) * _ADAPTER_SHARE)
    capacity = Capacity(settings.max_loras, settings.max_heads, adapter_bytes)
    return MemoryPlan(length, weights, pages, page_bytes, capacity, adapter_bytes)


def _on_devices(
    settings: EngineSettings, length: int, weights: int, page_bytes: int, usable: int, host: int
) -> MemoryPlan:
    """By the fullest rank. Each is given room for whole adapters, though it holds a part."""
    left = _beside_weights(weights, usable, "GPU", "raise --tensor-parallel-size")
    usual = max(int(left * _DEVICE_KV_SHARE), pages_for(length) * page_bytes)
    kv_bytes = _kv_bytes(settings, usual, left, "GPU")
    pages = _pages(length, kv_bytes, page_bytes)
    widened = 2 if settings.dtype == "float32" else 1  # Footprints count 16-bit weights as such.
    # torch rounds a pinned allocation up to a power of two, which at worst doubles it.
    host_bytes = settings.adapter_cache_bytes or int(host * _ADAPTER_SHARE) // (2 * widened)
    slot_bytes = min((left - kv_bytes) // widened, host_bytes)  # A slot's adapter is in both.
    capacity = Capacity(settings.max_loras, settings.max_heads, slot_bytes)
    return MemoryPlan(length, weights, pages, page_bytes, capacity, host_bytes)


def _workspace(spec: DecoderSpec, settings: EngineSettings) -> int:
    """What a step takes on a GPU: activations, and the copies of logits that sampling makes."""
    widths = 4 * spec.hidden_size + 4 * spec.heads * spec.head_size + 3 * spec.mlp_size
    sampling = settings.step.sequences * spec.vocab_size * _SAMPLING_BYTES
    reserve = _DEVICE_RESERVE * (settings.parallelism.ranks + 1) // 2
    return 4 * settings.step.tokens * widths + sampling + reserve


def _beside_weights(weights: int, usable: int, holder: str, remedy: str) -> int:
    if usable <= weights:
        raise ModelError(
            f"The model's weights need {size(weights)}, and each {holder} has "
            f"{size(max(usable, 0))}; quantize them, or {remedy}."
        )
    return usable - weights


def _kv_bytes(settings: EngineSettings, usual: int, left: int, holder: str) -> int:
    if (settings.kv_cache_bytes or 0) >= left:
        raise ModelError(
            f"--kv-cache-gib leaves no room for adapters: each {holder} has {size(left)} beside "
            "the weights."
        )
    return min(settings.kv_cache_bytes or usual, left)


def _pages(length: int, kv_bytes: int, page_bytes: int) -> int:
    if (one_request := pages_for(length) * page_bytes) > kv_bytes:
        fits = kv_bytes // page_bytes * PAGE_SIZE
        raise ModelError(
            f"One request of {length} tokens needs {size(one_request)} of KV cache, and there is "
            f"{size(kv_bytes)}; set --max-model-len to {fits} or less."
        )
    return kv_bytes // page_bytes
