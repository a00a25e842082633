"""The transport over a Ray Serve handle. No other code calls replicas through a handle."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from contextvars import Context
from typing import Any, Self, TypeVar

from grpc import RpcError  # type: ignore[import-untyped]
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from ...models.limits import LIMITS
from .. import ray_compat
from .serve_status import start_fault
from .transport import ReplicaLost

T = TypeVar("T")


class ServeTransport:
    """A `Transport` to the replicas of a `ReplicaDeployment`."""

    def __init__(self, handle: Any) -> None:
        """Wrap a DeploymentHandle that is still unused. Call this on the gateway's event loop."""
        self._handle = ray_compat.grpc_handle(handle)
        self._call = self._handle.options(method_name="call")
        self._stream = self._handle.options(method_name="stream", stream=True)

    async def call(self, replica_id: str, method: str, *arguments: object) -> Any:
        return await _unless_lost(_remote(self._call, replica_id, method, *arguments))

    @asynccontextmanager
    async def stream(
        self, replica_id: str, method: str, *arguments: object
    ) -> AsyncIterator[AsyncIterator[Any]]:
        response = _remote(self._stream, replica_id, method, *arguments)
        replies = _Replies(response)
        try:
            await _unless_lost(ray_compat.acceptance(response))
            yield replies
        finally:
            if not replies.exhausted:
                ray_compat.cancel(response)

    async def broadcast(self, method: str, *arguments: object) -> list[object]:
        return await broadcast(self._handle, "call", method, *arguments)

    async def start_fault(self) -> str | None:
        return await start_fault(self._handle)


class _Replies:
    """The items of a streaming response, with Ray's errors turned into ReplicaLost."""

    def __init__(self, response: AsyncIterator[Any]) -> None:
        self._response = response
        self.exhausted = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await _unless_lost(anext(self._response))
        except StopAsyncIteration:
            self.exhausted = True
            raise


async def broadcast(handle: Any, method: str, *arguments: object) -> list[object]:
    """Call every replica of any deployment, and return each one's result or exception."""

    async def answer(call: Awaitable[Any]) -> object:
        async with asyncio.timeout(LIMITS.process.replica_poll_seconds):
            return await call

    try:
        async with asyncio.timeout(LIMITS.process.replica_poll_seconds):
            response = handle.broadcast(method, *arguments)
            calls = await _unless_lost(ray_compat.broadcast_calls(response))
    except (ReplicaLost, TimeoutError) as error:
        return [error]
    return list(await asyncio.gather(*map(answer, calls), return_exceptions=True))


def _remote(handle: Any, replica_id: str, *arguments: object) -> Any:
    """Send a call through a Serve handle, without the context variables of the HTTP request.

    Under `serve deploy`, all calls for one HTTP request would otherwise share its request id. With
    two such calls at once, Serve's router spins and freezes the event loop.
    """
    return Context().run(handle.remote, *arguments, replica_id=replica_id)


async def _unless_lost(work: Awaitable[T]) -> T:
    """Await one of Serve's calls. Errors that mean a lost replica become ReplicaLost."""
    try:
        return await work
    except Exception as error:
        from_ray = isinstance(error, RayError | RayServeException | RpcError)
        if from_ray or ray_compat.died_while_accepting(error):
            raise ReplicaLost(type(error).__name__) from error
        raise
