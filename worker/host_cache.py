"""Packed adapters in host memory, loaded on other threads so that no step waits for a disk."""

import logging
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from ..kernels.weights import Footprint
from ..models.errors import AdapterError
from .request import AdapterRef, LoadError

logger = logging.getLogger(__name__)

_THREADS = 4
_MAX_ADAPTERS = 20_000  # Each has a memory map of its own, and Linux allows 65,530.


@dataclass(frozen=True)
class Loaded:
    ref: AdapterRef
    packed: Any
    footprint: Footprint
    release: Callable[[], None] = lambda: None
    """Called when it leaves the cache."""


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
        self.footprints: dict[str, Footprint] = {}
        self.loads = 0
        self._load, self._budget, self._lookahead, self._wake = load, budget, lookahead, wake
        self._loading: dict[str, Future[Loaded]] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "adapter-loader")
        self._over_budget = False

    def refresh(
        self, wanted: Iterable[AdapterRef], in_slots: Collection[str]
    ) -> dict[str, LoadError]:
        """Take in finished loads, start the next ones and evict. Returns failures by digest."""
        failures = self._collect()
        soon = self._next_in_line(ref for ref in wanted if ref.digest not in in_slots)
        for digest, ref in soon.items():
            if not (digest in self.entries or digest in self._loading or digest in failures):
                if len(self._loading) >= _THREADS:
                    break
                self._loading[digest] = self._threads.submit(self._load, ref)
                self._loading[digest].add_done_callback(lambda _: self._wake())
        if self._over_budget:
            self._trim({*soon, *in_slots})
        return failures

    def _collect(self) -> dict[str, LoadError]:
        failures = {}
        for digest in [digest for digest, future in self._loading.items() if future.done()]:
            try:
                loaded = self._loading.pop(digest).result()
            except Exception as error:  # One adapter's fault must not reach the others.
                expected = isinstance(error, AdapterError | OSError)
                logger.error("Adapter %s failed to load: %s", digest, error, exc_info=not expected)
                failures[digest] = LoadError(str(error))
            else:
                self.entries[digest], self.footprints[digest] = loaded, loaded.footprint
                self.loads += 1
                self._over_budget = True  # Until `_trim` has counted.
        return failures

    def _next_in_line(self, wanted: Iterable[AdapterRef]) -> dict[str, AdapterRef]:
        """As many as half the budget covers, and always the first, so that nobody starves."""
        soon: dict[str, AdapterRef] = {}
        room = self._budget // 2
        for ref in wanted:
            if ref.digest not in soon:
                room -= ref.file_bytes
                if soon and (room < 0 or len(soon) >= self._lookahead):
                    break
                soon[ref.digest] = ref
        return soon

    def _trim(self, needed: Collection[str]) -> None:
        spare = iter([digest for digest in self.entries if digest not in needed])
        while self.used_bytes > self._budget or len(self.entries) > _MAX_ADAPTERS:
            if (digest := next(spare, None)) is None:
                return
            self.discard(digest)
        self._over_budget = False

    @property
    def used_bytes(self) -> int:
        return Footprint.total(list(self.footprints.values()))

    def touch(self, ref: AdapterRef) -> None:
        """Mark it as just used, under the name that it was last asked for by."""
        if entry := self.entries.pop(ref.digest, None):
            self.entries[ref.digest] = replace(entry, ref=ref)

    def discard(self, digest: str) -> bool:
        """Returns False while it is still being loaded."""
        if entry := self.entries.pop(digest, None):
            entry.release()
        self.footprints.pop(digest, None)
        return digest not in self._loading

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for held in (self.entries, self.footprints, self._loading):
            held.clear()
