"""A gateway judges room by its replicas' plan. Redis is real, and the replicas are stand-ins."""

import asyncio
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import httpx
import pytest

from benchmarks.simulation import engine_status
from lorafleet.cluster.api.middleware.keys import Keys
from lorafleet.cluster.api.server import create_api
from lorafleet.cluster.base_model import ServedModel
from lorafleet.cluster.registry.connection import RedisConnection
from lorafleet.cluster.replicas.messages import ReplicaStatus
from lorafleet.cluster.routing import client as fleet_module
from lorafleet.cluster.settings import Settings
from lorafleet.cluster.start.estimate import confirm_startup_adapters
from lorafleet.cluster.start.startup import open_gateway, open_storage
from lorafleet.models.errors import AdapterError
from lorafleet.worker.engine.memory_plan import MemoryPlan
from lorafleet.worker.scheduler.slots import Capacity

pytestmark = pytest.mark.slow

LARGE = MemoryPlan(512, 1, 1, 1, Capacity(4, 1, 2**28), 2**28, 512)
SMALL = replace(LARGE, max_model_len=64, capacity=Capacity(4, 1, 16))


@pytest.fixture
def opened(base, root, redis_url, tmp_path):
    @asynccontextmanager
    async def opened(**fields):
        places = {"data_dir": tmp_path, "adapter_root": [str(root)]}
        settings, link = Settings(model="base", **places, **fields), RedisConnection(redis_url)
        served = ServedModel.open(settings, base)
        with ExitStack() as stack:
            await link.open()
            try:
                parts = served, Keys(settings), open_storage(stack, served), link, LARGE
                yield await open_gateway(*parts, app="app", holder="gateway")
            finally:
                await link.close()

    return opened


def test_registration_and_the_model_list_follow_the_replica_with_the_least_room(
    opened, new_adapter, monkeypatch
):
    source, engine = {"source": str(new_adapter())}, engine_status(0, (), (), 0, 1, complete=True)

    async def with_replicas(gateway, *plans):
        fleet = gateway.fleet
        status = ReplicaStatus("", "", (), engine, False, (), {}, fleet=fleet.id)
        answers = [replace(status, id=str(n), memory=plan) for n, plan in enumerate(plans)]
        monkeypatch.setattr(fleet_module, "broadcast", AsyncMock(return_value=answers))
        fleet.attach(Mock())
        await fleet.statuses()
        transport = httpx.ASGITransport(create_api(gateway))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            reply = await http.put("/v1/adapters/a", json=source)
            return reply.status_code, (await http.get("/v1/models/base")).json()["max_model_len"]

    async def run():
        async with opened() as gateway:
            assert await with_replicas(gateway, LARGE, SMALL) == (413, 64)
            assert await with_replicas(gateway, LARGE) == (201, 512)

    asyncio.run(run())


def test_a_startup_adapter_that_fits_only_the_estimate_is_refused(opened, new_adapter):
    async def run():
        async with opened(adapter=[f"early={new_adapter()}"]) as gateway:
            parts = gateway.settings, gateway.catalog.registry
            await confirm_startup_adapters(*parts, LARGE.capacity)
            with pytest.raises(AdapterError, match=r'"early" is refused.*adapters have 16 bytes'):
                await confirm_startup_adapters(*parts, SMALL.capacity)

    asyncio.run(run())
