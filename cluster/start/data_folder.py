"""The data folder, which one server has to itself."""

import fcntl
import hashlib
import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..errors import StartError

logger = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[IO[str]]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / "lock").open("a")
    except OSError as cause:
        raise StartError(
            f"The data folder {folder} cannot be written: {cause.strerror}."
        ) from cause
    with file:
        for _ in range(20):  # The Redis of a server that was just killed may still be dying.
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.1)
        else:
            raise StartError(f"The data folder {folder} is in use by another server.")
        if not file.tell():
            print(secrets.token_hex(8), file=file, flush=True)
        yield file


def gateway_id(folder: Path) -> str:
    """The same after a restart, which so takes over from a killed server, and new for a copy."""
    facts = socket.gethostname(), folder.resolve(), (folder / "lock").read_bytes()
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


def note_store(folder: Path, fleet: str, url: str) -> None:
    """A store that is not mounted, or a flag that was left out, looks just like a new fleet."""
    note = folder / "last-store"
    with suppress(FileNotFoundError):
        last_fleet, _, last_url = os.fsdecode(note.read_bytes()).partition(" ")
        if last_url and last_fleet != fleet:
            logger.warning(
                "The store in %s is not the one that this data folder last used (in %s), whose "
                "adapters are not served.",
                url,
                last_url,
            )
    note.write_bytes(os.fsencode(f"{fleet} {url}"))
