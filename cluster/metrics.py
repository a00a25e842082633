"""Prometheus series for the whole cluster. No label's value comes from a caller."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..worker.status import EngineStatus
from .messages import ReplicaStatus

Outcome = Literal["ok", "client_error", "server_error", "aborted"]

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
# Each is a name, its help, and where a replica's status has it. Counters end in _total.
_REPLICA_SERIES: tuple[tuple[str, str, Callable[[EngineStatus], float]], ...] = (
    ("requests_running", "Sequences in the batch.", lambda e: e.running),
    (
        "requests_waiting",
        "Sequences that wait for a slot, pages or an adapter.",
        lambda e: e.waiting,
    ),
    ("slots_used", "Slots that hold an adapter.", lambda e: e.slots_used),
    ("slots", "All slots.", lambda e: e.slots_total),
    (
        "kv_cache_usage_ratio",
        "KV pages that requests hold.",
        lambda e: e.pages_used / e.pages_total,
    ),
    ("adapter_memory_bytes", "Adapters in slots and the host cache.", lambda e: e.adapter_bytes),
    ("adapter_loads_total", "Adapters read from the store.", lambda e: e.adapter_loads),
    ("adapter_evictions_total", "Adapters evicted from a slot.", lambda e: e.adapter_evictions),
    ("preemptions_total", "Sequences sent back to be recomputed.", lambda e: e.preemptions),
    ("steps_total", "Forward passes.", lambda e: e.steps),
)


class Metrics(Collector):
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self._statuses: Sequence[ReplicaStatus] = ()
        self._moves = 0

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="lorafleet", registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(name, text, namespace="lorafleet", registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Completion and chat requests.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens sent to callers.")
        self.first_token = seconds("time_to_first_token_seconds", "Of streamed requests.")
        self.duration = seconds("request_duration_seconds", "Of requests that succeeded.")
        self.adapters = Gauge("lorafleet_adapters", "Registered names.", registry=registry)
        for outcome in get_args(Outcome):
            self.requests.labels(outcome)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("lorafleet_replicas", "Replicas that answer.", len(self._statuses))
        moved = "Times that a request went on at another replica, after its own failed."
        yield CounterMetricFamily("lorafleet_request_moves_total", moved, self._moves)
        for name, text, read in _REPLICA_SERIES:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"lorafleet_{name}", text, labels=["replica"])
            for status in self._statuses:
                family.add_metric([status.id], read(status.engine))
            yield family

    def render(self, statuses: Sequence[ReplicaStatus], moves: int) -> bytes:
        self._statuses, self._moves = statuses, moves
        return generate_latest(self._registry)
