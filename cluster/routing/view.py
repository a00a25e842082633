"""What a gateway knows of its replicas: who holds what, and what is in demand.

It is plain data, with time passed in, so the simulator drives it as `Fleet` does. No request,
status or round costs in proportion to the number of adapters that are held.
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
from .placement import Action, Demand, Drop, Host, Placed, Preload, Snapshot
from .policy import Load, route

_RECENT = 4096  # Adapters whose demand is remembered.
_HINT_SECONDS = 30.0  # How long an action is trusted to take effect, before it may be repeated.
_LABELS = 64  # Of one digest.

VersionName = tuple[str, int]
"""A name and a version."""


class _Expected(NamedTuple):
    until: float
    """A status that is asked for later than this has the last word."""
    bytes: int


@dataclass(eq=False)
class ReplicaView:
    load: Load
    """It holds the adapters that are reported or expected, less those that are leaving."""
    warm_by: float
    """Until then, a round of placement treats it as new."""
    revision: int | None = None
    budget: int = 0
    retention_key: str = ""
    requests: int = 0
    """Open choices from every gateway, as last reported."""
    reported: set[str] = field(default_factory=set)
    expected: dict[str, _Expected] = field(default_factory=dict)
    leaving: dict[str, float] = field(default_factory=dict)


class FleetView:
    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaView] = {}
        self.labels: dict[str, tuple[VersionName, ...]] = {}
        """By digest, those under which held content was last asked for."""
        self._loads: list[Load] = []
        self._absent = WeakValueDictionary[str, Load]()  # While their requests last.
        self._holders: dict[str, tuple[str, ...]] = {}
        self._copied: dict[str, float] = {}  # Only adapters with several holders.
        self._recent: OrderedDict[str, tuple[AdapterRef, Demand]] = OrderedDict()
        self._in_flight = Counter[str]()
        self._busy = Counter[str]()  # As last reported.
        self._asked = -math.inf

    # Requests.

    def route(self, ref: AdapterRef | None, avoid: Collection[str] = ()) -> ReplicaView | None:
        loads = [e for e in self._loads if e.replica not in avoid] if avoid else self._loads
        return self.replicas[route(ref.digest if ref else None, loads)] if loads else None

    def begin(self, replica: ReplicaView, ref: AdapterRef | None, choices: int, now: float) -> None:
        replica.load.in_flight += choices
        if ref:
            replica.load.by_digest[ref.digest] += choices
            self._in_flight[ref.digest] += choices
            self._want(ref, self._in_flight[ref.digest], now)
            self._expect(replica, ref, now, now)

    def end(self, replica: ReplicaView, ref: AdapterRef | None, choices: int, now: float) -> None:
        replica.load.in_flight -= choices
        if ref:
            for counts in (replica.load.by_digest, self._in_flight):
                counts[ref.digest] -= choices
                if not counts[ref.digest]:
                    del counts[ref.digest]
            if (expected := replica.expected.get(ref.digest)) and expected.until < now:
                replica.expected[ref.digest] = expected._replace(until=now)

    def _want(self, ref: AdapterRef, requests: float, now: float) -> None:
        _, demand = self._recent.pop(ref.digest, (ref, Demand()))
        self._recent[ref.digest] = ref, demand.seeing(requests, now)
        if len(self._recent) > _RECENT:
            self._recent.popitem(last=False)

    def _expect(self, replica: ReplicaView, ref: AdapterRef, until: float, now: float) -> None:
        replica.leaving.pop(ref.digest, None)
        if ref.digest not in replica.reported and ref.digest not in replica.expected:
            size = Footprint.total([ref.footprint]) or ref.file_bytes
            replica.expected[ref.digest] = _Expected(until, size)
            replica.load.held_bytes += size
        self._index(replica, ref.digest, now)
        known, label = self.labels.get(ref.digest, ()), (ref.name, ref.version)
        if label not in known and ref.digest in self._holders:
            self.labels[ref.digest] = (*known, label)[-_LABELS:]

    def _index(self, replica: ReplicaView, digest: str, now: float) -> None:
        """Bring `holds`, and the table of holders, in line with what is known of one adapter."""
        held = digest in replica.reported or digest in replica.expected
        held = held and digest not in replica.leaving
        name, holds = replica.load.replica, replica.load.holds
        if held == (digest in holds) or self.replicas.get(name) is not replica:
            return
        others = tuple(each for each in self._holders.pop(digest, ()) if each != name)
        (holds.add if held else holds.remove)(digest)
        if holders := (*others, name) if held else others:
            self._holders[digest] = holders
        else:
            self.labels.pop(digest, None)
        if len(holders) < 2:
            self._copied.pop(digest, None)
        elif held:
            self._copied[digest] = now

    # Statuses.

    def update(self, statuses: Iterable[ReplicaStatus], asked: float) -> None:
        """`statuses` are those of all the replicas that are sound."""
        if asked < self._asked:
            return  # A later poll has overtaken it.
        self._asked, found = asked, {status.id: status for status in statuses}
        for name in self.replicas.keys() - found.keys():
            self.remove(name)
        self._busy = Counter()
        for name, status in found.items():
            if name not in self.replicas and status.engine.complete:
                self._add(status, asked)
            if replica := self.replicas.get(name):
                self._take(replica, status, asked)
            leaving = replica.leaving if replica else ()
            for ref, count in status.requests.items():
                # A status may be older than a deletion, and must not revive that adapter's demand.
                if ref and (ref.digest in self._recent or ref.digest not in leaving):
                    self._busy[ref.digest] += count
                    self._want(ref, self._busy[ref.digest], asked)

    def _add(self, status: ReplicaStatus, now: float) -> None:
        new = self._recent and not status.engine.adapters
        load = self._absent.pop(status.id, Load(status.id))  # One that missed a poll is not idle.
        self.replicas[status.id] = ReplicaView(load, now + _HINT_SECONDS if new else 0)
        self._loads.append(load)

    def _take(self, replica: ReplicaView, status: ReplicaStatus, asked: float) -> None:
        engine = status.engine
        if engine.revision < (replica.revision or 0):
            return  # It was answered before the last one, though asked for later.
        present = {adapter.digest for adapter in engine.adapters}
        gone = replica.reported - present if engine.complete else set(engine.dropped)
        replica.reported -= gone
        replica.reported |= present
        settled = [
            digest
            for digest, (until, _) in replica.expected.items()
            if digest in present or (until < asked and digest not in replica.load.by_digest)
        ]
        left = [d for d, until in replica.leaving.items() if d in gone or until < asked]
        for digest in settled:
            del replica.expected[digest]
        for digest in left:
            del replica.leaving[digest]
        for digest in (*present, *gone, *settled, *left):
            self._index(replica, digest, asked)
        replica.revision, replica.budget = engine.revision, engine.host_bytes
        replica.requests, replica.retention_key = (
            sum(status.requests.values()),
            status.retention_key,
        )
        coming = sum(each.bytes for each in replica.expected.values())
        replica.load.held_bytes = engine.host_bytes_used + coming

    def remove(self, name: str) -> None:
        if replica := self.replicas.get(name):
            replica.reported, replica.expected = set(), {}
            for digest in list(replica.load.holds):
                self._index(replica, digest, 0)
            self._absent[name] = self.replicas.pop(name).load
            self._loads.remove(replica.load)

    # Placement.

    def snapshot(self, steered: Mapping[str, tuple[AdapterRef, int]], now: float) -> Snapshot:
        """`steered` has, by digest, the adapters that need a least number of copies."""
        hosts = [
            Host(
                name,
                each.requests,
                each.budget,
                each.budget - each.load.held_bytes,
                new=now < each.warm_by,
            )
            for name, each in self.replicas.items()
        ]
        busy = (digest for digest in self._busy if digest in self._recent)
        recent = self._recent if any(host.new for host in hosts) else ()
        adapters = []
        for digest in dict.fromkeys((*steered, *self._copied, *busy, *recent)):
            # One that nobody has asked for lately can only be dropped, which needs no files.
            ref, demand = self._recent.get(digest) or (AdapterRef(digest, Path(), 0, 0), Demand())
            ref, least = steered.get(digest) or (ref, 0)
            holders, copied = self._holders.get(digest, ()), self._copied.get(digest, -math.inf)
            adapters.append(Placed(ref, holders, demand, least, copied))
        return Snapshot(hosts, adapters)

    def placed(self, actions: Iterable[Action], now: float) -> None:
        """A round has ended with these actions. Routing follows them at once."""
        for replica in self.replicas.values():
            replica.warm_by = 0
        for action in actions:
            replica = self.replicas[action.replica]
            if isinstance(action, Drop):
                replica.leaving[action.digest] = now + _HINT_SECONDS
                self._index(replica, action.digest, now)
            else:
                self._expect(replica, action.ref, now + _HINT_SECONDS, now)

    def replaced(self, old: str, new: AdapterRef, now: float) -> list[Preload]:
        """The new version takes over the old one's places, and its demand."""
        if known := self._recent.pop(old, None):
            self._want(new, known[1].at(now), now)
        actions = [Preload(name, new) for name in self._holders.get(old, ())]
        for action in actions:
            self._expect(self.replicas[action.replica], new, now + _HINT_SECONDS, now)
        return actions

    def forget(self, digest: str, now: float) -> None:
        self._recent.pop(digest, None)
        for name in self._holders.get(digest, ()):
            self.replicas[name].leaving[digest] = now + _HINT_SECONDS
            self._index(self.replicas[name], digest, now)
