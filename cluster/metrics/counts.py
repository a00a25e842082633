"""Prometheus counters and histograms. The gateway keeps them, so they survive a replica's end.

A counter with an `adapter` label counts each event twice: under the adapter's own name or
`(other)`, and again under `(hidden)`. A scrape shows one of the two, depending on whether its
caller may see names. `(hidden)` is not computed as the sum of the others, since that sum would fall
when an adapter lost its own series.
"""

import time
from collections.abc import Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Metric, disable_created_metrics

from ...worker.engine.request import AdapterRef
from ...worker.engine.stats import Event, Tier
from .histogram import Histogram
from .labels import BASE, HIDDEN, OTHER, Labels
from .request_log import Outcome, RequestRecord

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)
_SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 128)


class Counts:
    """One gateway's counters and histograms, of its requests and of the replicas' events."""

    def __init__(self) -> None:
        disable_created_metrics()  # Or every series would have a `_created` twin.
        registry = self._registry = CollectorRegistry()
        self.labels = Labels()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="lorafleet", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            made = Histogram(f"lorafleet_{name}", text, buckets)
            registry.register(made)
            return made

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

        self._adapter_requests = counter("adapter_requests", "Requests that ended.", "adapter")
        self._adapter_prompt = counter("adapter_prompt_tokens", "Prompt tokens.", "adapter")
        self._adapter_tokens = counter("adapter_generated_tokens", "Generated tokens.", "adapter")
        self._loads = counter("adapter_loads", "Loads from the store.", "adapter")
        self._evictions = counter("adapter_evictions", "Evictions from a tier.", "adapter", "tier")
        self._traffic = self._adapter_requests, self._adapter_prompt, self._adapter_tokens

        # Series start at zero, or Prometheus's `rate` would miss their first increase.
        for outcome in get_args(Outcome):
            self._requests.labels(outcome)
        for tier in get_args(Tier):
            self._lookups.labels(tier)
        for traffic in self._traffic:
            traffic.labels(BASE)
        self._start_series(OTHER)
        self._start_series(HIDDEN)

    def _series_of(self, label: str) -> list[tuple[Counter, tuple[str, ...]]]:
        """Every series that one adapter label has, as its counter and its label values."""
        evictions = [(self._evictions, (label, tier)) for tier in ("device", "host")]
        return [*((counter, (label,)) for counter in (*self._traffic, self._loads)), *evictions]

    def _start_series(self, label: str) -> None:
        for counter, values in self._series_of(label):
            counter.labels(*values)

    def _label_after_use(self, ref: AdapterRef) -> str:
        """Record one use of an adapter, and return the label to count it under.

        The use may give the adapter its own series, and remove those of a less used adapter.
        """
        was_named = ref.name in self.labels.digests
        if displaced := self.labels.use(ref.name, ref.digest, time.monotonic()):
            for counter, values in self._series_of(displaced):
                counter.remove(*values)
        label = self.labels.of(ref.name)
        if label != OTHER and not was_named:
            self._start_series(label)
        return label

    def request(self, record: RequestRecord) -> None:
        """Count a request that has ended."""
        self._requests.labels(record.outcome).inc()
        self._prompt.inc(record.prompt_tokens)
        self._cached.inc(record.cached_tokens)
        self._generated.inc(record.completion_tokens)
        if record.outcome == "ok":
            self._duration.observe(record.seconds)
        if record.model is not None:
            label = self._label_after_use(record.adapter) if record.adapter else BASE
            _count(self._adapter_requests, 1, label)
            _count(self._adapter_prompt, record.prompt_tokens, label)
            _count(self._adapter_tokens, record.completion_tokens, label)

    def first_token(self, seconds: float, queued: float, tier: Tier | None) -> None:
        """Count how long a request waited for its first token, and where its adapter was."""
        self._first_token.observe(seconds)
        self._queued.observe(queued)
        if tier:
            self._lookups.labels(tier).inc()

    def events(self, events: Mapping[Event, int]) -> None:
        """Count a replica's events, each of which comes with how often it happened."""
        for (kind, value, ref), times in events.items():
            match kind:
                case "step":
                    self._steps.inc(times)
                    self._batch.observe(value, times)
                case "token_gap":
                    self._gap.observe(value, times)
                case "preemption":
                    self._preemptions.inc(times)
                case "load_failure":
                    self._load_failures.inc(times)
                case "load" if ref:
                    _count(self._loads, times, self._label_after_use(ref))
                    self._load_time.observe(value, times)
                case "device_eviction" | "host_eviction" if ref:
                    tier = kind.removesuffix("_eviction")
                    _count(self._evictions, times, self.labels.of(ref.name), tier)

    def families(self) -> list[Metric]:
        """All metric families, with each adapter counted twice. `shown` drops one of the two."""
        return list(self._registry.collect())


def shown(families: list[Metric], names: bool) -> list[Metric]:
    """Filter the `adapter` series for one scrape.

    With `names`, each adapter's series are kept. Without, only `(hidden)`, the total of all
    adapters, is. The base's series always stay.
    """

    def is_shown(label: str) -> bool:
        if names:
            return label != HIDDEN
        return label in (BASE, HIDDEN)

    for family in families:
        family.samples = [
            sample for sample in family.samples if is_shown(sample.labels.get("adapter", BASE))
        ]
    return families


def _count(counter: Counter, amount: int, adapter: str, *labels: str) -> None:
    """Count under an adapter's label, and again under the label of all adapters together."""
    counter.labels(adapter, *labels).inc(amount)
    if adapter != BASE:
        counter.labels(HIDDEN, *labels).inc(amount)
