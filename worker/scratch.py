"""Folders that only this user can open, for data, logs and the sockets between processes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The longest path of a parent folder. A socket's path may have about 100 bytes, and Ray's own part
# takes 70.
_LONGEST_PARENT = 16


def make_private_folder(folder: Path) -> None:
    """Create a folder and its missing parents with mode 700. Existing ones keep their modes."""
    for path in reversed([folder, *folder.parents]):
        if not path.is_dir():
            path.mkdir(mode=0o700, exist_ok=True)


@contextmanager
def short_temporary_folder() -> Iterator[Path]:
    """A private temporary folder whose path is short enough to hold Unix sockets."""
    parent = tempfile.gettempdir()
    if len(parent) > _LONGEST_PARENT:
        parent = "/tmp"
    with tempfile.TemporaryDirectory(
        prefix="lorafleet-", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder)
