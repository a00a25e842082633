"""How a replica reads stored adapters: in place from a folder, or through local copies from S3."""

import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from ...models.adapter.folder import STARTS_FILE, adapter_files
from ...models.adapter.starts.file import verify_starts
from ...models.errors import AdapterError
from ...worker.adapters.source import AdapterSource, Stamp
from ...worker.engine.request import AdapterRef, LoadError, StoreUnreachable
from ..errors import StartError, reason
from .claims import claimed_folder, remove_abandoned
from .store import S3Store, Store, digest_files, locate_store

_PREFIX = "lorafleet-copies-"
_DAMAGED = "Its copy in the store is damaged; register it again."

T = TypeVar("T")


@dataclass(frozen=True)
class StoreAddress:
    """What a replica on any node needs to open the fleet's store."""

    url: str
    fleet: str
    cache_bytes: int
    """The budget for a replica's local copies from S3."""

    def open(self) -> "Reader":
        """Open the store for reading.

        Raises StartError if this node finds no store there, or another fleet's.
        """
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
        if isinstance(store, S3Store):
            return S3Reader(store, self.cache_bytes)
        return FolderReader(store)


class Reader(AdapterSource):
    """A store as an engine's source of adapters. Files are verified by their digest."""

    def forget(self, digest: str) -> None:
        """Remove this replica's local copy of a deleted adapter, if it has one."""

    def close(self) -> None:
        """Remove all of this replica's local copies of adapters."""


class FolderReader(Reader):
    """Reads a folder store in place, and gives up if its file system hangs."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def verify(self, ref: AdapterRef) -> None:
        self._bounded(_verify, ref)

    def stamp(self, ref: AdapterRef) -> Stamp:
        return self._bounded(super().stamp, ref)

    def _bounded(self, call: Callable[[AdapterRef], T], ref: AdapterRef) -> T:
        try:
            return self._store.bounded(call, ref)
        except OSError as cause:
            raise StoreUnreachable(f"It cannot be read from the store: {reason(cause)}.") from cause


class S3Reader(Reader):
    """Copies adapters from S3 to this node, and keeps the latest copies within a budget.

    A copy is never removed while a load is reading it. A digest has only one load at a time.
    """

    def __init__(self, store: S3Store, budget: int) -> None:
        self._store = store
        self._budget = budget
        self._stack = ExitStack()
        parent = Path(tempfile.gettempdir())
        self._folder = self._stack.enter_context(claimed_folder(parent, _PREFIX))
        self._lock = threading.Lock()
        self._idle: dict[str, int] = {}
        """The bytes of each copy that no load is reading, the least recently used first."""
        self._in_use: dict[str, AdapterRef] = {}
        """The stored adapters whose copies are being read."""
        self._unwanted: set[str] = set()
        """The digests of deleted adapters whose copies are to be removed when their loads end."""
        self._bytes = 0

    @contextmanager
    def local(self, ref: AdapterRef) -> Iterator[AdapterRef]:
        copy = replace(ref, folder=self._folder / ref.digest)
        with self._lock:
            self._bytes += ref.file_bytes - self._idle.pop(ref.digest, 0)
            self._in_use[ref.digest] = ref
            while self._idle and self._bytes > self._budget:
                self._remove(next(iter(self._idle)))
        try:
            if not copy.folder.exists():
                self._download(copy)
            yield copy
        except AdapterError:
            self.forget(ref.digest)  # It may lack a file that is put back in the store later.
            raise
        finally:
            with self._lock:
                del self._in_use[ref.digest]
                self._idle[ref.digest] = ref.file_bytes
                if ref.digest in self._unwanted or not copy.folder.exists():
                    self._unwanted.discard(ref.digest)
                    self._remove(ref.digest)

    def verify(self, ref: AdapterRef) -> None:
        """Check a local copy against its digest. Raises LoadError.

        A damaged copy is first downloaded once more, since the files in the store may be intact.
        """
        try:
            _verify(ref)
        except LoadError:
            self._download(ref)
            _verify(ref)

    def _download(self, copy: AdapterRef) -> None:
        """Download an adapter from S3 into the folder of `copy`, in place of what is there.

        The folder ends up with all the files that the store has, or else does not exist.
        """
        shutil.rmtree(copy.folder, ignore_errors=True)
        try:
            with tempfile.TemporaryDirectory(dir=self._folder) as holder:
                draft = Path(holder, "adapter")
                draft.mkdir()
                with suppress(FileNotFoundError):  # `verify` says what is missing.
                    self._store.download(self._in_use[copy.digest].folder.name, draft)
                draft.rename(copy.folder)
        except OSError as cause:
            raise StoreUnreachable(
                f"It cannot be copied from the store: {reason(cause)}."
            ) from cause

    def _remove(self, digest: str) -> None:
        self._bytes -= self._idle.pop(digest)
        shutil.rmtree(self._folder / digest, ignore_errors=True)

    def forget(self, digest: str) -> None:
        with self._lock:
            if digest in self._in_use:
                self._unwanted.add(digest)
            elif digest in self._idle:
                self._remove(digest)

    def close(self) -> None:
        self._stack.close()


def remove_abandoned_copies() -> None:
    """Remove the local copies that killed replicas have left on this node."""
    remove_abandoned(Path(tempfile.gettempdir()), _PREFIX)


def _verify(ref: AdapterRef) -> None:
    """Raise LoadError unless an adapter's files still match its digest.

    With a changed byte or a missing template, the adapter would give wrong answers.
    """
    try:
        found = digest_files(adapter_files(ref.folder))
        verify_starts(ref.folder / STARTS_FILE)
    except (AdapterError, OSError) as cause:
        raise LoadError(f"{_DAMAGED} {cause}") from cause
    if found != ref.digest:
        raise LoadError(f"{_DAMAGED} Its files no longer have their digest.")
