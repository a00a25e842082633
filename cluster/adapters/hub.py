"""Downloads adapters from the Hugging Face hub, with the server's own token."""

import glob
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from huggingface_hub import HfApi, errors, hf_hub_download, is_offline_mode, snapshot_download

from ...models.adapter.folder import (
    CONFIG_FILE,
    FOREIGN_WEIGHTS,
    MODEL_CONFIG_FILE,
    MODULE_KINDS,
    SENTENCE_FILES,
    TEXT_FILES,
    TOOL_TEMPLATE_FILES,
    WEIGHT_FILES,
    choose_files,
    stored_name,
)
from ...models.adapter.tasks.reading import may_read_model_config
from ...models.errors import AdapterError
from ...models.limits import LIMITS
from ..errors import SourceMissing, StartError, Unavailable
from ..names import shorten
from ..registry.records import Origin
from .file_sizes import require_within
from .rounds import in_rounds

SCHEME = "hf://"
_REPOSITORY = r"\w[\w.-]{0,95}/\w[\w.-]{0,95}"
_CACHED_FILES = (
    CONFIG_FILE,
    WEIGHT_FILES[0],
    *FOREIGN_WEIGHTS,
    *TEXT_FILES,
    *TOOL_TEMPLATE_FILES,
    *SENTENCE_FILES,
    *(f"[0-9]*_{kind}/config.json" for kind in MODULE_KINDS),
)
"""The files that must be cached for use offline, if the repository has them.

Without one of them, an adapter could be read wrongly and unnoticed.
"""
# Any other slash in a revision is written %2F, as in the hub's own URLs.
_URL = re.compile(
    rf"{SCHEME}({_REPOSITORY})(?:@(refs/(?:pr|convert)/[\w-]+|[^/]+))?(?:/(.*))?", re.ASCII
)


def is_repository(text: str) -> bool:
    """Whether the text has the form `org/repo`."""
    return bool(re.fullmatch(_REPOSITORY, text, re.ASCII))


def scope(root: str) -> str:
    """Turn an allowed source, hf://ORG or hf://ORG/REPO, into the prefix `org/` or `org/repo/`.

    The prefix is in lower case, since the hub ignores case.
    """
    path = root.removeprefix(SCHEME).removesuffix("/").lower()
    if not (is_repository(path) or is_repository(f"{path}/any")):
        raise StartError("A source on the hub must look like hf://ORG or hf://ORG/REPO.")
    return f"{path}/"


def parse_url(url: str) -> tuple[str, str | None, PurePosixPath]:
    """Split an `hf://` source into its repository, its revision and its folder."""
    match = _URL.fullmatch(url) if url.isprintable() else None
    if not match or ".." in unquote(url).split("/") or ".." in unquote(match[2] or ""):
        raise AdapterError(f'"{shorten(url)}" must look like hf://ORG/REPO[@REVISION][/FOLDER].')
    revision = unquote(match[2]) if match[2] else None
    return match[1], revision, PurePosixPath((match[3] or "").strip("/"))


def download(url: str, target: Path, limit: int) -> Origin:
    """Download an adapter's files into `target`, all from one commit.

    The download adds no file to the hub's local cache.
    """
    repository, revision, folder = parse_url(url)
    with _asking(url):
        commit, sizes, cached = _list(repository, revision, folder)
    inside = [path.relative_to(folder) for path in sizes if folder in path.parents]
    if not inside:
        raise SourceMissing(f"{shorten(url)} has no files.")
    files = [folder / path for path in choose_files([p for p in inside if ".." not in p.parts])]

    def copy(path: PurePosixPath) -> None:
        if cached:
            with _asking(url):
                file = (cached / path).open("rb")
            with file, (target / stored_name(path)).open("wb") as written:
                shutil.copyfileobj(file, written)
        else:
            scratch = target.with_name("hub")
            with _asking(url):
                got = hf_hub_download(repository, str(path), revision=commit, local_dir=scratch)
            Path(got).rename(target / stored_name(path))

    for paths in in_rounds(files, target):
        require_within({stored_name(path): sizes[path] for path in paths}, limit)
        for path in paths:
            copy(path)
    if cached and may_read_model_config(target):  # The cache's listing lacks what is uncached.
        with _asking(url):
            parent = glob.escape(str(files[0].parent))
            _require_cached(repository, revision, parent, [MODEL_CONFIG_FILE])
    return Origin(url, cached.name if cached else commit)


def _list(
    repository: str, revision: str | None, folder: PurePosixPath
) -> tuple[str | None, dict[PurePosixPath, int], Path | None]:
    """List a repository's files. Returns the commit, each file's size, and a cache folder.

    The folder is None unless HF_HUB_OFFLINE is set. Then the files are listed from that folder of
    the hub's local cache, and the commit is None.
    """
    try:
        info = HfApi().model_info(
            repository,
            revision=revision,
            files_metadata=True,
            timeout=LIMITS.storage.hub_adapter_seconds,
        )
    except errors.OfflineModeIsEnabled:
        cached = _cached(repository, revision, folder)
        files = (path for path in cached.rglob("*") if path.is_file())
        return None, {PurePosixPath(p.relative_to(cached)): p.stat().st_size for p in files}, cached
    sizes = {PurePosixPath(file.rfilename): file.size or 0 for file in info.siblings or ()}
    return info.sha or revision, sizes, None


def _cached(repository: str, revision: str | None, folder: PurePosixPath) -> Path:
    """The repository's folder in the hub's local cache, which must hold the adapter's files."""
    pattern = glob.escape(str(folder))
    cached = _require_cached(repository, revision, pattern, _CACHED_FILES)
    if (cached / folder / CONFIG_FILE).is_file():
        return cached
    return _require_cached(repository, revision, f"{pattern}/*", _CACHED_FILES)


def _require_cached(
    repository: str, revision: str | None, parent: str, names: Iterable[str]
) -> Path:
    """The repository's cache folder, if it holds all the repository's files of these patterns."""
    patterns = [str(PurePosixPath(parent, name)) for name in names]
    return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))


@contextmanager
def _asking(url: str) -> Iterator[None]:
    """Turn the hub client's errors into AdapterError, or into Unavailable if a retry may work."""
    url = shorten(url)
    try:
        yield
    except errors.GatedRepoError as cause:
        raise AdapterError(f"{url} is gated, and the server's hub token lacks access.") from cause
    except errors.LocalEntryNotFoundError as cause:
        if not is_offline_mode():
            raise Unavailable(f"{url} cannot be downloaded: the hub does not answer.") from cause
        raise SourceMissing(
            f"{url} is not whole in the hub's cache, and HF_HUB_OFFLINE is set."
        ) from cause
    except errors.RevisionNotFoundError as cause:
        raise SourceMissing(f"{url} names a revision that the repository lacks.") from cause
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as cause:
        raise SourceMissing(
            f"{url} is not on the hub, or the server's hub token lacks access."
        ) from cause
    except Exception as cause:  # The hub's client passes on its HTTP library's errors.
        why = (str(cause).strip().partition("\n")[0] or type(cause).__name__).rstrip(".")
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 503
        if status < 500 and status != 429:
            raise AdapterError(f"The hub refuses {url}: {why}.") from cause
        raise Unavailable(f"{url} cannot be downloaded: {why}.") from cause
