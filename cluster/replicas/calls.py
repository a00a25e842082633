"""Calls to replicas through a Serve handle, with the private names of Serve's that they need."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextvars import Context
from typing import Any

import ray
from grpc import RpcError  # type: ignore[import-untyped]
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from ...worker.shares import Turns

CALL_SECONDS = 5.0
_ACCEPT_SECONDS = 30.0  # When the last replica has just died, Serve would wait without end.
MAX_UNACCEPTED = 128
"""Serve hands calls over one by one. A burst would outlast that time, and pass for a loss."""


def is_loss(error: Exception) -> bool:
    """Whether a call failed for want of its replica. One that dies as it accepts gives the last."""
    kinds = RayError, RayServeException, RpcError, TimeoutError
    return isinstance(error, kinds) or type(error) is RuntimeError


def lift_message_limit() -> None:
    """Serve's is 4 MiB, and a larger job or reply would look like a lost replica.

    Its own setting is a variable, which a cluster that somebody else started would lack.
    """
    from ray.serve._private import replica
    from ray.serve._private.request_router import replica_wrapper

    for module in (replica, replica_wrapper):
        vars(module)["RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH"] = 2**30


def direct(handle: Any) -> Any:
    """The handle as Serve's tuning makes it, on any cluster: gRPC, routed on this event loop."""
    from ray.serve._private.utils import asyncio_grpc_exception_handler

    lift_message_limit()
    asyncio.get_running_loop().set_exception_handler(asyncio_grpc_exception_handler)
    handle._init(_run_router_in_separate_loop=False)
    return handle.options(_by_reference=False)


def remote(method: Any, *arguments: object, replica: str) -> Any:
    """A call to one replica, apart from the HTTP request that it is made for.

    Under `serve deploy` all calls of one request would share its id, and with two of them at once
    Serve's router spins and freezes the event loop.
    """
    return Context().run(method.remote, *arguments, replica=replica)


async def broadcast(handle: Any, method: str, *arguments: object) -> list[object]:
    """Each replica's answer or error. Serve's own timeout would lose all for one's delay."""

    async def answer(call: Any) -> object:
        async with asyncio.timeout(CALL_SECONDS):
            return await call.get_async()

    try:
        async with asyncio.timeout(CALL_SECONDS):
            calls = await handle.broadcast(method, *arguments)._fetch_replica_results_async()
    except Exception as error:
        if not is_loss(error):
            raise
        return [error]
    return list(await asyncio.gather(*map(answer, calls), return_exceptions=True))


class Call:
    """A streaming call, which can be given up from outside while its reader waits."""

    def __init__(self, send: Callable[[], Any], turns: Turns, tenant: str) -> None:
        """It holds one of the `turns` from when it is sent until it is accepted."""
        self._send, self._turns, self._tenant = send, turns, tenant
        self._stream: Any = None
        self._waiting: asyncio.Timeout | None = None
        self._abandoned = False
        self.begun = False
        """Whether a replica has accepted it."""

    async def replies(self) -> AsyncGenerator[Any, None]:
        """Closing this cancels the call on its replica."""
        await self._wait(self._turns.acquire(self._tenant), None)
        try:
            try:
                self._stream = self._send()
                await self._wait(self._accepted(), _ACCEPT_SECONDS)
            finally:
                self._turns.release(self._tenant)
            self.begun = True
            while True:
                yield await self._wait(anext(self._stream), None)
        except StopAsyncIteration:
            return
        except BaseException:
            if self._stream is not None:
                self._cancel()
            raise

    async def _wait(self, work: Any, seconds: float | None) -> Any:
        try:
            async with asyncio.timeout(0 if self._abandoned else seconds) as self._waiting:
                return await work
        finally:
            self._waiting = None

    def abandon(self) -> None:
        """Its reader gets a TimeoutError, in place of waiting any longer."""
        self._abandoned = True
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    def _accepted(self) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._stream._replica_result_future)

    def _cancel(self) -> None:
        """Serve's own `cancel` misses a call that a replica has just accepted, which runs on."""
        self._stream.cancel()
        sent = self._accepted()
        if sent.done() and not sent.cancelled() and not sent.exception():
            sent.result().cancel()


def bind_grpc_to_node_address() -> None:
    """Serve binds each replica's port, which unpickles requests, to every interface.

    It has no setting for that. Gateways call the node's address, which is loopback on our own Ray.
    """
    from ray.serve._private import replica

    host = ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    bind = vars(replica)["add_port_to_grpc_server"]
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: bind(server, address)
