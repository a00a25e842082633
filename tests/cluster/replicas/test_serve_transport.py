"""Calls through a Serve handle, with a stand-in for the handle."""

import asyncio
from concurrent.futures import Future
from contextvars import copy_context
from unittest.mock import Mock

import pytest
from ray.exceptions import RayError
from ray.serve._private.default_impl import get_request_metadata
from ray.serve.context import _set_request_context

from lorafleet.cluster import ray_compat
from lorafleet.cluster.replicas.serve_transport import ServeTransport
from lorafleet.cluster.replicas.transport import ReplicaLost


@pytest.fixture
def transport(monkeypatch):
    """Makes a transport whose every call runs `remote`."""
    monkeypatch.setattr(ray_compat, "grpc_handle", lambda handle: handle)
    return lambda remote: ServeTransport(Mock(options=lambda **_: Mock(remote=remote)))


class Response:
    """A streaming response that is accepted at once, and yields or raises each of `items`."""

    def __init__(self, *items):
        self._items, self.cancel, self.on_replica = list(items), Mock(), Mock()
        self._replica_result_future = Future()
        self._replica_result_future.set_result(self.on_replica)

    async def __anext__(self):
        if not self._items:
            raise StopAsyncIteration
        if isinstance(item := self._items.pop(0), Exception):
            raise item
        return item


def test_calls_made_for_one_http_request_have_ids_of_their_own(transport):
    def remote(*_, replica_id):
        metadata = get_request_metadata(Mock(), Mock())
        return asyncio.sleep(0, metadata.internal_request_id)

    async def call_twice():
        _set_request_context(_internal_request_id="outer")
        return {await transport(remote).call(name, "status") for name in "ab"}

    assert len(copy_context().run(asyncio.run, call_twice())) == 2


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (RayError(), ReplicaLost),
        (RuntimeError("Unexpected error (StatusCode.UNAVAILABLE): Socket closed."), ReplicaLost),
        (RuntimeError("dictionary changed size during iteration"), RuntimeError),
        (TimeoutError(), TimeoutError),
    ],
)
def test_only_rays_own_errors_mean_a_lost_replica(transport, error, raised):
    async def read():
        async with transport(lambda *_, **__: Response(error)).stream("a", "generate") as replies:
            await anext(replies)

    with pytest.raises(raised):
        asyncio.run(read())


@pytest.mark.parametrize("to_the_end", [False, True])
def test_leaving_a_stream_early_cancels_the_call_on_its_replica(transport, to_the_end):
    response = Response(1, 2)

    async def read():
        async with transport(lambda *_, **__: response).stream("a", "generate") as replies:
            async for _ in replies:
                if not to_the_end:
                    break

    asyncio.run(read())
    assert response.on_replica.cancel.called == (not to_the_end)
