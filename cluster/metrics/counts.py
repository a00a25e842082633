"""Counters and histograms. They live in the gateway, so a replica's end takes nothing off them."""

import time
from collections.abc import Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

from ...worker.engine.request import AdapterRef
from ...worker.engine.stats import Event, Tier
from .labels import BASE, HIDDEN, OTHER, Labels
from .request_log import Outcome, RequestRecord

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)
_SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 128)


class Counts:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self.labels = Labels()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="lorafleet", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(name, text, namespace="lorafleet", registry=registry, buckets=buckets)

        self._requests = counter("requests", "Completion and chat requests that ended.", "outcome")
        self._prompt = counter("prompt_tokens", "Prompt tokens.")
        self._cached = counter("cached_tokens", "Prompt tokens that were prefix cache hits.")
        self._generated = counter("generated_tokens", "Generated tokens.")
        self._first_token = histogram("time_to_first_token_seconds", "From a request's arrival.")
        self._gap = histogram("time_between_tokens_seconds", "As the engine makes them.")
        self._queued = histogram("queue_time_seconds", "From reaching a replica to its batch.")
        self._duration = histogram("request_duration_seconds", "Of requests that succeeded.")
        self._batch = histogram("batch_size", "Sequences in a step.", _SEQUENCES)
        self._steps = counter("steps", "Forward passes.")
        self._preemptions = counter("preemptions", "Sequences sent back to be recomputed.")
        self._lookups = counter("adapter_lookups", "Where requests found their adapter.", "tier")
        self._load_time = histogram("adapter_load_seconds", "From the store to the host cache.")
        self._load_failures = counter("adapter_load_failures", "Loads that failed.")
        self.moves = counter("request_moves", "Retries on another replica, after one failed.")
        self.registry_errors = counter("registry_errors", "Calls to Redis that failed.")

        self._own_requests = counter("adapter_requests", "Requests that ended.", "adapter")
        self._own_prompt = counter("adapter_prompt_tokens", "Prompt tokens.", "adapter")
        self._own_generated = counter("adapter_generated_tokens", "Generated tokens.", "adapter")
        self._loads = counter("adapter_loads", "Loads from the store.", "adapter")
        self._evictions = counter("adapter_evictions", "Evictions from a tier.", "adapter", "tier")
        self._traffic = self._own_requests, self._own_prompt, self._own_generated

        for outcome in get_args(Outcome):
            self._requests.labels(outcome)
        for tier in get_args(Tier):
            self._lookups.labels(tier)
        for each in self._traffic:
            each.labels(BASE)
        for each, labels in (*self._series_of(OTHER), *self._series_of(HIDDEN)):
            each.labels(*labels)

    def _series_of(self, label: str) -> list[tuple[Counter, tuple[str, ...]]]:
        evictions = [(self._evictions, (label, tier)) for tier in ("device", "host")]
        return [*((each, (label,)) for each in (*self._traffic, self._loads)), *evictions]

    def _use(self, ref: AdapterRef) -> str:
        """The adapter's label. It is a registered name, since only those have a reference."""
        known = ref.name in self.labels.digests
        if loser := self.labels.use(ref.name, ref.digest, time.monotonic()):
            for each, labels in self._series_of(loser):
                each.remove(*labels)
        label = self.labels.of(ref.name)
        if label != OTHER and not known:
            for each, labels in self._series_of(label):
                each.labels(*labels)
        return label

    def request(self, receipt: RequestRecord) -> None:
        self._requests.labels(receipt.outcome).inc()
        self._prompt.inc(receipt.prompt_tokens)
        self._cached.inc(receipt.cached_tokens)
        self._generated.inc(receipt.completion_tokens)
        if receipt.outcome == "ok":
            self._duration.observe(receipt.seconds)
        if receipt.model is not None:
            label = self._use(receipt.adapter) if receipt.adapter else BASE
            _count(self._own_requests, 1, label)
            _count(self._own_prompt, receipt.prompt_tokens, label)
            _count(self._own_generated, receipt.completion_tokens, label)

    def first_token(self, seconds: float, queued: float, tier: Tier | None) -> None:
        self._first_token.observe(seconds)
        self._queued.observe(queued)
        if tier:
            self._lookups.labels(tier).inc()

    def events(self, events: Mapping[Event, int]) -> None:
        for (kind, value, ref), times in events.items():
            match kind:
                case "step":
                    self._steps.inc(times)
                    _observe(self._batch, value, times)
                case "token_gap":
                    _observe(self._gap, value, times)
                case "preemption":
                    self._preemptions.inc(times)
                case "load_failure":
                    self._load_failures.inc(times)
                case "load" if ref:
                    _count(self._loads, times, self._use(ref))
                    _observe(self._load_time, value, times)
                case "device_eviction" | "host_eviction" if ref:
                    tier = kind.removesuffix("_eviction")
                    _count(self._evictions, times, self.labels.of(ref.name), tier)

    def families(self) -> list[Metric]:
        """Every series. Adapters count twice in them, until `shown` has picked one way."""
        families = list(self._registry.collect())
        for family in families:
            family.samples = [each for each in family.samples if not each.name.endswith("_created")]
        return families


def shown(families: list[Metric], names: bool) -> list[Metric]:
    """The series of each adapter or, without `names`, those of all adapters together."""
    for family in families:
        family.samples = [
            sample
            for sample in family.samples
            if (label := sample.labels.get("adapter", BASE)) == BASE or (label != HIDDEN) == names
        ]
    return families


def _count(counter: Counter, amount: int, adapter: str, *labels: str) -> None:
    """HIDDEN is counted apart, since a sum would fall whenever an adapter loses its series."""
    counter.labels(adapter, *labels).inc(amount)
    if adapter != BASE:
        counter.labels(HIDDEN, *labels).inc(amount)


def _observe(histogram: Histogram, value: float, times: int) -> None:
    for _ in range(times):
        histogram.observe(value)
