"""Prometheus gauges of the cluster's state, which are read from the replicas at each scrape."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from ...worker.engine.status import EngineStatus
from ..replicas.messages import ReplicaStatus
from ..routing.view import FleetView
from .series import Family, gauge, label_text, labelled_gauge

Read = Callable[[EngineStatus], float]


def _cache_usage(*engines: EngineStatus) -> float:
    """The share in use of the engines' pages, or of their recurrent states if that is larger."""
    pages = sum(e.pages_used for e in engines) / sum(e.pages_total for e in engines)
    states = sum(e.states_total for e in engines)
    return max(pages, sum(e.states_used for e in engines) / states) if states else pages


# Each row has a name, its help, and its value on one replica.
_BY_REPLICA: tuple[tuple[str, str, Read], ...] = (
    ("requests_running", "Sequences in the batch.", lambda e: e.running),
    ("requests_waiting", "Sequences that wait for a slot, pages or a load.", lambda e: e.waiting),
    ("slots", "All slots.", lambda e: e.slots_total),
    ("slots_used", "Slots that hold an adapter.", lambda e: e.slots_used),
    ("kv_cache_usage_ratio", "The share of the KV cache in use.", _cache_usage),
)
# Each row has a name, its help, its value in the slots, and its value in the host cache.
_BY_TIER: tuple[tuple[str, str, Read, Read], ...] = (
    ("adapters_held", "Adapters in a tier.", lambda e: e.slots_used, lambda e: e.cached_adapters),
    (
        "adapter_memory_bytes",
        "The size of the adapters in a tier.",
        lambda e: e.slot_bytes_used,
        lambda e: e.host_bytes_used,
    ),
    (
        "adapter_memory_limit_bytes",
        "The most that the adapters in a tier may take.",
        lambda e: e.slot_bytes,
        lambda e: e.host_bytes,
    ),
)


def registry_gauges(up: bool, adapters: int) -> Iterator[Family]:
    yield gauge("lorafleet_registry_up", "1 while Redis answers.", up)
    yield gauge("lorafleet_adapters", "Registered names.", adapters)


def replica_gauges(statuses: Sequence[ReplicaStatus]) -> Iterator[Family]:
    yield gauge("lorafleet_replicas", "Replicas that answer.", len(statuses))
    for name, text, read in _BY_REPLICA:
        by_replica = (((status.id,), read(status.engine)) for status in statuses)
        yield labelled_gauge(f"lorafleet_{name}", text, ("replica",), by_replica)
    for name, text, device, host in _BY_TIER:
        by_tier = (
            ((status.id, tier), read(status.engine))
            for status in statuses
            for tier, read in (("device", device), ("host", host))
        )
        yield labelled_gauge(f"lorafleet_{name}", text, ("replica", "tier"), by_tier)


def residence(
    statuses: Sequence[ReplicaStatus], view: FleetView, named: Mapping[str, str]
) -> Family:
    """The gauge that shows which replica holds which adapter, and in which tier.

    It lists every adapter in a slot, but from the host caches only those in `named`. `named` maps
    the name of each adapter that has its own series to its digest.
    """
    series = []
    for status in statuses:
        in_slots = {
            held.digest: held.name for held in status.engine.adapters if held.tier == "device"
        }
        tiers = {}
        if replica := view.replicas.get(status.id):
            for name, digest in named.items():
                if digest in replica.reported:
                    tiers[name] = "device" if digest in in_slots else "host"
        tiers |= dict.fromkeys(in_slots.values(), "device")
        series += [((name, status.id, tier), 1) for name, tier in tiers.items()]
    labels = "adapter", "replica", "tier"
    return labelled_gauge("lorafleet_adapter_resident", "1 where an adapter sits.", labels, series)


def vllm_gauges(statuses: Sequence[ReplicaStatus], model: str, names: bool) -> Iterator[Family]:
    """vLLM's gauges, with the whole cluster reported as one vLLM server.

    An inference gateway in front of the cluster reads only one series of each name.
    """
    running = sum(status.engine.running for status in statuses)
    waiting = sum(status.engine.waiting for status in statuses)
    usage = _cache_usage(*(status.engine for status in statuses)) if statuses else 1
    for name, text, value in (
        ("num_requests_running", "Sequences in the batches.", running),
        ("num_requests_waiting", "Sequences that wait.", waiting),
        ("kv_cache_usage_perc", "The share of the KV cache in use; 1 is all.", usage),
    ):
        yield labelled_gauge(f"vllm:{name}", text, ("model_name",), [((model,), value)])
    yield _lora_requests_info(statuses, names)


def _lora_requests_info(statuses: Sequence[ReplicaStatus], names: bool) -> Family:
    """vLLM's series whose labels list the adapters with running and with waiting requests."""
    running: set[str] = set()
    waiting: set[str] = set()
    if names:
        for status in statuses:
            in_use = {held.digest for held in status.engine.adapters if held.in_use}
            for ref in filter(None, status.requests):
                if ref.digest in in_use:
                    running.add(ref.name)
                else:
                    waiting.add(ref.name)
    slots = sum(status.engine.slots_total for status in statuses)
    lists = (",".join(sorted(adapters)[:slots]) for adapters in (running, waiting))
    labels = label_text(
        ("max_lora", "running_lora_adapters", "waiting_lora_adapters"), (str(slots), *lists)
    )
    name = "vllm:lora_requests_info"
    return Family(name, "gauge", "Its value is the time.", [(name, labels, time.time())])
