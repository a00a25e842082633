"""Removes files that no version has and that no gateway uses.

Each gateway counts its own requests and registrations, so a request writes nothing to Redis. It
keeps a lease that says how far it has seen the garbage, and which of that it still uses.
Files go once every lease has given them up or has run out, and the store's journal agrees.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from redis import RedisError

from ..errors import Unavailable, reason
from ..registry.registry import Registry
from ..store.store import Store
from .name_cache import NameCache

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_ROUND_SECONDS = 1.0
_RETRY_SECONDS = 0.25  # It is also these rounds that notice when Redis is back.


class GarbageCollector:
    def __init__(
        self,
        registry: Registry,
        lookups: NameCache,
        store: Store,
        holder: str,
        forget: Callable[[Collection[str]], Awaitable[None]],
    ) -> None:
        """`forget` tells the replicas to drop those digests."""
        self._registry, self._lookups, self._store = registry, lookups, store
        self._holder, self._forget = holder, forget
        self._held = Counter[str]()
        self._used: set[str] = set()
        """The garbage that was held in the last round."""
        self._given_up: dict[str, int] = {}
        self._to_forget: set[str] = set()
        self._to_remove: list[str] = []
        self._renewed, self._unfinished = -math.inf, False
        self._round_due, self._sweep_due = asyncio.Event(), asyncio.Event()

    @contextmanager
    def holding(self, digest: str) -> Iterator[None]:
        """Enter it before reserving a digest, or straight after resolving one, with no `await`."""
        self._held[digest] += 1
        try:
            yield
        finally:
            self._held[digest] -= 1
            if not self._held[digest]:
                del self._held[digest]
                if digest in self._used:
                    self.wake()

    def wake(self) -> None:
        self._round_due.set()

    async def renew(self) -> None:
        garbage = await self._registry.garbage()
        if garbage:  # A name may have been resolved to it just before it became garbage.
            await self._lookups.settled()
        self._used = garbage.keys() & self._held.keys()
        given_up = {digest: stamp for digest, stamp in garbage.items() if digest not in self._used}
        self._to_forget |= {digest for digest, _ in given_up.items() - self._given_up.items()}
        self._given_up = given_up
        seen = max(garbage.values(), default=0)
        now = time.monotonic()
        if garbage or self._unfinished or now > self._renewed + LEASE_SECONDS / 3:
            # Only then, since Redis syncs each write to its disk, and lookups wait for that.
            self._to_remove = await self._registry.renew(
                self._holder, LEASE_SECONDS, seen, self._used
            )
            self._renewed, self._unfinished = now, bool(self._to_remove)
        if self._to_forget or self._to_remove:
            self._sweep_due.set()

    async def sweep(self) -> None:
        digests, self._to_forget = self._to_forget - self._held.keys(), set()
        await self._forget(digests)
        places, self._to_remove = self._to_remove, []
        if places:
            places = await self._registry.removable(places)
        removed, failure = [], None
        for place in places:
            try:
                await asyncio.to_thread(self._store.bounded, self._store.remove, place)
                removed.append(place)
            except OSError as error:
                failure = error
                if isinstance(error, ConnectionError):
                    break
        if removed:
            await self._registry.removed(*removed)
        if failure:
            raise failure

    @asynccontextmanager
    async def leased(self) -> AsyncIterator[asyncio.Task[None]]:
        """Hold the lease, collect and repair, in a task that ends early only with a fault."""
        self._renewed = -math.inf
        with suppress(RedisError):
            await self.renew()
        task = asyncio.create_task(self._run_forever())
        try:
            yield task
        finally:
            task.cancel()
            await asyncio.wait([task])
            with suppress(RedisError):  # Then the lease runs out by itself.
                await self._registry.leave(self._holder)
        if not task.cancelled():
            task.result()

    async def _run_forever(self) -> None:
        """In separate tasks, so that a slow store or replica never makes the lease run out."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._renew_forever())
            tasks.create_task(self._sweep_forever())
            tasks.create_task(self._registry.replay.maintain_forever())

    async def _renew_forever(self) -> None:
        while True:
            self._round_due.clear()
            try:
                await self.renew()
            except RedisError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_SECONDS):
                    await self._round_due.wait()

    async def _sweep_forever(self) -> None:
        while True:
            await self._sweep_due.wait()
            self._sweep_due.clear()
            try:
                await self.sweep()
            except RedisError:
                pass  # They are still doomed in the next round.
            except (OSError, Unavailable) as error:
                why = f"{reason(error)}." if isinstance(error, OSError) else error
                logger.warning("Unused files stay in the store for now: %s", why)
                await asyncio.sleep(10)
