"""The view, routing and placement together, around replicas that follow orders at once."""

from pathlib import Path
from random import Random

from benchmarks import policies
from benchmarks.simulation import Assumptions, engine_status
from lorafleet.cluster.replicas.messages import ReplicaStatus
from lorafleet.cluster.routing.placement import HOLD_SECONDS, Preload, Unload, place
from lorafleet.cluster.routing.view import FleetView
from lorafleet.kernels.weights import Footprint
from lorafleet.worker.engine.request import AdapterRef

BUDGET = 100


def ref(digest, **tables):
    return AdapterRef(digest, Path(digest), 0, 1, footprint=Footprint(1, tables))


class Fleet:
    def __init__(self, replicas):
        self.view, self.now = FleetView(), 0
        self.held = {name: {} for name in replicas}
        self.open, self.kept = [], {}
        self.round()

    def send(self, adapter, requests=1):
        for _ in range(requests):
            replica = self.view.route(adapter)
            self.view.begin(replica, adapter, 1, self.now)
            self.held[replica.load.replica][adapter.digest] = adapter
            self.open.append((replica, adapter))

    def finish(self, requests=None):
        for _ in range(len(self.open) if requests is None else requests):
            self.view.end(*self.open.pop(0), 1, self.now)

    def keep(self, adapter, copies):
        self.kept[adapter.digest] = adapter, copies

    def status(self, name):
        held = self.held[name]
        used = Footprint.total([each.footprint for each in held.values()])
        engine = engine_status(self.now, held, (), used, BUDGET, complete=True)
        own = [adapter for replica, adapter in self.open if replica.load.replica == name]
        return ReplicaStatus(name, "", (), engine, False, (), {a: own.count(a) for a in own})

    def round(self):
        self.now += 1
        self.view.update(map(self.status, self.held), self.now)
        actions = place(self.view.snapshot(self.kept, self.now), self.now)
        self.view.placed(actions, self.now)
        for action in actions:
            if isinstance(action, Unload):
                del self.held[action.replica][action.digest]
            else:
                assert action.ref.digest not in self.held[action.replica]
                self.held[action.replica][action.ref.digest] = action.ref
        return actions

    def wait(self, seconds):
        return [action for _ in range(int(seconds)) for action in self.round()]

    def holders(self, digest):
        return [name for name, held in self.held.items() if digest in held]


def test_copies_follow_the_load_up_and_down_and_rest_in_between():
    fleet = Fleet("abcdefgh")
    fleet.send(ref("x"), 40)
    fleet.wait(2 * HOLD_SECONDS)
    assert 3 <= len(fleet.holders("x")) <= 5 and not fleet.wait(60)
    fleet.finish()
    fleet.wait(60)
    assert len(fleet.holders("x")) == 1


def test_in_an_evenly_busy_fleet_a_busy_adapter_is_copied_ahead_of_its_requests():
    fleet = Fleet("ab")
    for name in "ab":
        fleet.view.begin(fleet.view.replicas[name], None, 200, 0)
    fleet.send(ref("x"), 20)
    assert fleet.holders("x") == ["a"] and fleet.round() == [Preload("b", ref("x"))]


def test_min_replicas_holds_without_demand_and_as_far_as_the_fleet_allows():
    fleet = Fleet("abc")
    fleet.keep(ref("x"), 2)
    fleet.keep(ref("y"), 9)
    fleet.wait(60)
    assert (len(fleet.holders("x")), len(fleet.holders("y"))) == (2, 3)
    del fleet.held[fleet.holders("x")[0]]
    fleet.round()
    assert len(fleet.holders("x")) == 2


def test_whole_tables_count_for_their_size_and_a_shared_one_once():
    fleet = Fleet("ab")
    for adapter in (ref("x", T=60), ref("y", U=60), ref("z", T=60), ref("none", V=60)):
        fleet.keep(adapter, 1)
    fleet.wait(3)
    assert sorted(map(sorted, fleet.held.values())) == [["x", "z"], ["y"]]


def test_cold_adapters_go_where_fewer_bytes_are():
    fleet = Fleet("ab")
    for adapter in (ref("large", T=60), *map(ref, "uvwxyz")):
        fleet.send(adapter)
        fleet.finish()
    assert list(fleet.held["a"]) == ["large"]


def test_a_new_replica_gets_what_was_lost_and_its_share_of_the_busy_adapters():
    fleet = Fleet("ab")
    for digest in ("quiet", "lost"):
        fleet.send(ref(digest))
        fleet.finish()
    del fleet.held["b"]
    fleet.wait(30)
    for digest in "wxyz":
        fleet.send(ref(digest), 3)
    fleet.held["new"] = {}
    fleet.round()
    assert "lost" in fleet.held["new"] and len(fleet.held["new"].keys() & set("wxyz")) == 2
    assert fleet.holders("quiet") == ["a"]
    fleet.wait(2 * HOLD_SECONDS)
    assert [len(held.keys() & set("wxyz")) for held in fleet.held.values()] == [2, 2]


def test_a_new_version_takes_the_old_ones_places():
    fleet = Fleet("abc")
    fleet.send(ref("old"), 15)
    assert [each.replica for each in fleet.view.replaced("old", ref("new"), 1)] == ["a", "b"]
    assert fleet.view.route(ref("new")).load.replica == "b"


def test_an_overtaken_poll_does_not_remove_a_replica():
    fleet = Fleet("ab")
    fleet.view.update([fleet.status("a")], fleet.now - 1)
    assert list(fleet.view.replicas) == ["a", "b"]


def test_after_random_events_the_view_is_true_and_placement_comes_to_rest():
    adapters = [*map(ref, "stuv"), ref("x", T=30), ref("y", T=30), ref("z", U=30)]
    for seed in range(30):
        random, fleet = Random(seed), Fleet("abc")
        for step in range(100):
            adapter, name = random.choice(adapters), random.choice(list(fleet.held))
            if (event := random.random()) < 0.3:
                fleet.send(adapter, random.choice([1, 1, 30]))
            elif event < 0.5:
                fleet.finish(random.randint(0, len(fleet.open)))
            elif event < 0.6:
                fleet.held[name].pop(adapter.digest, None)
            elif event < 0.65:
                fleet.keep(adapter, random.randint(1, 3))
            elif event < 0.7:
                del fleet.held[name]
                fleet.view.remove(name)
                fleet.held[f"new-{step}"] = {}
            else:
                fleet.round()
        fleet.finish()
        fleet.wait(90)
        assert not fleet.round()
        for name, replica in fleet.view.replicas.items():
            load = replica.load
            assert (load.holds, load.in_flight, load.by_digest) == (set(fleet.held[name]), 0, {})
        assert set(fleet.view.labels) <= {d for held in fleet.held.values() for d in held}
        for adapter in adapters:
            _, least = fleet.kept.get(adapter.digest, (None, 0))
            assert least <= len(fleet.holders(adapter.digest)) <= max(1, least)


def test_in_a_small_simulation_it_loads_less_than_least_loaded_and_waits_less_than_hashing():
    given = Assumptions(replicas=10, adapters=2000, seconds=120, warm_up=40, rate=20, burst_rate=20)
    outcomes = policies.simulate(given)
    assert len({len(each.requests) for each in outcomes.values()}) == 1
    ours, spread, hashed, _ = (
        policies.summarize(each, given.warm_up, given.seconds) for each in outcomes.values()
    )
    assert ours.loads < 0.7 * spread.loads and ours.p99_wait < hashed.p99_wait


def test_a_replica_that_missed_a_poll_returns_with_its_load():
    fleet = Fleet("ab")
    fleet.send(ref("x"), 1)
    (busy,) = fleet.holders("x")
    for _ in range(2):
        fleet.view.remove(busy), fleet.round()
    assert fleet.view.replicas[busy].load.in_flight == 1
    fleet.finish()
    assert fleet.view.replicas[busy].load.in_flight == 0


def test_a_late_status_does_not_have_a_new_replica_warmed_with_a_deleted_adapter():
    fleet = Fleet("a")
    fleet.send(ref("kept")), fleet.send(ref("deleted"))
    late = fleet.status("a")
    fleet.finish()
    fleet.view.forget("deleted", fleet.now)
    fleet.view.update([late], fleet.now)
    fleet.held = {"new": {}}
    fleet.round()
    assert list(fleet.held["new"]) == ["kept"]
