"""Folders that only this user can open."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """Create it and its missing parents with mode 700. Those that exist stay as they are."""
    for each in reversed([folder, *folder.parents]):
        if not each.is_dir():
            each.mkdir(mode=0o700, exist_ok=True)


@contextmanager
def short_temporary_folder() -> Iterator[Path]:
    """A socket's path may have only about 100 bytes, and Ray's take 70 of them."""
    parent = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(
        prefix="lorafleet-", dir=parent if len(parent) <= 16 else "/tmp", ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder)
