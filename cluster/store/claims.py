"""Locked temporary folders, which a later process removes if their owner was killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def claimed_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder that this process keeps locked until the block ends, and then removes."""
    remove_abandoned(parent, prefix)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        with (folder / "claim.new").open("w") as claim:
            fcntl.flock(claim, fcntl.LOCK_EX)
            os.rename(claim.name, folder / "claim")  # Renamed only once it is locked.
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove the folders with this prefix whose processes have ended."""
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError), (folder / "claim").open("r+") as claim:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
