"""Where adapters come from, and which of those sources an HTTP caller may name."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

from ...models.adapter.folder import CONFIG_FILE, adapter_files, choose_files, stored_name
from ...models.errors import AdapterError
from ...models.limits import LIMITS
from ..errors import Forbidden, SourceMissing, StartError, Unavailable, reason
from ..names import shorten
from ..registry.records import Origin
from ..store import s3
from . import hub
from .file_sizes import require_within
from .rounds import in_rounds

_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # Opening a pipe would wait for a writer.

CopyFrom = Callable[[Path, int], Origin]
"""A function that copies an adapter's files into a folder, and returns where they came from.

Its arguments are the folder and a size limit in bytes. It blocks, and may put temporary files in
the folder's parent.
"""


class Sources:
    """The folders, S3 prefixes and hub repositories that one kind of caller may register from."""

    def __init__(self, roots: Sequence[str] | None) -> None:
        """Allow the folders and S3 prefixes in `roots`.

        None allows every source, and is for the operator's own `--adapter` flags.
        """
        self._anywhere = roots is None
        self._repositories: list[str] | None = None
        """The hub repositories that a tenant may read, as prefixes of `org/repo/`.

        None allows the whole hub.
        """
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
                folder = Path(root).expanduser().resolve()
                self._folders.append(folder)
                if folder.exists() and not folder.is_dir():
                    raise StartError(f"The adapter root {folder} is not a folder.")

    @staticmethod
    def of_tenant(roots: Sequence[str]) -> "Sources":
        """A tenant's sources: only what lies below `roots`, which may include `hf://` roots."""
        sources = Sources([root for root in roots if not root.startswith(hub.SCHEME)])
        sources._repositories = [hub.scope(root) for root in roots if root.startswith(hub.SCHEME)]
        return sources

    @cached_property
    def _s3(self) -> Any:
        return s3.filesystem()

    def fetch(self, source: str, bare_hub_names: bool = False) -> CopyFrom:
        """A function that copies the source's files. Nothing is checked until it is called.

        With `bare_hub_names`, as in vLLM, `org/repo` is on the hub unless it is a folder.
        """
        return partial(self._copy_source, source, bare_hub_names)

    def _copy_source(self, source: str, bare_hub_names: bool, target: Path, limit: int) -> Origin:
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
        if isinstance(found, Path):
            return self._copy(found, target, limit)
        if found is not None:
            return self._download(found, target, limit)
        if bare_hub_names and hub.is_repository(source):
            return hub.download(self._allowed_repository(hub.SCHEME + source), target, limit)
        if self._anywhere or self._prefixes_of(source) or self._folders_of(source):
            raise SourceMissing(f'"{shorten(source)}" does not exist.')
        raise self._forbidden(source)

    def has(self, name: str) -> bool:
        """Whether a root has an adapter's folder at the relative path `name`.

        A name with an empty, `.` or `..` part never matches. This call blocks.
        """
        if {"", ".", ".."} & set(name.split("/")):
            return False
        configs = (root / name / CONFIG_FILE for root in self._folders)
        if any(self._allows(config.parent) and os.path.isfile(config) for config in configs):
            return True
        for parts in self._prefixes_of(name):
            with _reaching(parts):
                if self._s3.exists("/".join((*parts, CONFIG_FILE))):
                    return True
        return False

    def _find(self, source: str) -> Path | tuple[str, ...] | None:
        """The first allowed folder or S3 prefix that a source names and that exists."""
        for folder in self._folders_of(source):
            if folder.exists():
                return folder
        for parts in self._prefixes_of(source):
            with _reaching(parts):
                if self._s3.exists("/".join(parts)):
                    return parts
        return None

    def _folders_of(self, source: str) -> list[Path]:
        """The allowed folders that `source` may mean: a path below a root, or the path as given."""
        if self._anywhere:
            return [Path(os.path.expanduser(source))]
        folders = [*(root / source for root in self._folders), Path(source)]
        # Resolve `..` first, or a path that leaves a root and re-enters it would reveal which
        # folders exist outside.
        direct = (Path(os.path.realpath(p)) if ".." in p.parts else p for p in folders)
        return [folder for folder in direct if self._allows(folder)]

    def _prefixes_of(self, source: str) -> list[tuple[str, ...]]:
        """The S3 prefixes that a relative source may name, one below each root."""
        urls = ("/".join((*root, source)) for root in self._prefixes)
        return [parts for url in urls if (parts := s3.parse_url(url))]

    def _allows(self, path: Path) -> bool:
        """Whether a path lies within the roots, once its links are followed."""
        return self._within(Path(os.path.realpath(path)))

    def _within(self, real: Path) -> bool:
        """Whether a path that has no links lies within the roots."""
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
        """Copy an adapter's files from a local folder."""
        with _reading(str(folder)):
            self._require_configs_inside(folder)
            files = adapter_files(folder)
        for paths in in_rounds(files, target):
            self._copy_files(paths, target, limit)
        return Origin(str(files[0].parent.absolute()))

    def _copy_files(self, paths: Sequence[Path], target: Path, limit: int) -> None:
        with ExitStack() as stack:
            opened = {stored_name(path): stack.enter_context(self._open(path)) for path in paths}
            sizes = {name: os.fstat(file.fileno()).st_size for name, file in opened.items()}
            require_within(sizes, limit)
            for name, file in opened.items():
                _copy_start(file, sizes[name], target / name)

    def _require_configs_inside(self, folder: Path) -> None:
        """Raise Forbidden if a symlink leads to an adapter's subfolder outside the roots.

        This check comes first, since a later error message might list what lies behind the link.
        """
        if not (folder / CONFIG_FILE).is_file():
            for depth in range(1, LIMITS.adapter.folder_depth + 1):
                if not all(self._allows(p.parent) for p in folder.glob("*/" * depth + CONFIG_FILE)):
                    raise Forbidden(f"A link in {folder} leads out of the allowed folders.")

    def _open(self, path: Path) -> BinaryIO:
        """Open a file for reading, if it lies within the roots.

        A symlink may lead out of the roots, and whoever can write there may swap one in at any
        time. So the path that was checked is opened one component at a time, without following
        links.
        """
        real = Path(os.path.realpath(path))
        if not self._within(real):
            raise self._forbidden(str(path))
        with ExitStack() as stack:
            parent = None
            try:
                for part in real.parent.parts:
                    parent = os.open(part, _FOLDER, dir_fd=parent)
                    stack.callback(os.close, parent)
                return os.fdopen(os.open(real.name, _FILE, dir_fd=parent), "rb")
            except OSError as cause:
                raise AdapterError(f"{path} cannot be read: {reason(cause)}.") from cause

    def _download(self, parts: tuple[str, ...], target: Path, limit: int) -> Origin:
        """Copy an adapter's files from an S3 prefix."""
        prefix = "/".join(parts)
        with _reaching(parts):
            sizes = s3.list_adapters(self._s3, prefix)
        if not sizes:
            raise SourceMissing(f"{shorten(s3.SCHEME + prefix)} does not exist.")
        files = choose_files(sizes)
        for paths in in_rounds(files, target):
            require_within({stored_name(path): sizes[path] for path in paths}, limit)
            with _reaching(parts):
                for path in paths:
                    self._s3.get_file(f"{prefix}/{path}", str(target / stored_name(path)))
        return Origin(s3.SCHEME + str(prefix / files[0].parent))


def _copy_start(file: BinaryIO, count: int, target: Path) -> None:
    """Copy a file's first `count` bytes to `target`.

    `count` is the size that was checked against the limit, and the file may have grown since.
    """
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
    """Turn an error from reading a local source into AdapterError."""
    try:
        yield
    except (UnicodeError, OSError) as cause:
        raise AdapterError(f'"{shorten(source)}" cannot be read as a folder.') from cause


@contextmanager
def _reaching(parts: Sequence[str]) -> Iterator[None]:
    """Turn S3's errors into AdapterError, or into Unavailable if a retry may work."""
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
