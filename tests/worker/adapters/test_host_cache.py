import threading
from collections import defaultdict

import pytest
from simulation import ref

from lorafleet.kernels.weights import Footprint
from lorafleet.worker.adapters.host_cache import HostCache, Loaded
from lorafleet.worker.engine.request import LoadError

PATIENCE = 20


class Shelf:
    """A cache with room for four adapters. Names say how each one's load goes."""

    def __init__(self):
        self.woken, self.release = threading.Semaphore(0), threading.Event()
        self.begun, self.reads = threading.Semaphore(0), defaultdict(int)
        self.cache = HostCache(self._load, 40, 8, self.woken.release)

    def _load(self, adapter):
        digest = adapter.digest
        self.reads[digest] += 1
        if digest.startswith("slow"):
            self.begun.release()
            assert self.release.wait(PATIENCE)
        if digest == "broken":
            raise OSError("the disk is gone")
        footprint = Footprint(1, {"table": 30}) if digest.startswith("head") else Footprint(10)
        return Loaded(adapter, object(), footprint)

    def refresh(self, *digests, in_slots=(), file_bytes=1):
        return self.cache.refresh([ref(digest, file_bytes) for digest in digests], in_slots)

    def wait(self, loads):
        assert all(self.woken.acquire(timeout=PATIENCE) for _ in range(loads))

    def load_each(self, digests, in_slots=()):
        for digest in digests:
            self.refresh(digest, in_slots=in_slots)
            self.wait(1)
            self.refresh(digest, in_slots=in_slots)


@pytest.fixture
def shelf():
    shelf = Shelf()
    yield shelf
    shelf.release.set()
    shelf.cache.close()


def test_the_least_recently_used_adapter_leaves_first(shelf):
    shelf.load_each("abcd")
    shelf.cache.touch(ref("a"))
    shelf.load_each("e")
    assert set(shelf.cache.entries) == set(shelf.cache.footprints) == set("acde")
    assert shelf.cache.used_bytes == 40


def test_adapters_in_slots_stay_and_the_budget_holds_again_once_they_leave(shelf):
    shelf.load_each("abcde")
    shelf.load_each("f", in_slots="bcde")
    assert set(shelf.cache.entries) == set("bcdef")
    shelf.refresh(in_slots="bdef")
    assert set(shelf.cache.entries) == set("bdef")


def test_kept_adapters_leave_last_but_never_break_the_budget(shelf):
    shelf.cache.kept = set("abfgh")
    shelf.load_each("abcde")
    assert set(shelf.cache.entries) == set("abde")
    shelf.load_each("fgh")
    assert set(shelf.cache.entries) == set("bfgh")


def test_preloads_leave_loaders_free_for_requests(shelf):
    for number in range(6):
        shelf.cache.preload(ref(f"slow{number}"))
    shelf.refresh()
    shelf.load_each("a")
    assert list(shelf.cache.entries) == ["a"]


def test_changes_tell_only_what_is_new_and_everything_to_a_stranger(shelf):
    shelf.load_each("abcd")
    first = shelf.cache.changes(None)
    shelf.load_each("e")
    assert (first.complete, set(first.refs)) == (True, set("abcd"))
    assert shelf.cache.changes(first.revision)[1:] == (False, {"a": None, "e": ref("e")})
    assert shelf.cache.changes(10**6).complete


def test_a_shared_table_counts_once(shelf):
    shelf.load_each(["head1", "head2", "head3"])
    assert (len(shelf.cache.entries), shelf.cache.used_bytes) == (3, 33)


def test_adapters_load_side_by_side_and_each_only_once(shelf):
    wanted = ["slow1", "slow2", "slow1", "slow3"]
    shelf.refresh(*wanted)
    assert all(shelf.begun.acquire(timeout=PATIENCE) for _ in range(3))
    shelf.refresh(*wanted)
    shelf.release.set()
    shelf.wait(3)
    shelf.refresh(*wanted)
    assert shelf.reads == dict.fromkeys(shelf.cache.entries, 1) == dict.fromkeys(wanted, 1)


def test_a_slow_load_holds_up_no_other(shelf):
    shelf.refresh("slow", "a")
    shelf.wait(1)
    shelf.refresh("slow", "a")
    assert list(shelf.cache.entries) == ["a"]


@pytest.mark.parametrize(("file_bytes", "loaded"), [(10, "ab"), (1000, "a")])
def test_loading_runs_only_half_the_budget_ahead_but_always_starts(shelf, file_bytes, loaded):
    shelf.refresh(*"abcd", file_bytes=file_bytes)
    shelf.wait(len(loaded))
    shelf.cache.close()
    assert set(shelf.reads) == set(loaded)


def test_a_failure_hits_only_its_adapter_and_is_not_remembered(shelf):
    shelf.refresh("broken", "a")
    shelf.wait(2)
    ((digest, error),) = shelf.refresh("broken", "a").items()
    assert (digest, type(error), str(error)) == ("broken", LoadError, "the disk is gone")
    assert list(shelf.cache.entries) == ["a"]
    shelf.load_each(["broken"])
    assert shelf.reads["broken"] == 2


def test_an_adapter_cannot_be_discarded_until_its_load_ends(shelf):
    shelf.refresh("slow")
    assert not shelf.cache.discard("slow")
    shelf.release.set()
    shelf.wait(1)
    shelf.refresh()
    assert shelf.cache.discard("slow") and not shelf.cache.used_bytes


@pytest.mark.parametrize("unwanted", [(), ["broken"]])
def test_a_failed_load_is_logged_unless_its_adapter_was_deleted_meanwhile(shelf, caplog, unwanted):
    shelf.refresh("broken")
    shelf.wait(1)
    assert list(shelf.cache.refresh([], (), unwanted)) == ["broken"]
    assert ("failed to load" in caplog.text) == (not unwanted)
