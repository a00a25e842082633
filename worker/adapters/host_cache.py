"""Packed adapters in host memory, loaded on other threads so that no step waits for a disk.

Only a full listing costs in proportion to the number of adapters that it holds.
"""

import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

from ...kernels.weights import Footprint
from ...models.errors import AdapterError
from ...models.media.tower import TowerChanges
from ..engine.request import AdapterRef, LoadError
from .ledger import AdapterBytes

logger = logging.getLogger(__name__)

MAX_ADAPTERS = 20_000  # Each has a memory map of its own, and Linux allows 65,530.
LOADERS = 4
_PRELOADERS = 2  # The other loaders stay free for requests.
_REMEMBERED_CHANGES = 4096


@dataclass(frozen=True)
class Loaded:
    ref: AdapterRef
    packed: Any
    footprint: Footprint
    release: Callable[[], None] = lambda: None
    """Called when it leaves the cache."""
    tower: TowerChanges = field(default_factory=dict)


class Changes(NamedTuple):
    revision: int
    complete: bool
    """Whether `refs` is all that the cache holds."""
    refs: dict[str, AdapterRef | None]
    """None for an adapter that is not there."""


class HostCache:
    """Least recently used adapters leave first. Only the engine's thread may change it."""

    def __init__(
        self,
        load: Callable[[AdapterRef], Loaded],
        budget: int,
        lookahead: int,
        wake: Callable[[], None],
    ) -> None:
        self.entries: dict[str, Loaded] = {}
        self.footprints: OrderedDict[str, Footprint] = OrderedDict()
        """The least recently used first."""
        self.kept: Collection[str] = ()
        """Adapters that leave only when no other can."""
        self.budget, self.loads = budget, 0
        self.on_evict: Callable[[str], None] = lambda digest: None
        self._load, self._lookahead, self._wake = load, lookahead, wake
        self._loading: dict[str, Future[Loaded]] = {}
        self._preloads: dict[str, AdapterRef] = {}
        self._threads = ThreadPoolExecutor(LOADERS, "adapter-loader")
        self._ledger = AdapterBytes()
        self._revision, self._changed = 0, deque[str](maxlen=_REMEMBERED_CHANGES)
        self._lock = threading.Lock()  # Of `entries` and the line above, for `changes`.

    def refresh(
        self,
        wanted: Iterable[AdapterRef],
        in_slots: Collection[str],
        unwanted: Collection[str] = (),
    ) -> dict[str, LoadError]:
        """Take in finished loads, start the next ones and evict. Returns failures by digest."""
        failures = self._collect(unwanted)
        soon = self._next_in_line(ref for ref in wanted if ref.digest not in in_slots)
        for digest, ref in soon.items():
            if len(self._loading) < LOADERS and digest not in failures:
                self._start(ref)
        while self._preloads and len(self._loading) < _PRELOADERS:
            self._start(self._preloads.pop(next(iter(self._preloads))))
        if self._too_full():
            self._trim({*soon, *in_slots})
        return failures

    def preload(self, ref: AdapterRef) -> None:
        """Load it when the loaders have little else to do."""
        self._preloads[ref.digest] = ref

    def _start(self, ref: AdapterRef) -> None:
        if not (ref.digest in self.entries or ref.digest in self._loading):
            self._loading[ref.digest] = self._threads.submit(self._load, ref)
            self._loading[ref.digest].add_done_callback(lambda _: self._wake())

    def _collect(self, unwanted: Collection[str]) -> dict[str, LoadError]:
        failures = {}
        for digest in [digest for digest, future in self._loading.items() if future.done()]:
            try:
                loaded = self._loading.pop(digest).result()
            except Exception as error:  # One adapter's fault must not reach the others.
                expected = isinstance(error, AdapterError | LoadError | OSError)
                if not (expected and digest in unwanted):  # A deleted adapter's files may be gone.
                    logger.error(
                        "Adapter %s failed to load: %s", digest, error, exc_info=not expected
                    )
                failures[digest] = error if isinstance(error, LoadError) else LoadError(str(error))
            else:
                self.footprints[digest] = loaded.footprint
                self._ledger.add(loaded.footprint)
                self._set(digest, loaded)
                self.loads += 1
        return failures

    def _next_in_line(self, wanted: Iterable[AdapterRef]) -> dict[str, AdapterRef]:
        """As many as half the budget covers, and always the first, so that nobody starves."""
        soon: dict[str, AdapterRef] = {}
        room = self.budget // 2
        for ref in wanted:
            if ref.digest not in soon:
                room -= ref.file_bytes
                if soon and (room < 0 or len(soon) >= self._lookahead):
                    break
                soon[ref.digest] = ref
        return soon

    def _too_full(self) -> bool:
        return self.used_bytes > self.budget or len(self.entries) > MAX_ADAPTERS

    def _trim(self, needed: Collection[str]) -> None:
        for kept in (self.kept, ()):
            while self._too_full():
                spare = (each for each in self.footprints if not (each in needed or each in kept))
                if (digest := next(spare, None)) is None:
                    break
                self.on_evict(digest)
                self.discard(digest)

    @property
    def used_bytes(self) -> int:
        return self._ledger.bytes

    def touch(self, ref: AdapterRef) -> None:
        """Mark it as just used, under the name that it was last asked for by."""
        if entry := self.entries.get(ref.digest):
            self.footprints.move_to_end(ref.digest)
            if (entry.ref.name, entry.ref.version) != (ref.name, ref.version):
                self._set(ref.digest, replace(entry, ref=ref))

    def discard(self, digest: str) -> bool:
        """Returns False while it is still being loaded."""
        self._preloads.pop(digest, None)
        if entry := self.entries.get(digest):
            self._ledger.remove(self.footprints.pop(digest))
            self._set(digest, None)
            entry.release()
        return digest not in self._loading

    def _set(self, digest: str, entry: Loaded | None) -> None:
        with self._lock:
            if entry:
                self.entries[digest] = entry
            else:
                del self.entries[digest]
            self._changed.append(digest)
            self._revision += 1

    def changes(self, since: int | None, also: Iterable[str] = ()) -> Changes:
        """For any thread: what has changed after that revision, or else all that is here."""
        with self._lock:
            count = -1 if since is None else self._revision - since
            if not 0 <= count <= len(self._changed):
                return Changes(self._revision, True, {d: e.ref for d, e in self.entries.items()})
            found = {
                d: self.entries.get(d) for d in (*islice(reversed(self._changed), count), *also)
            }
            return Changes(
                self._revision, False, {d: e.ref if e else None for d, e in found.items()}
            )

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for held in (self.entries, self.footprints, self._loading, self._preloads):
            held.clear()
        self._ledger = AdapterBytes()
