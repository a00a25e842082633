"""The state of the cluster, read from the replicas at each scrape."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from ...worker.engine.status import EngineStatus
from ..replicas.messages import ReplicaStatus
from ..routing.view import FleetView

Read = Callable[[EngineStatus], float]

_BY_REPLICA: tuple[tuple[str, str, Read], ...] = (
    ("requests_running", "Sequences in the batch.", lambda e: e.running),
    ("requests_waiting", "Sequences that wait for a slot, pages or a load.", lambda e: e.waiting),
    ("slots", "All slots.", lambda e: e.slots_total),
    ("slots_used", "Slots that hold an adapter.", lambda e: e.slots_used),
    ("kv_cache_usage_ratio", "KV pages in use.", lambda e: e.pages_used / e.pages_total),
)
# A name, its help, and its value in the slots and in the host cache.
_BY_TIER: tuple[tuple[str, str, Read, Read], ...] = (
    ("adapters_held", "Adapters in a tier.", lambda e: e.slots_used, lambda e: e.cached_adapters),
    (
        "adapter_memory_bytes",
        "Their size.",
        lambda e: e.slot_bytes_used,
        lambda e: e.host_bytes_used,
    ),
    ("adapter_memory_limit_bytes", "A budget.", lambda e: e.slot_bytes, lambda e: e.host_bytes),
)


def registry_gauges(up: bool, adapters: int) -> Iterator[Metric]:
    yield GaugeMetricFamily("lorafleet_registry_up", "1 while Redis answers.", up)
    yield GaugeMetricFamily("lorafleet_adapters", "Registered names.", adapters)


def replica_gauges(statuses: Sequence[ReplicaStatus]) -> Iterator[Metric]:
    yield GaugeMetricFamily("lorafleet_replicas", "Replicas that answer.", len(statuses))
    for name, text, read in _BY_REPLICA:
        family = GaugeMetricFamily(f"lorafleet_{name}", text, labels=["replica"])
        for status in statuses:
            family.add_metric([status.id], read(status.engine))
        yield family
    for name, text, device, host in _BY_TIER:
        family = GaugeMetricFamily(f"lorafleet_{name}", text, labels=["replica", "tier"])
        for status in statuses:
            family.add_metric([status.id, "device"], device(status.engine))
            family.add_metric([status.id, "host"], host(status.engine))
        yield family


def residence(
    statuses: Sequence[ReplicaStatus], view: FleetView, named: Mapping[str, str]
) -> Metric:
    """Every adapter in a slot, and of the others only `named`, which has their digests."""
    text, labels = "1 where an adapter sits.", ["adapter", "replica", "tier"]
    family = GaugeMetricFamily("lorafleet_adapter_resident", text, labels=labels)
    for status in statuses:
        seated = {a.digest: a.name for a in status.engine.adapters if a.tier == "device"}
        held = replica.reported if (replica := view.replicas.get(status.id)) else ()
        tiers = {n: "device" if d in seated else "host" for n, d in named.items() if d in held}
        for name, tier in (tiers | dict.fromkeys(seated.values(), "device")).items():
            family.add_metric([name, status.id, tier], 1)
    return family


def vllm_gauges(statuses: Sequence[ReplicaStatus], model: str, names: bool) -> Iterator[Metric]:
    """The cluster as one vLLM server, since an inference gateway reads one series of each name."""
    engines = [status.engine for status in statuses]
    used, pages = sum(e.pages_used for e in engines), sum(e.pages_total for e in engines)
    for name, text, value in (
        ("num_requests_running", "Sequences in the batches.", sum(e.running for e in engines)),
        ("num_requests_waiting", "Sequences that wait.", sum(e.waiting for e in engines)),
        ("kv_cache_usage_perc", "KV pages in use; 1 is all.", used / pages if pages else 1),
    ):
        family = GaugeMetricFamily(f"vllm:{name}", text, labels=["model_name"])
        family.add_metric([model], value)
        yield family

    running, waiting, slots = set[str](), set[str](), sum(e.slots_total for e in engines)
    for status in statuses:
        in_use = {each.digest for each in status.engine.adapters if each.in_use}
        for ref in filter(None, status.requests):
            (running if ref.digest in in_use else waiting).add(ref.name)
    labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
    family = GaugeMetricFamily("vllm:lora_requests_info", "Its value is the time.", labels=labels)
    lists = (",".join(sorted(each)[:slots]) if names else "" for each in (running, waiting))
    family.add_metric([str(slots), *lists], time.time())
    yield family
