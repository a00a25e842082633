"""The connection to Redis. While Redis is unreachable, every call fails quickly."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.asyncio import BlockingConnectionPool, Redis

from ...models.limits import LIMITS
from ..errors import StartError

logger = logging.getLogger(__name__)

_PING_SECONDS = 1.0
# This message quotes nothing, since any part of a URL that does not parse may be the password.
_BAD_URL = (
    "--redis-url must look like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... for TLS, "
    "or unix:///PATH, with only options that redis-py knows. Percent-encode the password."
)


class RedisConnection:
    """A pool of connections to one Redis, which tracks whether that Redis answers."""

    def __init__(self, url: str) -> None:
        """Create the pool for `url`, without connecting yet. Raises StartError for a bad URL."""
        url = re.sub("^valkey", "redis", url)
        try:
            parts = urlsplit(url)
            if parts.scheme != "unix" and (parts.fragment or "@" in parts.path + parts.query):
                raise ValueError
            pool = BlockingConnectionPool.from_url(
                url,
                decode_responses=True,
                protocol=2,  # A server that lacks HELLO would echo the password in its error.
                socket_connect_timeout=LIMITS.storage.redis_call_seconds,
            )
            # `calling` sets the timeouts. Given a socket timeout, redis-py would send through
            # `asyncio.wait_for`, which can swallow a cancellation on Python 3.11.
            pool.connection_kwargs["socket_timeout"] = None
            pool.make_connection()  # This validates the options, and does not connect yet.
        except (ValueError, TypeError, redis.RedisError):
            raise StartError(_BAD_URL) from None
        self.client: Any = Redis.from_pool(pool)  # Any, since its type hints mix sync and async.
        self.down = False
        """Whether the last call failed to reach Redis."""
        self.silent = False
        """Whether the last call timed out, in which case the next would probably be slow too."""
        self.on_error: Callable[[], None] = lambda: None
        """A function that is told of each call that fails, so that metrics can count it."""
        self._opened = False

    async def reach(self) -> None:
        """Raise StartError unless Redis answers."""
        try:
            async with self.calling():
                await self.client.ping()
        except (redis.RedisError, OSError, ValueError) as cause:  # The last two are from `ssl`.
            why = str(cause).rstrip(".").replace(". ", "; ")
            raise StartError(f"Redis cannot be reached: {why}.") from None

    async def open(self) -> None:
        """Check that Redis answers, and from then on log each outage. Raises StartError."""
        await self.reach()
        self._opened = True

    @asynccontextmanager
    async def calling(self, seconds: float | None = None) -> AsyncIterator[None]:
        """Put a timeout on the block's calls to Redis, and track whether Redis answers.

        Every use of `client` belongs in such a block, which raises RedisError if the call fails.
        While Redis is down, a short ping comes first, so that callers fail quickly.
        """
        if seconds is None:
            seconds = LIMITS.storage.redis_call_seconds
        try:
            if self.down:
                async with asyncio.timeout(min(seconds, _PING_SECONDS)):
                    await self.client.ping()
                self._mark(None)
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            timeout = redis.TimeoutError("Redis does not answer.")
            self._mark(timeout)
            raise timeout from None
        except (redis.ConnectionError, redis.TimeoutError) as error:
            self._mark(error)
            raise
        except redis.RedisError as error:
            self.on_error()
            # After a failover, reconnect to find the new primary.
            if "read only replica" in str(error):
                await self.client.connection_pool.disconnect(inuse_connections=False)
            raise

    def _mark(self, error: Exception | None) -> None:
        """Note whether Redis answered, and log when that changes."""
        was_down, self.down = self.down, error is not None
        self.silent = isinstance(error, redis.TimeoutError)
        if self.down:
            self.on_error()
        if self._opened and self.down and not was_down:
            logger.warning("Redis is away. Known adapters serve; changes get a 503. %s", error)
        elif was_down and not self.down:
            logger.warning("Redis is back.")

    async def close(self) -> None:
        await self.client.aclose()
