"""The HTTP client with which the commands call a running server."""

import base64
import hashlib
import os
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from ...models.adapter.folder import stored_name
from ...models.limits import LIMITS
from ..errors import CommandError, reason

_PIECE_BYTES = 2**20
_END_MARK = bytes(2 * tarfile.BLOCKSIZE)


class Client:
    """An HTTP client for one server. Every failure is a CommandError that a user can read."""

    def __init__(self, url: str, key: str | None = None) -> None:
        try:
            parsed = httpx.URL(url if "://" in url else f"http://{url}")
            if parsed.scheme not in ("http", "https") or not parsed.host:
                raise ValueError
        except (httpx.InvalidURL, ValueError):
            raise CommandError("--url must look like http://HOST:PORT.") from None
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):  # httpx would quote it in its error.
            raise CommandError("A key has only printable ASCII characters.")
        # Accept a URL that ends in /v1, as the base URL of an OpenAI client does.
        root = parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/v1") + "/")
        self._shown = str(root.copy_with(userinfo=b"")).rstrip("/")
        self._http = httpx.Client(
            base_url=root,
            headers={"authorization": f"Bearer {key}"} if key else None,
            timeout=httpx.Timeout(None, connect=10),  # A large adapter takes minutes to register.
            trust_env=parsed.host not in ("127.0.0.1", "localhost", "::1"),  # No proxy for these.
        )

    def call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        """Send a request with httpx's `options`, and return its JSON reply."""
        try:
            reply = self._http.request(method, path, **options)
        except httpx.HTTPError as cause:
            raise CommandError(
                f"The server at {self._shown} cannot be reached: {str(cause).rstrip('.')}."
            ) from cause
        try:
            if reply.is_success:
                return dict(reply.json())
            message = reply.json()["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = f"{self._shown} is no lorafleet server; it answers {reply.status_code}."
        if reply.status_code == 401:
            message = (
                f"The server at {self._shown} wants a key that may do this; set "
                "LORAFLEET_ADMIN_KEY or LORAFLEET_API_KEY, or pass --api-key."
            )
        raise CommandError(message)

    def adapter(self, method: str, name: str, **options: Any) -> dict[str, Any]:
        """Send a request to `/v1/adapters/NAME`, and return its JSON reply."""
        # Clients and proxies would resolve the dots and slashes of a name such as `../a`.
        path = quote(os.fsencode(name), safe="").replace(".", "%2E")
        return self.call(method, f"v1/adapters/{path}", **options)

    def adapters(self) -> Iterator[dict[str, Any]]:
        """Every adapter, page by page."""
        page: dict[str, Any] = {"has_more": True, "last_id": ""}
        while page["has_more"]:
            params = {"limit": LIMITS.adapter.page_entries, "after": page["last_id"]}
            page = self.call("GET", "v1/adapters", params=params)
            yield from page["data"]


def content_digest(body: Iterable[bytes]) -> dict[str, str]:
    """The `Content-Digest` header (RFC 9530), by which the server detects a corrupted body."""
    digest = hashlib.sha256()
    for piece in body:
        digest.update(piece)
    return {"content-digest": f"sha-256=:{base64.b64encode(digest.digest()).decode()}:"}


class Upload:
    """A request body that is streamed from disk: an existing archive, or a tar of some files."""

    def __init__(self, parts: Sequence[bytes | tuple[Path, int]]) -> None:
        """Create a body from `parts`, each of which is literal bytes, or a file's path and size."""
        self._parts = parts
        self.size = sum(len(part) if isinstance(part, bytes) else part[1] for part in parts)

    @staticmethod
    def of_archive(path: Path) -> "Upload":
        return Upload([(path, path.stat().st_size)])

    @staticmethod
    def of_files(paths: Sequence[Path]) -> "Upload":
        """A body that is a tar of these files.

        Symlinks are followed, since the Hugging Face cache consists of them.
        """
        parts: list[bytes | tuple[Path, int]] = []
        for path in paths:
            header = tarfile.TarInfo(stored_name(path))
            header.size = path.stat().st_size
            parts += header.tobuf(), (path, header.size), bytes(-header.size % tarfile.BLOCKSIZE)
        return Upload([*parts, _END_MARK])

    def __iter__(self) -> Iterator[bytes]:
        for part in self._parts:
            if isinstance(part, bytes):
                yield part
            else:
                yield from _read(*part)


def _read(path: Path, left: int) -> Iterator[bytes]:
    """Read a file in pieces. Raises CommandError unless it has exactly `left` bytes."""
    try:
        with path.open("rb") as file:
            while left and (piece := file.read(min(left, _PIECE_BYTES))):
                left -= len(piece)
                yield piece
            if left or file.read(1):
                raise CommandError(f"{path} changed while it was being sent.")
    except OSError as cause:
        raise CommandError(f"{path} cannot be read: {reason(cause)}.") from cause
