"""Takes an adapter out of an uploaded zip or tar.

Nothing is ever written under a name from the archive: the adapter's files have fixed names, and go
straight into one folder.
"""

import bz2
import errno
import gzip
import lzma
import os
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ...models.adapter.folder import CONFIG_FILE, choose_files
from ...models.errors import AdapterError, AdapterTooLarge
from ...worker.sizes import size
from ..names import shorten
from ..registry.records import Origin
from .limits import require_within

SNIFF_BYTES = 512
MAX_ENTRIES = 10_000
_MAX_PATH = 4096
_MAX_READ = 4 * 2**20  # Python reads a header, or a zip's table of contents, in one piece.
_MAX_HEADER_BYTES = 32 * 2**20
_ZIP = (b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08")
_COMPRESSIONS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_UNREAD = {b"\x28\xb5\x2f\xfd": "Zstandard", b"7z\xbc\xaf": "7z", b"Rar!": "RAR"}
_BROKEN = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError),
    *(ValueError, IndexError, OverflowError, RecursionError, NotImplementedError),
)


def is_archive(start: bytes) -> bool:
    """By its first SNIFF_BYTES, since curl calls every body a form."""
    # A tar's header has NULs beside its magic, which JSON in UTF-8 cannot.
    tar = start[257:265] in (b"ustar\x0000", b"ustar  \0")
    return tar or start.startswith((*_ZIP, *_COMPRESSIONS, *_UNREAD))


@dataclass(frozen=True)
class _Entry:
    name: str
    size: int
    open: Callable[[], Any] | None
    """None for whatever is not an ordinary file."""
    link: str | None = None
    """Where it leads, from the top of the archive."""


class _Bounded:
    """Keeps the archive modules from reading past the limit, or much into memory."""

    def __init__(self, file: IO[bytes], limit: int) -> None:
        self._file, self._limit = file, limit
        self.header_bytes: float = _MAX_HEADER_BYTES
        self.tell, self.seekable = file.tell, file.seekable

    def read(self, count: int = -1) -> bytes:
        data = self._file.read(count if 0 <= count <= _MAX_READ else _MAX_READ + 1)
        self.header_bytes -= len(data)
        if len(data) > _MAX_READ or self.header_bytes < 0:
            raise AdapterTooLarge("The archive's headers are too large.")
        self._check(self.tell())
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._check(offset)
        return self._file.seek(offset, whence)

    def _check(self, position: int) -> None:
        if position > self._limit:
            raise _too_large(self._limit)


def _too_large(limit: int) -> AdapterTooLarge:
    return AdapterTooLarge(f"The archive expands to more than the limit of {size(limit)}.")


def unpack(archive: Path, target: Path, limit: int) -> Origin:
    with archive.open("rb") as file:
        start = file.read(SNIFF_BYTES)
    for magic, kind in _UNREAD.items():
        if start.startswith(magic):
            raise AdapterError(f"{kind} is not read; send a zip, or a tar with gzip, bzip2 or xz.")
    opener = next((o for magic, o in _COMPRESSIONS.items() if start.startswith(magic)), None)
    try:
        with ExitStack() as stack:
            bounded = _Bounded(stack.enter_context((opener or _open_plain)(archive)), limit)
            entries = _zip_entries if start.startswith(_ZIP) else _tar_entries
            files = _choose(_index(entries(bounded, stack), limit), limit)
            bounded.header_bytes = float("inf")
            for name, open_entry in files.items():
                with open_entry() as source, (target / name).open("wb") as copy:
                    shutil.copyfileobj(source, copy, 2**20)
            # gzip and the like check their sums only at the end.
            while opener and bounded.read(2**20):
                pass
    except AdapterError:
        raise
    except _BROKEN as cause:
        if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
            raise  # The fault of our disk, not of their file.
        raise AdapterError(
            f"The upload is cut off, damaged, or neither a zip nor a tar: {shorten(str(cause))}."
        ) from cause
    return Origin("upload")


def _open_plain(path: Path) -> IO[bytes]:
    return path.open("rb")


def _zip_entries(file: Any, stack: ExitStack) -> Iterator[_Entry]:
    archive = stack.enter_context(zipfile.ZipFile(file))

    def open_entry(info: zipfile.ZipInfo) -> IO[bytes]:
        if info.flag_bits & 1:
            raise AdapterError("The zip is encrypted.")
        # Python expands the other methods without a bound, or not at all.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise AdapterError("The zip is not compressed with Deflate; make it so, or send a tar.")
        return archive.open(info)

    for info in archive.infolist():
        # A zip's table of contents has no checksum, and damage there could hide a file.
        if b"PK\x01\x02" in info.comment + info.extra:
            raise zipfile.BadZipFile("its table of contents is damaged")
        with suppress(RuntimeError):  # Encrypted or oddly compressed, and perhaps never needed.
            archive.open(info).close()  # Which compares the name with the entry's own.
        name = info.filename.replace("\\", "/")  # As PowerShell and .NET write them.
        if name.endswith("/"):
            yield _Entry(name, 0, None)
        elif stat.S_ISLNK(info.external_attr >> 16):
            with open_entry(info) as link:
                leads = link.read(_MAX_PATH).decode(errors="replace")
            yield _Entry(name, 0, None, posixpath.join(posixpath.dirname(name), leads))
        else:
            yield _Entry(name, info.file_size, partial(open_entry, info))


def _tar_entries(file: Any, stack: ExitStack) -> Iterator[_Entry]:
    archive = stack.enter_context(tarfile.TarFile(fileobj=file))
    for info in archive:
        name = info.name.replace("\\", "/")
        if info.issym():
            yield _Entry(name, 0, None, posixpath.join(posixpath.dirname(name), info.linkname))
        elif info.islnk():
            yield _Entry(name, 0, None, info.linkname)
        else:
            yield _Entry(
                name, info.size, partial(archive.extractfile, info) if info.isreg() else None
            )
    # tarfile takes a damaged header for the end, and the files after it would be missed.
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("its end mark is missing")


def _leaves(path: str) -> bool:
    return bool(re.match(r"/|[A-Za-z]:/|\.\.(/|$)", posixpath.normpath(path)))


def _index(entries: Iterable[_Entry], limit: int) -> dict[PurePosixPath, _Entry]:
    found, total = {}, 0
    for count, entry in enumerate(entries, 1):
        if count > MAX_ENTRIES:
            raise AdapterTooLarge(f"The archive has more than {MAX_ENTRIES} entries.")
        if entry.size < 0 or len(entry.name) > _MAX_PATH:
            raise ValueError("an entry has an impossible size or name")
        if (total := total + entry.size) > limit:
            raise _too_large(limit)
        path = PurePosixPath(entry.name)
        if _leaves(entry.name) or ".." in path.parts or _leaves(entry.link or "."):
            raise AdapterError(f'"{shorten(entry.name)}" leads out of the archive.')
        if "__MACOSX" not in path.parts and (entry.open or entry.link):
            found[path] = entry
    return found


def _choose(entries: dict[PurePosixPath, _Entry], limit: int) -> dict[str, Callable[[], Any]]:
    """In the archive's order, since a compressed one can only be read forwards."""
    configured = [str(path.parent) for path in entries if path.name == CONFIG_FILE]
    top = PurePosixPath(posixpath.commonpath(configured) if configured else "")
    inside = {p.relative_to(top): entry for p, entry in entries.items() if top in p.parents}
    chosen = set(choose_files(inside))
    files = {path.name: entry for path, entry in inside.items() if path in chosen}
    require_within({name: entry.size for name, entry in files.items()}, limit)
    for name, entry in files.items():
        if entry.open is None:
            raise AdapterError(
                f"{name} is a link; pack the file itself, as `lorafleet adapters add` does."
            )
    return {name: entry.open for name, entry in files.items() if entry.open}
