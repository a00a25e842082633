"""Holds requests until their media have been through the tower, which has a thread of its own.

So a large image never holds up a step, and to the scheduler every request is only tokens.
"""

import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from ...kernels.batch import Floats
from ...kernels.weights import Footprint
from ...models.media.placeholders import Item
from ...models.media.tower import Cancelled, Tower, TowerChanges
from ..adapters.adapter_bytes import AdapterBytes
from ..adapters.weights import LoadedAdapter
from ..scheduler.queues import Queues
from .request import AdapterRef, GenerationError, Output, Request, digest_of

logger = logging.getLogger(__name__)

CACHE_BYTES = 2**28
"""Of embeddings that are kept for reuse. As many may be made ahead of their requests' turn. So
that no backlog stops the others, there is as much again for adapters that have none ahead, and
once more for tenants that have none."""


_Owner = tuple[str, ...]


class _Key(NamedTuple):
    item: str
    adapter: str
    """Empty unless it changes the tower."""
    salt: str


@dataclass(eq=False)
class _Held:
    request: Request
    embeddings: dict[Item, Floats] = field(default_factory=dict)
    changes: TowerChanges | None = None
    """Its adapter's, from when it is the one that the tower works for."""
    dropped: threading.Event = field(default_factory=threading.Event)

    @property
    def digest(self) -> str:
        return digest_of(self.request.adapter)

    @property
    def owners(self) -> tuple[_Owner, _Owner]:
        """Its tenant, and that tenant's adapter."""
        return (self.request.tenant,), (self.request.tenant, self.digest)


class _Work(NamedTuple):
    held: _Held
    item: Item
    key: _Key
    result: Future[Floats]


class MediaQueue:
    """Only the engine's thread may change it. Tenants and their adapters take turns, by request."""

    def __init__(self, tower: Tower | None, threads: int, wake: Callable[[], None]) -> None:
        self.queues = Queues[_Held]()
        self._tower, self._wake = tower, wake
        self._held: dict[int, _Held] = {}
        self._ahead: dict[int, tuple[Counter[_Owner], Footprint]] = {}
        """The released requests that have had no output yet, each with its owners."""
        self._ledger, self._ahead_of = AdapterBytes(), Counter[_Owner]()
        self._current: _Held | None = None
        self._alive: WeakValueDictionary[_Key, Floats] = WeakValueDictionary()
        """In the cache, or in use by a request."""
        self._cache: OrderedDict[_Key, Floats] = OrderedDict()
        self._cached_bytes = 0
        self._work: _Work | None = None
        self._thread = ThreadPoolExecutor(1, "tower")
        if tower:
            usual = torch.get_num_threads()
            self._thread.submit(_use_threads, threads).result()
            torch.set_num_threads(usual)  # The last call also sets the default for new threads.

    def __len__(self) -> int:
        return len(self._held)

    def add(self, request: Request) -> None:
        held = self._held[request.id] = _Held(request)
        self.queues.add(held)

    def remove(self, request_id: int) -> None:
        """It has had its first output, or has ended. Any other id is ignored."""
        if request_id in self._ahead:
            owners, footprint = self._ahead.pop(request_id)
            self._ledger.remove(footprint)
            self._ahead_of -= owners
        if held := self._held.pop(request_id, None):
            held.dropped.set()
            if held is self._current:
                self._current = None
                self.queues.take_turn(held)
            else:
                self.queues.remove(held)

    def wanted(self) -> Iterator[AdapterRef]:
        return self.queues.wanted()

    def fail_waiting(self, digest: str, error: GenerationError) -> list[Output]:
        return [self._fail(held, error) for held in self.queues.of_adapter(digest)]

    def forget(self, digest: str) -> bool:
        return digest not in self.queues

    def _fail(self, held: _Held, error: GenerationError) -> Output:
        self.remove(held.request.id)
        return Output(held.request.id, error=error)

    def update(
        self, loaded: Mapping[str, LoadedAdapter], release: Callable[[Request], None]
    ) -> list[Output]:
        """Release the requests that are complete, and keep the tower busy. Returns failures."""
        failures = self._collect()
        if (held := self._current) and self._advance(held, held.changes or {}):
            release(self._complete(held))
        for head in [h for h in self.queues.heads() if not h.digest or h.digest in loaded]:
            tenant, digest = head.request.tenant, head.digest
            changes = loaded[digest].tower if digest else {}
            while (held := self.queues.first(tenant, digest)) and self._advance(held, changes):
                release(self._complete(held))
        return failures

    def _advance(self, held: _Held, changes: TowerChanges) -> bool:
        """Whether it has all of its embeddings."""
        for item in (span.item for span in held.request.media if span.item not in held.embeddings):
            key = _Key(item.digest, held.digest if changes else "", held.request.options.cache_salt)
            if (embeddings := self._alive.get(key)) is None:
                if self._has_turn(held):
                    self._start(held, item, key, changes)
                return False
            held.embeddings[item] = self._remember(key, embeddings)
        return True

    def _has_turn(self, held: _Held) -> bool:
        if self._work or self._current:
            return not self._work and held is self._current
        reserves = sum(owner not in self._ahead_of for owner in held.owners)
        return self._ledger.bytes < CACHE_BYTES * (1 + reserves)

    def _start(self, held: _Held, item: Item, key: _Key, changes: TowerChanges) -> None:
        assert self._tower is not None
        result = self._thread.submit(self._tower.embed, item, changes, held.dropped.is_set)
        result.add_done_callback(lambda _: self._wake())
        self._work, self._current, held.changes = _Work(held, item, key, result), held, changes

    def _collect(self) -> list[Output]:
        if not (self._work and self._work.result.done()):
            return []
        (held, item, key, result), self._work = self._work, None
        try:
            held.embeddings[item] = self._remember(key, result.result())
        except Cancelled:
            pass
        except Exception as error:  # One item's fault must not reach the others.
            logger.exception("The tower failed.")
            return [self._fail(held, GenerationError(f"The tower failed on its media: {error}"))]
        return []

    def _remember(self, key: _Key, embeddings: Floats) -> Floats:
        self._cached_bytes += 0 if key in self._cache else embeddings.nbytes
        self._alive[key] = self._cache[key] = embeddings
        self._cache.move_to_end(key)
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return embeddings

    def _complete(self, held: _Held) -> Request:
        request = held.request
        self.remove(request.id)
        sizes = {str(id(each)): each.nbytes for each in held.embeddings.values()}
        footprint = Footprint(0, sizes)  # Shared ones count once.
        self._ahead[request.id] = Counter(held.owners), footprint
        self._ledger.add(footprint)
        self._ahead_of.update(held.owners)
        media = (replace(span, embeddings=held.embeddings[span.item]) for span in request.media)
        return replace(request, media=tuple(media))

    def close(self) -> None:
        for request_id in list(self._held):
            self.remove(request_id)
        self._thread.shutdown()
        self._tower = self._work = None
        self._cache.clear()


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first call applies the default, and would undo the next.
    torch.set_num_threads(count)
