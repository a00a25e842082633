"""The adapters' own files, by content. A better loader can so be applied to old data.

fleet.json                  the format, the fleet's id and its base's fingerprint
adapters/<digest>-<token>/  one adapter's files, as they were given
staging/                    in a folder store: copies that are still being checked

The registry draws the token. Content that returns after its collection gets a new one, so a slow
removal can never hit files that were written since.
"""

import hashlib
import json
import os
import secrets
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from ..errors import StartError, reason
from . import s3

FORMAT = 1
_MARKER = "fleet.json"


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
    """Every call blocks. Those that say nothing else raise OSError."""

    def __init__(self, url: str, files: Any, root: str) -> None:
        self.url, self._files, self._root = url, files, root

    def open(self, base: str) -> str:
        """Returns the fleet's id, which is new in an empty store. Raises StartError."""
        try:
            if (fields := self.marker()) is None:
                fields = self._mark(base)
        except OSError as cause:
            raise StartError(
                f"The store in {self.url} cannot be written: {reason(cause)}."
            ) from cause
        if fields.get("format", FORMAT) != FORMAT:
            raise StartError(
                f"The store in {self.url} has format {fields['format']}, and this release reads "
                f"format {FORMAT}; upgrade lorafleet."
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
        if self.has_adapters() and self.marker() is None:  # A new id would disown them all.
            raise StartError(f"The store in {self.url} has lost its {_MARKER}; restore it.")
        new = {"format": FORMAT, "fleet": uuid.uuid4().hex, "base": base}
        try:
            with s3.as_os_errors():
                self._create(_MARKER, json.dumps(new).encode())
        except OSError:  # S3 servers differ in how they say that another gateway was first.
            if self.marker() is None:
                raise
        return self.marker() or {}

    def marker(self) -> dict[str, Any] | None:
        try:
            with s3.as_os_errors():
                text = self._files.cat_file(f"{self._root}/{_MARKER}")
        except FileNotFoundError:
            return None
        with suppress(ValueError):
            if isinstance(fields := json.loads(text), dict):
                return fields
        return {}

    def has_adapters(self) -> bool:
        with s3.as_os_errors():
            return bool(self._files.find(f"{self._root}/adapters"))

    def folder(self, place: str) -> str:
        return f"{self._root}/adapters/{place}"

    def remove(self, place: str) -> None:
        with suppress(FileNotFoundError), s3.as_os_errors():
            self._files.rm(self.folder(place), recursive=True)
            if self._files.find(self.folder(place)):  # s3fs ignores each key's refusal.
                raise PermissionError("it refuses to delete them")

    @abstractmethod
    def _create(self, name: str, data: bytes) -> None:
        """Write a whole file, unless it exists."""

    @abstractmethod
    def staging(self, data: Path) -> Path:
        """Where to prepare folders for `commit`, given the gateway's data folder."""

    @abstractmethod
    def commit(self, staged: Path, place: str) -> None:
        """Once this returns, the files outlast a power cut. A damaged earlier copy is replaced."""


class FolderStore(Store):
    """fsspec has no way to make a write durable, so writes go past it."""

    def __init__(self, root: Path) -> None:
        super().__init__(str(root), LocalFileSystem(), str(root))

    def _create(self, name: str, data: bytes) -> None:
        root = Path(self._root)
        root.mkdir(parents=True, exist_ok=True)
        draft = root / f"{name}.{secrets.token_hex(4)}"
        try:
            draft.write_bytes(data)
            _sync(draft)
            try:
                os.link(draft, root / name)  # Unlike a rename, it never replaces.
            except FileExistsError:
                raise
            except OSError:  # Some file systems have no links.
                draft.rename(root / name)
        finally:
            draft.unlink(missing_ok=True)
        _sync(root)
        _sync(root.parent)

    def staging(self, data: Path) -> Path:
        return Path(self._root, "staging")

    def commit(self, staged: Path, place: str) -> None:
        if not Path(self._root, _MARKER).exists():  # It may be a bare mount point now.
            raise OSError(f"its {_MARKER} is missing")
        names, target = os.listdir(staged), Path(self.folder(place))
        for name in names:
            _sync(staged / name)
        if not target.parent.exists():
            target.parent.mkdir(exist_ok=True)
            _sync(Path(self._root))
        try:
            staged.rename(target)
        except OSError:
            if not target.is_dir():
                raise
            for name in names:
                (staged / name).replace(target / name)
        _sync(target)
        _sync(target.parent)


class S3Store(Store):
    def __init__(self, parts: Sequence[str]) -> None:
        super().__init__(s3.SCHEME + "/".join(parts), s3.filesystem(), "/".join(parts))

    def _create(self, name: str, data: bytes) -> None:
        self._files.pipe_file(f"{self._root}/{name}", data, mode="create")

    def staging(self, data: Path) -> Path:
        return data / "staging"

    def commit(self, staged: Path, place: str) -> None:
        with s3.as_os_errors():
            for path in staged.iterdir():
                self._files.put_file(str(path), f"{self.folder(place)}/{path.name}")

    def download(self, place: str, target: Path) -> None:
        with s3.as_os_errors():
            for path in self._files.find(self.folder(place)):
                self._files.get_file(path, str(target / path.rpartition("/")[2]))


def locate_store(url: str) -> Store:
    if url.startswith(s3.SCHEME) and (parts := s3.parse_url(url)):
        return S3Store(parts)
    if "://" in (path := url.removeprefix("file://")):  # Not quoted: it may hold a secret.
        raise StartError("--store-url must be a folder, or look like s3://BUCKET/PREFIX.")
    return FolderStore(Path(path).expanduser().absolute())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
