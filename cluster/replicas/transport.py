"""The interface through which a gateway reaches its replicas, and which hides Ray Serve from it."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

ANY_REPLICA = ""
"""The replica id for a call that any replica may take."""


class ReplicaLost(Exception):
    """A call failed because its replica died or could not be reached. Another may take it."""


class Transport(Protocol):
    """Carries calls to replicas. `method` is the name of a public method of `Replica`.

    A call goes to the replica with `replica_id` or, if that one is gone, to any other.
    """

    async def call(self, replica_id: str, method: str, *arguments: object) -> Any:
        """Call a coroutine on one replica, and return its result. Raises ReplicaLost."""

    def stream(
        self, replica_id: str, method: str, *arguments: object
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Call a generator on one replica.

        Entering the context waits until a replica has accepted the call, and leaving it cancels
        what is left of the call. Entering and iterating raise ReplicaLost.
        """

    async def broadcast(self, method: str, *arguments: object) -> list[object]:
        """Call a coroutine on every replica, and return each one's result or exception.

        A replica that stays silent for too long is listed as a TimeoutError.
        """

    async def start_fault(self) -> str | None:
        """A sentence that says why a replica that should run does not, if that is known."""
