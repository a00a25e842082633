"""A gateway judges room by its replicas' plan. Redis is real, and the replicas are stand-ins."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

import httpx
import pytest

from benchmarks.simulation import engine_status
from lorafleet.cluster.base_model import ServedModel
from lorafleet.cluster.replicas.messages import ReplicaProfile, ReplicaStatus
from lorafleet.cluster.settings import Settings
from lorafleet.cluster.start.gateway import open_store, running_gateway
from lorafleet.models.errors import AdapterError
from lorafleet.worker.engine.memory_plan import MemoryPlan
from lorafleet.worker.scheduler.slots import Capacity

pytestmark = pytest.mark.slow

LARGE = MemoryPlan(512, 1, 1, 1, Capacity(4, 1, 2**28), 2**28, 512)
SMALL = replace(LARGE, max_model_len=64, capacity=Capacity(4, 1, 16))


class Replicas:
    """A transport to idle replicas, one for each of `plans`."""

    def __init__(self, running, *plans):
        self.plans = plans
        self._settings = running.gateway.settings
        self._fleet_id = running.gateway.catalog.registry.fleet

    async def broadcast(self, method, *_):
        if method == "profile":
            return [ReplicaProfile(self._settings, self._fleet_id, "cpu", self.plans[0])]
        engine = engine_status(0, (), (), 0, 1, complete=True)
        status = ReplicaStatus("", "", (), engine, False, (), {}, fleet_id=self._fleet_id)
        return [replace(status, id=str(n), memory=plan) for n, plan in enumerate(self.plans)]

    async def call(self, *_):
        pass

    async def start_fault(self):
        return None


@pytest.fixture
def opened(base, root, redis_url, tmp_path):
    """Runs a gateway whose estimate is LARGE, and gives it with an HTTP client."""

    @asynccontextmanager
    async def opened(**fields):
        places = {"data_dir": tmp_path, "adapter_root": [str(root)], "redis_url": redis_url}
        served = ServedModel.open(Settings(model="base", **places, **fields), base)
        store, address = open_store(served.settings, served.base)
        async with running_gateway(served, store, address, LARGE) as running:
            transport = httpx.ASGITransport(running.app)
            async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
                yield running, http

    return opened


def test_registration_and_the_model_list_follow_the_replica_with_the_least_room(
    opened, new_adapter
):
    source = {"source": str(new_adapter())}

    async def status_and_context(http):
        reply = await http.put("/v1/adapters/a", json=source)
        return reply.status_code, (await http.get("/v1/models/base")).json()["max_model_len"]

    async def run():
        async with opened() as (running, http):
            replicas = Replicas(running, LARGE, SMALL)
            await running.connect(replicas)
            assert await status_and_context(http) == (413, 64)
            replicas.plans = [LARGE]
            await http.get("/v1/cluster")
            assert await status_and_context(http) == (201, 512)

    asyncio.run(run())


def test_no_caller_registers_or_pins_against_the_estimate(opened, new_adapter):
    async def run():
        async with opened(adapter=[f"early={new_adapter()}"]) as (_, http):
            registered = await http.put("/v1/adapters/a", json={"source": str(new_adapter())})
            pinned = await http.patch("/v1/adapters/early", json={"pinned": True})
            for reply in (registered, pinned):
                assert reply.status_code == 503 and "once /ready answers" in reply.text
            assert (await http.get("/v1/adapters/a")).status_code == 404

    asyncio.run(run())


def test_a_startup_adapter_that_fits_only_the_estimate_is_refused(opened, new_adapter):
    async def run():
        async with opened(adapter=[f"early={new_adapter()}"]) as (running, http):
            with pytest.raises(AdapterError, match=r'"early" is refused.*adapters have 16 bytes'):
                await running.connect(Replicas(running, SMALL))
            assert (await http.get("/ready")).status_code == 503
            await running.connect(Replicas(running, LARGE))
            assert (await http.get("/ready")).status_code == 200

    asyncio.run(run())


def test_a_refused_startup_adapter_is_withdrawn_and_registers_once_there_is_room(
    opened, new_adapter
):
    first, second = (f"early={new_adapter()}" for _ in range(2))

    async def versions_after_start(flag, plan):
        async with opened(adapter=[flag]) as (running, http):
            with pytest.raises(AdapterError) if plan is SMALL else nullcontext():
                await running.connect(Replicas(running, plan))
            shown = (await http.get("/v1/adapters/early")).json()
            return shown.get("version"), [kept["version"] for kept in shown.get("versions", ())]

    async def run():
        assert await versions_after_start(first, SMALL) == (None, [])
        assert await versions_after_start(first, LARGE) == (2, [2])
        assert await versions_after_start(second, SMALL) == (2, [2])
        assert await versions_after_start(second, LARGE) == (4, [2, 4])

    asyncio.run(run())


def test_a_restart_with_less_room_is_not_ended_by_an_adapter_of_an_earlier_start(
    opened, new_adapter
):
    flag = f"early={new_adapter()}"

    async def run():
        for plan in (LARGE, SMALL):
            async with opened(adapter=[flag]) as (running, http):
                await running.connect(Replicas(running, plan))
                assert (await http.get("/ready")).status_code == 200
                assert (await http.get("/v1/adapters/early")).json()["version"] == 1

    asyncio.run(run())
