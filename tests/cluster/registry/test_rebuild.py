"""Whatever Redis loses comes back from the store, and the other way round."""

import asyncio
import os
import random
import shutil
import signal
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import redis
from registries import connected, put
from servers import wait_for
from services import redis_pid

from lorafleet.cluster.errors import StartError, Unavailable
from lorafleet.cluster.registry import mirror, replay
from lorafleet.cluster.registry.opening import rebuildable
from lorafleet.cluster.start.local_redis import local_redis
from lorafleet.cluster.store.store import locate_store

pytestmark = pytest.mark.slow


@pytest.fixture(params=["folder", "s3"])
def any_store(request, tmp_path):
    return tmp_path / "store" if request.param == "folder" else request.getfixturevalue("s3_url")


@pytest.fixture
def registry(redis_url, tmp_path):
    with connected(redis_url, tmp_path) as opened:
        yield opened


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url) as opened:
        yield opened


def keys(client, registry):
    return client.keys(f"lorafleet:{{{registry.wrapped.fleet}}}:*")


def snapshot(client, registry):
    """Returns a function that takes the fleet's keys back to this moment."""
    dumps = {key: client.dump(key) for key in keys(client, registry)}

    def restore():
        with client.pipeline() as together:
            together.delete("none", *keys(client, registry))
            for key, dump in dumps.items():
                together.restore(key, 0, dump)
            together.execute()

    return restore


def fill(registry):
    """Gives every key of the mirror something to lose."""
    for digest in "wxyz":
        registry.put("a", digest, "stage" if digest == "z" else "activate")
    registry.patch("a", rollback=True, pinned=True, min_replicas=2)
    registry.put("gone", "g"), registry.delete("gone"), registry.put("b", "x")
    registry.note_load_error("b", 1, "lost")
    assert registry.renew("gateway", 30, seen=max(registry.garbage().values()), uses=["g"])


def state(registry):
    records = [registry.record(name) for name in ("a", "b", "gone")]
    return (
        records,
        registry.page("", 10),
        registry.with_placement_settings(),
        registry.referenced(list("gwxyz")),
    )


def test_a_start_on_an_empty_redis_finds_everything(redis_url, any_store, client, caplog):
    with connected(redis_url, any_store) as registry:
        fill(registry)
        before = state(registry)
        client.delete(*keys(client, registry))
    assert "rebuilt" not in caplog.text
    with connected(redis_url, any_store) as registry:
        assert state(registry) == before and "rebuilt from the store" in caplog.text
        assert registry.put("gone", "new").after.active.number == 2


@pytest.mark.parametrize("compacted", [False, True])
def test_an_older_snapshot_neither_serves_nor_gives_a_number_again(
    redis_url, any_store, client, compacted
):
    with connected(redis_url, any_store) as registry, connected(redis_url, any_store) as unaware:
        registry.put("a", "x")
        restore = snapshot(client, registry)
        registry.put("a", "y")
        if compacted:
            registry.wrapped.journal.compact(2)
        restore()
        with pytest.raises(redis.RedisError, match="lost data"):
            registry.resolve("a")
        assert unaware.put("a", "z").after.active.number == 3
        assert [kept.digest for kept in registry.record("a").versions.values()] == list("xyz")


def test_an_idle_gateway_notices_an_older_snapshot_that_lacks_anothers_change(
    redis_url, registry, tmp_path, client, monkeypatch
):
    monkeypatch.setattr(replay, "CHECK_SECONDS", 0.02)
    restore = snapshot(client, registry)
    with connected(redis_url, tmp_path) as other:
        other.put("a", "x")
    restore()

    async def until_repaired():
        repairing = asyncio.create_task(registry.wrapped.replay.maintain_forever())
        async with asyncio.timeout(60):
            while True:
                with suppress(redis.RedisError):
                    if await registry.wrapped.resolve("a"):
                        return repairing.cancel()

    assert registry.run(until_repaired())


@pytest.mark.parametrize("damage", ["deleted", "of another type"])
def test_the_loss_of_any_one_key_stops_collection_and_is_repaired(registry, client, damage):
    fill(registry)
    before, restore, all_keys = state(registry), snapshot(client, registry), keys(client, registry)
    assert len(all_keys) == 11
    for key in all_keys:
        restore()
        client.delete(key) if damage == "deleted" else client.set(key, "text")
        for call in registry.count, registry.collected:
            with pytest.raises(redis.RedisError, match="lost data"):
                call()
        registry.open()
        assert state(registry) == before


def test_a_redis_that_evicts_every_rebuild_is_named_as_the_cause(tmp_path, caplog):
    async def until_logged(registry):
        repairing = asyncio.create_task(registry.wrapped.replay.maintain_forever())
        with suppress(redis.RedisError):
            await registry.wrapped.count()
        async with asyncio.timeout(60):
            while "cannot be rebuilt" not in caplog.text:
                await asyncio.sleep(0.01)
        repairing.cancel()

    with local_redis(tmp_path / "redis") as url, connected(url, tmp_path / "store") as registry:
        registry.put("a", "x")
        with redis.Redis.from_url(url) as client:
            client.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", 1)
        registry.run(until_logged(registry))
    assert "maxmemory-policy to noeviction" in caplog.text


def test_a_record_that_does_not_parse_is_repaired(registry, client):
    registry.put("a", "x")
    client.hset(f"lorafleet:{{{registry.wrapped.fleet}}}:2:active", "a", '{"name')
    with pytest.raises(redis.RedisError, match="lost data"):
        registry.resolve("a")
    registry.open()
    assert registry.resolve("a").number == 1


def test_garbage_of_an_older_snapshot_that_has_become_a_version_is_never_removed(registry, client):
    registry.put("a", "x"), registry.delete("a")
    restore = snapshot(client, registry)
    registry.put("b", "x")
    restore()
    registry.wrapped.mirror.seen = 0  # As a gateway that never saw the change.
    assert registry.collected() == set() and registry.resolve("b")


def test_garbage_is_collected_after_a_rebuild_but_not_at_once(registry, client, monkeypatch):
    registry.put("a", "x"), registry.put("b", "y"), registry.delete("a")
    for seconds, collected in (10, set()), (0, {"x"}):
        monkeypatch.setattr(replay, "QUIET_SECONDS", seconds)
        client.delete(*keys(client, registry)), registry.open()
        assert registry.collected() == collected


def test_gateways_lose_no_acknowledged_change_while_redis_keeps_losing_data(
    redis_url, any_store, client, monkeypatch
):
    monkeypatch.setattr(replay, "CHANGES_PER_SNAPSHOT", 5)
    draw, acknowledged = random.Random(0), {}

    def work(number):
        with connected(redis_url, any_store, opened=False) as gateway:
            for name in map(f"{number}-{{}}".format, range(8)):
                while name not in acknowledged:
                    try:
                        gateway.put(name, "x")
                        change = gateway.put("counter", name)
                        acknowledged[name] = change.after.active.number
                        gateway.run(gateway.wrapped.replay.audit())
                    except (redis.RedisError, Unavailable):
                        with suppress(redis.RedisError, Unavailable):
                            gateway.open()

    async def run(registry):
        working = asyncio.gather(*(asyncio.to_thread(work, number) for number in range(3)))
        restore = snapshot(client, registry)
        for count in sorted(draw.sample(range(1, 24), 8)):
            while len(acknowledged) < count and not working.done():
                await asyncio.sleep(0.002)
            client.delete("none", *keys(client, registry)) if draw.random() < 0.5 else restore()
        await working

    with connected(redis_url, any_store) as registry:
        registry.run(put(registry.wrapped, "counter", "first"))
        registry.run(run(registry))
        client.delete("none", *keys(client, registry)), registry.open()
        assert len(set(acknowledged.values())) == 24 and registry.count() == 25
        assert registry.record("counter").last == max(acknowledged.values())
        assert registry.wrapped.journal.extent().snapshot > 0


def test_a_long_journal_becomes_one_snapshot(registry, client, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "CHANGES_PER_SNAPSHOT", 5)
    fill(registry), registry.open()
    assert len(list(tmp_path.glob("registry/*/*"))) == 1
    before = state(registry)
    client.delete(*keys(client, registry)), registry.open()
    assert state(registry) == before


@pytest.mark.parametrize("lost", ["snapshots/*", "changes/*2.gz", "changes/*8.gz", "*/*"])
def test_files_that_the_journal_loses_come_back_from_redis(registry, client, tmp_path, lost):
    fill(registry)
    before = state(registry)
    assert [path.unlink() for path in tmp_path.glob(f"registry/{lost}")]
    registry.open(), client.delete(*keys(client, registry)), registry.open()
    assert state(registry) == before


@pytest.mark.parametrize("cut", ["snapshots/*", "changes/*2.gz"])
def test_a_start_mends_a_cut_off_file_before_redis_needs_it(registry, client, tmp_path, cut):
    fill(registry)
    before, (path,) = state(registry), tmp_path.glob(f"registry/{cut}")
    path.write_bytes(path.read_bytes()[:-9])
    registry.open(), client.delete(*keys(client, registry)), registry.open()
    assert state(registry) == before


def test_a_redis_that_is_behind_does_not_cover_up_a_lost_change(registry, client, tmp_path):
    registry.put("a", "x")
    restore = snapshot(client, registry)
    registry.put("a", "y"), registry.put("b", "z")
    restore(), (tmp_path / "registry/changes/000000000002.gz").unlink()
    with pytest.raises(Unavailable, match=r"lost registry/changes/000000000002\.gz"):
        registry.open()


def test_damage_on_both_sides_ends_the_start_with_the_file(registry, client, tmp_path):
    fill(registry)
    path = tmp_path / "registry/changes/000000000002.gz"
    path.write_bytes(path.read_bytes()[:-9]), client.delete(*keys(client, registry))
    with pytest.raises(Unavailable, match=r"000000000002\.gz is damaged"):
        registry.open()


def test_a_store_with_adapters_and_no_registry_anywhere_does_not_start_empty(
    registry, client, tmp_path
):
    (tmp_path / "adapters/x").mkdir(parents=True), (tmp_path / "adapters/x/file").touch()
    shutil.rmtree(tmp_path / "registry"), client.delete(*keys(client, registry))
    with pytest.raises(StartError, match="has lost its registry/ folder"):
        registry.open()


@pytest.mark.parametrize("damage", ["cut", "overwritten"])
def test_the_embedded_redis_starts_whole_from_a_damaged_log(tmp_path, damage, monkeypatch):
    monkeypatch.setattr(mirror, "LOCK_SECONDS", 1)  # A cut may bring the lock back.

    @contextmanager
    def started():
        can_rebuild = partial(rebuildable, locate_store(str(tmp_path / "store")))
        with (
            local_redis(tmp_path / "redis", None, can_rebuild) as url,
            connected(url, tmp_path / "store") as registry,
        ):
            yield registry

    with started() as registry:
        fill(registry)
        before = state(registry)
    (log,) = tmp_path.glob("redis/**/*.aof")
    data = log.read_bytes()
    half = len(data) // 2
    log.write_bytes(data[:half] if damage == "cut" else data[:half] + bytes(400) + data[half:])
    with started() as registry:
        assert state(registry) == before
    assert (tmp_path / "redis/damaged").exists() == (damage == "overwritten")


def test_the_embedded_redis_returns_after_its_folder_is_wiped_under_it(tmp_path):
    with local_redis(tmp_path / "redis") as url, connected(url, tmp_path / "store") as registry:
        registry.put("a", "x")
        shutil.rmtree(tmp_path / "redis")
        os.kill(pid := redis_pid(url), signal.SIGKILL)
        wait_for(lambda: redis_pid(url) not in (None, pid))
        with connected(url, tmp_path / "store") as restarted:
            assert restarted.resolve("a")
