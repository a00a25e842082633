"""Counters, histograms and gauges, and the page of Prometheus's text format that shows them.

prometheus_client is not used, for two reasons. It escapes and sorts every label of every series at
each scrape, and an inference gateway scrapes 20 times a second. And its histogram takes one
observation for each call, which would be a call for every generated token.

Nothing here has a lock, so use it from one thread.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Sample = tuple[str, str, float]
"""One series: its name, its labels as `label_text` writes them, and its value."""


class Family(NamedTuple):
    """The present values of one metric's series."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help_text: str
    samples: list[Sample]


def label_text(names: Sequence[str], values: Sequence[str]) -> str:
    """Labels as they stand between a series' braces."""
    return ",".join(
        f'{name}="{_escaped(value)}"' for name, value in zip(names, values, strict=True)
    )


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


known_label_text = lru_cache(2**14)(label_text)
"""`label_text`, for labels that the next scrape will probably have too."""


def page(families: Iterable[Family]) -> bytes:
    lines = []
    for family in families:
        lines.append(f"# HELP {family.name} {family.help_text}\n")
        lines.append(f"# TYPE {family.name} {family.kind}\n")
        lines += [
            f"{name}{{{labels}}} {float(value)}\n" if labels else f"{name} {float(value)}\n"
            for name, labels, value in family.samples
        ]
    return "".join(lines).encode()


def gauge(name: str, help_text: str, value: float) -> Family:
    """A gauge without labels."""
    return Family(name, "gauge", help_text, [(name, "", value)])


def labelled_gauge(
    name: str,
    help_text: str,
    labels: tuple[str, ...],
    series: Iterable[tuple[tuple[str, ...], float]],
) -> Family:
    """A gauge of several series, each given as its labels' values and its own value."""
    samples = [(name, known_label_text(labels, key), value) for key, value in series]
    return Family(name, "gauge", help_text, samples)


class Counter:
    """A counter, which has a series for each tuple of its labels' values."""

    def __init__(self, name: str, help_text: str, labels: tuple[str, ...] = ()) -> None:
        self.labels = labels
        self.series: dict[tuple[str, ...], int] = {} if labels else {(): 0}
        self._name = f"{name}_total"
        self._help_text = help_text

    def add(self, amount: int, *key: str) -> None:
        """Add to the series with these values of the labels. Adding 0 starts a series."""
        self.series[key] = self.series.get(key, 0) + amount

    def family(self, keys: Iterable[tuple[str, ...]] | None = None) -> Family:
        """The series with those `keys`, or by default all of them."""
        samples: list[Sample] = [
            (self._name, known_label_text(self.labels, key), self.series[key])
            for key in (self.series if keys is None else keys)
        ]
        return Family(self._name, "counter", self._help_text, samples)


class Histogram:
    """A histogram, which can count many equal observations at once."""

    def __init__(
        self, name: str, help_text: str, bounds: Sequence[float], labels: str = ""
    ) -> None:
        """Create an empty histogram.

        `bounds` are the buckets' upper ends, in rising order and without infinity. `labels` are
        those of all its series, as `label_text` writes them.
        """
        self._name = name
        self._help_text = help_text
        self._bounds = bounds
        self._labels = labels
        before = f"{labels}," if labels else ""
        self._bucket_labels = [f'{before}le="{bound}"' for bound in (*map(float, bounds), "+Inf")]
        self._counts = [0] * len(self._bucket_labels)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def family(self) -> Family:
        name, bucket = self._name, f"{self._name}_bucket"
        buckets = zip(self._bucket_labels, accumulate(self._counts), strict=True)
        samples: list[Sample] = [(bucket, labels, count) for labels, count in buckets]
        samples.append((f"{name}_count", self._labels, sum(self._counts)))
        samples.append((f"{name}_sum", self._labels, self._sum))
        return Family(name, "histogram", self._help_text, samples)


class LabelledHistogram:
    """A histogram for each value of one label."""

    def __init__(self, name: str, help_text: str, bounds: Sequence[float], label: str) -> None:
        self._name = name
        self._help_text = help_text
        self._bounds = bounds
        self._label = label
        self._by_value: dict[str, Histogram] = {}

    def of(self, value: str) -> Histogram:
        if value not in self._by_value:
            labels = label_text([self._label], [value])
            self._by_value[value] = Histogram(self._name, self._help_text, self._bounds, labels)
        return self._by_value[value]

    def family(self) -> Family:
        samples = [sample for one in self._by_value.values() for sample in one.family().samples]
        return Family(self._name, "histogram", self._help_text, samples)
