"""Builds the `/metrics` page, which covers the whole cluster whichever gateway serves it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector
from redis import RedisError

from ..registry.registry import Registry
from ..routing.client import ReplicaClient
from . import gauges
from .counts import Counts, shown

AllCounts = Callable[[], Awaitable[Mapping[str, list[Metric]]]]
"""A function that returns every gateway's counters and histograms, by gateway id."""


@dataclass
class Scraper:
    """Gathers the counts, the replicas' gauges and the registry's into one page."""

    counts: Counts
    replicas: ReplicaClient
    registry: Registry
    base_name: str
    all_counts: AllCounts | None
    """The function that collects every gateway's counters, or None if this is the only gateway."""
    _adapters: int = 0
    """How many names were registered when Redis last answered."""

    async def text(self, names: bool) -> bytes:
        """The page that Prometheus reads. Without `names`, it names no adapter."""
        # Both are asked together, or their two timeouts would add up to Prometheus's own.
        # Asking the replicas also brings the counts up to date.
        up, statuses = await asyncio.gather(self._ask_registry(), self.replicas.statuses())
        counted = _merged(await self.all_counts()) if self.all_counts else self.counts.families()
        families = [
            *shown(counted, names),
            *gauges.registry_gauges(up, self._adapters),
            *gauges.replica_gauges(statuses),
            *gauges.vllm_gauges(statuses, self.base_name, names),
        ]
        if names:
            families.append(
                gauges.residence(statuses, self.replicas.view, self.counts.labels.digests)
            )
        return generate_latest(_Collected(families))

    async def _ask_registry(self) -> bool:
        """Count the registered names, and return whether Redis answered."""
        try:
            self._adapters = await self.registry.count()
        except RedisError:  # The other series matter most when something is down.
            return False
        return True


def _merged(by_gateway: Mapping[str, list[Metric]]) -> list[Metric]:
    """Merge all gateways' series, and tell them apart by a `gateway` label.

    The series are not added up, since the sum would fall when one gateway ended, and Prometheus
    would take that for a counter reset.
    """
    merged: dict[str, Metric] = {}
    for gateway, families in by_gateway.items():
        for family in families:
            whole = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            for sample in family.samples:
                whole.add_sample(sample.name, sample.labels | {"gateway": gateway}, sample.value)
    return list(merged.values())


@dataclass
class _Collected(Collector):
    """A collector of metric families that are already built, for `generate_latest`."""

    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
