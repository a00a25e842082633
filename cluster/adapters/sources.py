"""Where adapters come from, and which of those places an HTTP caller may name."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from ...models.adapter.folder import CONFIG_FILE, MAX_DEPTH, adapter_files, choose_files
from ...models.errors import AdapterError
from ..errors import Forbidden, SourceMissing, StartError, Unavailable, reason
from ..names import shorten
from ..registry.records import Origin
from ..store import s3
from . import hub
from .limits import require_within

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # Opening a pipe would wait for a writer.

CopyFrom = Callable[[Path, int], Origin]
"""Copies an adapter's files into a folder, within a limit in bytes, and says where they came from.

It blocks, and may use the folder's parent for scratch.
"""


class Sources:
    def __init__(self, roots: Sequence[str] | None) -> None:
        """Without `roots`, as for the operator's own flags, any place may be read."""
        self._anywhere = roots is None
        self._repositories: list[str] | None = None
        """Of a tenant: the starts of the `org/repo/` that it may read with the server's token."""
        self._folders: list[Path] = []
        self._prefixes: list[tuple[str, ...]] = []
        for root in roots or ():
            if root.startswith(s3.SCHEME) and (parts := s3.parse_url(root)):
                self._prefixes.append(parts)
            elif "://" in root:
                raise StartError(
                    "An adapter root must be a folder, or look like s3://BUCKET/PREFIX."
                )
            else:
                self._folders.append(folder := Path(root).expanduser().resolve())
                if folder.exists() and not folder.is_dir():
                    raise StartError(f"The adapter root {folder} is not a folder.")

    @staticmethod
    def of_tenant(roots: Sequence[str]) -> "Sources":
        """A tenant reads only below roots of its own, which may be on the hub too."""
        sources = Sources([root for root in roots if not root.startswith(hub.SCHEME)])
        sources._repositories = [hub.scope(root) for root in roots if root.startswith(hub.SCHEME)]
        return sources

    @cached_property
    def _s3(self) -> Any:
        return s3.filesystem()

    def fetch(self, source: str, bare_hub_names: bool = False) -> CopyFrom:
        """With `bare_hub_names`, as in vLLM, `org/repo` is on the hub unless it is a folder."""

        def copy(target: Path, limit: int) -> Origin:
            if "\0" in source:
                raise AdapterError("The source holds a NUL character.")
            if source.startswith(hub.SCHEME):
                return hub.download(self._allowed_repository(source), target, limit)
            if source.startswith(s3.SCHEME):
                return self._download(self._allowed_prefix(source), target, limit)
            if "://" in source:
                raise AdapterError("A source is a folder, or starts with hf:// or s3://.")
            with _reading(source):
                found = self._find(source)
            if found is None:
                if bare_hub_names and hub.is_repository(source):
                    return self.fetch(hub.SCHEME + source)(target, limit)
                if self._anywhere or self._prefixes_of(source) or self._places(source):
                    raise SourceMissing(f'"{shorten(source)}" does not exist.')
                raise self._forbidden(source)
            if isinstance(found, Path):
                return self._copy(found, target, limit)
            return self._download(found, target, limit)

        return copy

    def has(self, name: str) -> bool:
        """Whether `name` is the plain path from a root to an adapter's own folder. It blocks."""
        if {"", ".", ".."} & set(name.split("/")):
            return False
        configs = (root / name / CONFIG_FILE for root in self._folders)
        if any(self._holds(config.parent) and os.path.isfile(config) for config in configs):
            return True
        for parts in self._prefixes_of(name):
            with _reaching(parts):
                if self._s3.exists("/".join((*parts, CONFIG_FILE))):
                    return True
        return False

    def _find(self, source: str) -> Path | tuple[str, ...] | None:
        """A relative source is looked for under each root."""
        for place in self._places(source):
            if place.exists():
                return place
        for parts in self._prefixes_of(source):
            with _reaching(parts):
                if self._s3.exists("/".join(parts)):
                    return parts
        return None

    def _places(self, source: str) -> list[Path]:
        if self._anywhere:
            return [Path(os.path.expanduser(source))]
        places = [*(root / source for root in self._folders), Path(source)]
        # Or a way out and back in would tell which folders exist outside.
        direct = (Path(os.path.realpath(p)) if ".." in p.parts else p for p in places)
        return [place for place in direct if self._holds(place)]

    def _prefixes_of(self, source: str) -> list[tuple[str, ...]]:
        urls = ("/".join((*root, source)) for root in self._prefixes)
        return [parts for url in urls if (parts := s3.parse_url(url))]

    def _holds(self, path: Path) -> bool:
        return self._within(Path(os.path.realpath(path)))

    def _within(self, real: Path) -> bool:
        return self._anywhere or any(real.is_relative_to(root) for root in self._folders)

    def _allowed_prefix(self, url: str) -> tuple[str, ...]:
        parts = s3.parse_url(url)
        if parts and (self._anywhere or any(parts[: len(p)] == p for p in self._prefixes)):
            return parts
        if self._anywhere:
            raise AdapterError("An S3 source must look like s3://BUCKET/PREFIX.")
        raise self._forbidden(url)

    def _allowed_repository(self, url: str) -> str:
        repository, allowed = hub.parse_url(url)[0].lower(), self._repositories
        if allowed is None or f"{repository}/".startswith(tuple(allowed)):
            return url
        raise self._forbidden(url)

    def _forbidden(self, source: str) -> Forbidden:
        if self._repositories is not None:
            return Forbidden(
                f'"{shorten(source)}" lies outside the sources of this key; upload the adapter '
                "with `lorafleet adapters add`."
            )
        if not (self._folders or self._prefixes):
            return Forbidden(
                "Start the server with --adapter-root to register a folder or an s3:// prefix, or "
                "upload the adapter with `lorafleet adapters add`."
            )
        return Forbidden(f'"{shorten(source)}" lies outside every --adapter-root.')

    def _copy(self, folder: Path, target: Path, limit: int) -> Origin:
        with _reading(str(folder)):
            self._require_configs_inside(folder)
            files = adapter_files(folder)
        with ExitStack() as stack:
            opened = {path.name: stack.enter_context(self._open(path)) for path in files}
            sizes = {name: os.fstat(file.fileno()).st_size for name, file in opened.items()}
            require_within(sizes, limit)
            for name, file in opened.items():
                _copy_start(file, sizes[name], target / name)
        return Origin(str(files[0].parent.absolute()))

    def _require_configs_inside(self, folder: Path) -> None:
        """A refusal may list the adapters that the folder holds, and so those behind a link."""
        if not (folder / CONFIG_FILE).is_file():
            for depth in range(1, MAX_DEPTH + 1):
                if not all(self._holds(p.parent) for p in folder.glob("*/" * depth + CONFIG_FILE)):
                    raise Forbidden(f"A link in {folder} leads out of the allowed folders.")

    def _open(self, path: Path) -> BinaryIO:
        """A link may lead out of the roots, and whoever writes there may swap one in at any time.

        So the path that was checked is opened step by step, following no link.
        """
        real = Path(os.path.realpath(path))
        if not self._within(real):
            raise self._forbidden(str(path))
        with ExitStack() as stack:
            parent = None
            try:
                for part in real.parent.parts:
                    stack.callback(os.close, parent := os.open(part, _FOLDER, dir_fd=parent))
                return os.fdopen(os.open(real.name, _FILE, dir_fd=parent), "rb")
            except OSError as cause:
                raise AdapterError(f"{path} cannot be read: {reason(cause)}.") from cause

    def _download(self, parts: tuple[str, ...], target: Path, limit: int) -> Origin:
        prefix = "/".join(parts)
        with _reaching(parts):
            sizes = s3.list_adapters(self._s3, prefix)
        if not sizes:
            raise SourceMissing(f"{shorten(s3.SCHEME + prefix)} does not exist.")
        files = choose_files(sizes)
        require_within({path.name: sizes[path] for path in files}, limit)
        with _reaching(parts):
            for path in files:
                self._s3.get_file(f"{prefix}/{path}", str(target / path.name))
        return Origin(s3.SCHEME + str(prefix / files[0].parent))


def _copy_start(file: BinaryIO, count: int, target: Path) -> None:
    """No more than was measured, since the file may be growing."""
    with target.open("wb") as copy:
        while True:
            try:
                piece = file.read(min(count - copy.tell(), 2**20))
            except OSError as cause:
                raise Unavailable(f"{target.name} cannot be read: {reason(cause)}.") from cause
            if not piece:
                return
            copy.write(piece)


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, OSError) as cause:
        raise AdapterError(f'"{shorten(source)}" cannot be read as a folder.') from cause


@contextmanager
def _reaching(parts: Sequence[str]) -> Iterator[None]:
    url = shorten(s3.SCHEME + "/".join(parts))
    try:
        with s3.as_os_errors():
            yield
    except FileNotFoundError as cause:
        raise SourceMissing(f"{url} does not exist.") from cause
    except PermissionError as cause:
        raise AdapterError(f"{url} cannot be read: {reason(cause)}.") from cause
    except OSError as cause:
        raise Unavailable(f"{url} cannot be reached: {reason(cause)}.") from cause
