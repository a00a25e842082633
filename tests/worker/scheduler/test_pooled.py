"""How the scheduler runs pooled requests."""

import pytest
from simulation import Simulation, hidden_states, states

from lorafleet.kernels.weights import Footprint
from lorafleet.models.tasks.pooled import PooledRange

PROMPT = [n % 7 for n in range(100)]
both_ways = pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlapped"])


@both_ways
@pytest.mark.parametrize("reduction", ["each", "mean"])
def test_a_preempted_request_counts_every_token_once(overlap, reduction):
    world = Simulation(pages=8, tokens=10, overlap=overlap)
    world.add([1] * 10, 20)  # Its second page is one of those that the pooled request holds.
    request = world.add(PROMPT, pooled=PooledRange(20, 100, reduction))
    while not world.scheduler.preemptions:
        world.step()
    [preempted] = world.scheduler.waiting.heads()
    assert preempted.id == request.id and preempted.computed > 48
    world.drain()
    [output], rows = world.outputs[request.id], hidden_states(states(request, PROMPT, 0))[20:]
    assert output.pooled == pytest.approx(rows if reduction == "each" else rows.mean(0)[None])


@pytest.mark.parametrize("recurrent_states", [0, 8])
@pytest.mark.parametrize(("start", "cached"), [(99, 80), (85, 80), (0, 0)])
def test_a_prefix_is_reused_up_to_the_first_pooled_position(recurrent_states, start, cached):
    world = Simulation(windows=[None, 20], recurrent_states=recurrent_states)
    for prompt in (PROMPT, [*PROMPT[:90], *[9] * 10]):
        request = world.add(prompt, pooled=PooledRange(start, 100, "mean"))
        world.drain()
    assert world.outputs[request.id][0].cached_tokens == cached


def test_a_prefill_does_not_stop_for_a_snapshot_that_no_like_request_could_use():
    world = Simulation(recurrent_states=8)
    world.add(PROMPT, pooled=PooledRange(0, 100, "mean"))
    assert [len(chunk.token_ids) for chunk in world.step()] == [100]


def test_tokens_after_the_last_pooled_one_are_not_computed_but_choose_the_rotary_set():
    world = Simulation(long_after=40)
    world.add(PROMPT, pooled=PooledRange(0, 1))
    assert [(chunk.token_ids, chunk.rotary_set) for chunk in world.step()] == [(PROMPT[:1], 1)]


@both_ways
@pytest.mark.parametrize("adapters", [1, 16, 64])
def test_steps_stay_full_however_many_adapters_share_the_slots(overlap, adapters):
    footprints = {str(n): Footprint(1) for n in range(adapters)}
    world = Simulation(footprints, slots=16, overlap=overlap)
    for n in range(64):
        world.add([n] * 64, digest=str(n % adapters), pooled=PooledRange(63, 64))
    assert [len(world.step()) for _ in range(17)] == [4] * 16 + [0]
    assert not world.open
