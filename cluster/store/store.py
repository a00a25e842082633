"""The store: a folder or S3 prefix that holds adapters' files and the registry's journal.

fleet.json                  the format, the fleet's id and its base's fingerprints
adapters/<digest>-<token>/  one adapter's files, as they were given
registry/                   every name's record, as journal.py describes
staging/                    in a folder store: copies that are still being checked

Adapters are stored unconverted, so that a better loader also applies to old data. Beside those of
PiSSA and OLoRA lie their starting pairs, which are no part of the digest.

The name of an adapter's folder is called its "place", and the registry picks the random token in
it. Content that is registered again after garbage collection gets a new token, so a slow removal
can never delete the newer files.
"""

import hashlib
import json
import os
import secrets
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from fsspec.implementations.local import LocalFileSystem

from ..errors import StartError, reason
from . import s3
from .watchdog import Watchdog

FORMAT = 2
"""The newest layout of a store that this release reads, and the one that it writes."""
_MARKER = "fleet.json"

T = TypeVar("T")


def digest_files(files: Sequence[Path]) -> str:
    """The SHA-256 of what `sha256sum` prints for the files, sorted by name."""
    listing = hashlib.sha256()
    for path in sorted(files, key=lambda path: path.name):
        with path.open("rb") as file:
            listing.update(
                f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n".encode()
            )
    return listing.hexdigest()


class Store(ABC):
    """The base class of the folder store and the S3 store.

    Every call blocks, and raises OSError unless it says otherwise.
    """

    def __init__(self, url: str, files: Any, root: str) -> None:
        """Create the store at `url`, which is the path `root` in the fsspec file system `files`."""
        self.url, self._files, self._root = url, files, root

    def open(self, base: str) -> str:
        """Check that the store suits the base with this fingerprint, and return its fleet's id.

        An empty store becomes a new fleet. Raises StartError.
        """
        try:
            fields = self.marker()
            if fields is None:
                fields = self._mark(base)
        except OSError as cause:
            raise StartError(
                f"The store in {self.url} cannot be written: {reason(cause)}."
            ) from cause
        if fields.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise StartError(
                f"The store in {self.url} has format {fields['format']}, and this release reads "
                f"formats up to {FORMAT}; upgrade lorafleet."
            )
        if not all(map(fields.get, ("format", "fleet", "base"))):
            raise StartError(
                f"{self.url}/{_MARKER} is damaged: it must name a format, a fleet and a base."
            )
        if fields["base"] != base:
            raise StartError(
                f"The store in {self.url} belongs to another base model; use another --data-dir "
                "or --store-url."
            )
        return str(fields["fleet"])

    def _mark(self, base: str) -> dict[str, Any]:
        """Write fleet.json for a new fleet, and return the file's fields.

        If another gateway wrote the file first, its fields are returned.
        """
        used = self.has_adapters() or self.listing("registry")
        if used and self.marker() is None:  # A new fleet id would orphan the stored adapters.
            raise StartError(f"The store in {self.url} has lost its {_MARKER}; restore it.")
        new = {"format": FORMAT, "fleet": uuid.uuid4().hex, "base": base}
        self.create(_MARKER, json.dumps(new).encode())
        return self.marker() or {}

    def marker(self) -> dict[str, Any] | None:
        """The fields of fleet.json: None if it is missing, and empty if it is damaged."""
        text = self.read(_MARKER)
        if text is None:
            return None
        with suppress(ValueError):
            fields = json.loads(text)
            if isinstance(fields, dict):
                return fields
        return {}

    def require_marker(self) -> dict[str, Any]:
        """The fields of fleet.json. Raises OSError if the file is missing or damaged.

        A folder without the file may be a mount point with nothing mounted.
        """
        fields = self.marker()
        if not fields:
            raise OSError(f"its {_MARKER} is missing or damaged")
        return fields

    def update_marker(self, fields: dict[str, Any]) -> None:
        """Add or replace fields of fleet.json."""
        self.replace(_MARKER, json.dumps(self.require_marker() | fields).encode())

    def read(self, name: str) -> bytes | None:
        """A whole file, or None if there is none."""
        try:
            with s3.as_os_errors():
                return bytes(self._files.cat_file(f"{self._root}/{name}"))
        except FileNotFoundError:
            return None

    def listing(self, folder: str) -> list[str]:
        """The names in a folder, which need not exist."""
        try:
            with s3.as_os_errors():
                paths = self._files.ls(f"{self._root}/{folder}", detail=False)
        except FileNotFoundError:
            return []
        return [path.rpartition("/")[2] for path in paths]

    def create(self, name: str, data: bytes) -> bool:
        """Write a whole file durably. Returns False if another writer was first."""
        try:
            self._write(name, data, exclusive=True)
        except OSError:
            # S3 servers differ in how they refuse, and a retried write is refused by its first try.
            found = self.read(name)
            if found is None:
                raise
            return found == data
        return True

    def replace(self, name: str, data: bytes) -> None:
        """Write a whole file durably. A reader finds either the old file or the new one."""
        self._write(name, data, exclusive=False)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), s3.as_os_errors():
            self._files.rm_file(f"{self._root}/{name}")

    def has_adapters(self) -> bool:
        with s3.as_os_errors():
            return bool(self._files.find(f"{self._root}/adapters"))

    def folder(self, place: str) -> str:
        """The path of the adapter folder named `place`, in the store's file system."""
        return f"{self._root}/adapters/{place}"

    def download(self, place: str, target: Path) -> None:
        """Copy the files of the adapter folder named `place` into the local folder `target`."""
        with s3.as_os_errors():
            for path in self._files.find(self.folder(place)):
                self._files.get_file(path, str(target / path.rpartition("/")[2]))

    def remove(self, place: str) -> None:
        """Delete the adapter folder named `place` with its files, if it exists."""
        with suppress(FileNotFoundError), s3.as_os_errors():
            self._files.rm(self.folder(place), recursive=True)
            if self._files.find(self.folder(place)):  # s3fs ignores each key's refusal.
                raise PermissionError("it refuses to delete them")

    @abstractmethod
    def _write(self, name: str, data: bytes, exclusive: bool) -> None:
        """Write a whole file durably. If `exclusive`, fail where the file exists."""

    @abstractmethod
    def bounded(self, call: Callable[..., T], *arguments: object) -> T:
        """Run a call that uses the store, and raise OSError within 30 s if the store hangs."""

    @abstractmethod
    def staging(self, data: Path) -> Path:
        """Where to prepare folders for `commit`, given the gateway's data folder."""

    @abstractmethod
    def commit(self, staged: Path, place: str) -> None:
        """Move or copy a staged adapter durably into the store's folder named `place`.

        Files that are already there, and may be damaged, are replaced.
        """


class FolderStore(Store):
    """A store in a local or mounted folder. Writes bypass fsspec, which cannot sync them."""

    def __init__(self, root: Path) -> None:
        super().__init__(str(root), LocalFileSystem(), str(root))
        self._watchdog = Watchdog(self._probe)

    def _probe(self) -> None:
        """Touch the file system, so that the watchdog can tell whether it hangs.

        The probe writes as well as reads, since a frozen file system or a mount's cache still
        answers reads.
        """
        self.marker()
        os.utime(self._root)

    def _write(self, name: str, data: bytes, exclusive: bool) -> None:
        if name != _MARKER:
            self.require_marker()
        target = Path(self._root, name)
        _make_private(target.parent)
        draft = target.with_name(f"{target.name}.{secrets.token_hex(4)}.draft")
        try:
            draft.write_bytes(data)
            _sync(draft)
            if exclusive:
                _rename_exclusively(draft, target)
            else:
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        _sync(target.parent)

    def bounded(self, call: Callable[..., T], *arguments: object) -> T:
        return self._watchdog.run(call, *arguments)

    def staging(self, data: Path) -> Path:
        return Path(self._root, "staging")

    def commit(self, staged: Path, place: str) -> None:
        self.require_marker()
        names, target = os.listdir(staged), Path(self.folder(place))
        for name in names:
            _sync(staged / name)
        _make_private(target.parent)
        try:
            staged.rename(target)
        except OSError:
            if not target.is_dir():
                raise
            for name in names:  # A repair: the folder stays, since loads may be reading it.
                (staged / name).replace(target / name)
        _sync(target)
        _sync(target.parent)


class S3Store(Store):
    """A store below a prefix of an S3 bucket."""

    def __init__(self, parts: Sequence[str]) -> None:
        super().__init__(s3.SCHEME + "/".join(parts), s3.filesystem(), "/".join(parts))

    def _write(self, name: str, data: bytes, exclusive: bool) -> None:
        mode = "create" if exclusive else "overwrite"
        with s3.as_os_errors():
            self._files.pipe_file(f"{self._root}/{name}", data, mode=mode, chunksize=s3.PART_BYTES)

    def bounded(self, call: Callable[..., T], *arguments: object) -> T:
        return call(*arguments)  # Each request to S3 has a deadline of its own.

    def staging(self, data: Path) -> Path:
        return data / "staging"

    def commit(self, staged: Path, place: str) -> None:
        with s3.as_os_errors():
            for path in staged.iterdir():
                key = f"{self.folder(place)}/{path.name}"
                self._files.put_file(str(path), key, chunksize=s3.PART_BYTES)


def locate_store(url: str) -> Store:
    """The store that --store-url names, without touching it. Raises StartError for a bad URL."""
    if url.startswith(s3.SCHEME) and (parts := s3.parse_url(url)):
        return S3Store(parts)
    path = url.removeprefix("file://")
    if "://" in path:  # The error does not quote it, since it may hold a secret.
        raise StartError("--store-url must be a folder, or look like s3://BUCKET/PREFIX.")
    return FolderStore(Path(path).expanduser().absolute())


def _make_private(folder: Path) -> None:
    """Create a folder and its missing parents, durably and for this user alone."""
    if not folder.exists():
        _make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        _sync(folder.parent)


def _rename_exclusively(draft: Path, target: Path) -> None:
    """Give a file its final name, or raise OSError if that name is taken."""
    try:
        os.link(draft, target)  # Unlike a rename, it never replaces.
    except OSError:
        if target.exists():
            raise
        draft.rename(target)  # Some file systems have no links.


def _sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
