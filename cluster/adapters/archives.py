"""Takes an adapter out of an uploaded zip or tar.

Nothing is ever written under a path from the archive: the adapter's files have names of a fixed
set, and go straight into one folder.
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

from ...models.adapter.folder import CONFIG_FILE, choose_files, stored_name
from ...models.errors import AdapterError, AdapterTooLarge
from ...models.limits import LIMITS
from ...worker.sizes import size
from ..names import shorten
from ..registry.records import Origin
from .file_sizes import require_within
from .rounds import in_rounds

SNIFF_BYTES = 512
"""The number of bytes from an upload's start that `is_archive` needs."""
_PIECE_BYTES = 2**20
_MAGIC = {
    b"PK\x03\x04": "zip",
    b"PK\x05\x06": "zip",
    b"PK\x07\x08": "zip",
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    # These formats are recognized but not read, so that the error can say what to send instead.
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"7z\xbc\xaf": "7z",
    b"Rar!": "RAR",
}
_OPENERS: dict[str, Callable[[Path, str], Any]] = {
    "zip": open,
    "tar": open,
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
}
_BROKEN = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    ValueError,
    IndexError,
    OverflowError,
    RecursionError,
    NotImplementedError,
)
"""The exceptions that Python's archive modules raise for a damaged file."""


def is_archive(start: bytes) -> bool:
    """Whether a request body is an archive, judged by its first bytes.

    The content type cannot tell, since curl labels every body as a form by default.
    """
    return _format_of(start) is not None


def _format_of(start: bytes) -> str | None:
    for magic, name in _MAGIC.items():
        if start.startswith(magic):
            return name
    # A tar's header has NULs beside its magic, which JSON in UTF-8 cannot.
    return "tar" if start[257:265] in (b"ustar\x0000", b"ustar  \0") else None


@dataclass(frozen=True)
class _Entry:
    """A file, folder or link in a zip or a tar."""

    name: str
    size: int
    open: Callable[[], Any] | None
    """A function that opens the entry's contents. None if the entry is not an ordinary file."""
    link: str | None = None
    """A link's target, as a path from the archive's root. None if the entry is not a link."""


class _Bounded:
    """A file wrapper that limits how far, and how much at once, zipfile and tarfile may read."""

    def __init__(self, file: IO[bytes], limit: int) -> None:
        self._file, self._limit = file, limit
        self.header_bytes: float = LIMITS.upload.all_headers_bytes
        """The bytes that may still be read while the archive's entries are listed.

        `unpack` lifts this limit before it copies the files.
        """
        self.tell, self.seekable = file.tell, file.seekable

    def read(self, count: int = -1) -> bytes:
        data = self._file.read(
            count if 0 <= count <= LIMITS.upload.header_bytes else LIMITS.upload.header_bytes + 1
        )
        self.header_bytes -= len(data)
        if len(data) > LIMITS.upload.header_bytes or self.header_bytes < 0:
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
    """Write an archive's one adapter into `target`. Raises AdapterError if it is refused.

    The archive may expand to `limit` bytes.
    """
    with archive.open("rb") as file:
        kind = _format_of(file.read(SNIFF_BYTES)) or "tar"  # The oldest tars have no magic.
    if kind not in _OPENERS:
        raise AdapterError(f"{kind} is not read; send a zip, or a tar with gzip, bzip2 or xz.")
    try:
        with ExitStack() as stack:
            bounded = _Bounded(stack.enter_context(_OPENERS[kind](archive, "rb")), limit)
            entries = _zip_entries if kind == "zip" else _tar_entries
            files = _choose(_index(entries(bounded, stack), limit))
            bounded.header_bytes = float("inf")
            for paths in in_rounds(list(files), target):
                _extract({stored_name(path): files[path] for path in paths}, target, limit)
    except AdapterError:
        raise
    except _BROKEN as cause:
        if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
            raise  # The server's disk has failed, and the upload is not at fault.
        raise AdapterError(
            f"The upload is cut off, damaged, or neither a zip nor a tar: {shorten(str(cause))}."
        ) from cause
    return Origin("upload")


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
            archive.open(info).close()  # Opening checks the name against the entry's own header.
        name = info.filename.replace("\\", "/")  # As PowerShell and .NET write them.
        if name.endswith("/"):
            yield _Entry(name, 0, None)
        elif stat.S_ISLNK(info.external_attr >> 16):
            with open_entry(info) as link:
                leads = link.read(LIMITS.upload.path_characters).decode(errors="replace")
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
    # tarfile takes a damaged or zeroed header for the end, and would miss the files after it.
    # Reading to the last byte also makes gzip and the like check their sums.
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("its end mark is missing")
    while padding := file.read(_PIECE_BYTES):
        if padding.strip(b"\0"):
            raise ValueError("it goes on after its end mark")


def _leaves(path: str) -> bool:
    """Whether a path leads out of the archive: it is absolute, or climbs above the root by `..`."""
    return bool(re.match(r"/|[A-Za-z]:/|\.\.(/|$)", posixpath.normpath(path)))


def _index(entries: Iterable[_Entry], limit: int) -> dict[PurePosixPath, _Entry]:
    """The archive's files and links by path, after checking every entry's size and name."""
    found, total = {}, 0
    for count, entry in enumerate(entries, 1):
        if count > LIMITS.upload.archive_entries:
            raise AdapterTooLarge(
                f"The archive has more than {LIMITS.upload.archive_entries} entries."
            )
        if entry.size < 0 or len(entry.name) > LIMITS.upload.path_characters:
            raise ValueError("an entry has an impossible size or name")
        total += entry.size
        if total > limit:
            raise _too_large(limit)
        path = PurePosixPath(entry.name)
        if _leaves(entry.name) or ".." in path.parts or _leaves(entry.link or "."):
            raise AdapterError(f'"{shorten(entry.name)}" leads out of the archive.')
        if "__MACOSX" not in path.parts and (entry.open or entry.link):
            found[path] = entry
    return found


def _choose(entries: dict[PurePosixPath, _Entry]) -> dict[PurePosixPath, _Entry]:
    """Find the adapter's files among the entries.

    The files keep the archive's order, since a compressed archive can only be read forwards.
    """
    configured = [str(path.parent) for path in entries if path.name == CONFIG_FILE]
    top = PurePosixPath(posixpath.commonpath(configured) if configured else "")
    inside = {p.relative_to(top): entry for p, entry in entries.items() if top in p.parents}
    chosen = set(choose_files(inside))
    return {path: entry for path, entry in inside.items() if path in chosen}


def _extract(files: dict[str, _Entry], target: Path, limit: int) -> None:
    """Write entries into `target`, each under its key."""
    require_within({name: entry.size for name, entry in files.items()}, limit)
    for name, entry in files.items():
        if entry.open is None:
            raise AdapterError(
                f"{name} is a link; pack the file itself, as `lorafleet adapters add` does."
            )
        with entry.open() as source, (target / name).open("wb") as copy:
            shutil.copyfileobj(source, copy, _PIECE_BYTES)
