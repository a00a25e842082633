"""s3fs's client, with a deadline on each request."""

import asyncio
import math
import time
from typing import Any

from s3fs import S3FileSystem

from ...models.limits import LIMITS

_PAUSE_SECONDS = 2.0
"""How long new requests fail immediately, once S3 has stopped answering."""


class Client(S3FileSystem):  # type: ignore[misc]
    """An S3 file system with a timeout on each request.

    If a request times out and S3 has answered no other lately, new requests fail immediately for
    `_PAUSE_SECONDS`.
    """

    read_timeout = 8
    _answered_at = _silent_until = -math.inf

    async def _call_s3(self, *arguments: Any, **options: Any) -> Any:
        began = time.monotonic()
        if began < self._silent_until:
            raise ConnectionAbortedError("S3 does not answer")
        try:
            async with asyncio.timeout(LIMITS.storage.s3_request_seconds):
                reply = await super()._call_s3(*arguments, **options)
        except TimeoutError:
            if self._answered_at < time.monotonic() - LIMITS.storage.s3_request_seconds / 2:
                self._silent_until = time.monotonic() + _PAUSE_SECONDS
            # Not a TimeoutError, which s3fs would retry.
            raise ConnectionAbortedError("S3 does not answer") from None
        self._answered_at = time.monotonic()
        return reply

    @staticmethod
    def close_session(loop: asyncio.AbstractEventLoop, session: Any) -> None:
        """Close a dropped client's connections, on the event loop that opened them.

        If the garbage collector runs on another loop, s3fs closes them there, which fails.
        """
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            S3FileSystem.close_session(loop, session)
        else:
            asyncio.run_coroutine_threadsafe(session.__aexit__(None, None, None), loop)
