"""A Prometheus histogram that can count many equal observations at once.

Replicas report the gaps between tokens as a value and how often it occurred. prometheus_client's
own histogram takes one observation for each call, which would be a call for every generated token
on the gateway's event loop.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import INF, floatToGoString


class Histogram(Collector):
    """One histogram without labels. It has no lock, so use it from one thread."""

    def __init__(self, name: str, help_text: str, bounds: Sequence[float]) -> None:
        """Create an empty histogram.

        `bounds` are the buckets' upper ends, in rising order and without infinity.
        """
        self._name = name
        self._help_text = help_text
        self._bounds = (*bounds, INF)
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def collect(self) -> Iterable[Metric]:
        labels = map(floatToGoString, self._bounds)
        buckets = list(zip(labels, accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._help_text, buckets, self._sum)
