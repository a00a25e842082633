from collections import Counter

from lorafleet.cluster.routing.policy import SPILL_MARGIN, Load, route


def test_holder_is_preferred_to_an_idler_replica():
    assert route("x", [Load("a"), Load("b", SPILL_MARGIN, {"x"})]) == "b"


def test_clearly_busier_holder_spills():
    assert route("x", [Load("a"), Load("b", SPILL_MARGIN + 1, {"x"})]) == "a"


def test_busy_adapter_spills_before_its_quiet_neighbour():
    loads = [Load("a"), Load("b", 10, {"x", "y"}, by_digest=Counter(x=9, y=1))]
    assert (route("x", loads), route("y", loads)) == ("a", "b")


def test_small_lead_among_busy_replicas_does_not_spill():
    assert route("x", [Load("a", 100), Load("b", 120, {"x"})]) == "b"


def test_idlest_of_several_holders_is_chosen():
    assert route("x", [Load("a"), Load("b", 3, {"x"}), Load("c", 2, {"x"})]) == "c"


def test_cold_adapter_goes_to_the_idlest_and_then_the_emptiest():
    assert route("x", [Load("a", 1), Load("b", held_bytes=2), Load("c", held_bytes=1)]) == "c"
