"""S3 through fsspec. Credentials and the endpoint come from the usual AWS variables and files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from botocore.exceptions import BotoCoreError

from ..errors import reason

SCHEME = "s3://"


def parse_url(url: str) -> tuple[str, ...] | None:
    """The bucket and the folders below it, or None if a server could read them in another way."""
    parts = tuple(url.removeprefix(SCHEME).removesuffix("/").split("/"))
    plain = all(part not in ("", ".", "..") and part.isprintable() for part in parts)
    # To s3fs, these start a version's id or a pattern. Some servers take `\` for `/`.
    special = re.search(r"[?*\[\\]", url)
    bucket = re.fullmatch(r"[\w.-]+", parts[0], re.ASCII)
    if plain and bucket and not special and len(url.encode()) <= 1024:
        return parts
    return None


def filesystem() -> Any:
    from s3fs import S3FileSystem  # It takes half a second to import.

    system = S3FileSystem(
        use_listings_cache=False,
        skip_instance_cache=True,
        config_kwargs={"retries": {"mode": "standard", "total_max_attempts": 3}},
        max_concurrency=1,  # Or s3fs buffers 500 MiB of a large file, and never resumes it.
    )
    system.retries = 2  # Its own cover broken replies, and botocore's the server's faults.
    return system


@contextmanager
def as_os_errors() -> Iterator[None]:
    """s3fs turns a server's refusals into OSErrors, but lets its libraries' own errors through."""
    try:
        yield
    except BotoCoreError as cause:  # Its timeouts are OSErrors, but no ConnectionErrors.
        raise ConnectionError(str(cause)) from cause
    except PermissionError as cause:
        raise PermissionError(f"{reason(cause)}; check the AWS credentials") from cause
    except OSError:
        raise
    except Exception as cause:
        raise ConnectionError(str(cause) or type(cause).__name__) from cause
