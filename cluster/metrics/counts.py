"""Prometheus counters and histograms. The gateway keeps them, so they survive a replica's end.

A counter with an `adapter` label counts each event twice: under the adapter's own name or
`(other)`, and again under `(hidden)`. A scrape shows one of the two, depending on whether its
caller may see names. `(hidden)` is not computed as the sum of the others, since that sum would fall
when an adapter lost its own series.
"""

import time
from collections.abc import Iterable, Mapping
from typing import Protocol, get_args

from ...models.tasks.task import TaskName
from ...worker.engine.request import AdapterRef
from ...worker.engine.stats import Event, Tier
from .labels import BASE, HIDDEN, OTHER, Labels
from .request_log import Outcome, RequestRecord
from .series import Counter, Family, Histogram, LabelledHistogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)
_SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 128)

Call = tuple[str, tuple[object, ...]]
"""A call of a `Recorder`'s method: its name and its arguments."""


class Recorder(Protocol):
    """Where a gateway reports what is to be counted. `Counts` describes the methods."""

    def request(self, record: RequestRecord) -> None: ...

    def left_queue(self, seconds: float, tier: Tier | None) -> None: ...

    def first_token(self, seconds: float) -> None: ...

    def events(self, events: Mapping[Event, int]) -> None: ...

    def move(self) -> None: ...

    def registry_error(self) -> None: ...


class Counts:
    """The counters and histograms of requests, and of the replicas' events."""

    def __init__(self) -> None:
        self._metrics: list[Counter | Histogram | LabelledHistogram] = []
        self.labels = Labels()

        def counter(name: str, text: str, *labels: str) -> Counter:
            made = Counter(f"lorafleet_{name}", text, labels)
            self._metrics.append(made)
            return made

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            made = Histogram(f"lorafleet_{name}", text, buckets)
            self._metrics.append(made)
            return made

        self._requests = counter("requests", "Requests to a model that ended.", "outcome")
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
        self._moves = counter("request_moves", "Retries on another replica, after one failed.")
        self._registry_errors = counter("registry_errors", "Calls to Redis that failed.")

        self._task_requests = counter("task_requests", "Requests that ended.", "task", "outcome")
        self._task_prompts = counter("task_prompts", "Prompts or inputs.", "task")
        self._task_tokens = counter("task_prompt_tokens", "Prompt tokens.", "task")
        self._task_duration = LabelledHistogram(
            "lorafleet_task_duration_seconds", "Of requests that succeeded.", _SECONDS, "task"
        )
        self._metrics.append(self._task_duration)

        self._adapter_requests = counter("adapter_requests", "Requests that ended.", "adapter")
        self._adapter_prompt = counter("adapter_prompt_tokens", "Prompt tokens.", "adapter")
        self._adapter_tokens = counter("adapter_generated_tokens", "Generated tokens.", "adapter")
        self._loads = counter("adapter_loads", "Loads from the store.", "adapter")
        self._evictions = counter("adapter_evictions", "Evictions from a tier.", "adapter", "tier")
        self._traffic = self._adapter_requests, self._adapter_prompt, self._adapter_tokens

        # Series start at zero, or Prometheus's `rate` would miss their first increase.
        for outcome in get_args(Outcome):
            self._requests.add(0, outcome)
        for task in get_args(TaskName):
            self._task_prompts.add(0, task)
            self._task_tokens.add(0, task)
            self._task_duration.of(task)
            for outcome in get_args(Outcome):
                self._task_requests.add(0, task, outcome)
        for tier in get_args(Tier):
            self._lookups.add(0, tier)
        for traffic in self._traffic:
            traffic.add(0, BASE)
        self._start_series(OTHER)
        self._start_series(HIDDEN)

    def _series_of(self, label: str) -> list[tuple[Counter, tuple[str, ...]]]:
        """Every series that one adapter label has, as its counter and its label values."""
        evictions = [(self._evictions, (label, tier)) for tier in ("device", "host")]
        return [*((counter, (label,)) for counter in (*self._traffic, self._loads)), *evictions]

    def _start_series(self, label: str) -> None:
        for counter, values in self._series_of(label):
            counter.add(0, *values)

    def _label_after_use(self, ref: AdapterRef) -> str:
        """Record one use of an adapter, and return the label to count it under.

        The use may give the adapter its own series, and remove those of a less used adapter.
        """
        was_named = ref.name in self.labels.digests
        if displaced := self.labels.use(ref.name, ref.digest, time.monotonic()):
            for counter, values in self._series_of(displaced):
                del counter.series[values]
        label = self.labels.of(ref.name)
        if label != OTHER and not was_named:
            self._start_series(label)
        return label

    def request(self, record: RequestRecord) -> None:
        """Count a request that has ended."""
        self._requests.add(1, record.outcome)
        self._prompt.add(record.prompt_tokens)
        self._cached.add(record.cached_tokens)
        self._generated.add(record.completion_tokens)
        if record.outcome == "ok":
            self._duration.observe(record.seconds)
        if task := record.task:  # The model was resolved.
            self._task_requests.add(1, task, record.outcome)
            self._task_prompts.add(record.prompts, task)
            self._task_tokens.add(record.prompt_tokens, task)
            if record.outcome == "ok":
                self._task_duration.of(task).observe(record.seconds)
            label = self._label_after_use(record.adapter) if record.adapter else BASE
            _count(self._adapter_requests, 1, label)
            _count(self._adapter_prompt, record.prompt_tokens, label)
            _count(self._adapter_tokens, record.completion_tokens, label)

    def left_queue(self, seconds: float, tier: Tier | None) -> None:
        """Count how long a request waited for its place in a batch, and where its adapter was."""
        self._queued.observe(seconds)
        if tier:
            self._lookups.add(1, tier)

    def first_token(self, seconds: float) -> None:
        """Count how long a request that generates waited for its first token."""
        self._first_token.observe(seconds)

    def events(self, events: Mapping[Event, int]) -> None:
        """Count a replica's events, each of which comes with how often it happened."""
        for (kind, value, ref), times in events.items():
            match kind:
                case "step":
                    self._steps.add(times)
                    self._batch.observe(value, times)
                case "token_gap":
                    self._gap.observe(value, times)
                case "preemption":
                    self._preemptions.add(times)
                case "load_failure":
                    self._load_failures.add(times)
                case "load" if ref:
                    _count(self._loads, times, self._label_after_use(ref))
                    self._load_time.observe(value, times)
                case "device_eviction" | "host_eviction" if ref:
                    tier = kind.removesuffix("_eviction")
                    _count(self._evictions, times, self.labels.of(ref.name), tier)

    def move(self) -> None:
        """Count a request's move to another replica."""
        self._moves.add(1)

    def registry_error(self) -> None:
        """Count a call to Redis that failed."""
        self._registry_errors.add(1)

    def replay(self, calls: Iterable[Call]) -> None:
        """Count what another process's `DeferredCounts` has recorded."""
        for method, arguments in calls:
            getattr(self, method)(*arguments)

    def families(self, names: bool) -> list[Family]:
        """The series for one scrape.

        With `names`, each adapter has its own series. Without, there is only `(hidden)`, the total
        of all adapters. The base always has its series.
        """
        families = []
        for metric in self._metrics:
            if not (isinstance(metric, Counter) and "adapter" in metric.labels):
                families.append(metric.family())
            elif names:
                families.append(metric.family(key for key in metric.series if key[0] != HIDDEN))
            else:
                nameless = (key for key in metric.series if key[0] in (BASE, HIDDEN))
                families.append(metric.family(nameless))
        return families


class DeferredCounts:
    """A `Recorder` that keeps its calls, so that the `Counts` of another process can replay them.

    Adding up several processes' series would not do: each would name other adapters, and the sums
    would fall when a process ended.
    """

    def __init__(self) -> None:
        self._calls: list[Call] = []

    def request(self, record: RequestRecord) -> None:
        self._calls.append(("request", (record,)))

    def left_queue(self, seconds: float, tier: Tier | None) -> None:
        self._calls.append(("left_queue", (seconds, tier)))

    def first_token(self, seconds: float) -> None:
        self._calls.append(("first_token", (seconds,)))

    def events(self, events: Mapping[Event, int]) -> None:
        self._calls.append(("events", (events,)))

    def move(self) -> None:
        self._calls.append(("move", ()))

    def registry_error(self) -> None:
        self._calls.append(("registry_error", ()))

    def take(self) -> list[Call]:
        """Remove and return the calls so far."""
        calls, self._calls = self._calls, []
        return calls


def _count(counter: Counter, amount: int, adapter: str, *labels: str) -> None:
    """Count under an adapter's label, and again under the label of all adapters together."""
    counter.add(amount, adapter, *labels)
    if adapter != BASE:
        counter.add(amount, HIDDEN, *labels)
