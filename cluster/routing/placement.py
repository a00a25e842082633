"""Placement: a pure function that decides which replicas should hold which adapters.

Routing loads an adapter wherever a request needs it, and each host cache evicts by itself. So
placement only looks ahead and tidies up. A "kept" adapter is one with a pin or a `min_replicas`.

Invariants of a round:

- Its actions are hints, which are safe to lose or to repeat.
- Each action counts as done when the next is chosen, so no replica gets one adapter twice.
- The last copy of an adapter is never unloaded, nor one that a kept adapter needs.
- A copy is made above _REQUESTS_PER_COPY and unloaded only below half of that, and never within
  HOLD_SECONDS of a new one. So steady demand causes no actions.
- A replica gets a copy for demand or for keeping only if it would fit its cache together with the
  kept adapters there. Otherwise they would evict each other without end.
- A replica gets a bounded number of preloads, so that its cache is not turned over at once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...worker.adapters.adapter_bytes import AdapterBytes
from ...worker.engine.request import AdapterRef

_REQUESTS_PER_COPY = 16
"""The open requests per copy above which an adapter is copied to one more replica."""
_HALF_LIFE_SECONDS = 5.0
"""The time in which a peak of demand fades to half."""
HOLD_SECONDS = 10.0
"""How long after an adapter gains a copy none of its copies is unloaded."""
_MAX_PRELOADS = 16
"""The most adapters that one round has a replica preload."""
_MAX_WARM_UP_PRELOADS = 64
"""The most adapters that a new replica preloads in its first round."""

# The least demand at which an adapter that is already held is copied to a new replica.
_BUSY_DEMAND = 0.5


@dataclass(frozen=True, slots=True)
class Demand:
    """An adapter's demand: its recent peak of concurrent requests, which decays exponentially."""

    peak: float = 0.0
    when: float = 0.0

    def at(self, now: float) -> float:
        """The demand at the time `now`, after decay."""
        return self.peak * math.exp2(-max(0.0, now - self.when) / _HALF_LIFE_SECONDS)

    def seeing(self, requests: float, now: float) -> "Demand":
        """The updated demand, after `requests` concurrent requests were seen at the time `now`."""
        return Demand(max(requests, self.at(now)), now)


@dataclass(frozen=True, slots=True)
class ReplicaState:
    """One replica's load and free host cache, at the start of a placement round."""

    name: str
    requests: int
    """The open choices from all gateways."""
    cache_bytes: int
    """The size of the replica's host cache."""
    free_bytes: int
    new: bool = False
    """Whether the replica joined a fleet that was already serving, and has yet to be warmed up."""


@dataclass(frozen=True, slots=True)
class AdapterState:
    """One adapter's holders and demand, at the start of a placement round."""

    ref: AdapterRef
    holders: tuple[str, ...] = ()
    demand: Demand = field(default_factory=Demand)
    least_copies: int = 0
    """The least number of copies: the adapter's `min_replicas`, at least 1 if pinned, or else 0."""
    last_copied: float = -math.inf
    """The time at which the adapter last gained a copy."""


@dataclass(frozen=True)
class FleetSnapshot:
    """All that a round of placement reads."""

    replicas: Sequence[ReplicaState]
    adapters: Sequence[AdapterState]
    """The adapters that have open requests, a pin, a `min_replicas` or several copies.

    If a replica is new, all recently used adapters are included too.
    """


class Preload(NamedTuple):
    """The action that loads an adapter into a replica's host cache."""

    replica: str
    ref: AdapterRef


class Unload(NamedTuple):
    """The action that drops an adapter from a replica's memory, once it is idle there."""

    replica: str
    digest: str


Action = Preload | Unload


def place(snapshot: FleetSnapshot, now: float) -> list[Action]:
    """Run one round of placement, and return the preloads and unloads to send.

    Adapters with a pin or a `min_replicas` are placed first, and then the others in order of
    demand.
    """

    def priority(adapter: AdapterState) -> tuple[bool, float]:
        return not adapter.least_copies, -adapter.demand.at(now)

    round_ = _Round(snapshot, now)
    ranked = sorted(snapshot.adapters, key=priority)
    actions: list[Action] = []
    for adapter in ranked:
        actions += round_.follow_demand(adapter)
    actions += round_.warm_up_new_replicas(ranked)
    return actions


class _Round:
    """The working state of one placement round, in which each chosen action counts as done."""

    def __init__(self, snapshot: FleetSnapshot, now: float) -> None:
        self._now = now
        self._replicas = {replica.name: replica for replica in snapshot.replicas}
        self._requests = {replica.name: float(replica.requests) for replica in snapshot.replicas}
        self._holders = {adapter.ref.digest: list(adapter.holders) for adapter in snapshot.adapters}
        self._preloads = Counter[str]()
        self._added: defaultdict[str, AdapterBytes] = defaultdict(AdapterBytes)
        self._kept: defaultdict[str, AdapterBytes] = defaultdict(AdapterBytes)
        for adapter in snapshot.adapters:
            if adapter.least_copies:
                for name in adapter.holders:
                    self._kept[name].add(adapter.ref.footprint)

    def follow_demand(self, adapter: AdapterState) -> Iterator[Action]:
        """Add or remove copies of one adapter until they match its demand and its settings."""
        holders, demand = self._holders[adapter.ref.digest], adapter.demand.at(self._now)
        wanted = adapter.least_copies
        if holders:  # Demand alone does not bring back an adapter that every cache has evicted.
            wanted = max(wanted, math.ceil(demand / _REQUESTS_PER_COPY))
        while len(holders) < min(wanted, len(self._replicas)):
            name = self._best_replica(adapter)
            if name is None:
                break
            yield self._preload(adapter, name)
        if self._now - adapter.last_copied >= HOLD_SECONDS:
            most = max(1, adapter.least_copies, math.ceil(2 * demand / _REQUESTS_PER_COPY))
            while len(holders) > most:
                busiest = max(holders, key=lambda name: (self._requests[name], -self._free(name)))
                holders.remove(busiest)
                yield Unload(busiest, adapter.ref.digest)

    def warm_up_new_replicas(self, ranked: Sequence[AdapterState]) -> Iterator[Preload]:
        """Choose the adapters that new replicas preload.

        Recently used adapters that no replica holds come first, and then each new replica's share
        of the busy ones.
        """
        demand_taken = {name: 0.0 for name, replica in self._replicas.items() if replica.new}
        if not demand_taken:
            return
        share = sum(adapter.demand.at(self._now) for adapter in ranked) / len(self._replicas)
        for adapter in sorted(ranked, key=lambda adapter: bool(adapter.holders)):
            holders, demand = self._holders[adapter.ref.digest], adapter.demand.at(self._now)
            if holders and (demand < _BUSY_DEMAND or not demand_taken.keys().isdisjoint(holders)):
                continue
            candidates = [
                name
                for name, taken in demand_taken.items()
                if self._preloads[name] < _MAX_WARM_UP_PRELOADS
                and self._has_room(name, adapter)
                and (not holders or taken < share)
            ]
            if candidates:
                chosen = min(candidates, key=lambda name: (demand_taken[name], -self._free(name)))
                demand_taken[chosen] += min(demand, _REQUESTS_PER_COPY)
                yield self._preload(adapter, chosen)

    def _best_replica(self, adapter: AdapterState) -> str | None:
        """Pick the replica for a new copy of an adapter, or None if none may take it.

        The idlest replica with free room is preferred. If none has room, the idlest is picked, and
        will evict something.
        """
        holders = self._holders[adapter.ref.digest]

        def may_take(name: str) -> bool:
            if name in holders or self._preloads[name] >= _MAX_PRELOADS:
                return False
            kept = self._kept[name]
            return kept.bytes + kept.cost(adapter.ref.footprint) <= self._replicas[name].cache_bytes

        def preference(name: str) -> tuple[bool, float, int, str]:
            return not self._has_room(name, adapter), self._requests[name], -self._free(name), name

        return min(filter(may_take, self._replicas), key=preference, default=None)

    def _free(self, name: str) -> int:
        return self._replicas[name].free_bytes - self._added[name].bytes

    def _has_room(self, name: str, adapter: AdapterState) -> bool:
        """Whether the replica can take the adapter without evicting another."""
        return self._added[name].cost(adapter.ref.footprint) <= self._free(name)

    def _preload(self, adapter: AdapterState, name: str) -> Preload:
        """Count a new copy as made, and return its action."""
        holders = self._holders[adapter.ref.digest]
        holders.append(name)
        self._preloads[name] += 1
        self._requests[name] += adapter.demand.at(self._now) / len(holders)
        self._added[name].add(adapter.ref.footprint)
        if adapter.least_copies:
            self._kept[name].add(adapter.ref.footprint)
        return Preload(name, adapter.ref)
