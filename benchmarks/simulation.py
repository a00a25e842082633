"""A fleet of model replicas, behind the gateway's real view, routing and placement."""

from __future__ import annotations

import heapq
import random
import time
import zlib
from bisect import bisect
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, count
from pathlib import Path
from typing import NamedTuple

from lorafleet.cluster.replicas.messages import ReplicaStatus
from lorafleet.cluster.routing.placement import Unload, place
from lorafleet.cluster.routing.view import FleetView
from lorafleet.kernels.weights import Footprint
from lorafleet.worker.adapters.adapter_bytes import AdapterBytes
from lorafleet.worker.engine.request import AdapterRef
from lorafleet.worker.engine.status import EngineStatus, HeldAdapter

MB = 2**20


@dataclass(frozen=True)
class Assumptions:
    """The simulated fleet and its traffic."""

    replicas: int = 100
    adapters: int = 100_000
    seconds: int = 600
    warm_up: int = 200  # Seconds that are left out of the totals.
    rate: float = 200  # Requests a second, under Zipf(1).
    shift_every: int = 60  # Seconds. Then a fifth of the ranks go to other adapters.
    burst_every: int = 40  # Seconds. Then one adapter, any of them, gets more requests.
    burst_seconds: int = 10
    burst_rate: float = 60
    service_seconds: float = 3  # The mean, alone. It doubles in a batch of 32.
    slots: int = 16
    batch: int = 64
    cache_bytes: int = 8192 * MB
    adapter_bytes: int = 32 * MB
    table_bytes: int = 192 * MB  # One adapter in fifty also has whole tables of its own.
    loaders: int = 4
    load_seconds: float = 0.05  # And the bytes, at the next speed.
    load_bytes_per_second: float = 200 * MB
    seed: int = 0


class Arrival(NamedTuple):
    """One simulated request: when it comes, its adapter, and how long it runs."""

    when: float
    ref: AdapterRef
    seconds: float


@dataclass
class Outcome:
    """What one simulation has recorded."""

    requests: list[tuple[float, float, float]] = field(default_factory=list)
    """Each one's arrival, its wait from then until it runs, and how long it runs."""
    loads: list[float] = field(default_factory=list)
    """When each load from the store began, preloads included."""
    rounds: list[float] = field(default_factory=list)
    """Processor seconds of each placement round."""
    polls: list[float] = field(default_factory=list)
    """Processor seconds that the gateway took to read all the statuses before it."""


def adapters(given: Assumptions) -> list[AdapterRef]:
    def make(number: int) -> AdapterRef:
        tables = {} if number % 50 else {f"table-{number}": given.table_bytes}
        footprint = Footprint(given.adapter_bytes, tables)
        return AdapterRef(str(number), folder, 0, Footprint.total([footprint]), footprint=footprint)

    folder = Path()
    return list(map(make, range(given.adapters)))


def traffic(given: Assumptions) -> list[Arrival]:
    rng, ranked = random.Random(given.seed), adapters(given)
    weights = list(accumulate(1 / rank for rank in range(1, given.adapters + 1)))
    rng.shuffle(ranked)

    def poisson(rate: float, start: int, seconds: int) -> Iterator[tuple[float, float]]:
        when = float(start)
        while (when := when + rng.expovariate(rate)) < min(start + seconds, given.seconds):
            yield when, rng.gammavariate(2, given.service_seconds / 2)

    arrivals = []
    for start in range(0, given.seconds, given.shift_every):
        for when, seconds in poisson(given.rate, start, given.shift_every):
            (ref,) = rng.choices(ranked, cum_weights=weights)
            arrivals.append(Arrival(when, ref, seconds))
        ranks = rng.sample(range(given.adapters), given.adapters // 5)
        for rank, ref in zip(ranks, [ranked[rank] for rank in reversed(ranks)], strict=True):
            ranked[rank] = ref
    for start in range(given.burst_every // 2, given.seconds, given.burst_every):
        ref, burst = rng.choice(ranked), poisson(given.burst_rate, start, given.burst_seconds)
        arrivals += (Arrival(when, ref, seconds) for when, seconds in burst)
    return sorted(arrivals, key=lambda arrival: arrival.when)


def engine_status(
    revision: int, held: Iterable[str], gone: Iterable[str], used: int, budget: int, complete: bool
) -> EngineStatus:
    """Only the host cache's part, which is all that routing and placement read."""
    unused = ("running", "waiting", "slots_used", "slots_total", "pages_used", "pages_total")
    unused += ("adapter_loads", "adapter_evictions", "preemptions", "steps")
    return EngineStatus(
        **dict.fromkeys(unused, 0),
        kernels="",
        rank_pids=(),
        host_bytes_used=used,
        host_bytes=budget,
        revision=revision,
        complete=complete,
        adapters=tuple(HeldAdapter(digest, "", 0, "host", False) for digest in held),
        dropped=tuple(gone),
    )


class Replica:
    """Slots, a batch, loaders and an LRU cache. Its adapters take turns, as the engine's do."""

    def __init__(self, name: str, world: World) -> None:
        self.name, self._world, self._given = name, world, world.given
        self.open = Counter[AdapterRef | None]()
        self.requests = 0
        self._cache: OrderedDict[str, AdapterRef] = OrderedDict()
        self._ledger, self._changed = AdapterBytes(), set[str]()
        self._running, self._waiting = Counter[str](), dict[str, deque[Arrival]]()
        self._loading, self._to_load = set[str](), dict[str, AdapterRef]()
        self._unwanted: set[str] = set()

    def take(self, request: Arrival) -> None:
        self.requests += 1
        self.open[request.ref] += 1
        self._waiting.setdefault(request.ref.digest, deque()).append(request)
        self.load(request.ref)
        self._admit()

    def load(self, ref: AdapterRef) -> None:
        self._unwanted.discard(ref.digest)
        if ref.digest in self._cache:
            self._cache.move_to_end(ref.digest)
        elif ref.digest not in self._loading:
            self._to_load[ref.digest] = ref
            self._start_loads()

    def drop(self, digest: str) -> None:
        self._unwanted.add(digest)

    def _start_loads(self) -> None:
        given, world = self._given, self._world
        while self._to_load and len(self._loading) < given.loaders:
            ref = self._to_load.pop(next(iter(self._to_load)))
            self._loading.add(ref.digest)
            world.outcome.loads.append(world.now)
            seconds = given.load_seconds + ref.file_bytes / given.load_bytes_per_second
            world.after(seconds, self._loaded, ref)

    def _loaded(self, ref: AdapterRef) -> None:
        self._loading.remove(ref.digest)
        self._cache[ref.digest] = ref
        self._ledger.add(ref.footprint)
        self._changed.add(ref.digest)
        while self._ledger.bytes > self._given.cache_bytes:
            if not (oldest := next(filter(self._is_idle, self._cache), None)):
                break
            self._evict(oldest)
        self._start_loads()
        self._admit()

    def _is_idle(self, digest: str) -> bool:
        return digest not in self._running and digest not in self._waiting

    def _evict(self, digest: str) -> None:
        self._ledger.remove(self._cache.pop(digest).footprint)
        self._changed.add(digest)

    def _admit(self) -> None:
        given, world, running = self._given, self._world, self._running
        while self._waiting and running.total() < given.batch:
            free = len(running) < given.slots
            ready = [d for d in self._waiting if d in running or (free and d in self._cache)]
            if not ready:
                return
            queue = self._waiting.pop(digest := min(ready, key=running.__getitem__))
            request = queue.popleft()
            if queue:
                self._waiting[digest] = queue
            seconds = request.seconds * (1 + running.total() / 32)
            world.outcome.requests.append((request.when, world.now - request.when, seconds))
            world.after(seconds, self._finish, request.ref)
            running[digest] += 1

    def _finish(self, ref: AdapterRef) -> None:
        self.requests -= 1
        for counts, key in ((self.open, ref), (self._running, ref.digest)):
            counts[key] -= 1
            if not counts[key]:
                del counts[key]
        self._world.policy.ended(self, ref)
        self._admit()

    def status(self, revision: int) -> ReplicaStatus:
        for digest in [unwanted for unwanted in self._unwanted if self._is_idle(unwanted)]:
            self._unwanted.remove(digest)
            if digest in self._cache:
                self._evict(digest)
        changed, self._changed = self._changed, set()
        held, used = {digest for digest in changed if digest in self._cache}, self._ledger.bytes
        engine = engine_status(
            revision, held, changed - held, used, self._given.cache_bytes, complete=not revision
        )
        return ReplicaStatus(self.name, "", (), engine, False, (), self.open)


class LeastLoaded:
    """The policy that sends each request to the replica with the fewest."""

    def __init__(self, world: World) -> None:
        self.world, self.replicas = world, list(world.replicas.values())

    def choose(self, ref: AdapterRef) -> Replica:
        return min(self.replicas, key=lambda replica: replica.requests)

    def ended(self, replica: Replica, ref: AdapterRef) -> None:
        pass

    def each_second(self, second: int) -> None:
        pass


class Hashing(LeastLoaded):
    """A ring with 100 points for each replica."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        rng = random.Random(0)
        self._points = sorted(rng.randrange(2**32) for _ in self.replicas * 100)
        self._owners = rng.sample(self.replicas * 100, len(self._points))

    def clockwise(self, ref: AdapterRef) -> Iterator[Replica]:
        start = bisect(self._points, zlib.crc32(ref.digest.encode()))
        return (self._owners[index % len(self._owners)] for index in count(start))

    def choose(self, ref: AdapterRef) -> Replica:
        return next(self.clockwise(ref))


class BoundedHashing(Hashing):
    """It passes over replicas that have more than 1.25 times the mean load."""

    def choose(self, ref: AdapterRef) -> Replica:
        total = sum(replica.requests for replica in self.replicas) + 1
        bound = 1.25 * total / len(self.replicas)
        return next(replica for replica in self.clockwise(ref) if replica.requests < bound)


class Lorafleet(LeastLoaded):
    """The calls that `ReplicaClient` and the placement loop make, in their order and as often."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.view = FleetView()

    def choose(self, ref: AdapterRef) -> Replica:
        chosen = self.view.route(ref)
        self.view.begin(chosen, ref, 1, self.world.now)
        return self.world.replicas[chosen.load.replica]

    def ended(self, replica: Replica, ref: AdapterRef) -> None:
        self.view.end(self.view.replicas[replica.name], ref, 1, self.world.now)

    def each_second(self, second: int) -> None:
        statuses, asked = [replica.status(second) for replica in self.replicas], time.process_time()
        self.view.update(statuses, second)
        self.world.outcome.polls.append((began := time.process_time()) - asked)
        actions = place(self.view.snapshot({}, second), second)
        self.view.placed(actions, second)
        self.world.outcome.rounds.append(time.process_time() - began)
        for action in actions:
            replica = self.world.replicas[action.replica]
            replica.drop(action.digest) if isinstance(action, Unload) else replica.load(action.ref)


POLICIES = {
    "lorafleet": Lorafleet,
    "least loaded": LeastLoaded,
    "consistent hashing": Hashing,
    "hashing, bounded loads": BoundedHashing,
}


class World:
    """The simulation: its clock, its events, and the replicas under one policy."""

    def __init__(self, given: Assumptions, policy: type[LeastLoaded]) -> None:
        self.given, self.now, self.outcome = given, 0.0, Outcome()
        self.replicas = {f"r{n}": Replica(f"r{n}", self) for n in range(given.replicas)}
        self.policy = policy(self)
        self._events: list[tuple[float, int, Callable[..., None], object]] = []
        self._order = count()

    def after(self, seconds: float, event: Callable[..., None], argument: object) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event, argument))

    def run(self, arrivals: list[Arrival]) -> Outcome:
        """Until every request has ended, however long after the last arrival that is."""
        for second in range(self.given.seconds):
            self.after(second, self.policy.each_second, second)
        for request in arrivals:
            self._advance(request.when)
            self.policy.choose(request.ref).take(request)
        self._advance(float("inf"))
        return self.outcome

    def _advance(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, event, argument = heapq.heappop(self._events)
            event(argument)
        self.now = until
