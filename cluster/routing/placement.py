"""Which replicas should hold which adapters: a pure function from a snapshot to actions.

Routing loads an adapter wherever a request needs it, and each cache evicts by itself. So this
only looks ahead and tidies up, and its actions are hints that are safe to lose or to repeat.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...worker.adapters.adapter_bytes import AdapterBytes
from ...worker.engine.request import AdapterRef

REQUESTS_PER_COPY = 16
"""Above this an adapter gains a copy. It loses one only below half of it."""
HALF_LIFE_SECONDS = 5.0
HOLD_SECONDS = 10.0
"""No copy is dropped this soon after one was made."""

_BUSY = 0.5  # With less demand, an adapter is not worth moving to a new replica.
_PRELOADS = 16  # For each replica in one round, so that the cache is not turned over at once.
_WARMED = 64


@dataclass(frozen=True, slots=True)
class Demand:
    """The most requests that an adapter has lately had open at once."""

    peak: float = 0.0
    when: float = 0.0

    def at(self, now: float) -> float:
        return self.peak * math.exp2(-max(0.0, now - self.when) / HALF_LIFE_SECONDS)

    def seeing(self, requests: float, now: float) -> "Demand":
        return Demand(max(requests, self.at(now)), now)


@dataclass(frozen=True, slots=True)
class Host:
    replica: str
    requests: int
    budget: int
    """Of its host cache, in bytes."""
    free_bytes: int
    new: bool = False
    """It joined a fleet that was already serving, and has not been warmed."""


@dataclass(frozen=True, slots=True)
class Placed:
    ref: AdapterRef
    holders: tuple[str, ...] = ()
    demand: Demand = field(default_factory=Demand)
    least_copies: int = 0
    """From `min_replicas`, or 1 for a pin."""
    copied: float = -math.inf
    """When it last gained a copy."""


@dataclass(frozen=True)
class Snapshot:
    hosts: Sequence[Host]
    adapters: Sequence[Placed]
    """Those that are busy, steered or held more than once. For a new host, all recent ones too."""


class Preload(NamedTuple):
    replica: str
    ref: AdapterRef


class Drop(NamedTuple):
    replica: str
    digest: str


Action = Preload | Drop


def place(snapshot: Snapshot, now: float) -> list[Action]:
    plan = _Round(snapshot, now)
    ranked = sorted(snapshot.adapters, key=lambda a: (not a.least_copies, -a.demand.at(now)))
    actions = [action for adapter in ranked for action in plan.follow_load(adapter)]
    return [*actions, *plan.warm(ranked)]


class _Round:
    """Counts each action as done, so that the next one sees its effect."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._now, self._hosts = now, {host.replica: host for host in snapshot.hosts}
        self._requests = {host.replica: float(host.requests) for host in snapshot.hosts}
        self._holders = {each.ref.digest: list(each.holders) for each in snapshot.adapters}
        self._preloads = Counter[str]()
        self._added: defaultdict[str, AdapterBytes] = defaultdict(AdapterBytes)
        self._steered: defaultdict[str, AdapterBytes] = defaultdict(AdapterBytes)
        for adapter in snapshot.adapters:
            for replica in adapter.holders if adapter.least_copies else ():
                self._steered[replica].add(adapter.ref.footprint)

    def follow_load(self, adapter: Placed) -> Iterator[Action]:
        holders, demand = self._holders[adapter.ref.digest], adapter.demand.at(self._now)
        wanted = max(adapter.least_copies, math.ceil(demand / REQUESTS_PER_COPY) if holders else 0)
        while len(holders) < min(wanted, len(self._hosts)) and (
            replica := self._best_host(adapter)
        ):
            yield self._preload(adapter, replica)
        if self._now - adapter.copied >= HOLD_SECONDS:
            most = max(1, adapter.least_copies, math.ceil(2 * demand / REQUESTS_PER_COPY))
            while len(holders) > most:
                busiest = max(holders, key=lambda each: (self._requests[each], -self._free(each)))
                holders.remove(busiest)
                yield Drop(busiest, adapter.ref.digest)

    def warm(self, ranked: Sequence[Placed]) -> Iterator[Preload]:
        """A new replica gets what nobody holds any more, and its share of the busy adapters."""
        taken = {replica: 0.0 for replica, host in self._hosts.items() if host.new}
        if not taken:
            return
        share = sum(each.demand.at(self._now) for each in ranked) / len(self._hosts)
        for adapter in sorted(ranked, key=lambda each: bool(each.holders)):
            holders, demand = self._holders[adapter.ref.digest], adapter.demand.at(self._now)
            if holders and (demand < _BUSY or not taken.keys().isdisjoint(holders)):
                continue
            fitting = [
                replica
                for replica in taken
                if self._preloads[replica] < _WARMED and self._has_room(replica, adapter)
                if not holders or taken[replica] < share
            ]
            if fitting:
                replica = min(fitting, key=lambda each: (taken[each], -self._free(each)))
                taken[replica] += min(demand, REQUESTS_PER_COPY)
                yield self._preload(adapter, replica)

    def _best_host(self, adapter: Placed) -> str | None:
        """The idlest, among those that need not evict if there are any."""
        holders, footprint = self._holders[adapter.ref.digest], adapter.ref.footprint
        candidates = [
            (not self._has_room(name, adapter), self._requests[name], -self._free(name), name)
            for name, host in self._hosts.items()
            if name not in holders and self._preloads[name] < _PRELOADS
            # Steered adapters that do not fit together would evict each other without end.
            if self._steered[name].bytes + self._steered[name].cost(footprint) <= host.budget
        ]
        return min(candidates)[-1] if candidates else None

    def _free(self, replica: str) -> int:
        return self._hosts[replica].free_bytes - self._added[replica].bytes

    def _has_room(self, replica: str, adapter: Placed) -> bool:
        return self._added[replica].cost(adapter.ref.footprint) <= self._free(replica)

    def _preload(self, adapter: Placed, replica: str) -> Preload:
        holders = self._holders[adapter.ref.digest]
        holders.append(replica)
        self._preloads[replica] += 1
        self._requests[replica] += adapter.demand.at(self._now) / len(holders)
        self._added[replica].add(adapter.ref.footprint)
        if adapter.least_copies:
            self._steered[replica].add(adapter.ref.footprint)
        return Preload(replica, adapter.ref)
