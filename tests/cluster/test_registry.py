"""The registry's scripts and its connection, on real servers."""

import asyncio
import os
import random
import signal
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import redis
import services
from servers import wait_for

from lorafleet.cluster.adapters.records import Content
from lorafleet.cluster.adapters.redis_link import Link
from lorafleet.cluster.adapters.registry import Registry
from lorafleet.cluster.errors import Conflict, StartError, Unavailable
from lorafleet.cluster.start.local_redis import local_redis
from lorafleet.worker.slots import Capacity

pytestmark = pytest.mark.slow

KEEP = 3


def content(digest, place, **fields):
    usual = {"bytes": 1, "own_bytes": (1, 1), "tables": (), "vocab_size": 1, "created": 0}
    usual |= {"features": (), "warnings": (), "source": "here"}
    return Content(digest=digest, place=place, **usual | fields)


class Blocking:
    def __init__(self, loop, registry):
        self._loop, self._registry = loop, registry

    def __getattr__(self, name):
        return lambda *args, **named: self._loop.run(getattr(self._registry, name)(*args, **named))

    def put(self, name, digest, mode="activate", **fields):
        return self.publish(name, content(digest, self.reserve(digest), **fields), mode)

    def collected(self, holder="gateway", uses=(), seconds=30):
        places = self.renew(holder, seconds, max(self.garbage().values(), default=0), uses)
        if places:
            self.removed(*places)
        return {place.partition("-")[0] for place in places}


@contextmanager
def connected(url, fleet=None, exact=False):
    with asyncio.Runner() as loop:
        link = Link(url)
        try:
            loop.run(link.open())
            room = Capacity(slots=4, heads=2, bytes=100)
            yield Blocking(
                loop, Registry(link, fleet or uuid.uuid4().hex, room, KEEP, "app", exact)
            )
        finally:
            loop.run(link.close())


@pytest.fixture
def registry(redis_url):
    with connected(redis_url) as opened:
        opened.open("base", ["r"], None)
        yield opened


def test_known_content_keeps_its_number_and_its_first_record(registry):
    first = registry.put("a", "x", created=1)
    assert (first.version.number, first.created, first.replaced) == (1, True, None)
    assert registry.put("a", "y").version.number == 2
    again = registry.put("a", "x", created=2)
    assert (again.version, again.created, again.replaced) == (first.version, False, "y")
    assert registry.resolve("a") == first.version


@dataclass
class Name:
    """What the API promises about one name."""

    last: int = 0
    active: int | None = None
    versions: dict = field(default_factory=dict)
    staged: set = field(default_factory=set)
    ever: set = field(default_factory=set)

    def put(self, digest, mode):
        if self.active and (mode == "create" or (mode == "once" and digest in self.ever)):
            return None
        number = next((n for n, own in self.versions.items() if own == digest), None)
        if number is None:
            number = self.last = self.last + 1
            self.versions[number] = digest
            self.staged.add(number), self.ever.add(digest)
        if mode != "stage" or not self.active:
            self.activate(number)
        while len(self.versions) > KEEP:
            del self.versions[min(self.versions.keys() - {self.active, number})]
        return number

    def activate(self, number):
        if number in self.versions:
            self.active = number
            self.staged.discard(number)
        return number in self.versions


@pytest.mark.parametrize("seed", range(3))
def test_any_run_of_changes_keeps_the_promises(registry, seed):
    draw, names, stored = random.Random(seed), {name: Name() for name in "ab"}, set()
    for _ in range(150):
        model, step = names[name := draw.choice("ab")], draw.random()
        if step < 0.7:
            digest = draw.choice("stuvwxyz")
            mode = draw.choice(["activate", "stage", "create", "once"])
            change = registry.put(name, digest, mode)
            assert (change and change.version.number) == model.put(digest, mode)
            stored.add(digest)
        elif step < 0.85:
            number = model.last - draw.randrange(5)
            assert bool(registry.steer(name, number)) == model.activate(number)
        elif step < 0.9:
            assert registry.delete(name) == bool(model.active)
            model = names[name] = Name(model.last)
        else:
            stored -= registry.collected()
            assert stored == {
                digest for each in names.values() for digest in each.versions.values()
            }
        if history := registry.history(name):
            assert {each.number: each.content.digest for each in history.versions} == model.versions
            assert history.staged == model.staged & model.versions.keys()
            assert registry.resolve(name) == history.active
        assert (history and history.active.number) == model.active
        listed = [each.name for each in registry.page("", 10)[0]]
        assert listed == [name for name, each in names.items() if each.active]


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
    assert registry.steer("head", pinned=True).active.pinned
    for name, flag in {"head-2": "--max-heads", "large": "--adapter-cache-gib"}.items():
        with pytest.raises(Conflict, match=flag):
            registry.steer(name, pinned=True)
    for name in "aba":
        registry.steer(name, pinned=True)
    with pytest.raises(Conflict, match="--max-loras"):
        registry.steer("c", pinned=True, min_replicas=2)
    with pytest.raises(Conflict, match="--max-heads"):
        registry.put("a", "grown", **table)
    assert [each.name for each in registry.steered()] == ["a", "b", "head"]
    assert registry.resolve("a").number == 1 and registry.put("a", "next").active.pinned

    registry.delete("a"), registry.steer("head", pinned=False, min_replicas=2)
    registry.steer("c", pinned=True), registry.steer("head-2", pinned=True)
    assert [each.min_replicas for each in registry.steered()] == [0, 0, 2, 0]


def test_one_gateway_at_a_time_places_adapters(registry):
    assert registry.lead("a", 30) and not registry.lead("b", 30) and registry.lead("a", 0.01)
    wait_for(lambda: registry.lead("b", 30))


def test_late_load_error_does_not_bring_a_deleted_name_back(registry):
    registry.put("a", "x"), registry.delete("a")
    registry.note_load_error("a", 1, "lost")
    assert registry.history("a") is None


def test_fleets_on_one_redis_do_not_see_each_other(redis_url, registry):
    registry.put("a", "x")
    with connected(redis_url) as other:
        assert other.open("another base", ["r"], None) and other.page("", 10) == ([], None)
        other.put("a", "x"), other.delete("a")
        assert other.collected() == {"x"}
    assert registry.resolve("a").number == 1 and registry.collected() == set()


def test_another_base_or_format_is_refused(redis_url):
    with connected(redis_url, "typed") as registry, redis.Redis.from_url(redis_url) as client:
        assert registry.open("base", ["half", "bfloat"], None)
        assert not registry.open("base", ["twice rounded", "bfloat"], "layers")
        assert not registry.open("base", ["half"], None)
        for other in ("other", ["half"], None), ("base", ["x"], None), ("base", ["half"], "merged"):
            with pytest.raises(StartError, match="another base"):
                registry.open(*other)
        client.hset("lorafleet:{typed}:about", "format", 2)
        with pytest.raises(StartError, match="format 2"):
            registry.open("base", ["half"], None)


def test_adapters_from_a_quantized_base_never_tie_the_registry_to_a_dense_one(registry, caplog):
    registry.put("a", "x")
    registry.open("base", ["r"], "merged"), registry.open("base", ["r"], "original")
    assert caplog.text.count("would go unnoticed") == 2


def test_pins_count_for_their_size_in_the_present_dtype(redis_url):
    with connected(redis_url, "sized") as narrow, connected(redis_url, "sized", True) as exact:
        narrow.open("base", ["r"], None)
        for name in "ab":
            narrow.put(name, name, own_bytes=(20, 40), tables=[(name, (10, 20))])
        narrow.put("b", "plain", own_bytes=(30, 60)), narrow.steer("a", pinned=True)
        with pytest.raises(Conflict, match="--adapter-cache-gib"):
            exact.steer("b", pinned=True)
        assert narrow.steer("b", pinned=True).active.content.footprint(True).own_bytes == 60


def test_killed_embedded_redis_returns_with_every_acknowledged_change(tmp_path):
    with local_redis(tmp_path) as url, redis.Redis.from_url(url) as client:
        for number in (1, 2):
            with connected(url, "fleet") as registry:
                registry.open("base", ["r"], None)
                assert registry.put("a", str(number)).version.number == number
            os.kill(pid := client.info()["process_id"], signal.SIGKILL)
            wait_for(lambda pid=pid: services.redis_pid(url) not in (None, pid))
        with connected(url, "fleet") as registry:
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


def test_wrong_password_or_certificate_is_one_sentence_without_the_password(tmp_path):
    with services.valkey(tmp_path) as valkey:
        with connected(valkey.url.replace("rediss", "valkeys")) as registry:
            assert registry.open("base", ["r"], None) and registry.put("a", "x").created
        for url, reason in {
            valkey.url.replace("p%40ss", "wrong"): "password",
            valkey.url.partition("?")[0]: "certificate",
            valkey.url.replace("cert.pem", "lost.pem"): "Redis cannot be reached",
            valkey.url.replace("%23", "#"): "Percent-encode the password",
            valkey.url + "&colour=red": "only options that redis-py knows",
        }.items():
            with pytest.raises(StartError, match=reason) as refusal, connected(url):
                pass
            assert "word#1" not in str(refusal.value) and "word%231" not in str(refusal.value)


def test_a_full_redis_refuses_new_names_and_still_deletes_and_collects(tmp_path):
    with local_redis(tmp_path) as url, connected(url) as registry:
        registry.open("base", ["r"], None), registry.put("a", "x"), registry.collected()
        with redis.Redis.from_url(url) as client:
            client.config_set("maxmemory", 1)
        with pytest.raises(redis.RedisError, match="maxmemory"):
            registry.put("b", "y")
        assert registry.delete("a") and registry.collected() == {"x"}
        assert registry.lead("gateway", 5) and registry.lead("gateway", 5)


def test_changes_follow_an_address_to_the_new_primary(tmp_path):
    def socket_of(url):
        return url.removeprefix("unix://")

    with local_redis(tmp_path / "old") as old, local_redis(tmp_path / "new") as new:
        (address := Path(socket_of(old)).with_name("name")).symlink_to(socket_of(old))
        with connected(f"unix://{address}", "fleet") as registry, connected(new, "fleet") as twin:
            registry.open("base", ["r"], None), twin.open("base", ["r"], None)
            with redis.Redis.from_url(old) as client:
                client.replicaof("127.0.0.1", services.free_ports(1)[0])
            address.unlink(), address.symlink_to(socket_of(new))
            with pytest.raises(redis.RedisError, match="read only"):
                registry.put("a", "x")
            assert registry.put("a", "x").created and twin.resolve("a")
