"""S3 through fsspec. Credentials and the endpoint come from the usual AWS variables and files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from botocore.exceptions import BotoCoreError

from ...models.adapter.folder import CONFIG_FILE, MODULE_FOLDER, TOOL_TEMPLATE_FILES
from ...models.errors import AdapterError
from ...models.limits import LIMITS
from ..errors import reason

SCHEME = "s3://"
PART_BYTES = 8 * 2**20
"""The size of an upload's parts, which are small enough to meet the client's deadline."""
_TEMPLATES = PurePosixPath(TOOL_TEMPLATE_FILES[0]).parent.name


def parse_url(url: str) -> tuple[str, ...] | None:
    """Split an S3 URL into its bucket and folders.

    Returns None if the URL is invalid, or if s3fs or an S3 server could take it for another path.
    """
    parts = tuple(url.removeprefix(SCHEME).removesuffix("/").split("/"))
    plain = all(part not in ("", ".", "..") and part.isprintable() for part in parts)
    # To s3fs, these start a version's id or a pattern. Some servers take `\` for `/`.
    special = re.search(r"[?*\[\\]", url)
    bucket = re.fullmatch(r"[\w.-]+", parts[0], re.ASCII)
    if plain and bucket and not special and len(url.encode()) <= 1024:
        return parts
    return None


def filesystem() -> Any:
    """A new fsspec file system for S3, which caches no listings."""
    from .s3_client import Client  # s3fs takes half a second to import.

    system = Client(
        use_listings_cache=False,
        skip_instance_cache=True,
        config_kwargs={"retries": {"mode": "standard", "total_max_attempts": 3}},
        max_concurrency=1,  # Or s3fs buffers 500 MiB of a large file, and never resumes it.
    )
    system.retries = 2  # s3fs's retries cover broken replies, and botocore's the server's faults.
    return system


def list_adapters(system: Any, prefix: str) -> dict[PurePosixPath, int]:
    """List the files below `prefix`, with their sizes, in the folders that may hold an adapter.

    fsspec's `find` is not used, since it has no bound, and with `maxdepth` it takes a refused
    listing for an empty one.
    """
    sizes, folders = {}, [PurePosixPath()]
    for folder in folders:
        if len(folders) > LIMITS.adapter.s3_folders:
            raise AdapterError(
                f"The source holds over {LIMITS.adapter.s3_folders} folders; name one adapter."
            )
        below = []
        here = str(prefix / folder)
        for entry in system.ls(here, detail=True):
            parent, _, name = entry["name"].rpartition("/")
            if parent != here or not name or not parse_url(entry["name"]):
                continue
            if entry["type"] == "directory":
                below.append(folder / name)
            else:
                sizes[folder / name] = entry["size"]
        deeper = (
            len(folder.parts) < LIMITS.adapter.folder_depth
            and PurePosixPath(CONFIG_FILE) not in sizes
        )
        is_adapter = folder / CONFIG_FILE in sizes
        folders += [child for child in below if deeper or (is_adapter and _is_read(child.name))]
    return sizes


def _is_read(subfolder: str) -> bool:
    """Whether a subfolder of an adapter's folder may hold some of its files."""
    return subfolder == _TEMPLATES or bool(MODULE_FOLDER.fullmatch(subfolder))


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Turn every error of s3fs and the libraries below it into an OSError."""
    try:
        yield
    except BotoCoreError as cause:  # Its timeouts are OSErrors, but no ConnectionErrors.
        raise ConnectionError(str(cause)) from cause
    except PermissionError as cause:
        raise PermissionError(f"{reason(cause)}; check the AWS credentials") from cause
    except (OSError, AdapterError):
        raise
    except Exception as cause:
        raise ConnectionError(str(cause) or type(cause).__name__) from cause
