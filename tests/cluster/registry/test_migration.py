"""A registry of format 1, as a release wrote it, beside gateways of that release."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import redis
from registries import connected

from lorafleet.cluster.errors import StartError
from lorafleet.cluster.registry import format_1
from lorafleet.cluster.registry.journal import Journal
from lorafleet.cluster.start.local_redis import local_redis
from lorafleet.cluster.start.programs import installed

pytestmark = pytest.mark.slow

RELEASE = Path(__file__).parents[2] / "stored/format-1"


class Old:
    def __init__(self, url, store):
        self.url, self.store, self.client = url, store, redis.Redis.from_url(url)
        self.marker = json.loads((store / "fleet.json").read_text())
        self.prefix = f"lorafleet:{{{self.marker['fleet']}}}:"
        self.rounded = self.client.hget(f"{self.prefix}about", "rounded").decode().split()

    def keys(self):
        return {key.decode().removeprefix(self.prefix) for key in self.client.keys("*:{*}:[^2]*")}

    def start(self, rounded=None):
        """Start today's gateway, and return each name's record."""
        with connected(self.url, self.store, base=self.marker["base"], opened=False) as registry:
            registry.open(rounded or self.rounded)
            return {name: registry.record(name) for name in ("support", "team/head", "deleted")}


@pytest.fixture
def old(tmp_path, monkeypatch):
    """Redis's files may be too new for a server that is on the PATH."""
    monkeypatch.setenv("PATH", f"{installed('redis-server', 'redis-server').parent}", os.pathsep)
    data = shutil.copytree(RELEASE / "data", tmp_path / "data")
    with local_redis(data / "redis") as url, (old := Old(url, data / "store")).client:
        yield old


def test_after_the_migration_the_store_alone_has_every_record(old, caplog):
    records = old.start()
    assert "Redis was in format 1" in caplog.text and "damaged" not in caplog.text
    support = records["support"]
    assert (list(support.versions), support.activations, support.staged) == ([2, 3, 4], (2,), (4,))
    assert len(support.dropped) == 1 and records["deleted"].last == 1
    assert (records["team/head"].pinned, records["team/head"].min_replicas) == (True, 1)
    assert old.keys() == set()
    old.client.flushall()
    assert old.start() == records


def test_a_running_old_cluster_keeps_what_it_reads_and_loses_what_lets_it_write(old, monkeypatch):
    monkeypatch.setattr(format_1, "_OLD_CALL_SECONDS", 0.01)
    old.client.hset(f"{old.prefix}leases", "old", json.dumps({"ends": time.time() + 600}))
    before, records = old.keys(), old.start()
    assert old.keys() == before - {"about"} | {"frozen"}
    old.client.hdel(f"{old.prefix}leases", "old")
    assert old.start() == records and old.keys() == set()


def test_an_upgrade_that_was_undone_is_migrated_anew(old, monkeypatch):
    monkeypatch.setattr(format_1, "_OLD_CALL_SECONDS", 0.01)
    old.client.hset(f"{old.prefix}leases", "old", json.dumps({"ends": time.time() + 600}))
    old.start()
    (old.store / "fleet.json").write_text(json.dumps(old.marker))
    old.client.rename(f"{old.prefix}frozen", f"{old.prefix}about")
    old.client.hset(f"{old.prefix}adapter:support", "active", 3)
    assert old.start()["support"].active.number == 3


def test_a_flush_before_the_first_change_spares_files_until_leases_are_back(old):
    old.start(), old.client.flushall()
    with connected(old.url, old.store, base=old.marker["base"], opened=False) as registry:
        registry.open(old.rounded), registry.delete("team/head")
        assert registry.garbage() and registry.collected() == set()


def test_a_migration_that_was_cut_off_is_finished_by_the_next_start(old, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Journal, "begin", fail)
        old.start()
    assert old.start()["support"].active.number == 2


def test_a_start_that_is_refused_leaves_the_old_format_as_it_was(old):
    before = old.keys()
    with pytest.raises(StartError, match="another base"):
        old.start(["other"])
    assert old.keys() == before
    old.client.flushall()
    with pytest.raises(StartError, match="only its own Redis has"):
        old.start()
    assert json.loads((old.store / "fleet.json").read_text()) == old.marker
