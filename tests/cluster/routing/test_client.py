"""The gateway's client for its replicas, on a transport whose replicas are stand-ins."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from benchmarks.simulation import engine_status
from lorafleet.cluster.errors import Unavailable
from lorafleet.cluster.replicas.messages import ReplicaStatus, Reply, TokenizerReply
from lorafleet.cluster.replicas.transport import ReplicaLost
from lorafleet.cluster.routing import client as client_module
from lorafleet.cluster.routing.client import ReplicaClient
from lorafleet.cluster.routing.failover import Transcript
from lorafleet.models.errors import RequestError
from lorafleet.models.limits import LIMITS
from lorafleet.worker.engine.request import Overloaded
from lorafleet.worker.frontend.job import Job

QUESTION = SimpleNamespace(adapter=None, tenant="")


def job(tenant=""):
    return Job(("a",), tenant=tenant)


def status(name, fleet_id="ours"):
    engine = engine_status(0, (), (), 0, 1, complete=True)
    return ReplicaStatus(name, "", (), engine, False, (), {}, fleet_id=fleet_id)


class StandIns:
    """A transport whose polls give `answers`, and whose calls yield `replies(name, request)`."""

    def __init__(self, answers, replies=None):
        self.answers, self._replies = answers, replies

    async def broadcast(self, *_):
        await asyncio.sleep(0.001)
        return self.answers

    @asynccontextmanager
    async def stream(self, name, method, request, fleet_id):
        yield self._replies(name, request)

    async def start_fault(self):
        return None


async def polled(transport):
    client = ReplicaClient("ours", lambda events: None)
    client.attach(transport)
    await client.statuses()
    return client


def test_a_replica_of_another_fleet_gets_no_requests_and_one_warning(monkeypatch):
    monkeypatch.setattr(client_module, "logger", logger := Mock())
    client = asyncio.run(polled(StandIns([status("old", "theirs"), status("new")])))
    assert [found.id for found in asyncio.run(client.statuses())] == ["new"]
    assert list(client.view.replicas) == ["new"] and logger.warning.call_count == 1


def test_silence_ends_readiness_at_once_and_routing_only_when_it_lasts():
    transport = StandIns([])
    client = asyncio.run(polled(transport))

    async def after_polls(answer, together):
        transport.answers = [answer]
        await asyncio.gather(*(client.statuses() for _ in range(together)))
        return client.ready, list(client.view.replicas)

    for _ in range(2):
        assert asyncio.run(after_polls(status("one"), 1)) == (True, ["one"])
        assert asyncio.run(after_polls(TimeoutError(), 3)) == (False, ["one"])  # One stall.
        assert asyncio.run(after_polls(TimeoutError(), 1)) == (False, [])


def test_a_burst_waits_for_its_turns_or_is_overloaded_and_keeps_no_other_tenant_out(monkeypatch):
    unaccepted, sent = [], []

    class SlowToAccept(StandIns):
        @asynccontextmanager
        async def stream(self, name, method, request, fleet_id):
            sent.append(request.tenant)
            unaccepted.append(accepted := asyncio.Event())
            await accepted.wait()
            yield arrival()

    async def arrival():
        yield Reply("one", [], RequestError("It arrived."))

    async def ask(client, tenant):
        return [str(reply.error) async for reply in client.generate(job(tenant), Mock())]

    async def burst():
        client = await polled(SlowToAccept([status("one")]))
        asking = (ask(client, tenant) for tenant in ["busy"] * 12 + ["quiet"])
        answers = asyncio.gather(*asking, return_exceptions=True)
        while not answers.done():
            await asyncio.sleep(0.001)
            assert len(unaccepted) <= 3 + ("quiet" in sent)
            if unaccepted:
                unaccepted.pop().set()
        return answers.result()

    monkeypatch.setattr(client_module, "MAX_UNACCEPTED", 3)
    monkeypatch.setattr(LIMITS.queue, "choices", 10)
    answers = asyncio.run(burst())
    assert answers[:10] == [["It arrived."]] * 10
    assert list(map(type, answers[10:12])) == [Overloaded] * 2
    assert answers[12] == ["It arrived."] and sent.index("quiet") == 3


@pytest.mark.parametrize("fault", [RuntimeError, TimeoutError])
def test_a_fault_in_the_gateways_own_code_costs_no_replica(fault):
    async def replies(name, request):
        raise fault("A bug.")
        yield

    async def run():
        client = await polled(StandIns([status("one"), status("two")], replies))
        with pytest.raises(fault, match="A bug"):
            await anext(client.generate(job(), Mock()))
        with pytest.raises(fault, match="A bug"):
            await client.ask(QUESTION)
        return list(client.view.replicas)

    assert asyncio.run(run()) == ["one", "two"]


@pytest.mark.parametrize("loss", ["raises", "says so", "ends early"])
def test_a_tokenizer_call_moves_off_a_lost_replica(loss):
    async def replies(name, request):
        if name == "two":
            yield TokenizerReply(name, {"count": 1})
        elif loss == "raises":
            raise ReplicaLost("It died.")
        elif loss == "says so":
            yield TokenizerReply(name, {}, Unavailable("Its engine stopped."))

    async def run():
        client = await polled(StandIns([status("one"), status("two")], replies))
        return await client.ask(QUESTION), list(client.view.replicas)

    assert asyncio.run(run()) == (("two", {"count": 1}), ["two"])


def test_a_call_to_a_replica_that_falls_silent_is_given_up_and_moves(monkeypatch):
    async def replies(name, request):
        if name == "one":
            transport.answers = [TimeoutError(), status("two")]
            await asyncio.Event().wait()
        yield TokenizerReply(name, {})

    async def run():
        client = await polled(transport)
        watching = asyncio.create_task(client.watch_forever())
        try:
            return await asyncio.wait_for(client.ask(QUESTION), 60)
        finally:
            watching.cancel()

    monkeypatch.setattr(client_module, "POLL_SECONDS", 0.001)
    transport = StandIns([status("one"), status("two")], replies)
    assert asyncio.run(run()) == ("two", {})


def test_a_job_that_moves_keeps_its_tenant():
    assert Transcript(job("acme")).rest().tenant == "acme"
