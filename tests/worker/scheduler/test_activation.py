"""Adapters that act only from a position on share what the base computes before it."""

from random import Random

import pytest
from simulation import OVERFLOWS, Simulation

from lorafleet.kernels.weights import Footprint

EIGHT = {name: Footprint(1) for name in "abcdefgh"}
DOCUMENT = Random(0).choices(range(900), k=2048)
LAYOUTS = {
    "full attention": {},
    "windows": {"windows": [33, None]},
    "recurrent": {"recurrent_states": 8, "sequences": 6},
}


def ask(world, digest, length=100, question=(901, 902, 903, 904), **fields):
    """A request whose adapter acts from the end of the document's first `length` tokens on."""
    prompt = [*DOCUMENT[:length], *question]
    return world.add(prompt, 2, digest, **{"activation": length if digest else 0} | fields)


def cached(world, request):
    world.drain()
    return world.outputs[request.id][0].cached_tokens


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("together", "slots", "overlap"), [(False, 8, False), (True, 8, True), (True, 3, False)]
)
def test_eight_adapters_compute_their_document_once(layout, together, slots, overlap):
    world = Simulation(EIGHT, pages=400, slots=slots, overlap=overlap, **LAYOUTS[layout])
    for number, digest in enumerate(EIGHT):
        ask(world, digest, 2048, question=[910 + number] * 10)
        if not together:
            world.drain()
    world.drain()
    assert world.computed_tokens == 2048 + 8 * (10 + 1)


def test_the_document_is_computed_once_while_the_adapters_are_copied_to_the_device():
    filling = set(range(8))
    world = Simulation(EIGHT, pages=400, slots=8, copying=filling.__contains__)
    world.add([1], 20)
    for digest in EIGHT:
        ask(world, digest, 512)
    world.drain()
    assert world.computed_tokens == 20 + 512 + 8 * (4 + 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("first", "second"), [("", "a"), ("a", ""), ("a", "b")])
def test_the_base_and_activated_adapters_reuse_each_others_pages(layout, first, second):
    world = Simulation(EIGHT, **LAYOUTS[layout])
    cached(world, ask(world, first, question=[901] * 8))
    assert cached(world, ask(world, second, question=[901] * 40)) == 96


def test_pages_from_the_activation_on_serve_only_the_same_adapter_and_activation():
    world = Simulation(EIGHT)
    question = [901] * 40
    assert cached(world, ask(world, "a", question=question)) == 0
    assert cached(world, ask(world, "a", question=question)) == 128
    for digest, activation in (("b", 100), ("a", 101), ("a", 96), ("", 0)):
        assert cached(world, ask(world, digest, question=question, activation=activation)) == 96
    assert cached(world, ask(world, "a", question=question, activation=0)) == 0
    assert cached(world, ask(world, "b", question=question, cache_salt="other")) == 0


def test_a_forgotten_adapter_leaves_the_bases_pages():
    world = Simulation(EIGHT)
    cached(world, ask(world, "a", question=[901] * 40))
    assert world.scheduler.forget("a")
    assert cached(world, ask(world, "a", question=[901] * 40)) == 96


def test_answers_to_one_prompt_compute_what_follows_the_activation_once():
    world = Simulation(EIGHT, pages=200)
    for _ in range(4):
        ask(world, "a", 20, question=DOCUMENT[:621])
    world.drain()
    assert world.computed_tokens == 640 + 4 * (1 + 1)


def test_different_prompts_on_one_adapter_do_not_wait_for_each_other():
    world = Simulation(EIGHT)
    for salt in "wxyz":
        ask(world, "a", 20, question=[901] * 30, cache_salt=salt)
    assert [len(world.step()) for _ in range(2)] == [4, 4]


def test_an_overflow_after_the_activation_fails_no_other_adapter():
    world = Simulation(EIGHT)
    spoiled, sound = ask(world, "a", question=[OVERFLOWS]), ask(world, "b")
    world.drain()
    assert world.outputs[spoiled.id][-1].error
    assert len(world.tokens(sound)) == 2


def test_a_recurrent_state_is_kept_at_the_activation_however_long_the_rest():
    world = Simulation(EIGHT, **LAYOUTS["recurrent"])
    requests = [ask(world, digest, question=[901] * 200) for digest in "ab"]
    assert [cached(world, request) for request in requests] == [0, 96]
