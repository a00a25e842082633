"""Gets the bytes behind a media part: from a data: URL, or from a host that the operator allows."""

import asyncio
import base64
import ssl
from collections.abc import Collection
from functools import cache
from urllib.parse import unquote_to_bytes

import httpx

from ...models.errors import RequestError
from ...models.limits import LIMITS
from ..budget import Share
from ..errors import TooLarge
from ..names import shorten


def from_base64(text: str | bytes) -> bytes:
    """Decode base64 in either alphabet, with or without padding and line breaks."""
    try:
        data = b"".join((text.encode() if isinstance(text, str) else text).split())
        return base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
    except ValueError as cause:
        raise RequestError("Its data is not valid base64.") from cause


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def from_data_url(url: str) -> bytes:
    """The file in a data: URL. The media type is ignored, since the bytes say what they are."""
    head, _, data = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise RequestError("Its data: URL must have the form data:TYPE;base64,DATA.")
    return from_base64(unquote_to_bytes(data.encode(errors="replace")))


@cache
def _tls_context() -> ssl.SSLContext:
    """The trusted certificates, which take tens of milliseconds to load."""
    return httpx.create_ssl_context(trust_env=False)


class Downloads:
    """Downloads the media files of one request, under one size limit and one deadline for all."""

    def __init__(self, hosts: Collection[str], memory: Share) -> None:
        """Start the deadline for one request's downloads, whose bytes will count against `memory`.

        `hosts` are the allowed hosts, each as HOST:PORT, or as HOST for the ports 80 and 443.
        """
        self._hosts = {host.lower() for host in hosts}
        self._room = LIMITS.media.total_bytes
        self._memory = memory
        self._deadline = asyncio.get_running_loop().time() + LIMITS.media.fetch_seconds

    def count(self, size: int) -> None:
        """Count bytes against the request's limit, whether they were fetched or in its body."""
        self._room -= size
        if self._room < 0:
            raise TooLarge(
                f"The request's media are larger than {LIMITS.media.total_bytes // 2**20} MiB."
            )

    async def get(self, url: str) -> bytes:
        try:
            allowed = self._allowed(httpx.URL(url))
            certificates = await asyncio.to_thread(_tls_context)
            # Without trust_env, no proxy or .netrc password is used.
            client = httpx.AsyncClient(verify=certificates, trust_env=False, timeout=None)
            async with client, asyncio.timeout_at(self._deadline):
                return await self._follow(client, allowed)
        except TimeoutError as cause:
            raise RequestError(
                f"Fetching took more than {LIMITS.media.fetch_seconds:g} seconds."
            ) from cause
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as cause:
            reason = shorten(str(cause) or type(cause).__name__).rstrip(".")
            raise RequestError(f"Its URL cannot be fetched: {reason}.") from cause

    def _allowed(self, url: httpx.URL) -> httpx.URL:
        """Return the URL if --media-host allows its host. Otherwise raise RequestError."""
        if url.scheme not in ("http", "https") or not self._hosts:
            others = ", or an HTTP URL on an allowed host" if self._hosts else ""
            raise RequestError(f"Its URL must be a data: URL{others}; see --media-host.")
        host = url.netloc.decode()  # It leaves out a scheme's usual port.
        usual = f"{host}:{443 if url.scheme == 'https' else 80}"
        if host not in self._hosts and (url.port or usual not in self._hosts):
            raise RequestError(f'The host "{shorten(host)}" is not allowed by --media-host.')
        return url

    async def _follow(self, client: httpx.AsyncClient, url: httpx.URL) -> bytes:
        """Download a URL, and check each redirect's host before following the redirect."""
        for _ in range(LIMITS.media.redirects + 1):
            async with client.stream("GET", url, headers={"accept-encoding": "identity"}) as reply:
                if not reply.next_request:
                    return await self._read(reply)
                url = self._allowed(reply.next_request.url)
        raise RequestError(f"Its URL redirects more than {LIMITS.media.redirects} times.")

    async def _read(self, reply: httpx.Response) -> bytes:
        if reply.status_code != 200:
            raise RequestError(f"Its URL answered with the status {reply.status_code}.")
        data = bytearray()
        async for piece in reply.aiter_raw():  # Never decompressed, so the size limit holds.
            self.count(len(piece))
            self._memory.take(2 * len(piece))  # The job carries a copy.
            data += piece
        return bytes(data)
