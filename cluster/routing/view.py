"""What a gateway knows of its replicas: who holds which adapter, and which are in demand.

The view is plain data, with time passed in, so the simulator drives it just as `ReplicaClient`
does. Statuses lag, so for a while the view also assumes that the gateway's own requests and orders
have loaded or dropped their adapters.

Invariants:

- A replica's `load.holds` is `(reported | expected) - leaving`, and `_holders` is the same relation
  by digest. Whatever changes one of the three sets calls `_reindex` for that digest.
- An assumption ends when a status confirms it, or when a status that was asked for after its
  deadline does not. An adapter with open requests stays expected.
- A replica enters the view only with a complete status, since later ones hold only changes. A
  status that is older than the last one that was applied is ignored.
- A replica that drops out and returns keeps its count of open requests.
- No request, status or round costs in proportion to the number of adapters that are held.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from ...kernels.weights import Footprint
from ...worker.engine.request import AdapterRef
from ..replicas.messages import ReplicaStatus
from .placement import Action, AdapterState, Demand, FleetSnapshot, Preload, ReplicaState, Unload
from .policy import ReplicaLoad, route

_MAX_RECENT_ADAPTERS = 4096
"""The most adapters whose demand a gateway remembers."""
_MAX_LABELS = 64
"""The most names and versions that a gateway remembers for one digest."""

_HINT_SECONDS = 30.0  # How long an action is trusted to take effect, before it may be repeated.

VersionName = tuple[str, int]
"""An adapter's name and the number of one of its versions."""


class _Expected(NamedTuple):
    """An adapter that the gateway assumes a replica is loading, though no status shows it yet."""

    until: float
    """The time after which a status without the adapter ends that assumption."""
    bytes: int


@dataclass(eq=False)
class ReplicaView:
    """What the gateway knows of one replica."""

    load: ReplicaLoad
    new_until: float
    """The time until which a round of placement would warm the replica up as a new one."""
    revision: int | None = None
    """The revision of the host cache in the last status."""
    cache_bytes: int = 0
    retention_key: str = ""
    requests: int = 0
    """The open choices from all gateways, in the last status."""
    reported: set[str] = field(default_factory=set)
    """The digests of the adapters that the replica's statuses say it holds."""
    expected: dict[str, _Expected] = field(default_factory=dict)
    """The adapters, by digest, that a request or a preload is loading, and no status shows yet."""
    leaving: dict[str, float] = field(default_factory=dict)
    """The digests that the replica was told to drop, each with a deadline.

    Until its deadline, the gateway counts the adapter as gone, even if a status still shows it.
    """


class FleetView:
    """The replicas that one gateway routes to, and the demand that it has seen."""

    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaView] = {}
        self.labels: dict[str, tuple[VersionName, ...]] = {}
        """The names and versions under which each held adapter was asked for, by its digest."""
        self._loads: list[ReplicaLoad] = []
        # The loads of replicas that have dropped out. Their open requests keep them alive.
        self._absent = WeakValueDictionary[str, ReplicaLoad]()
        self._holders: dict[str, tuple[str, ...]] = {}
        self._last_copied: dict[str, float] = {}  # Has only the adapters with several holders.
        self._recent: OrderedDict[str, tuple[AdapterRef, Demand]] = OrderedDict()
        self._in_flight = Counter[str]()  # This gateway's open choices, by digest.
        self._busy = Counter[str]()  # All gateways' open choices in the last poll, by digest.
        self._last_asked = -math.inf

    # Requests.

    def route(self, ref: AdapterRef | None, avoid: Collection[str] = ()) -> ReplicaView | None:
        """Pick a replica for that adapter, or for the base. None if all are to be avoided."""
        loads = self._loads
        if avoid:
            loads = [load for load in loads if load.replica not in avoid]
        if not loads:
            return None
        return self.replicas[route(ref.digest if ref else None, loads)]

    def begin(self, replica: ReplicaView, ref: AdapterRef | None, choices: int, now: float) -> None:
        """Count a request that is being sent to `replica`."""
        replica.load.in_flight += choices
        if ref:
            replica.load.by_digest[ref.digest] += choices
            self._in_flight[ref.digest] += choices
            self._note_demand(ref, self._in_flight[ref.digest], now)
            self._expect(replica, ref, now, now)

    def end(self, replica: ReplicaView, ref: AdapterRef | None, choices: int, now: float) -> None:
        """Undo `begin`, for a request that has ended or moved."""
        replica.load.in_flight -= choices
        if ref is None:
            return
        for counts in (replica.load.by_digest, self._in_flight):
            counts[ref.digest] -= choices
            if not counts[ref.digest]:
                del counts[ref.digest]
        # A status that was asked for while the request ran may not show its adapter yet.
        expected = replica.expected.get(ref.digest)
        if expected and expected.until < now:
            replica.expected[ref.digest] = expected._replace(until=now)

    def _note_demand(self, ref: AdapterRef, requests: float, now: float) -> None:
        _, demand = self._recent.pop(ref.digest, (ref, Demand()))
        self._recent[ref.digest] = ref, demand.seeing(requests, now)
        if len(self._recent) > _MAX_RECENT_ADAPTERS:
            self._recent.popitem(last=False)

    # Assumptions about loads and unloads that no status has confirmed yet.

    def _expect(self, replica: ReplicaView, ref: AdapterRef, until: float, now: float) -> None:
        """Assume that the replica holds an adapter, before any status confirms that."""
        replica.leaving.pop(ref.digest, None)
        if ref.digest not in replica.reported and ref.digest not in replica.expected:
            size = Footprint.total([ref.footprint]) or ref.file_bytes
            replica.expected[ref.digest] = _Expected(until, size)
            replica.load.held_bytes += size
        self._reindex(replica, ref.digest, now)
        known, label = self.labels.get(ref.digest, ()), (ref.name, ref.version)
        if label not in known and ref.digest in self._holders:
            self.labels[ref.digest] = (*known, label)[-_MAX_LABELS:]

    def _expect_gone(self, replica: ReplicaView, digest: str, now: float) -> None:
        """Assume that the replica has dropped an adapter, before any status confirms that."""
        replica.leaving[digest] = now + _HINT_SECONDS
        self._reindex(replica, digest, now)

    def _reindex(self, replica: ReplicaView, digest: str, now: float) -> None:
        """Recompute whether a replica holds one digest, and update `holds` and the indexes.

        The answer follows from the replica's `reported`, `expected` and `leaving`.
        """
        name, holds = replica.load.replica, replica.load.holds
        present = digest in replica.reported or digest in replica.expected
        held = present and digest not in replica.leaving
        if held == (digest in holds) or self.replicas.get(name) is not replica:
            return
        holders = tuple(other for other in self._holders.pop(digest, ()) if other != name)
        if held:
            holds.add(digest)
            holders = (*holders, name)
        else:
            holds.remove(digest)
        if holders:
            self._holders[digest] = holders
        else:
            self.labels.pop(digest, None)
        if len(holders) < 2:
            self._last_copied.pop(digest, None)
        elif held:
            self._last_copied[digest] = now

    # Statuses.

    def update(self, statuses: Iterable[ReplicaStatus], asked: float) -> None:
        """Apply the poll that began at `asked`. A replica that is not in `statuses` drops out."""
        if asked < self._last_asked:
            return  # A newer poll has already been applied.
        self._last_asked = asked
        found = {status.id: status for status in statuses}
        for name in self.replicas.keys() - found.keys():
            self.remove(name)
        self._busy = Counter()
        for name, status in found.items():
            if name not in self.replicas and status.engine.complete:
                self._add(status, asked)
            leaving: Collection[str] = ()
            if replica := self.replicas.get(name):
                self._apply_status(replica, status, asked)
                leaving = replica.leaving
            for ref, count in status.requests.items():
                # A status may be older than a deletion, and must not revive that adapter's demand.
                if ref and (ref.digest in self._recent or ref.digest not in leaving):
                    self._busy[ref.digest] += count
                    self._note_demand(ref, self._busy[ref.digest], asked)

    def remove(self, name: str) -> None:
        """Stop routing to a replica, until a complete status brings it back."""
        replica = self.replicas.get(name)
        if replica is None:
            return
        replica.reported, replica.expected = set(), {}
        for digest in list(replica.load.holds):
            self._reindex(replica, digest, 0)
        del self.replicas[name]
        self._absent[name] = replica.load
        self._loads.remove(replica.load)

    def _add(self, status: ReplicaStatus, now: float) -> None:
        needs_warm_up = bool(self._recent) and not status.engine.adapters
        load = self._absent.pop(status.id, ReplicaLoad(status.id))
        self.replicas[status.id] = ReplicaView(load, now + _HINT_SECONDS if needs_warm_up else 0)
        self._loads.append(load)

    def _apply_status(self, replica: ReplicaView, status: ReplicaStatus, asked: float) -> None:
        engine = status.engine
        if engine.revision < (replica.revision or 0):
            return  # This status is older than the last one applied, though its poll began later.
        present = {adapter.digest for adapter in engine.adapters}
        gone = replica.reported - present if engine.complete else set(engine.dropped)
        replica.reported -= gone
        replica.reported |= present
        no_longer_expected = [
            digest
            for digest, (until, _) in replica.expected.items()
            if digest in present or (until < asked and digest not in replica.load.by_digest)
        ]
        no_longer_leaving = [
            digest for digest, until in replica.leaving.items() if digest in gone or until < asked
        ]
        for digest in no_longer_expected:
            del replica.expected[digest]
        for digest in no_longer_leaving:
            del replica.leaving[digest]
        for digest in (*present, *gone, *no_longer_expected, *no_longer_leaving):
            self._reindex(replica, digest, asked)
        replica.revision = engine.revision
        replica.cache_bytes = engine.host_bytes
        replica.requests = sum(status.requests.values())
        replica.retention_key = status.retention_key
        coming = sum(expected.bytes for expected in replica.expected.values())
        replica.load.held_bytes = engine.host_bytes_used + coming

    # Placement.

    def snapshot(self, kept: Mapping[str, tuple[AdapterRef, int]], now: float) -> FleetSnapshot:
        """Build the input of a placement round.

        `kept` maps the digest of each adapter with a pin or a `min_replicas` to its reference and
        its least number of copies.
        """
        replicas = [
            ReplicaState(
                name,
                replica.requests,
                replica.cache_bytes,
                replica.cache_bytes - replica.load.held_bytes,
                new=now < replica.new_until,
            )
            for name, replica in self.replicas.items()
        ]
        digests = [*kept, *self._last_copied]
        digests += (digest for digest in self._busy if digest in self._recent)
        if any(replica.new for replica in replicas):
            digests += self._recent
        adapters = []
        for digest in dict.fromkeys(digests):
            # An adapter without recent requests can only be unloaded, so its ref needs no files.
            ref, demand = self._recent.get(digest) or (AdapterRef(digest, Path(), 0, 0), Demand())
            ref, least_copies = kept.get(digest) or (ref, 0)
            holders = self._holders.get(digest, ())
            last_copied = self._last_copied.get(digest, -math.inf)
            adapters.append(AdapterState(ref, holders, demand, least_copies, last_copied))
        return FleetSnapshot(replicas, adapters)

    def placed(self, actions: Iterable[Action], now: float) -> None:
        """Record a placement round's actions as if they were done, so that routing follows them."""
        for replica in self.replicas.values():
            replica.new_until = 0
        for action in actions:
            replica = self.replicas[action.replica]
            if isinstance(action, Unload):
                self._expect_gone(replica, action.digest, now)
            else:
                self._expect(replica, action.ref, now + _HINT_SECONDS, now)

    def replaced(self, old_digest: str, new: AdapterRef, now: float) -> list[Preload]:
        """Move an adapter's demand from its old version to its new one.

        Returns a preload of the new version for each replica that holds the old one.
        """
        if old_digest in self._recent:
            _, demand = self._recent.pop(old_digest)
            self._note_demand(new, demand.at(now), now)
        actions = [Preload(name, new) for name in self._holders.get(old_digest, ())]
        for action in actions:
            self._expect(self.replicas[action.replica], new, now + _HINT_SECONDS, now)
        return actions

    def forget(self, digest: str, now: float) -> None:
        """Note that an adapter was deleted: it has no demand, and its holders will drop it."""
        self._recent.pop(digest, None)
        for name in self._holders.get(digest, ()):
            self._expect_gone(self.replicas[name], digest, now)
