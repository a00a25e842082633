"""One streaming call to a replica, which the gateway can abandon while a reader waits on it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, TypeVar

from ...models.limits import LIMITS
from ...worker.shares import Turns
from ..replicas.transport import ReplicaLost

T = TypeVar("T")
Send = Callable[[], AbstractAsyncContextManager[AsyncIterator[Any]]]
"""A function that sends the call, and returns what `Transport.stream` returns."""


class Call:
    """One streaming call to a replica.

    The call first waits for its turn to be sent, is then sent, and is finally accepted by a
    replica.
    """

    def __init__(self, replica: str, send: Send, turns: Turns, tenant: str) -> None:
        """Prepare a call, which `replies` will send.

        The call holds one of the tenant's `turns` from when it is sent until it is accepted.
        """
        self.replica = replica
        """The replica that was chosen or, from the first reply on, the one that answers."""
        self.accepted = False
        self._send, self._turns, self._tenant = send, turns, tenant
        self._waiting: asyncio.Timeout | None = None
        self._abandoned = False

    async def replies(self) -> AsyncGenerator[Any, None]:
        """Send the call and yield its replies. Closing this cancels the call on its replica."""
        async with AsyncExitStack() as stack:
            await self._wait(self._turns.acquire(self._tenant))
            try:
                stream = await self._wait(
                    stack.enter_async_context(self._send()), LIMITS.process.replica_accept_seconds
                )
            finally:
                self._turns.release(self._tenant)
            self.accepted = True
            while True:
                try:
                    reply = await self._wait(anext(stream))
                except StopAsyncIteration:
                    return
                self.replica = reply.replica
                yield reply

    def abandon(self) -> None:
        """Make the reader of `replies` get ReplicaLost, in place of waiting any longer."""
        self._abandoned = True
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    async def _wait(self, work: Awaitable[T], seconds: float | None = None) -> T:
        """Await `work` under a timeout that `abandon` can bring forward."""
        timeout = self._waiting = asyncio.timeout(0 if self._abandoned else seconds)
        try:
            async with timeout:
                return await work
        except TimeoutError as error:
            if timeout.expired():
                raise ReplicaLost("TimeoutError") from error
            raise
        finally:
            self._waiting = None
