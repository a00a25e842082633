"""Removes from the store the files that no version has and that no gateway uses.

Content is first garbage, when no version has it; then doomed, when every gateway has given it up;
and then removed. Garbage can be published again, but a doomed folder is never used again.

- Each gateway counts its own requests and registrations, so a request writes nothing to Redis.
- It keeps a lease that says how far it has seen the garbage, and which of that it still uses.
  Garbage is doomed only when every lease has given it up or has run out.
- A lookup under way may return what has just become garbage, so a round waits for lookups first.
- Before files go, an empty change to the journal shuts out any earlier publication of them.
- Only folders that the registry has recorded are ever removed.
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

_LEASE_SECONDS = 30.0
"""How long a killed gateway's lease keeps files from being removed."""
_ROUND_SECONDS = 1.0
_RETRY_SECONDS = 0.25  # These retries are also what notices that Redis is back.


class GarbageCollector:
    """One gateway's lease on the files that it uses, and its part in removing the others."""

    def __init__(
        self,
        registry: Registry,
        names: NameCache,
        store: Store,
        holder: str,
        forget: Callable[[Collection[str]], Awaitable[None]],
    ) -> None:
        """`holder` names this gateway. `forget` tells the replicas to drop some digests."""
        self._registry = registry
        self._names = names
        self._store = store
        self._holder = holder
        self._forget = forget
        self._held = Counter[str]()
        """The number of this gateway's open requests and registrations that use each digest."""
        self._used: set[str] = set()
        """The garbage that was held in the last round."""
        self._given_up: dict[str, int] = {}
        """The rest of the last round's garbage, with its stamps."""
        self._to_forget: set[str] = set()
        self._to_remove: list[str] = []
        self._renewed_at = -math.inf
        self._has_doomed = False
        self._round_due = asyncio.Event()
        self._sweep_due = asyncio.Event()

    @contextmanager
    def holding(self, digest: str) -> Iterator[None]:
        """Keep a digest's files for as long as the block lasts.

        Enter it before reserving the digest, or straight after resolving it, with no `await`
        between.
        """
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
        """Run the next round now."""
        self._round_due.set()

    async def renew(self) -> None:
        """Run one round: read the garbage, and give up what this gateway does not use of it."""
        garbage = await self._registry.garbage()
        if garbage:  # A name may have been resolved to it just before it became garbage.
            await self._names.settled()
        self._used = garbage.keys() & self._held.keys()
        given_up = {digest: stamp for digest, stamp in garbage.items() if digest not in self._used}
        self._to_forget |= {digest for digest, _ in given_up.items() - self._given_up.items()}
        self._given_up = given_up
        seen = max(garbage.values(), default=0)
        now = time.monotonic()
        # Renew only when needed, because each write is an fsync that lookups wait for.
        if garbage or self._has_doomed or now > self._renewed_at + _LEASE_SECONDS / 3:
            self._to_remove = await self._registry.renew(
                self._holder, _LEASE_SECONDS, seen, self._used
            )
            self._renewed_at = now
            self._has_doomed = bool(self._to_remove)
        if self._to_forget or self._to_remove:
            self._sweep_due.set()

    async def sweep(self) -> None:
        """Have the replicas forget what was given up, and remove the doomed folders."""
        digests = self._to_forget - self._held.keys()
        self._to_forget = set()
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
        """Hold the lease, collect garbage and repair Redis, for as long as the block lasts.

        Yields the task that does so, which ends early only with a fault.
        """
        self._renewed_at = -math.inf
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
        """Run each chore in its own task, so that no slow store or replica delays the lease."""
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
