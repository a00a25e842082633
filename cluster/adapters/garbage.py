"""Garbage collection: removes stored files that no version refers to and no gateway uses.

An adapter's files are "garbage" once no version refers to their digest. They are "doomed", or
marked for removal, once no gateway uses them either, and are then removed. Garbage can be published
again, but a doomed folder is never used again.

- Each gateway counts its own requests and registrations, so a request writes nothing to Redis.
- Each gateway keeps a lease in Redis, which says how much of the list of garbage it has read, and
  which of those digests it still uses. Garbage is doomed only when every lease has released it or
  has expired.
- A lookup under way may return what has just become garbage, so a round waits for lookups first.
- Before files are removed, an empty change is written to the journal, so that no registration in
  progress can still publish them.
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
"""The length of a lease, and so how long a killed gateway can keep files from being removed."""
_ROUND_SECONDS = 1.0
_RETRY_SECONDS = 0.25  # The pause after a Redis error. These retries also detect Redis's return.


class GarbageCollector:
    """One gateway's garbage collector, which removes unused adapter files from the store.

    It also holds the gateway's lease, which keeps all gateways from removing the files that this
    one uses.
    """

    def __init__(
        self,
        registry: Registry,
        names: NameCache,
        store: Store,
        holder: str,
        forget: Callable[[Collection[str]], Awaitable[None]],
    ) -> None:
        """Create the collector of one gateway.

        `holder` is that gateway's id in leases, and `forget` tells the replicas to drop the
        adapters with the given digests.
        """
        self._registry = registry
        self._names = names
        self._store = store
        self._holder = holder
        self._forget = forget
        self._held = Counter[str]()
        """The number of this gateway's open requests and registrations that use each digest."""
        self._used: set[str] = set()
        """The garbage digests that this gateway was still using in the last round."""
        self._given_up: dict[str, int] = {}
        """The garbage digests that this gateway was not using in the last round.

        Each maps to its stamp, a sequence number that tells when the digest became garbage.
        """
        self._to_forget: set[str] = set()
        self._to_remove: list[str] = []
        self._renewed_at = -math.inf
        self._has_doomed = False
        self._round_due = asyncio.Event()
        self._sweep_due = asyncio.Event()

    @contextmanager
    def holding(self, digest: str) -> Iterator[None]:
        """Keep a digest's files in the store for as long as the block lasts.

        Enter the block before `Registry.reserve`, or straight after resolving a name to the digest,
        with no `await` between.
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
        """Make the next round of collection run now, without waiting for its timer."""
        self._round_due.set()

    async def renew(self) -> None:
        """Run one round of collection: read the list of garbage, and renew this gateway's lease.

        The lease tells other gateways which of the garbage this one still uses.
        """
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
        """Tell the replicas to drop unused garbage, and delete the doomed folders."""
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

        Yields the background task that does this work. The task ends early only if it fails.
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
        """Renew the lease, sweep and maintain the registry, until cancelled.

        Each runs in its own task, so that a slow store or replica cannot delay the lease.
        """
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
                pass  # The next round returns the same folders again.
            except (OSError, Unavailable) as error:
                why = f"{reason(error)}." if isinstance(error, OSError) else error
                logger.warning("Unused files stay in the store for now: %s", why)
                await asyncio.sleep(10)
