"""How a replica gets at stored files: verified, and from a remote store through a local copy."""

import shutil
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from ...models.adapter.folder import adapter_files
from ...models.errors import AdapterError
from ...worker.engine.request import AdapterRef, LoadError, StoreUnreachable
from ..errors import StartError, reason
from .claims import claimed_folder, remove_abandoned
from .store import S3Store, Store, digest_files, locate_store

_PREFIX = "lorafleet-copies-"
_DAMAGED = "Its copy in the store is damaged; register it again."
READING_SECONDS = 30.0
"""For so long after a fetch a copy stays, whatever the budget."""


@dataclass(frozen=True)
class StoreAddress:
    url: str
    fleet: str
    cache_bytes: int

    def open(self) -> "Reader":
        """Raises StartError on a node that sees no store there, or another fleet's."""
        store = locate_store(self.url)
        try:
            found = (store.marker() or {}).get("fleet")
            fault = "it finds another fleet's there" if found else "it finds nothing there"
        except OSError as cause:
            found, fault = None, reason(cause)
        if found != self.fleet:
            raise StartError(
                f"The node {socket.gethostname()} cannot see the store in {self.url}: {fault}. "
                "Give every node the same --store-url, and for S3 its credentials."
            )
        return S3Reader(store, self.cache_bytes) if isinstance(store, S3Store) else Reader(store)


class Reader:
    """Reads a folder store in place. Every call blocks, and any thread may make it."""

    def __init__(self, store: Store) -> None:
        self._bounded = store.bounded

    def fetch(self, adapter: AdapterRef) -> AdapterRef:
        """The same adapter, in a folder of this node that has its digest. Raises LoadError."""
        try:
            self._bounded(_verify, adapter.folder, adapter.digest)
        except OSError as cause:
            raise StoreUnreachable(f"It cannot be read from the store: {reason(cause)}.") from cause
        return adapter

    def forget(self, digest: str) -> None:
        pass

    def close(self) -> None:
        pass


class S3Reader(Reader):
    """Keeps the copies that were fetched last, within a budget."""

    def __init__(self, store: S3Store, budget: int) -> None:
        self._store, self._budget, self._stack = store, budget, ExitStack()
        self._folder = self._stack.enter_context(
            claimed_folder(Path(tempfile.gettempdir()), _PREFIX)
        )
        self._held: dict[str, tuple[int, float]] = {}
        """Each copy's bytes and when it was last fetched, the oldest first."""
        self._bytes = 0
        self._lock = threading.Lock()
        self._fetching = WeakValueDictionary[str, threading.Semaphore]()

    def fetch(self, adapter: AdapterRef) -> AdapterRef:
        digest, folder = adapter.digest, self._folder / adapter.digest
        with self._lock:
            alone = self._fetching.setdefault(digest, threading.Semaphore())
        with alone:
            with self._lock:
                self._take(digest)  # Nothing evicts it until it is back.
                self._evict(self._budget - adapter.file_bytes)
            try:
                _verify(folder, digest)
            except LoadError:
                self._download(adapter, folder)
            with self._lock:
                self._held[digest] = adapter.file_bytes, time.monotonic()
                self._bytes += adapter.file_bytes
        return replace(adapter, folder=folder)

    def _download(self, adapter: AdapterRef, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        try:
            with tempfile.TemporaryDirectory(dir=self._folder) as holder:
                (draft := Path(holder, "adapter")).mkdir()
                with suppress(FileNotFoundError):  # The check says what is missing.
                    self._store.download(adapter.folder.name, draft)
                _verify(draft, adapter.digest)
                draft.rename(folder)
        except OSError as cause:
            raise StoreUnreachable(
                f"It cannot be copied from the store: {reason(cause)}."
            ) from cause

    def _take(self, digest: str) -> bool:
        if held := self._held.pop(digest, None):
            self._bytes -= held[0]
        return held is not None

    def _evict(self, room: int) -> None:
        while self._held and self._bytes > room:
            digest, (_, fetched) = next(iter(self._held.items()))
            if time.monotonic() - fetched < READING_SECONDS:
                break
            self._remove(digest)

    def _remove(self, digest: str) -> None:
        if self._take(digest):
            shutil.rmtree(self._folder / digest, ignore_errors=True)

    def forget(self, digest: str) -> None:
        """Remove the copy once no load can be reading it, unless it is fetched again by then."""

        def remove() -> None:
            with self._lock:
                if self._held.get(digest) == held:
                    self._remove(digest)

        if held := self._held.get(digest):
            timer = threading.Timer(held[1] + READING_SECONDS - time.monotonic(), remove)
            timer.daemon = True
            timer.start()

    def close(self) -> None:
        self._stack.close()


def remove_abandoned_copies() -> None:
    remove_abandoned(Path(tempfile.gettempdir()), _PREFIX)


def _verify(folder: Path, digest: str) -> None:
    """With a changed byte, or without its template, an adapter would load and answer wrongly."""
    try:
        found = digest_files(adapter_files(folder))
    except (AdapterError, OSError) as cause:
        raise LoadError(f"{_DAMAGED} {cause}") from cause
    if found != digest:
        raise LoadError(f"{_DAMAGED} Its files no longer have their digest.")
