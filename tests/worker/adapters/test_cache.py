"""What the host cache loads, keeps and evicts. Weights are stand-ins here, and files are absent."""

import asyncio
import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from simulation import ref

from lorafleet.kernels.weights import Footprint
from lorafleet.worker.adapters import tokenizers
from lorafleet.worker.adapters.cache import AdapterCache
from lorafleet.worker.adapters.loader import AdapterLoader
from lorafleet.worker.adapters.source import AdapterSource
from lorafleet.worker.adapters.tokenizers import TokenizerCache
from lorafleet.worker.adapters.weights import LoadedAdapter
from lorafleet.worker.engine.request import LoadError, StoreUnreachable
from lorafleet.worker.engine.stats import EngineStats, Event
from lorafleet.worker.scheduler.slots import Capacity, Resident, Slots

PATIENCE = 20


class Shelf(AdapterSource):
    """A cache with room for four adapters, with its source and its queue.

    An adapter's name says how its load goes.
    """

    def __init__(self):
        self.woken, self.release = threading.Semaphore(0), threading.Event()
        self.begun, self.reads, self.verified = threading.Semaphore(0), Counter(), []
        self.waiting, self.failed, self.released = [], {}, []
        self.slots, self.stats = Slots(Capacity(3, 3, 40)), EngineStats()
        self.base = SimpleNamespace(vocabulary="base")
        self.tokenizers = TokenizerCache(self)
        loader = AdapterLoader(self, self._read, self.tokenizers, self.stats, self.woken.release)
        self.cache = AdapterCache(loader, 40, self.slots, [self], self.stats)

    def _read(self, adapter):
        digest = adapter.digest
        self.reads[digest] += 1
        if digest.startswith("slow"):
            self.begun.release()
            assert self.release.wait(PATIENCE)
        if digest == "broken":
            raise OSError("the disk is gone")
        footprint = Footprint(1, {"table": 30}) if digest.startswith("head") else Footprint(10)
        return LoadedAdapter(adapter, object(), footprint, lambda: self.released.append(digest))

    def verify(self, adapter):
        self.verified.append(adapter.digest)
        if adapter.digest.startswith("large"):
            assert self.release.wait(PATIENCE)
        if adapter.digest.endswith("lost"):
            raise StoreUnreachable("the store hangs")

    def for_adapter(self, folder):
        return SimpleNamespace(vocabulary=folder.name if folder.name.isupper() else "base")

    def wanted(self):
        return iter(self.waiting)

    def fail_waiting(self, digest, error):
        self.failed[digest] = error
        self.waiting = [adapter for adapter in self.waiting if adapter.digest != digest]
        return []

    def forget(self, digest):
        return all(adapter.digest != digest for adapter in self.waiting)

    def step(self, *waiting, in_slots=(), file_bytes=1):
        self.waiting = [ref(digest, file_bytes) for digest in waiting]
        self.slots.residents = {digest: Resident(0, Footprint(10)) for digest in in_slots}
        self.cache.update()

    def wait(self, loads):
        assert all(self.woken.acquire(timeout=PATIENCE) for _ in range(loads))

    def load_each(self, digests, in_slots=()):
        for digest in digests:
            self.step(digest, in_slots=in_slots)
            self.wait(1)
            self.step(digest, in_slots=in_slots)

    def ask(self, digest):
        """The tokenizer that a request gets before it joins the queue."""
        return asyncio.run(asyncio.wait_for(self.cache.tokenizer(ref(digest), ""), PATIENCE))

    @property
    def used_bytes(self):
        return self.cache.status().host_bytes_used


@pytest.fixture
def shelf():
    shelf = Shelf()
    yield shelf
    shelf.release.set()
    shelf.cache.close()


def test_the_least_recently_used_adapter_leaves_first(shelf):
    shelf.load_each("abcd")
    shelf.cache.use(ref("a"))
    shelf.load_each("e")
    assert set(shelf.cache.loaded) == set(shelf.cache.footprints) == set("acde")
    assert (shelf.used_bytes, shelf.released) == (40, ["b"])


def test_adapters_in_slots_stay_and_the_budget_holds_again_once_they_leave(shelf):
    shelf.load_each("abcde")
    shelf.load_each("f", in_slots="bcde")
    assert set(shelf.cache.loaded) == set("bcdef")
    shelf.step(in_slots="bdef")
    assert set(shelf.cache.loaded) == set("bdef")


def test_kept_adapters_leave_last_but_never_break_the_budget(shelf):
    shelf.cache.set_retention(pinned=(), kept=set("abfgh"))
    shelf.load_each("abcde")
    assert set(shelf.cache.loaded) == set("abde")
    shelf.load_each("fgh")
    assert set(shelf.cache.loaded) == set("bfgh")


def test_preloads_leave_loaders_free_for_requests(shelf):
    for number in range(6):
        shelf.cache.preload(ref(f"slow{number}"))
    shelf.step()
    shelf.load_each("a")
    assert list(shelf.cache.loaded) == ["a"]


def test_a_preload_does_all_that_a_first_request_would_wait_for(shelf):
    shelf.cache.preload(ref("a"))
    shelf.step()
    shelf.wait(1)
    shelf.step()
    assert shelf.ask("a") and (list(shelf.cache.loaded), shelf.verified) == (["a"], ["a"])


def test_a_status_tells_only_what_is_new_and_everything_to_a_stranger(shelf):
    shelf.load_each("abcd")
    first = shelf.cache.status()
    shelf.load_each("e")
    shelf.cache.use(replace(ref("c"), name="renamed"))
    second = shelf.cache.status(first.revision)
    assert first.complete and {held.digest for held in first.adapters} == set("abcd")
    assert (second.complete, second.dropped) == (False, ("a",))
    assert {held.digest: held.name for held in second.adapters} == {"c": "renamed", "e": ""}
    assert shelf.cache.status(10**6).complete


def test_a_shared_table_counts_once(shelf):
    shelf.load_each(["head1", "head2", "head3"])
    assert (len(shelf.cache.loaded), shelf.used_bytes) == (3, 33)


def test_adapters_load_side_by_side_and_each_only_once(shelf):
    wanted = ["slow1", "slow2", "slow1", "slow3"]
    shelf.step(*wanted)
    assert all(shelf.begun.acquire(timeout=PATIENCE) for _ in range(3))
    shelf.step(*wanted)
    shelf.release.set()
    shelf.wait(3)
    shelf.step(*wanted)
    assert shelf.reads == dict.fromkeys(shelf.cache.loaded, 1) == dict.fromkeys(wanted, 1)


def test_a_slow_load_holds_up_no_other(shelf):
    shelf.step("slow", "a")
    shelf.wait(1)
    shelf.step("slow", "a")
    assert list(shelf.cache.loaded) == ["a"]


@pytest.mark.parametrize(("file_bytes", "loaded"), [(10, "ab"), (1000, "a")])
def test_loading_runs_only_half_the_budget_ahead_but_always_starts(shelf, file_bytes, loaded):
    shelf.step(*"abcd", file_bytes=file_bytes)
    assert set(shelf.cache._loads) == set(loaded)


def test_a_first_request_loads_its_weights_with_its_tokenizer(shelf):
    shelf.ask("a")
    shelf.wait(1)
    shelf.step("a")
    assert (list(shelf.cache.loaded), shelf.verified) == (["a"], ["a"])


def test_a_first_request_behind_a_queue_evicts_nothing(shelf):
    shelf.load_each("abcd")
    shelf.step("d", in_slots="abc")
    assert shelf.ask("e")
    shelf.wait(1)
    shelf.step("d", "e", in_slots="abc", file_bytes=20)
    assert set(shelf.reads) == set("abcd") and not (shelf.released or shelf.cache._loads)


def test_every_load_of_weights_verifies_its_files_and_tokenizers_outlast_them(shelf):
    shelf.load_each("abcde")
    assert shelf.ask("a") and shelf.verified == list("abcde")
    shelf.load_each("a")
    assert shelf.verified == list("abcdea")


def test_a_backlog_of_first_requests_delays_no_other_tenant(shelf):
    async def ask_behind_the_backlog():
        backlog = [shelf.cache.tokenizer(ref(f"large{n}"), "loud") for n in range(40)]
        loud = asyncio.gather(*backlog)
        await asyncio.sleep(0)
        await shelf.cache.tokenizer(ref("a"), "quiet")
        assert len(shelf.verified) < 10
        shelf.release.set()
        await loud

    asyncio.run(asyncio.wait_for(ask_behind_the_backlog(), PATIENCE))


def test_a_request_that_leaves_takes_the_tokenizer_from_no_other(shelf):
    async def leave_and_stay():
        asked = [asyncio.create_task(shelf.cache.tokenizer(ref("large"), "")) for _ in range(2)]
        await asyncio.sleep(0)
        asked[0].cancel()
        await asyncio.wait(asked[:1])
        shelf.release.set()
        return await asked[1]

    assert asyncio.run(asyncio.wait_for(leave_and_stay(), PATIENCE))
    assert shelf.verified == ["large"]


def test_a_store_that_hangs_fails_a_request_while_the_read_is_still_stuck(shelf):
    with pytest.raises(StoreUnreachable):
        shelf.ask("slow-and-lost")
    shelf.release.set()
    shelf.wait(1)
    shelf.step()
    assert (shelf.released, shelf.cache.loaded) == (["slow-and-lost"], {})
    assert shelf.stats.take() == {Event("load_failure"): 1}


def test_a_failure_before_any_weights_are_read_is_counted_and_not_remembered(shelf):
    shelf.load_each("a")
    for _ in range(2):
        with pytest.raises(StoreUnreachable):
            shelf.ask("lost")
        shelf.wait(1)
    assert shelf.stats.take()[Event("load_failure")] == 2 and not shelf.reads["lost"]


def test_a_failure_hits_only_its_adapter_and_is_not_remembered(shelf):
    shelf.step("broken", "a")
    shelf.wait(2)
    shelf.step("broken", "a")
    ((digest, error),) = shelf.failed.items()
    assert (digest, type(error), str(error)) == ("broken", LoadError, "the disk is gone")
    assert list(shelf.cache.loaded) == ["a"]
    shelf.load_each(["broken"])
    assert shelf.reads["broken"] == 2


def test_an_adapter_that_is_forgotten_during_its_load_is_freed_after_it(shelf):
    shelf.step("slow")
    shelf.cache.forget("slow")
    shelf.step()
    shelf.release.set()
    shelf.wait(1)
    shelf.step()
    assert (shelf.released, shelf.used_bytes, shelf.tokenizers.get("slow")) == (["slow"], 0, None)


@pytest.mark.parametrize("deleted", [False, True])
def test_a_failed_load_is_logged_unless_its_adapter_was_deleted_meanwhile(shelf, caplog, deleted):
    shelf.step("broken")
    shelf.wait(1)
    if deleted:
        shelf.cache.forget("broken")
    shelf.step()
    assert list(shelf.failed) == ["broken"]
    assert ("failed to load" in caplog.text) == (not deleted)


def test_too_many_vocabularies_evict_only_tokenizers_that_have_their_own(shelf, monkeypatch):
    monkeypatch.setattr(tokenizers, "MAX_VOCABULARIES", 3)
    for digest in "aABC":
        shelf.ask(digest)
    assert [digest for digest in "aABC" if shelf.tokenizers.get(digest)] == list("aBC")
