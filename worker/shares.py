"""How tenants divide a limited resource: places in a queue, bytes, threads or processes.

Below its limit, a resource goes to whoever asks, so a tenant that is alone can use all of it. What
a tenant holds cannot be taken back, so a reserve as large as the limit lies past the limit. A
tenant may draw on the reserve only while it holds little: at most one part in `tenants + 1` of what
the other tenants leave of limit and reserve together. Therefore:

- the total never passes twice the limit;
- every new tenant leaves most of the reserve to the next;
- tenants that all keep asking end up with equal parts of the limit.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Shares:
    """Counts how much of one limited resource each tenant holds, and decides who may take more."""

    def __init__(self) -> None:
        self._held: dict[str, int] = {}
        self.total = 0

    def __getitem__(self, tenant: str) -> int:
        return self._held.get(tenant, 0)

    def admits(self, tenant: str, more: int, limit: int) -> bool:
        """Whether the tenant may take `more`, from below the limit or from the reserve."""
        if self.total + more <= limit:
            return True
        held = self[tenant]
        tenants = len(self._held) if held else len(self._held) + 1
        left_by_others = 2 * limit - (self.total - held)
        return (held + more) * (tenants + 1) <= left_by_others

    def add(self, tenant: str, amount: int) -> None:
        """Count an amount that the tenant takes or, if it is negative, gives back."""
        self.total += amount
        held = self._held.pop(tenant, 0) + amount
        if held:
            self._held[tenant] = held


class Turns:
    """A semaphore that is fair among tenants, for one event loop. A *turn* is one of its permits.

    A free turn goes to the waiting tenant that holds the fewest. Past the limit, a tenant that
    holds few may still get one from the reserve that `Shares` allows.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, Shares()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        """Each tenant's queue of waiters. The tenant whose last turn is longest ago comes first."""

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        await self.acquire(tenant)
        try:
            yield
        finally:
            self.release(tenant)

    async def in_thread(
        self, tenant: str, work: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """Wait for the tenant's turn, and then run `work` in the event loop's thread pool.

        A thread cannot be cancelled, so the turn lasts until `work` ends, even if its caller has
        left. Callers that hang up therefore cannot pile up work.
        """
        await self.acquire(tenant)
        running = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
        running.add_done_callback(lambda _: self.release(tenant))
        return await asyncio.shield(running)

    async def acquire(self, tenant: str) -> None:
        """Wait for a turn, which the caller must `release`."""
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(granted)
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():  # Its turn came together with the cancellation.
                self.release(tenant)
            raise

    def release(self, tenant: str) -> None:
        self._held.add(tenant, -1)
        self._grant()

    def _grant(self) -> None:
        """Hand out turns while there is room, and drop the waiters that were cancelled."""
        while self._waiting:
            tenant = min(self._waiting, key=self._held.__getitem__)
            line = self._waiting[tenant]
            if not line[0].cancelled():
                if not self._held.admits(tenant, 1, self._limit):
                    return
                self._held.add(tenant, 1)
                line[0].set_result(None)
                self._waiting[tenant] = self._waiting.pop(tenant)
            line.popleft()
            if not line:
                del self._waiting[tenant]
