"""The gateway's side of the replicas, with stand-ins for them."""

import asyncio
from concurrent.futures import Future
from unittest.mock import AsyncMock, Mock

from benchmarks.simulation import engine_status
from lorafleet.cluster.replicas.messages import ReplicaStatus, Reply
from lorafleet.cluster.routing import client as fleet_module
from lorafleet.cluster.routing.client import ReplicaClient
from lorafleet.cluster.routing.failover import Transcript
from lorafleet.models.errors import RequestError
from lorafleet.worker.engine.request import Overloaded
from lorafleet.worker.frontend.job import Job


def test_a_replica_of_another_fleet_gets_no_requests_and_one_warning(monkeypatch):
    engine = engine_status(0, (), (), 0, 1, complete=True)
    answers = [ReplicaStatus(n, "", (), engine, False, (), {}, fleet=n) for n in ("old", "new")]
    monkeypatch.setattr(fleet_module, "broadcast", AsyncMock(return_value=answers))
    monkeypatch.setattr(fleet_module, "logger", logger := Mock())
    fleet = ReplicaClient("new", lambda events: None)
    fleet.attach(Mock())
    for _ in range(2):
        assert [status.id for status in asyncio.run(fleet.statuses())] == ["new"]
    assert list(fleet.view.replicas) == ["new"] and logger.warning.call_count == 1


def test_silence_ends_readiness_at_once_and_routing_only_when_it_lasts(monkeypatch):
    engine = engine_status(0, (), (), 0, 1, complete=True)
    status = ReplicaStatus("one", "", (), engine, False, (), {}, fleet="one")
    fleet = ReplicaClient("one", lambda events: None)
    fleet.attach(Mock())

    async def after_polls(answer, together):
        async def broadcast(*_):
            await asyncio.sleep(0.001)
            return [answer]

        monkeypatch.setattr(fleet_module, "broadcast", broadcast)
        await asyncio.gather(*(fleet.statuses() for _ in range(together)))
        return fleet.ready, list(fleet.view.replicas)

    for _ in range(2):
        assert asyncio.run(after_polls(status, 1)) == (True, ["one"])
        assert asyncio.run(after_polls(TimeoutError(), 3)) == (False, ["one"])  # One stall.
        assert asyncio.run(after_polls(TimeoutError(), 1)) == (False, [])


def test_a_burst_waits_for_its_turns_or_is_overloaded_and_keeps_no_other_tenant_out(monkeypatch):
    unaccepted, sent = [], []

    class Stream:
        def __init__(self, job, *_, replica):
            sent.append(job.tenant)
            self._replica_result_future = Future()
            unaccepted.append(self._replica_result_future)

        async def __anext__(self):
            return Reply("one", [], RequestError("It arrived."))

        cancel = Mock()

    async def ask(fleet, tenant):
        job = Job(("a",), tenant=tenant)
        return [str(r.error) async for r in fleet.generate(job, Mock())]

    async def burst():
        fleet = ReplicaClient("one", lambda events: None)
        fleet.attach(Mock(options=lambda **_: Mock(remote=Stream)))
        await fleet.statuses()
        asking = (ask(fleet, tenant) for tenant in ["busy"] * 12 + ["quiet"])
        answers = asyncio.gather(*asking, return_exceptions=True)
        while not answers.done():
            await asyncio.sleep(0.001)
            assert len(unaccepted) <= 3 + ("quiet" in sent)
            if unaccepted:
                unaccepted.pop().set_result(Mock())
        return answers.result()

    engine = engine_status(0, (), (), 0, 1, complete=True)
    status = ReplicaStatus("one", "", (), engine, False, (), {}, fleet="one")
    monkeypatch.setattr(fleet_module, "broadcast", AsyncMock(return_value=[status]))
    monkeypatch.setattr(fleet_module, "MAX_UNACCEPTED", 3)
    monkeypatch.setattr(fleet_module, "MAX_OPEN_CHOICES", 10)
    answers = asyncio.run(burst())
    assert answers[:10] == [["It arrived."]] * 10
    assert list(map(type, answers[10:12])) == [Overloaded] * 2
    assert answers[12] == ["It arrived."] and sent.index("quiet") == 3


def test_a_job_that_moves_keeps_its_tenant():
    assert Transcript(Job(("a",), tenant="acme")).rest().tenant == "acme"
