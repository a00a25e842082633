from collections import Counter

from lorafleet.cluster.routing.policy import SPILL_MARGIN, ReplicaLoad, route


def test_holder_is_preferred_to_an_idler_replica():
    assert route("x", [ReplicaLoad("a"), ReplicaLoad("b", SPILL_MARGIN, {"x"})]) == "b"


def test_clearly_busier_holder_spills():
    assert route("x", [ReplicaLoad("a"), ReplicaLoad("b", SPILL_MARGIN + 1, {"x"})]) == "a"


def test_busy_adapter_spills_before_its_quiet_neighbour():
    loads = [ReplicaLoad("a"), ReplicaLoad("b", 10, {"x", "y"}, by_digest=Counter(x=9, y=1))]
    assert (route("x", loads), route("y", loads)) == ("a", "b")


def test_small_lead_among_busy_replicas_does_not_spill():
    assert route("x", [ReplicaLoad("a", 100), ReplicaLoad("b", 120, {"x"})]) == "b"


def test_idlest_of_several_holders_is_chosen():
    assert (
        route("x", [ReplicaLoad("a"), ReplicaLoad("b", 3, {"x"}), ReplicaLoad("c", 2, {"x"})])
        == "c"
    )


def test_cold_adapter_goes_to_the_idlest_and_then_the_emptiest():
    assert (
        route(
            "x",
            [ReplicaLoad("a", 1), ReplicaLoad("b", held_bytes=2), ReplicaLoad("c", held_bytes=1)],
        )
        == "c"
    )
