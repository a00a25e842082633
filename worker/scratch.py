"""A private folder for sockets."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def short_temporary_folder() -> Iterator[Path]:
    """A socket's path may have only about 100 bytes, and Ray's take 70 of them."""
    parent = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(
        prefix="lorafleet-", dir=parent if len(parent) <= 16 else "/tmp", ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder)
