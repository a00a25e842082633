"""While `serve deploy` replaces replicas, some may have another base than the gateway."""

import asyncio
from unittest.mock import AsyncMock, Mock

from benchmarks.simulation import engine_status
from lorafleet.cluster import fleet as fleet_module
from lorafleet.cluster.fleet import Fleet
from lorafleet.cluster.messages import ReplicaStatus


def test_a_replica_of_another_fleet_gets_no_requests_and_one_warning(monkeypatch):
    engine = engine_status(0, (), (), 0, 1, complete=True)
    answers = [ReplicaStatus(n, "", (), engine, False, (), {}, fleet=n) for n in ("old", "new")]
    monkeypatch.setattr(fleet_module, "broadcast", AsyncMock(return_value=answers))
    monkeypatch.setattr(fleet_module, "logger", logger := Mock())
    fleet = Fleet("new", lambda events: None)
    fleet.attach(Mock())
    for _ in range(2):
        assert [status.id for status in asyncio.run(fleet.statuses())] == ["new"]
    assert list(fleet.view.replicas) == ["new"] and logger.warning.call_count == 1
