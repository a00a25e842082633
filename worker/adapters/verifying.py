"""Makes sure that the files which a load reads are the ones that were registered."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from ..engine.request import AdapterRef

Fetch = Callable[[AdapterRef], AdapterRef]
"""Blocks until an adapter's files are here and verified, and says where. Raises LoadError."""


class FilesChanged(Exception):
    """What was read may be a damaged file that a new registration has replaced since."""


@contextmanager
def verifying(fetch: Fetch, ref: AdapterRef) -> Iterator[None]:
    """Hash files that are here while the block reads them. If they are unsound, this raises."""
    before = _stamps(ref.folder)
    with ThreadPoolExecutor(1, "adapter-verifier") as thread:
        verified = thread.submit(fetch, ref)
        try:
            yield
        finally:
            verified.result()
    if _stamps(ref.folder) != before:
        raise FilesChanged


def _stamps(folder: Path) -> set[tuple[int, int]]:
    with suppress(OSError):
        return {(each.st_ino, each.st_mtime_ns) for each in map(Path.stat, folder.iterdir())}
    return set()
