"""Where an engine finds adapters' files, and how it tells that they have changed."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...models.adapter.folder import STARTS_FILE, adapter_files
from ...models.errors import AdapterError
from ..engine.request import AdapterRef, LoadError

Stamp = dict[Path, tuple[int, int]]
"""The size and modification time of each of an adapter's files. Writing a file changes it."""


class AdapterSource:
    """Gives an engine access to adapters' files.

    This base class reads the files in place and trusts them. Subclasses copy or verify them.

    Every method blocks, may be called from any thread, and raises LoadError if it fails.
    """

    @contextmanager
    def local(self, ref: AdapterRef) -> Iterator[AdapterRef]:
        """Yield a reference to the adapter whose folder is on this node until the block ends."""
        yield ref

    def verify(self, ref: AdapterRef) -> None:
        """Check that the files of an adapter from `local` are those that its digest stands for."""

    def stamp(self, ref: AdapterRef) -> Stamp:
        """The current sizes and modification times of the files of an adapter from `local`."""
        return _stamp(ref.folder)


class WatchedFolders(AdapterSource):
    """A source that reads adapters from the user's own folders, and detects changes to them.

    A trainer may save over such a folder at any time. Nothing is hashed: a random digest stands for
    the files as they were when they were added.
    """

    def __init__(self) -> None:
        self._stamps: dict[str, Stamp] = {}

    def watch(self, folder: Path) -> str:
        """Start to watch a folder, and return a new digest for its files as they are now."""
        digest = secrets.token_hex(32)
        self._stamps[digest] = _stamp(folder)
        return digest

    def verify(self, ref: AdapterRef) -> None:
        if self.stamp(ref) != self._stamps.get(ref.digest):
            raise LoadError(f'The files of adapter "{ref.name}" have changed; add it again.')

    def forget(self, digest: str) -> None:
        del self._stamps[digest]


def _stamp(folder: Path) -> Stamp:
    """The size and modification time of each adapter file in a folder.

    A folder that holds no adapter gives an empty result. Reading the adapter reports the reason.
    """
    try:
        files = (*adapter_files(folder), *folder.glob(STARTS_FILE))
        stats = {path: path.stat() for path in files}
    except (AdapterError, OSError):
        return {}
    return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}
