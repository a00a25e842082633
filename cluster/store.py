"""The adapters' own files, by content. A better loader can so be applied to old data.

fleet.json             the format, the fleet's id and its base's fingerprint
adapters/<digest>/     one adapter's files, as they were given
staging/               copies that are still being checked
"""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..models.adapter.files import adapter_files
from ..models.errors import AdapterError
from ..models.textfiles import read_json
from ..worker.request import AdapterRef, LoadError
from .errors import StartError

FORMAT = 1


def digest_files(files: Sequence[Path]) -> str:
    """The SHA-256 of what `sha256sum` prints for the files, sorted by name."""
    listing = hashlib.sha256()
    for path in sorted(files, key=lambda path: path.name):
        with path.open("rb") as file:
            listing.update(
                f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n".encode()
            )
    return listing.hexdigest()


def require_whole(adapter: AdapterRef) -> None:
    """With a changed byte, or without its template, an adapter would load and answer wrongly."""
    damaged = "Its copy in the store is damaged; register it again."
    try:
        found = digest_files(adapter_files(adapter.folder))
    except (AdapterError, OSError) as cause:
        raise LoadError(f"{damaged} {cause}") from cause
    if found != adapter.digest:
        raise LoadError(f"{damaged} Its files no longer have their digest.")


class Store:
    def __init__(self, root: Path, base: str) -> None:
        """Open or create the store of the base with that fingerprint. The caller holds its lock."""
        self._adapters, self._staging = root / "adapters", root / "staging"
        try:
            self.fleet = self._open(root, base)
            shutil.rmtree(self._staging, ignore_errors=True)
            for folder in (self._adapters, self._staging):
                folder.mkdir(exist_ok=True)
        except OSError as cause:
            raise StartError(f"The store in {root} cannot be written: {cause.strerror}.") from cause

    def _open(self, root: Path, base: str) -> str:
        marker = root / "fleet.json"
        if not marker.exists():
            self._create(marker, base)
        fields = read_json(marker, StartError)
        if fields.get("format") != FORMAT:
            raise StartError(
                f"The store in {root} has format {fields.get('format')}, and this release reads "
                f"format {FORMAT}; upgrade lorafleet."
            )
        if not (fields.get("fleet") and fields.get("base")):
            raise StartError(f"{marker} is damaged: it must name a fleet and a base.")
        if fields["base"] != base:
            raise StartError(
                f"The store in {root} belongs to another base model; use another --data-dir."
            )
        return str(fields["fleet"])

    def _create(self, marker: Path, base: str) -> None:
        marker.parent.mkdir(parents=True, exist_ok=True)
        draft = marker.with_suffix(".new")
        draft.write_text(json.dumps({"format": FORMAT, "fleet": uuid.uuid4().hex, "base": base}))
        _sync(draft)
        draft.rename(marker)
        _sync(marker.parent)

    def folder(self, digest: str) -> Path:
        return self._adapters / digest

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder for `commit`, which is removed otherwise."""
        with tempfile.TemporaryDirectory(dir=self._staging) as holder:
            (folder := Path(holder, "adapter")).mkdir()
            yield folder

    def commit(self, staged: Path, digest: str) -> None:
        """Once this returns, the files outlast a power cut. A damaged earlier copy is replaced."""
        files, target = list(staged.iterdir()), self.folder(digest)
        for path in files:
            _sync(path)
        if target.exists():
            for path in files:
                path.replace(target / path.name)
        else:
            staged.rename(target)
        _sync(target)
        _sync(self._adapters)

    def remove(self, digest: str) -> None:
        shutil.rmtree(self.folder(digest), ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
