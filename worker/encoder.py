"""Holds requests until their media have been through the tower, which has a thread of its own.

So a large image never holds up a step, and to the scheduler every request is only tokens.
"""

import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..kernels.batch import Floats
from ..kernels.weights import Footprint
from ..models.media.prompt import Item
from ..models.media.tower import Cancelled, Tower, TowerChanges
from .host_cache import Loaded
from .ledger import Ledger
from .request import AdapterRef, GenerationError, Output, Request

logger = logging.getLogger(__name__)

CACHE_BYTES = 2**28
"""Of embeddings that are kept for reuse. As many may be made ahead of their requests' turn."""


class _Key(NamedTuple):
    item: str
    adapter: str
    """Empty unless it changes the tower."""
    salt: str


@dataclass(eq=False)
class _Held:
    request: Request
    embeddings: dict[Item, Floats] = field(default_factory=dict)
    dropped: threading.Event = field(default_factory=threading.Event)

    @property
    def digest(self) -> str:
        return self.request.adapter.digest if self.request.adapter else ""


class _Work(NamedTuple):
    held: _Held
    item: Item
    key: _Key
    result: Future[Floats]


class Encoder:
    """Only the engine's thread may change it. Adapters take turns, one item each."""

    def __init__(self, tower: Tower | None, threads: int, wake: Callable[[], None]) -> None:
        self.queues: dict[str, deque[_Held]] = {}
        """By digest, the next in turn first."""
        self._tower, self._wake = tower, wake
        self._held: dict[int, _Held] = {}
        self._ahead: dict[int, Footprint] = {}
        """Of the released requests that have had no output yet."""
        self._ledger = Ledger()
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
        self.queues.setdefault(held.digest, deque()).append(held)

    def remove(self, request_id: int) -> None:
        """It has had its first output, or has ended. Any other id is ignored."""
        if footprint := self._ahead.pop(request_id, None):
            self._ledger.remove(footprint)
        if held := self._held.pop(request_id, None):
            held.dropped.set()
            self.queues[held.digest].remove(held)
            if not self.queues[held.digest]:
                del self.queues[held.digest]

    def wanted(self) -> Iterator[AdapterRef]:
        return filter(None, (queue[0].request.adapter for queue in self.queues.values()))

    def fail_waiting(self, digest: str, error: GenerationError) -> list[Output]:
        return [self._fail(held, error) for held in list(self.queues.get(digest, ()))]

    def _fail(self, held: _Held, error: GenerationError) -> Output:
        self.remove(held.request.id)
        return Output(held.request.id, error=error)

    def tend(
        self, loaded: Mapping[str, Loaded], release: Callable[[Request], None]
    ) -> list[Output]:
        """Release the requests that are complete, and keep the tower busy. Returns failures."""
        failures = self._collect()
        for digest in [each for each in self.queues if not each or each in loaded]:
            changes = loaded[digest].tower if digest else {}
            while digest in self.queues and self._advance(self.queues[digest][0], changes):
                release(self._complete(self.queues[digest][0]))
        return failures

    def _advance(self, held: _Held, changes: TowerChanges) -> bool:
        """Whether it has all of its embeddings."""
        for item in (span.item for span in held.request.media if span.item not in held.embeddings):
            key = _Key(item.digest, held.digest if changes else "", held.request.cache_salt)
            if key not in self._cache:
                self._start(held, item, key, changes)
                return False
            self._cache.move_to_end(key)
            held.embeddings[item] = self._cache[key]
        return True

    def _start(self, held: _Held, item: Item, key: _Key, changes: TowerChanges) -> None:
        if self._work or self._ledger.bytes >= CACHE_BYTES:
            return
        assert self._tower is not None
        result = self._thread.submit(self._tower.embed, item, changes, held.dropped.is_set)
        result.add_done_callback(lambda _: self._wake())
        self._work = _Work(held, item, key, result)

    def _collect(self) -> list[Output]:
        if not (self._work and self._work.result.done()):
            return []
        (held, item, key, result), self._work = self._work, None
        if held.digest in self.queues:
            self.queues[held.digest] = self.queues.pop(held.digest)
        try:
            held.embeddings[item] = result.result()
        except Cancelled:
            return []
        except Exception as error:  # One item's fault must not reach the others.
            logger.exception("The tower failed.")
            return [self._fail(held, GenerationError(f"The tower failed on its media: {error}"))]
        self._cache[key] = held.embeddings[item]
        self._cached_bytes += self._cache[key].nbytes
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return []

    def _complete(self, held: _Held) -> Request:
        request = held.request
        self.remove(request.id)
        sizes = {str(id(each)): each.nbytes for each in held.embeddings.values()}
        self._ahead[request.id] = Footprint(0, sizes)  # Shared ones count once.
        self._ledger.add(self._ahead[request.id])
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
