"""Opens adapters' tokenizers, and shares each fetch of their files with the load beside it."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

from ...models.errors import AdapterError
from ...models.text.tokenizer import Tokenizer, Tokenizers, Vocabulary
from ..engine.request import AdapterRef, LoadError
from ..shares import Turns
from .host_cache import LOADERS, MAX_ADAPTERS
from .verifying import Fetch

_KEPT_VOCABULARIES = 128  # The rest of a tokenizer is small.
_FRESH_SECONDS = 5.0


class Opener:
    """It lives on an event loop. Only `fetch_for_load` is for other threads."""

    def __init__(
        self,
        tokenizers: Tokenizers,
        fetch: Fetch,
        on_open: Callable[[AdapterRef], None],
        on_failure: Callable[[], None],
    ) -> None:
        """`on_open` may start the load of an adapter whose opening has just begun."""
        self._tokenizers, self._fetch = tokenizers, fetch
        self._on_open, self._on_failure = on_open, on_failure
        self._known: OrderedDict[str, Tokenizer] = OrderedDict()  # The least recently used first.
        self._vocabularies = Counter[Vocabulary]()
        self._opening: dict[str, tuple[Future[Tokenizer], asyncio.Future[Tokenizer]]] = {}
        self._fetched: dict[str, tuple[AdapterRef, float]] = {}
        self._threads = ThreadPoolExecutor(LOADERS, "adapter-opener")  # Not those that tokenize.
        self._turns = Turns(LOADERS)

    async def tokenizer(self, ref: AdapterRef | None, tenant: str) -> Tokenizer:
        """An adapter is opened once, however many first requests come together."""
        if ref is None:
            return self._tokenizers.base
        if self._is_unopened(ref):
            await self._turns.acquire(tenant)
            if self._is_unopened(ref):
                self._begin(ref, tenant)
            else:
                self._turns.release(tenant)
        if known := self._known.get(ref.digest):
            self._known.move_to_end(ref.digest)
            return known
        return await asyncio.shield(self._opening[ref.digest][1])

    def _is_unopened(self, ref: AdapterRef) -> bool:
        return not (ref.digest in self._known or ref.digest in self._opening)

    def _begin(self, ref: AdapterRef, tenant: str) -> None:
        """The tenant's turn lasts until the opening ends, even if its request has gone by then."""
        opening = asyncio.wrap_future(work := self._threads.submit(self._open, ref))
        opening.add_done_callback(lambda _: self._remember(ref.digest))
        opening.add_done_callback(lambda _: self._turns.release(tenant))
        self._opening[ref.digest] = work, opening
        if len(self._opening) <= LOADERS:  # Else a loader would only wait for its turn here.
            self._on_open(ref)

    def _open(self, ref: AdapterRef) -> Tokenizer:
        try:
            ref = self._fetch(ref)
            tokenizer = self._tokenizers.for_adapter(ref.folder)
        except (AdapterError, OSError) as error:
            raise LoadError(str(error)) from error
        self._fetched[ref.digest] = ref, time.monotonic()
        return tokenizer

    def _remember(self, digest: str) -> None:
        _, opening = self._opening.pop(digest)
        if opening.cancelled():
            return
        if opening.exception():
            self._on_failure()
            return
        self._known[digest] = opening.result()
        self._vocabularies[opening.result().vocabulary] += 1
        if len(self._known) > MAX_ADAPTERS:
            self.forget(next(iter(self._known)))
        shared = self._tokenizers.base.vocabulary
        while len(self._vocabularies) > _KEPT_VOCABULARIES:
            self.forget(next(d for d, each in self._known.items() if each.vocabulary is not shared))

    def fetch_for_load(self, ref: AdapterRef) -> AdapterRef:
        """Every load's files are verified. The one that goes with an opening shares its hash."""
        if opening := self._opening.get(ref.digest):
            wait([opening[0]])
        fetched, when = self._fetched.pop(ref.digest, (None, 0))
        if fetched and time.monotonic() - when < _FRESH_SECONDS and fetched.folder.is_dir():
            return replace(ref, folder=fetched.folder)
        return self._fetch(ref)

    def forget(self, digest: str) -> None:
        self._fetched.pop(digest, None)
        if tokenizer := self._known.pop(digest, None):
            self._vocabularies -= Counter([tokenizer.vocabulary])

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
