"""Divides free memory between weights, KV pages and adapters, before anything is loaded.

The KV cache always holds one request of the full context. A fixed part of the memory beside the
weights is the adapters' *fair share*, and the default context is the longest whose KV cache leaves
that share free. A setting may take from that share, but must leave room for one *ordinary adapter*,
which has rank 16 on every linear layer.

On a GPU the plan also chooses what no flag has set: the largest step whose *workspace* takes only a
small part of the memory, and a slot for each ordinary adapter that fits.

A tower's activations take memory that is not planned, and a file that needs more is refused.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import psutil

from ...kernels.batch import PAGE_SIZE
from ...kernels.interface import AnyBackend
from ...kernels.weights import slot_growth
from ...models.caches import state_bytes
from ...models.checkpoint.base import Architecture, BaseCheckpoint
from ...models.checkpoint.load import least_weight_bytes, weight_bytes
from ...models.errors import ModelError
from ...models.kv_groups import KvGroups
from ...models.media.tower import tower_bytes
from ...models.spec import DecoderSpec, TowerSpec
from ..scheduler.pages import pages_for
from ..scheduler.plan import POOLED_TOKENS
from ..scheduler.scheduler import StepLimits
from ..scheduler.slots import Capacity
from ..scheduler.states import most_sequences
from ..settings import DEFAULT_SLOTS, EngineSettings
from ..sizes import GIB, size
from .cache_plan import CacheSizes, Holder, Room, plan_cache
from .cgroups import room_under_limits

MEDIA_CACHE_BYTES = 2**28
"""The bytes of media embeddings that are cached, and that requests may hold before using them.

The tower still works for an adapter whose requests hold no embeddings until twice this is held, and
for a tenant whose requests hold none until three times this is held.
"""

_USABLE = 0.9  # The share of the host's free memory that is planned. The rest is for the processes.
_HOST_SHARE = 0.5  # The adapters' fair share of a replica's memory beside the weights.
_DEVICE_SHARE = 0.3  # The adapters' fair share of a GPU's memory beside the weights.
_KV_SHARE = 0.3  # The KV cache's default share of a replica's memory beside the weights.
_KV_MOST = 4 * GIB  # The cap on that default, unless one request needs more.
_MOST_REQUESTS_A_ROW = 4  # On the host, pages for so many longest requests a row are ample.
_HEADROOM = 2  # Adapters fill half of their host memory. The rest is for those being loaded.
_ORDINARY_RANK = 16  # The LoRA rank of the adapter for which there must always be room.
_WORKSPACE_SHARE = 0.25  # The most of a GPU's memory beside the weights that a default step takes.
_MOST_DEFAULT_SLOTS = 256  # The scheduler's work for a new adapter grows with the slots in use.
_DEVICE_RESERVE = GIB // 2
"""The GPU memory kept for the kernels' code and scratch, and for cuBLAS's workspaces.

Each other rank adds half as much, for the collectives.
"""
_GRAPH_BYTES = 16 * 2**20
"""The GPU memory kept for each layer's launches in a few hundred CUDA graphs."""
_LEAST_TOWER_ROOM = _DEVICE_RESERVE // 2
"""The part of that reserve that a tower may use, so that small images pass at any utilization."""
_LOGIT_BYTES = 8  # A logit, and its token's count for the penalties.
_SAMPLING_BYTES = 52  # The most that sampling copies of a logit, in float64 for the penalties.
_POOLING_BYTES = 8  # The two copies that pooling makes of a value of the final hidden states.


@dataclass(frozen=True)
class MemoryPlan:
    """How memory is divided between weights, KV pages and adapters.

    On the CPU, the sizes are for a whole replica with all of its ranks. On GPUs, they are for each
    GPU.
    """

    max_model_len: int
    weight_bytes: int
    pages: int
    page_bytes: int
    capacity: Capacity
    host_bytes: int
    """The host cache's budget in bytes. The budget of the device's slots is `capacity.bytes`."""
    model_limit: int
    """The longest context that the model allows."""
    kv_groups: int = 1
    """How many groups of layers need a page each for the same tokens."""
    step: StepLimits = StepLimits()  # noqa: RUF009 - It is frozen.
    slot_bytes: int = 0
    """The GPU memory that is reserved to hold `capacity.bytes` of adapters. It is 0 on the host."""
    states: int = 0
    """The number of recurrent states, for running sequences and snapshots together."""
    state_bytes: int = 0
    """The size of one recurrent state. It is 0 if the model has none."""
    tower_room: int | None = None
    """The GPU memory outside the plan, which a tower's activations may take. None on the host."""
    why_text_only: str | None = None
    """The reason why the base's tower is not loaded, or None if it is or there is none."""

    def applied_to(self, settings: EngineSettings) -> EngineSettings:
        """The settings, with this plan's choices in place of the defaults."""
        return replace(settings, max_loras=self.capacity.slots, step=self.step, least_step=None)

    @property
    def kv_tokens(self) -> int:
        """How many tokens the KV cache can hold in every layer.

        Sliding windows let the cache serve more tokens than this.
        """
        return self.pages // self.kv_groups * PAGE_SIZE if self.kv_groups else 0


def available_memory() -> int:
    """The bytes that the machine has free, within the limits of a container or of systemd."""
    return min([int(psutil.virtual_memory().available), *room_under_limits()])


def plan_memory(
    base: BaseCheckpoint,
    backend: AnyBackend,
    settings: EngineSettings,
    available: int,
    device_free: int | None = None,
) -> MemoryPlan:
    """Divide the memory, or raise ModelError if the model and one request do not fit.

    `available` is the host's free memory. `device_free` is the least that any rank's GPU has, or
    None where the ranks run on the host. An optional tower is left out if only the rest fits.
    """
    settings.check(base)
    plan, tower = partial(_plan, base, backend, settings, available, device_free), base.spec.tower
    try:
        return plan(tower)
    except ModelError as refusal:
        if tower and tower.optional:
            with suppress(ModelError):
                why = f"There is no memory for the vision tower. With it: {refusal}"
                return replace(plan(None), why_text_only=why)
        raise


def _plan(
    base: BaseCheckpoint,
    backend: AnyBackend,
    settings: EngineSettings,
    available: int,
    device_free: int | None,
    tower: TowerSpec | None,
) -> MemoryPlan:
    """The plan with the base's tower, or with none."""
    spec = replace(base.spec, tower=tower)
    shards = settings.parallelism.shards(spec)
    packer = backend if device_free is not None or base.is_quantized else None
    weights = [
        weight_bytes(base, settings.quantization, settings.dtype, shard, packer) for shard in shards
    ]
    groups = KvGroups.of(spec, settings.parallelism.tensor)
    pages = [groups.layout(shard, backend.page_bytes).page_bytes for shard in shards]
    states = [state_bytes(shard) for shard in shards]
    host = _usable_on_host(settings, available)
    if tower:
        weights[0] += tower_bytes(base)
        host -= 3 * MEDIA_CACHE_BYTES
    if device_free is None:
        settings = _with_step(settings, settings.step, spec)
        cache = CacheSizes(sum(pages), sum(states), groups, settings)
        return _on_host(base, settings, sum(weights), cache, host)
    usable = _usable_on_device(spec, settings, device_free) - _unpacked_bytes(base, settings)
    cache, left = CacheSizes(max(pages), max(states), groups, settings), usable - max(weights)
    # Sequences for which there can be no state need no workspace either.
    kv_at_most = settings.kv_cache_bytes or left - int(left * _DEVICE_SHARE)
    states_at_most = cache.states_in(kv_at_most, spec)
    settings = _with_step(settings, _largest_step(spec, settings, left, states_at_most), spec)
    cache = replace(cache, settings=settings)
    unplanned = int(device_free * (1 - settings.gpu_memory_utilization))
    memory = _on_devices(base, settings, max(weights), cache, usable, host)
    return replace(memory, tower_room=unplanned + _LEAST_TOWER_ROOM)


def room_for_tower(memory: MemoryPlan, settings: EngineSettings) -> int:
    """The bytes that a tower's activations may take now."""
    host = _usable_on_host(settings, available_memory())
    return host if memory.tower_room is None else min(host, memory.tower_room)


def describe_context(memory: MemoryPlan, settings: EngineSettings) -> str:
    """Describe the context length for a message, and why if it is below the model's by default."""
    length = f"up to {memory.max_model_len} tokens"
    if settings.max_model_len or memory.max_model_len == memory.model_limit:
        return length
    where = "in --kv-cache-gib" if settings.kv_cache_bytes else "beside the adapters' memory"
    return f"{length} of its {memory.model_limit}: the longest context that fits {where}"


def describe_cache(memory: MemoryPlan) -> str:
    """Describe the KV cache's size and what it holds, for a message."""
    total = memory.pages * memory.page_bytes + memory.states * memory.state_bytes
    states = f" and {memory.states} recurrent states" if memory.states else ""
    return f"{size(total)}, for {memory.kv_tokens} tokens{states}"


def require_room_for_weights(
    base: Architecture, settings: EngineSettings, available: int, device_free: int | None = None
) -> None:
    """Raise ModelError if the base's configs alone show that its weights cannot fit in memory."""
    least = least_weight_bytes(base, settings.quantization)
    if device_free is None:
        usable = _usable_on_host(settings, available)
        _beside_weights(least, usable, _holder("replica", base, settings, usable))
    else:
        usable = _usable_on_device(base.spec, settings, device_free)
        holder = _holder("GPU", base, settings, usable)
        _beside_weights(least // settings.parallelism.ranks, usable, holder)


def _holder(
    name: Literal["replica", "GPU"], base: Architecture, settings: EngineSettings, usable: int
) -> Holder:
    """Find the remedy for too little memory. It names quantizing only where that can help."""
    remedy, ranks = "in a server run fewer replicas", 1
    if name == "GPU":
        remedy, ranks = "in a server raise --tensor-parallel-size", settings.parallelism.ranks
    can_shrink = not base.is_quantized and settings.quantization != "int4"
    if can_shrink and least_weight_bytes(base, "int4") // ranks < usable:
        how = "" if settings.quantization == "none" else " to int4"
        return Holder(name, f"quantize the weights{how}, or {remedy}")
    return Holder(name, remedy if name == "GPU" else f"use a machine with more memory, or {remedy}")


def _usable_on_host(settings: EngineSettings, available: int) -> int:
    return int(available * settings.memory_share * _USABLE)


def _usable_on_device(spec: DecoderSpec, settings: EngineSettings, free: int) -> int:
    """The GPU's bytes for the weights, the workspace, the KV cache and the slots."""
    reserve = _DEVICE_RESERVE * (settings.parallelism.ranks + 1) // 2
    graphs = _GRAPH_BYTES * len(spec.layers) // settings.parallelism.pipeline
    return int(free * settings.gpu_memory_utilization) - reserve - graphs


def _unpacked_bytes(base: Architecture, settings: EngineSettings) -> int:
    """The GPU's scratch in which a quantized weight is unpacked to 16 bits for a large product.

    Two weights may be unpacked at once, and the graphs have scratch of their own.
    """
    if not base.is_quantized and settings.quantization == "none":
        return 0
    sites = (site.spec for site in base.site_map.sites.values())
    largest = max(math.prod(site.shape) for site in sites if site.kind == "linear")
    return 4 * 2 * largest // settings.parallelism.tensor


def _on_host(
    base: BaseCheckpoint, settings: EngineSettings, weights: int, cache: CacheSizes, usable: int
) -> MemoryPlan:
    """Plan the memory of a replica whose ranks all share the host's memory."""
    holder = _holder("replica", base, settings, usable)
    left = _beside_weights(weights, usable, holder)
    # The default step's workspace comes out of the memory that is left for the processes.
    larger = _workspace(base.spec, settings.step) - _workspace(base.spec, StepLimits())
    left = _beside_workspace(max(larger, 0) * settings.parallelism.ranks, left, settings, holder)
    # A rank's part of an adapter can be nearly all of it, since each needs a whole A or a whole B.
    cost = _HEADROOM * settings.parallelism.ranks
    share = int(left * _HOST_SHARE)
    if settings.adapter_cache_bytes:
        share = min(cost * settings.adapter_cache_bytes, int(left * (1 - _KV_SHARE)))
    ordinary = _ordinary_adapter_bytes(base, 4 if settings.dtype == "float32" else 2)
    room = Room(holder, left, share, cost * ordinary)
    usual = min(int(left * _KV_SHARE), _KV_MOST)
    kv = plan_cache(base.spec, settings, room, cache, usual, _MOST_REQUESTS_A_ROW)
    adapter_bytes = settings.adapter_cache_bytes or (left - kv.bytes) // cost
    return MemoryPlan(
        max_model_len=kv.length,
        weight_bytes=weights,
        pages=kv.pages,
        page_bytes=cache.page_bytes,
        capacity=_capacity(settings, DEFAULT_SLOTS, adapter_bytes),
        host_bytes=adapter_bytes,
        model_limit=base.spec.max_length,
        kv_groups=len(cache.groups.windows),
        step=_within_states(settings.step, kv.states),
        states=kv.states,
        state_bytes=cache.state_bytes,
    )


def _on_devices(
    base: BaseCheckpoint,
    settings: EngineSettings,
    weights: int,
    cache: CacheSizes,
    usable: int,
    host: int,
) -> MemoryPlan:
    """Plan the memory of a replica on GPUs, by the GPU with the least free memory.

    Each GPU is given room for whole adapters, though it holds only its rank's part of them.
    """
    holder = _holder("GPU", base, settings, usable)
    left = _beside_weights(weights, usable, holder)
    left = _beside_workspace(_workspace(base.spec, settings.step), left, settings, holder)
    growth, ordinary = slot_growth(settings.dtype), _ordinary_adapter_bytes(base, 2)
    share = int(left * _DEVICE_SHARE)
    if settings.adapter_cache_bytes:
        share = min(share, math.ceil(growth * settings.adapter_cache_bytes))
    room = Room(holder, left, share, math.ceil(growth * ordinary))
    kv = plan_cache(base.spec, settings, room, cache, left - share)
    step = _within_states(settings.step, kv.states)
    cost = _HEADROOM * growth * settings.parallelism.ranks
    host_bytes = settings.adapter_cache_bytes or max(host, 0) // cost
    on_device = (left - kv.bytes) // growth
    # An adapter in a slot is both on the device and in the host cache.
    adapter_bytes = min(on_device, host_bytes)
    slots = _default_slots(adapter_bytes // ordinary, step)
    capacity = _capacity(settings, slots, adapter_bytes)
    if on_device < host_bytes:
        capacity = replace(capacity, remedy=f"set --kv-cache-gib below {kv.bytes / GIB:.3g}")
    return MemoryPlan(
        max_model_len=kv.length,
        weight_bytes=weights,
        pages=kv.pages,
        page_bytes=cache.page_bytes,
        capacity=capacity,
        host_bytes=host_bytes,
        model_limit=base.spec.max_length,
        kv_groups=len(cache.groups.windows),
        step=step,
        slot_bytes=math.ceil(growth * adapter_bytes),
        states=kv.states,
        state_bytes=cache.state_bytes,
    )


def _within_states(step: StepLimits, states: int) -> StepLimits:
    """The step, with no more sequences than can have a recurrent state, in a model with such."""
    if not states:
        return step
    return replace(step, sequences=min(step.sequences, most_sequences(states)))


def _capacity(settings: EngineSettings, default_slots: int, adapter_bytes: int) -> Capacity:
    slots = settings.max_loras or default_slots
    return Capacity(slots, min(settings.max_heads, slots), adapter_bytes)


def _default_slots(fitting: int, step: StepLimits) -> int:
    """The number of slots on a GPU that has room for `fitting` ordinary adapters.

    It is a round number, so that small changes in the free memory seldom change it.
    """
    useful = min(fitting, step.sequences, _MOST_DEFAULT_SLOTS)
    return max(useful - useful % DEFAULT_SLOTS, DEFAULT_SLOTS)


def _largest_step(
    spec: DecoderSpec, settings: EngineSettings, left: int, states: int
) -> StepLimits:
    """Halve the step's defaults until its workspace is a small part of the bytes `left`."""
    step, least = settings.step, settings.least_step or settings.step
    most = _WORKSPACE_SHARE * left
    while step != least and _workspace(spec, _within_states(step, states)) > most:
        sequences = max(step.sequences // 2, least.sequences)
        step = replace(step, tokens=max(step.tokens // 2, least.tokens), sequences=sequences)
    return _within_states(step, states)


def _with_step(settings: EngineSettings, step: StepLimits, spec: DecoderSpec) -> EngineSettings:
    """The settings with this step, enlarged to fit the longest image that may not be cut."""
    image = spec.tower.bidirectional_tokens if spec.tower else 0
    if image:
        bounds = filter(None, (settings.max_image_tokens, settings.max_model_len))
        step = step.fitting(min(image, spec.max_length, *bounds))
    return replace(settings, step=step)


def _workspace(spec: DecoderSpec, step: StepLimits) -> int:
    """The bytes that a step needs for activations, block tables, pooling and sampling."""
    entries = KvGroups.of(spec).tables * pages_for(spec.max_length)
    logits = step.sequences * spec.vocab_size
    pooled_rows = min(step.tokens, POOLED_TOKENS) + step.sequences  # With the partial results.
    pooling = _POOLING_BYTES * pooled_rows * spec.hidden_size
    # Pooling frees its copies before sampling makes any.
    copies = max(pooling, _SAMPLING_BYTES * logits)
    lasting = 4 * step.sequences * entries + _LOGIT_BYTES * logits
    return _activation_bytes(spec, step.tokens) + lasting + copies


def _activation_bytes(spec: DecoderSpec, tokens: int) -> int:
    # Layers of one shape share their buffers, so each distinct width counts once.
    blocks = [block for layer in spec.layers for block in layer.blocks()]
    distinct = {(type(block), block.workspace_width()) for block in blocks}
    widths = 4 * spec.hidden_size + sum(width for _, width in distinct)
    if spec.tower:
        widths += (1 + spec.tower.deep_layers) * spec.hidden_size
    # Half of the 4 bytes are for the buffers, and half for the kernels' sums.
    return 4 * tokens * widths


def _ordinary_adapter_bytes(base: BaseCheckpoint, value_bytes: int) -> int:
    """The size of an adapter with a common rank on every linear layer."""
    modules = base.site_map.modules.values()
    values = sum(_ORDINARY_RANK * sum(m.shape) for m in modules if m.kind == "linear")
    return values * value_bytes


def _beside_weights(weights: int, usable: int, holder: Holder) -> int:
    """The bytes of `usable` that are left after the weights. Raises ModelError if none are."""
    if usable <= weights:
        raise ModelError(
            f"The model's weights need at least {size(weights)}, and each {holder.name} has "
            f"{size(max(usable, 0))}; {holder.remedy}."
        )
    return usable - weights


def _beside_workspace(workspace: int, left: int, settings: EngineSettings, holder: Holder) -> int:
    """The bytes of `left` that remain after the workspace. Raises ModelError if none do."""
    if left <= workspace:
        step = settings.step
        raise ModelError(
            f"Steps of {step.tokens} tokens and {step.sequences} sequences need {size(workspace)}, "
            f"and each {holder.name} has {size(left)} beside the weights; lower "
            f"--max-num-batched-tokens and --max-num-seqs, or {holder.remedy}."
        )
    return left - workspace
