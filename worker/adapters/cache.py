"""The host cache: which adapters an engine holds in memory, loads next and evicts.

- A digest has at most one load at a time (loader.py). Loads run on other threads, so no step
  waits for a disk. A failure fails only that adapter's waiting requests, and is not remembered.
- Weights are loaded in the order in which the request queues will serve their adapters, and only a
  few adapters ahead. So a request far back in a queue evicts nothing.
- An adapter's first request needs the adapter's tokenizer before it can join a queue, and tenants
  take turns at loading tokenizers too. While no adapter waits for a slot, the load that reads the
  tokenizer also reads the weights.
- The least recently used weights leave first, but never those in a slot or next in line for one.
- Only a full `status` takes time in proportion to the number of adapters held.

The event loop calls only `tokenizer`, `tier` and `status`; the rest is for the engine's thread. The
event loop never sees weights, and the engine never uses a tokenizer. To give the engine its own
process, make `tokenizer` a message, and answer it with the verified folder for the loop to read.
"""

import asyncio
import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import NamedTuple, Protocol

from ...kernels.weights import Footprint
from ...models.text.tokenizer import Tokenizer
from ..engine.request import AdapterRef, GenerationError, LoadError, Output
from ..engine.stats import EngineStats, Event, Tier
from ..engine.status import HeldAdapter
from ..scheduler.slots import Slots
from ..shares import Turns
from .adapter_bytes import AdapterBytes
from .loader import LOADERS, AdapterLoader, Load
from .weights import LoadedAdapter

logger = logging.getLogger(__name__)

_MAX_ADAPTERS = 20_000
"""The most adapters in the cache. Each has a memory map of its own, and Linux allows 65,530."""
_EARLY_LOADERS = 2
"""The number of running weight loads at which no speculative load starts.

A speculative load reads weights that no queued request needs yet.
"""
_REMEMBERED_CHANGES = 4096
"""How many changes to the cache are remembered, so that `status` can report only what is new.

A caller whose last status is more changes ago than this gets a full status.
"""


class RequestQueue(Protocol):
    """A place where requests wait for their adapters: the scheduler, or the media queue."""

    def wanted(self) -> Iterator[AdapterRef]:
        """The waiting requests' adapters, the most urgent first."""

    def fail_waiting(self, digest: str, error: GenerationError) -> list[Output]:
        """End the requests that wait for an adapter, and return their last outputs."""

    def forget(self, digest: str) -> bool:
        """Free what the queue holds for an adapter. Returns False if a request still needs it."""


class CacheStatus(NamedTuple):
    """The fields of `EngineStatus` that are about adapters."""

    revision: int
    complete: bool
    adapters: tuple[HeldAdapter, ...]
    dropped: tuple[str, ...]
    cached_adapters: int
    host_bytes_used: int
    host_bytes: int
    adapter_loads: int
    adapter_evictions: int
    slots_used: int
    slots_total: int
    slot_bytes_used: int
    slot_bytes: int


class AdapterCache:
    """The host cache: one engine's adapters in main memory, within a budget of bytes."""

    def __init__(
        self,
        loader: AdapterLoader,
        budget: int,
        slots: Slots,
        queues: Sequence[RequestQueue],
        stats: EngineStats,
    ) -> None:
        """Make an empty cache of `budget` bytes, which loads the adapters that `queues` need.

        `queues` come in the order in which a request passes through them.
        """
        self.loaded: dict[str, LoadedAdapter] = {}
        """The adapters in the cache, by digest. They include the ones that are in slots."""
        self.footprints = OrderedDict[str, Footprint]()
        """The loaded adapters' sizes, the least recently used first."""
        self._loader = loader
        self._budget = budget
        self._slots = slots
        self._queues = queues
        self._stats = stats
        self._used = AdapterBytes()
        self._load_count = 0
        self._next_in_line: dict[str, AdapterRef] = {}
        self._preloads: dict[str, AdapterRef] = {}
        self._kept: Collection[str] = ()
        self._forgotten: set[str] = set()
        """Adapters to drop as soon as no request or load is using them."""
        self._turns = Turns(LOADERS)

        self._lock = threading.RLock()
        """The lock that guards `loaded`, `_loads`, `_revision` and `_changed`.

        Any thread holds the lock to change those fields, and the event loop holds it to read them.
        """
        self._loads: dict[str, Load] = {}
        self._revision = 0
        self._changed = deque[str](maxlen=_REMEMBERED_CHANGES)
        slots.on_evict = self._note_slot_eviction

    # For the event loop.

    async def tokenizer(self, ref: AdapterRef, tenant: str) -> Tokenizer:
        """Return an adapter's tokenizer, and load it first if need be. Raises LoadError.

        Requests that come together share one load.
        """
        found = self._find_tokenizer(ref.digest) or await self._load_in_turn(ref, tenant)
        tokenizer = await asyncio.wrap_future(found.tokenizer) if isinstance(found, Load) else found
        assert tokenizer, "This engine was made without tokenizers."
        return tokenizer

    def _find_tokenizer(self, digest: str) -> Tokenizer | Load | None:
        """The adapter's tokenizer, or else the load that will bring it, if there is one."""
        load = self._loads.get(digest)
        if self._loader.tokenizers and (known := self._loader.tokenizers.get(digest)):
            return known
        if load and load.error and load.weights.done():
            return None
        return load

    async def _load_in_turn(self, ref: AdapterRef, tenant: str) -> Tokenizer | Load:
        """Wait for the tenant's turn, and then start to load the adapter's tokenizer.

        If another request has loaded the tokenizer meanwhile, or begun to, that tokenizer or load
        is returned instead.
        """

        def end_turn(done: asyncio.Future[Tokenizer | None]) -> None:
            # Mark any error as retrieved: the request reports it, so asyncio need not log it.
            done.exception()
            self._turns.release(tenant)

        await self._turns.acquire(tenant)
        with self._lock:
            if found := self._find_tokenizer(ref.digest):
                self._turns.release(tenant)
                return found
            is_next = not self._next_in_line and self._weight_loads() < _EARLY_LOADERS
            load = self._loader.start(ref, with_weights=is_next and ref.digest not in self.loaded)
            self._loads[ref.digest] = load
        # The tenant's turn lasts until the tokenizer is read, even if the request has gone by then.
        asyncio.wrap_future(load.tokenizer).add_done_callback(end_turn)
        return load

    def tier(self, digest: str) -> Tier:
        """The fastest tier that holds the adapter's weights: device, host cache or store."""
        if digest in self._slots.residents:
            return "device"
        return "host" if digest in self.loaded else "store"

    def status(self, since: int | None = None) -> CacheStatus:
        """A snapshot of the cache.

        Given the revision of an earlier status as `since`, the snapshot lists only the adapters
        that are in slots or have changed since then.
        """
        residents = self._slots.residents.copy()  # Copies are atomic; iterating is not.
        with self._lock:
            revision = self._revision
            changed = self._changed_since(since)
            digests = self.loaded if changed is None else [*changed, *residents]
            found = {digest: self.loaded.get(digest) for digest in digests}

        def describe(ref: AdapterRef) -> HeldAdapter:
            if resident := residents.get(ref.digest):
                return HeldAdapter(ref.digest, ref.name, ref.version, "device", resident.users > 0)
            return HeldAdapter(ref.digest, ref.name, ref.version, "host", False)

        return CacheStatus(
            revision=revision,
            complete=changed is None,
            adapters=tuple(describe(loaded.ref) for loaded in found.values() if loaded),
            dropped=tuple(digest for digest, loaded in found.items() if not loaded),
            cached_adapters=len(self.loaded),
            host_bytes_used=self._used.bytes,
            host_bytes=self._budget,
            adapter_loads=self._load_count,
            adapter_evictions=self._slots.evictions,
            slots_used=len(residents),
            slots_total=self._slots.capacity.slots,
            slot_bytes_used=Footprint.total([held.footprint for held in residents.values()]),
            slot_bytes=self._slots.capacity.bytes,
        )

    def _changed_since(self, revision: int | None) -> list[str] | None:
        """The digests of the adapters that were added, removed or renamed after `revision`.

        Returns None if no revision is given, or if the changes since then are not remembered.
        """
        if revision is None or not 0 <= self._revision - revision <= len(self._changed):
            return None
        return list(islice(reversed(self._changed), self._revision - revision))

    # For the engine's thread.

    def update(self) -> list[Output]:
        """Collect finished loads, start the next ones, and evict. Call this before each step.

        Returns the last outputs of the requests whose adapters could not be loaded.
        """
        failed = [
            output
            for digest, error in self._collect_loads().items()
            for queue in self._queues
            for output in queue.fail_waiting(digest, error)
        ]
        self._forgotten = {digest for digest in self._forgotten if not self._try_to_drop(digest)}
        self._next_in_line = self._look_ahead()
        self._start_loads()
        self._evict()
        return failed

    def use(self, ref: AdapterRef) -> None:
        """Note that an adapter is wanted, which cancels an earlier `forget`. This loads nothing.

        A loaded adapter becomes the last to be evicted, and is listed under `ref`'s name and
        version.
        """
        self._forgotten.discard(ref.digest)
        if loaded := self.loaded.get(ref.digest):
            self.footprints.move_to_end(ref.digest)
            if (loaded.ref.name, loaded.ref.version) != (ref.name, ref.version):
                self._record(ref.digest, replace(loaded, ref=ref))

    def preload(self, ref: AdapterRef) -> None:
        """Load an adapter before any request asks for it, when the loaders have little to do."""
        self.use(ref)
        self._preloads[ref.digest] = ref

    def forget(self, digest: str) -> None:
        """Free an adapter's memory and cached pages, once its requests have ended."""
        self._preloads.pop(digest, None)
        self._forgotten.add(digest)

    def set_retention(self, pinned: Collection[str], kept: Collection[str]) -> None:
        """Set which adapters are protected from eviction once they are loaded, by digest.

        The `pinned` adapters keep their slots. The `kept` adapters leave the host cache only if no
        other adapter can.
        """
        self._slots.pinned = pinned
        self._kept = kept

    def _collect_loads(self) -> dict[str, LoadError]:
        """Add the weights of finished loads to the cache. Returns the failed loads by digest."""
        failures = {}
        with self._lock:
            for digest, load in list(self._loads.items()):
                if not load.weights.done():
                    continue
                del self._loads[digest]
                if load.error:
                    error = self._report(digest, load.error)
                    if load.with_weights:
                        failures[digest] = error
                elif loaded := load.weights.result():
                    self._add(loaded)
        return failures

    def _report(self, digest: str, error: Exception) -> LoadError:
        """Log a load's failure, and return the error for its requests."""
        if not isinstance(error, LoadError):
            logger.error("Adapter %s failed to load: %s", digest, error, exc_info=error)
            return LoadError(str(error))
        if digest not in self._forgotten:  # A deleted adapter's files may be gone.
            logger.error("Adapter %s failed to load: %s", digest, error)
        return error

    def _try_to_drop(self, digest: str) -> bool:
        if digest in self._loads or not all(queue.forget(digest) for queue in self._queues):
            return False
        if digest in self.loaded:
            self._remove(digest)
        if self._loader.tokenizers:
            self._loader.tokenizers.forget(digest)
        return True

    def _look_ahead(self) -> dict[str, AdapterRef]:
        """The adapters that will get slots next, from each queue in turn.

        The list has as many adapters as fit in half of the cache's budget, up to about twice the
        number of slots. It has at least one if any waits, so that no request starves.
        """
        most = 2 * self._slots.capacity.slots + 2
        room = self._budget // 2
        line: dict[str, AdapterRef] = {}
        for ref in chain.from_iterable(zip_longest(*(queue.wanted() for queue in self._queues))):
            if ref is None or ref.digest in line or ref.digest in self._slots.residents:
                continue
            room -= ref.file_bytes
            if line and (room < 0 or len(line) >= most):
                break
            line[ref.digest] = ref
        return line

    def _start_loads(self) -> None:
        with self._lock:
            for digest, ref in self._next_in_line.items():
                if digest not in self.loaded and digest not in self._loads:
                    if self._weight_loads() >= LOADERS:
                        return
                    self._loads[digest] = self._loader.start(ref, with_weights=True)
            while self._preloads and self._weight_loads() < _EARLY_LOADERS:
                digest = next(iter(self._preloads))
                if digest in self._loads and not self._loads[digest].with_weights:
                    return  # The end of that load wakes the engine.
                ref = self._preloads.pop(digest)
                if digest not in self.loaded and digest not in self._loads:
                    self._loads[digest] = self._loader.start(ref, with_weights=True)

    def _weight_loads(self) -> int:
        return sum(load.with_weights for load in self._loads.values())

    def _evict(self) -> None:
        while self._used.bytes > self._budget or len(self.loaded) > _MAX_ADAPTERS:
            victim = self._oldest_idle(sparing=self._kept) or self._oldest_idle(sparing=())
            if victim is None:
                return
            self._stats.note(Event("host_eviction", adapter=self.loaded[victim].ref))
            self._remove(victim)

    def _oldest_idle(self, sparing: Collection[str]) -> str | None:
        for digest in self.footprints:
            needed = digest in self._slots.residents or digest in self._next_in_line
            if not needed and digest not in sparing:
                return digest
        return None

    def _note_slot_eviction(self, digest: str) -> None:
        self._stats.note(Event("device_eviction", adapter=self.loaded[digest].ref))

    def _add(self, loaded: LoadedAdapter) -> None:
        self.footprints[loaded.ref.digest] = loaded.footprint
        self._used.add(loaded.footprint)
        self._load_count += 1
        self._record(loaded.ref.digest, loaded)

    def _remove(self, digest: str) -> None:
        # Tell the other ranks to drop the adapter before the event loop can see that it is gone.
        # Otherwise the loop could start a new load, and those ranks might drop the new weights.
        self.loaded[digest].release()
        self._used.remove(self.footprints.pop(digest))
        self._record(digest, None)

    def _record(self, digest: str, loaded: LoadedAdapter | None) -> None:
        """Set an adapter's entry in `loaded`, or delete it for None, and log that for `status`."""
        with self._lock:
            if loaded:
                self.loaded[digest] = loaded
            else:
                del self.loaded[digest]
            self._changed.append(digest)
            self._revision += 1

    def close(self) -> None:
        self._loader.close()
        with self._lock:
            for held in (self.loaded, self.footprints, self._loads, self._preloads):
                held.clear()
        self._used = AdapterBytes()
