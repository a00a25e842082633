"""Holds requests until the tower, on a thread of its own, has encoded their images and audio.

So a large image never holds up a step, and to the scheduler every request is only tokens.

- The tower encodes one request at a time. Tenants take turns, and then each tenant's adapters.
- A request whose embeddings are all in the cache does not wait for the tower.
- A request holds its embeddings in the cache from when they are made until its first output. Such a
  request and its embeddings are called *ahead*. The tower pauses while too many bytes are ahead.
- An adapter or a tenant with nothing ahead may exceed that limit, so that a backlog on one does not
  stop the others.
- A request fails if the tower's activations for one of its files would not fit in memory.
"""

import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ...kernels.batch import Floats
from ...models.errors import RequestError
from ...models.media.placeholders import Item
from ...models.media.tower import Tower, TowerChanges
from ..adapters.weights import LoadedAdapter
from ..scheduler.queues import Queues
from ..sizes import size
from .memory_plan import MEDIA_CACHE_BYTES
from .request import AdapterRef, GenerationError, Output, Request, digest_of

logger = logging.getLogger(__name__)


class _NoRoom(Exception):
    """The tower's activations for a file would not fit in memory. The message is for the caller."""


class _Key(NamedTuple):
    """The cache key of one image's or audio clip's embeddings.

    It has all that the embeddings depend on, and the salt that keeps tenants apart.
    """

    item: str
    """The digest of the image or audio clip."""
    adapter: str
    """The adapter's digest if it changes the tower, or else empty."""
    salt: str


class _EmbeddingCache:
    """An LRU cache of the tower's embeddings. Embeddings that a request holds are never evicted."""

    def __init__(self) -> None:
        self.embeddings: dict[_Key, Floats] = {}
        self.held_bytes = 0
        self._bytes = 0
        self._holders = Counter[_Key]()
        self._idle = OrderedDict[_Key, None]()

    def hold(self, key: _Key, embeddings: Floats) -> None:
        if key not in self.embeddings:
            self.embeddings[key] = embeddings
            self._bytes += embeddings.nbytes
        if key not in self._holders:
            self._idle.pop(key, None)
            self.held_bytes += embeddings.nbytes
        self._holders[key] += 1
        self._evict()

    def release(self, key: _Key) -> None:
        self._holders[key] -= 1
        if not self._holders[key]:
            del self._holders[key]
            self._idle[key] = None
            self.held_bytes -= self.embeddings[key].nbytes
            self._evict()

    def _evict(self) -> None:
        while self._idle and self._bytes > MEDIA_CACHE_BYTES:
            key, _ = self._idle.popitem(last=False)
            self._bytes -= self.embeddings.pop(key).nbytes


@dataclass(eq=False)
class _Waiting:
    """A request that waits for the embeddings of its media."""

    request: Request
    cancelled: threading.Event = field(default_factory=threading.Event)


class _Encoding(NamedTuple):
    """The request that the tower is working on."""

    waiting: _Waiting
    embeddings: Future[dict[_Key, Floats]]


class _Ahead(NamedTuple):
    """A request that has its embeddings, and has had no output yet."""

    tenant: str
    digest: str
    keys: tuple[_Key, ...]


class MediaQueue:
    """The requests that wait for the tower. Only the engine's thread may change it."""

    def __init__(
        self, tower: Tower | None, room: Callable[[], int], threads: int, wake: Callable[[], None]
    ) -> None:
        """Make an empty queue, and the thread on which the tower runs.

        On that thread, `room` is asked how many bytes the tower's activations may take, and `wake`
        is called whenever the tower has finished a request.
        """
        self._tower, self._room = tower, room
        self._wake = wake
        self._queues = Queues[_Waiting]()
        self._waiting: dict[int, _Waiting] = {}
        self._encoding: _Encoding | None = None
        self._cache = _EmbeddingCache()
        self._ahead: dict[int, _Ahead] = {}
        self._ahead_by_tenant: dict[str, Counter[str]] = {}
        """How many requests hold embeddings and await their first output, by tenant and digest."""
        self._thread = ThreadPoolExecutor(1, "tower")
        if tower:
            usual = torch.get_num_threads()
            self._thread.submit(_use_threads, threads).result()
            torch.set_num_threads(usual)  # The last call also sets the default for new threads.

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        waiting = self._waiting[request.id] = _Waiting(request)
        self._queues.add(waiting)

    def remove(self, request_id: int) -> None:
        """Remove a request that has had an output or was aborted, and release its embeddings.

        Unknown ids are ignored.
        """
        if waiting := self._waiting.pop(request_id, None):
            waiting.cancelled.set()
            if self._encoding and self._encoding.waiting is waiting:
                self._queues.take_turn(waiting)
            else:
                self._queues.remove(waiting)
        if ahead := self._ahead.pop(request_id, None):
            for key in ahead.keys:
                self._cache.release(key)
            self._ahead_by_tenant[ahead.tenant] -= Counter([ahead.digest])
            if not self._ahead_by_tenant[ahead.tenant]:
                del self._ahead_by_tenant[ahead.tenant]

    def wanted(self) -> Iterator[AdapterRef]:
        """The waiting requests' adapters, the most urgent first."""
        return self._queues.wanted()

    def fail_waiting(self, digest: str, error: GenerationError | RequestError) -> list[Output]:
        """End the requests that wait for an adapter, and return their last outputs."""
        return [self._fail(waiting, error) for waiting in self._queues.of_adapter(digest)]

    def forget(self, digest: str) -> bool:
        """Return whether the adapter may be dropped, because no request in this queue needs it.

        Nothing is freed here: the adapter's embeddings are evicted from the cache in time.
        """
        return digest not in self._queues

    def update(
        self, loaded: Mapping[str, LoadedAdapter], release: Callable[[Request], None]
    ) -> list[Output]:
        """Pass the requests that have their embeddings to `release`, and give the tower its next.

        Call this before each step. `loaded` has the adapters in the host cache. Returns the outputs
        of requests that failed.
        """
        failed = self._collect(release)
        for head in list(self._queues.heads()):
            tenant, digest = head.request.tenant, digest_of(head.request.adapter)
            if digest and digest not in loaded:
                continue
            if digest and (reason := loaded[digest].why_text_only):
                failed += self.fail_waiting(digest, RequestError(reason, "messages"))
                continue
            changes = loaded[digest].tower if digest else {}
            while waiting := self._queues.first(tenant, digest):
                found = self._look_up(waiting.request, changes)
                embeddings = {key: value for key, value in found.items() if value is not None}
                if len(embeddings) < len(found):
                    if self._tower_is_free_for(tenant, digest):
                        self._start(waiting, found, changes)
                    break
                release(self._complete(waiting, embeddings))
        return failed

    def _look_up(self, request: Request, changes: TowerChanges) -> dict[_Key, Floats | None]:
        """The embeddings of each of a request's items, or None where the cache lacks them."""
        adapter = digest_of(request.adapter) if changes else ""
        salt = request.options.cache_salt
        keys = (_Key(span.item.digest, adapter, salt) for span in request.media)
        return {key: self._cache.embeddings.get(key) for key in keys}

    def _tower_is_free_for(self, tenant: str, digest: str) -> bool:
        if self._encoding:
            return False
        if tenant not in self._ahead_by_tenant:
            return self._cache.held_bytes < 3 * MEDIA_CACHE_BYTES
        if digest not in self._ahead_by_tenant[tenant]:
            return self._cache.held_bytes < 2 * MEDIA_CACHE_BYTES
        return self._cache.held_bytes < MEDIA_CACHE_BYTES

    def _start(
        self, waiting: _Waiting, found: Mapping[_Key, Floats | None], changes: TowerChanges
    ) -> None:
        """Have the tower make the embeddings that are not `found`."""
        tower, cancelled = self._tower, waiting.cancelled.is_set
        items = {span.item.digest: span.item for span in waiting.request.media}
        assert tower is not None

        def embed(item: Item) -> Floats:
            _require_room(item, self._room())
            return tower.embed(item, changes, cancelled)

        def encode() -> dict[_Key, Floats]:
            return {
                key: embed(items[key.item]) if cached is None else cached
                for key, cached in found.items()
            }

        self._encoding = _Encoding(waiting, self._thread.submit(encode))
        self._encoding.embeddings.add_done_callback(lambda _: self._wake())

    def _collect(self, release: Callable[[Request], None]) -> list[Output]:
        """If the tower has finished its request, pass that to `release` or return its failure."""
        if self._encoding is None or not self._encoding.embeddings.done():
            return []
        waiting, embeddings = self._encoding
        failed = []
        if not waiting.cancelled.is_set():
            error = embeddings.exception()
            if isinstance(error, _NoRoom):
                failed.append(self._fail(waiting, RequestError(str(error), "messages")))
            elif error:  # One item's fault must not reach the others.
                logger.error("The tower failed.", exc_info=error)
                message = f"The tower failed on its media: {error}"
                failed.append(self._fail(waiting, GenerationError(message)))
            else:
                release(self._complete(waiting, embeddings.result()))
        self._encoding = None
        return failed

    def _complete(self, waiting: _Waiting, embeddings: Mapping[_Key, Floats]) -> Request:
        """Take a request out of its queue, and return it with its embeddings filled in."""
        request, digest = waiting.request, digest_of(waiting.request.adapter)
        self.remove(request.id)
        for key, value in embeddings.items():
            self._cache.hold(key, value)
        self._ahead[request.id] = _Ahead(request.tenant, digest, tuple(embeddings))
        self._ahead_by_tenant.setdefault(request.tenant, Counter())[digest] += 1
        by_item = {key.item: value for key, value in embeddings.items()}
        media = (replace(span, embeddings=by_item[span.item.digest]) for span in request.media)
        return replace(request, media=tuple(media))

    def _fail(self, waiting: _Waiting, error: GenerationError | RequestError) -> Output:
        self.remove(waiting.request.id)
        return Output(waiting.request.id, error=error)

    def close(self) -> None:
        for request_id in [*self._waiting, *self._ahead]:
            self.remove(request_id)
        self._thread.shutdown()
        self._tower = self._encoding = None
        self._cache = _EmbeddingCache()


def _require_room(item: Item, room: int) -> None:
    """Refuse a file whose activations need more than `room` bytes, before they kill the replica."""
    needed = item.modality.activation_bytes(item)
    if needed <= room:
        return
    message = (
        f"The tower needs about {size(needed)} for a file of {item.tokens} tokens, and this "
        f"replica has {size(room)} to spare."
    )
    if item.modality.scales_down and (fitting := item.tokens * room // needed):
        message += f" With --max-image-tokens {fitting}, the server scales such an image down."
    raise _NoRoom(message)


def _use_threads(count: int) -> None:
    """Set torch's number of threads for the calling thread."""
    # A thread's first call to torch applies the default count, which would undo the line below.
    torch.get_num_threads()
    torch.set_num_threads(count)
