"""The registry's scripts and its connection, on real servers."""

import asyncio
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
import redis
import services
from registries import connected, content, put
from servers import wait_for

from lorafleet.cluster.errors import Conflict, NotFound, StartError, Unavailable
from lorafleet.cluster.start.local_redis import local_redis

pytestmark = pytest.mark.slow


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def registry(redis_url, store):
    with connected(redis_url, store) as opened:
        yield opened


def test_known_content_keeps_its_number_and_its_first_record(registry):
    first = registry.put("a", "x", created=1)
    assert (first.after.active.number, first.created, first.replaced) == (1, True, None)
    assert registry.put("a", "y").after.active.number == 2
    again = registry.put("a", "x", created=2)
    assert (again.after.active, again.created, again.replaced) == (first.after.active, False, "y")
    assert registry.resolve("a") == first.after.active


@pytest.mark.parametrize("seed", range(2))
def test_lookups_listings_and_garbage_follow_any_run_of_changes(registry, seed):
    draw, stored = random.Random(seed), set()
    for _ in range(100):
        name, step = draw.choice("ab"), draw.random()
        number = registry.record(name).last - draw.randrange(4)
        with suppress(NotFound, Conflict):
            if step < 0.6:
                stored.add(digest := draw.choice("stuvwxyz"))
                registry.put(name, digest, draw.choice(["activate", "stage", "create", "once"]))
            elif step < 0.75:
                registry.patch(name, number, min_replicas=draw.randrange(2))
            elif step < 0.85:
                registry.delete(name, draw.choice([None, number]))
        records = [registry.record(name) for name in "ab"]
        active = [record.active for record in records if record.active]
        assert [registry.resolve(name) for name in "ab"] == [record.active for record in records]
        assert registry.page("", 10)[0] == active
        assert registry.with_placement_settings() == [
            version for version in active if version.min_replicas
        ]
        if step >= 0.85:
            stored -= registry.collected()
            assert stored == {
                kept.digest for record in records for kept in record.versions.values()
            }


def test_changes_that_come_together_share_a_write_and_each_get_their_own_answer(registry):
    async def together():
        calls = [put(registry.wrapped, "a", digest) for digest in "uvwxyz"]
        return await asyncio.gather(*calls, registry.wrapped.delete("b"), return_exceptions=True)

    *changes, refusal = registry.run(together())
    assert sorted(change.after.last for change in changes) == [1, 2, 3, 4, 5, 6]
    assert isinstance(refusal, NotFound) and registry.wrapped.journal.extent().last < 6


def test_garbage_stays_until_every_lease_has_given_it_up(registry):
    registry.collected("other")
    registry.put("a", "x"), registry.put("a", "y"), registry.delete("a")
    assert registry.collected() == set()
    assert registry.collected("other", uses=["x"]) == {"y"}
    assert registry.collected() == set()
    registry.leave("other")
    assert registry.collected() == {"x"}


def test_lease_of_a_dead_gateway_runs_out_but_not_while_redis_was_away(registry):
    registry.collected(seconds=0.01), registry.collected("dead", seconds=0.01)
    registry.put("a", "x"), registry.delete("a")
    time.sleep(0.02)
    assert registry.collected(seconds=1) == set()
    assert wait_for(lambda: registry.collected(seconds=1)) == {"x"}


def test_registration_whose_files_were_collected_is_never_published(registry):
    place = registry.reserve("x")
    assert registry.collected() == {"x"} and registry.reserve("x") != place
    with pytest.raises(Unavailable, match="outlasted its lease"):
        registry.publish("a", content("x", place), "activate")
    assert registry.count() == 0 and place in registry.renew("gateway", 30)


def test_pins_leave_a_slot_a_head_place_and_memory(registry):
    table = {"tables": [("table", (10, 20))]}
    registry.put("head", "h", **table), registry.put("head-2", "i", **table)
    registry.put("large", "l", own_bytes=(95, 190))
    for name in "abc":
        registry.put(name, name)
    assert registry.patch("head", pinned=True).active.pinned
    for name, flag in {"head-2": "--max-heads", "large": "--adapter-cache-gib"}.items():
        with pytest.raises(Conflict, match=flag):
            registry.patch(name, pinned=True)
    for name in "aba":
        registry.patch(name, pinned=True)
    with pytest.raises(Conflict, match="--max-loras"):
        registry.patch("c", pinned=True, min_replicas=2)
    with pytest.raises(Conflict, match="--max-heads"):
        registry.put("a", "grown", **table)
    assert [version.name for version in registry.with_placement_settings()] == ["a", "b", "head"]
    assert registry.resolve("a").number == 1 and registry.put("a", "next").after.active.pinned

    registry.delete("a"), registry.patch("head", pinned=False, min_replicas=2)
    registry.patch("c", pinned=True), registry.patch("head-2", pinned=True)
    assert [version.min_replicas for version in registry.with_placement_settings()] == [0, 0, 2, 0]


def test_one_gateway_at_a_time_places_adapters(registry):
    assert registry.lead("a", 30) and not registry.lead("b", 30) and registry.lead("a", 0.01)
    wait_for(lambda: registry.lead("b", 30))


def test_late_load_error_does_not_bring_a_deleted_name_back(registry):
    registry.put("a", "x"), registry.delete("a")
    registry.note_load_error("a", 1, "lost")
    assert registry.count() == 0 and registry.load_error(registry.record("a")) is None


def test_fleets_on_one_redis_do_not_see_each_other(redis_url, registry, tmp_path):
    registry.put("a", "x")
    with connected(redis_url, tmp_path / "other") as other:
        assert other.page("", 10) == ([], None)
        other.put("a", "x"), other.delete("a")
        assert other.collected() == {"x"}
    assert registry.resolve("a").number == 1 and registry.collected() == set()


def test_another_base_is_refused_even_by_an_empty_redis(redis_url, store):
    with connected(redis_url, store, opened=False) as registry:
        registry.open(["half", "bfloat"]), registry.open(["twice rounded", "bfloat"], "layers")
        registry.open(["half"])
        registry.run(registry.wrapped.mirror.clear("lost"))
        for other in (["x"], None), (["half"], "merged"):
            with pytest.raises(StartError, match="another base"):
                registry.open(*other)


def test_adapters_from_a_quantized_base_never_tie_the_registry_to_a_dense_one(registry, caplog):
    registry.put("a", "x")
    registry.open(layers="merged"), registry.open(layers="original")
    assert caplog.text.count("would go unnoticed") == 2


def test_pins_count_for_their_size_in_the_present_dtype(redis_url, store):
    with connected(redis_url, store) as narrow, connected(redis_url, store, True) as exact:
        for name in "ab":
            narrow.put(name, name, own_bytes=(20, 40), tables=[(name, (10, 20))])
        narrow.put("b", "plain", own_bytes=(30, 60)), narrow.patch("a", pinned=True)
        with pytest.raises(Conflict, match="--adapter-cache-gib"):
            exact.patch("b", pinned=True)
        assert narrow.patch("b", pinned=True).active.content.footprint(True).own_bytes == 60


def test_killed_embedded_redis_returns_with_every_acknowledged_change(tmp_path, store):
    with local_redis(tmp_path) as url, redis.Redis.from_url(url) as client:
        for number in (1, 2):
            with connected(url, store) as registry:
                assert registry.put("a", str(number)).after.last == number
            os.kill(pid := client.info()["process_id"], signal.SIGKILL)
            wait_for(lambda pid=pid: services.redis_pid(url) not in (None, pid))
        with connected(url, store, opened=False) as registry:
            assert registry.resolve("a").number == 2


def test_change_that_a_frozen_redis_refused_is_not_applied_when_it_wakes(redis_url, registry):
    registry.put("a", "x")
    os.kill(pid := services.redis_pid(redis_url), signal.SIGSTOP)
    try:
        with pytest.raises(redis.TimeoutError):
            registry.delete("a")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert registry.resolve("a").number == 1


def test_a_call_to_redis_can_be_cancelled_at_any_moment(registry):
    async def cancel_after(turns):
        call = asyncio.create_task(registry.wrapped.count())
        for _ in range(turns):
            await asyncio.sleep(0)
        in_time = call.cancel()
        await asyncio.wait([call])
        return call.cancelled() == in_time

    for turns in range(12):
        registry.count()  # A cancelled call closes its connection, and this opens the next.
        assert registry.run(cancel_after(turns)), turns


def test_wrong_password_or_certificate_is_one_sentence_without_the_password(tmp_path, store):
    with services.valkey(tmp_path) as valkey:
        with connected(valkey.url.replace("rediss", "valkeys"), store) as registry:
            assert registry.put("a", "x").created
        for url, reason in {
            valkey.url.replace("p%40ss", "wrong"): "password",
            valkey.url.partition("?")[0]: "certificate",
            valkey.url.replace("cert.pem", "lost.pem"): "Redis cannot be reached",
            valkey.url.replace("%23", "#"): "Percent-encode the password",
            valkey.url + "&colour=red": "only options that redis-py knows",
        }.items():
            with pytest.raises(StartError, match=reason) as refusal, connected(url, store):
                pass
            assert "word#1" not in str(refusal.value) and "word%231" not in str(refusal.value)


def test_a_full_redis_refuses_new_names_and_still_deletes_and_collects(tmp_path, store):
    with local_redis(tmp_path) as url, connected(url, store) as registry:
        registry.put("a", "x"), registry.collected()
        with redis.Redis.from_url(url) as client:
            client.config_set("maxmemory", 1)
        with pytest.raises(redis.RedisError, match="maxmemory"):
            registry.put("b", "y")
        assert registry.delete("a") and registry.collected() == {"x"}
        assert registry.lead("gateway", 5) and registry.lead("gateway", 5)


def test_changes_follow_an_address_to_the_new_primary(tmp_path, store):
    def socket_of(url):
        return url.removeprefix("unix://")

    with local_redis(tmp_path / "old") as old, local_redis(tmp_path / "new") as new:
        (address := Path(socket_of(old)).with_name("name")).symlink_to(socket_of(old))
        with connected(f"unix://{address}", store) as registry, connected(new, store) as twin:
            with redis.Redis.from_url(old) as client:
                client.replicaof("127.0.0.1", services.free_ports(1)[0])
            address.unlink(), address.symlink_to(socket_of(new))
            with pytest.raises(redis.RedisError, match="read only"):
                registry.put("a", "x")
            assert registry.put("a", "x").created and twin.resolve("a")
