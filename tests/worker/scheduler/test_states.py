"""Recurrent states and their snapshots. The simulation checks the history of every state read."""

from collections import Counter
from itertools import pairwise, product
from random import Random

import pytest
from simulation import CONSTRAINED, OVERFLOWS, PLAIN, Simulation

from lorafleet.worker.scheduler.kv_cache import most_pages
from lorafleet.worker.scheduler.states import LEAST_STATES, most_sequences, snapshot_lengths

both_ways = pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlapped"])


def hybrid(states=64, pages=1000, **settings):
    sequences = most_sequences(states)
    return Simulation(PLAIN, pages=pages, recurrent_states=states, sequences=sequences, **settings)


def cached(world, prompt, max_tokens=1, **fields):
    request = world.add(prompt, max_tokens, **fields)
    world.drain()
    return world.outputs[request.id][-1].cached_tokens


@both_ways
@pytest.mark.parametrize("windows", [[None], [None, 20], []], ids=str)
def test_the_same_prompt_is_resumed_near_its_end(overlap, windows):
    world = hybrid(overlap=overlap, windows=windows)
    assert [cached(world, range(300)) for _ in range(3)] == [0, 288, 288]


def test_a_snapshot_belongs_to_one_adapter_and_one_salt():
    world = hybrid()
    owners = [{}, {"digest": "a"}, {"digest": "b"}, {"digest": "a", "cache_salt": "s"}]
    assert [cached(world, range(100), **owner) for owner in owners * 2] == [0] * 4 + [80] * 4
    world.scheduler.forget("a")
    assert cached(world, range(100), digest="a") == 0


@pytest.mark.parametrize(("question", "guessed"), [(20, 944), (100, 832), (500, 832)])
def test_a_system_prompt_is_mostly_reused_the_second_time_and_wholly_after_that(question, guessed):
    world = hybrid()
    prompts = [[*range(1, 999), *[1000 + n] * question] for n in range(4)]
    assert [cached(world, prompt) for prompt in prompts] == [0, guessed, 992, 992]


@both_ways
@pytest.mark.parametrize("constraints", [None, CONSTRAINED], ids=["free", "constrained"])
@pytest.mark.parametrize(("length", "expected"), [(60, 144), (61, 160), (70, 160)])
def test_the_next_turn_resumes_from_the_end_of_the_answer(overlap, constraints, length, expected):
    world = hybrid(overlap=overlap)
    first = world.add(range(100), length, constraints=constraints)
    world.drain()
    assert cached(world, [*range(100), *world.tokens(first), 8, 9]) == expected


@pytest.mark.parametrize("length", range(96, 112))
def test_the_next_turn_resumes_though_the_template_drops_the_thinking(length):
    world, history, opening = hybrid(), list(range(length)), [50, 51, 52, 53]
    cached(world, [*history, *opening], 50)
    assert cached(world, [*history, *[60] * 40]) > length - 24


@both_ways
def test_answers_to_one_prompt_compute_it_once(overlap):
    world = hybrid(overlap=overlap, tokens=2048)
    for _ in range(8):
        world.add(range(500))
    world.drain()
    assert world.computed_tokens == 480 + 8 * 20


def test_questions_that_come_together_share_their_system_prompt():
    world = hybrid(tokens=2048)
    for number in range(8):
        world.add([*range(800), *[1000 + number] * 30])
    world.drain()
    assert world.computed_tokens == 800 + 48 + 8 * 30


def test_waiting_for_a_snapshot_holds_up_no_other_tenant_or_adapter():
    world = hybrid(tokens=2048)
    first, _ = world.add(range(500)), world.add(range(500))
    others = world.add(range(500), tenant="acme"), world.add(range(500), digest="a")
    assert {chunk.request_id for chunk in world.step()} == {each.id for each in (first, *others)}


def test_the_least_recently_used_snapshot_goes_first():
    world = hybrid(states=6)
    popular, others = range(50), [range(first, first + 50) for first in range(1, 9)]
    cached(world, popular)
    for prompt in others:
        cached(world, prompt)
        assert cached(world, popular) == 32
    assert (cached(world, others[-1]), cached(world, others[0])) == (32, 0)


@pytest.mark.parametrize("sequences", [4, 12])
def test_long_answers_do_not_flush_the_snapshots(sequences):
    world = hybrid(states=16)
    cached(world, range(50))
    for number in range(sequences):
        world.add([100 + number], 200)
    world.drain()
    assert cached(world, range(50)) == 32


def test_a_sequence_that_gives_up_its_row_resumes_from_its_answer_so_far():
    world = Simulation(recurrent_states=16, sequences=3)
    for number in range(3):
        world.add([number] * 10, 100, tenant="acme")
    for _ in range(60):
        world.step()
    world.add([7], tenant="bolt")
    world.drain()
    assert world.scheduler.preemptions == 1
    assert world.computed_tokens == 3 * 109 + 1 + (69 - 64)


@pytest.mark.parametrize("states", [2, 8], ids=["no spare state", "a spare state"])
def test_a_token_that_is_repeated_for_a_late_mask_enters_the_state_once(states):
    world = hybrid(states, overlap=True)
    request = world.add(range(10), 40, constraints=CONSTRAINED)
    for step in range(200):
        world.masks.late = {request.id} if step % 3 == 1 else set()
        world.step()
    assert len(world.tokens(request)) == 40
    assert (world.computed_tokens > 10 + 39) == (states > 2)


def test_sequences_with_grammars_leave_states_for_another_tenant():
    world = hybrid(8, overlap=True)
    for number in range(6):
        world.add([number], 100, constraints=CONSTRAINED, tenant="acme")
    for _ in range(5):
        world.step()
    light = world.add([7], tenant="bolt")
    assert light.id in {chunk.request_id for _ in range(2) for chunk in world.step()}


def test_a_small_pool_whose_rows_are_all_busy_still_takes_a_prompts_snapshot():
    world = hybrid(states=4)
    world.add([1], 50)
    world.add(range(100), 50)
    world.drain()
    assert cached(world, range(100)) == 80


def test_a_small_pool_still_guesses_at_a_new_prefix():
    world = hybrid(states=4)
    prompts = [[*range(400), *[1000 + number] * 30] for number in range(3)]
    assert [cached(world, prompt, 50) for prompt in prompts] == [0, 352, 400]


@both_ways
def test_the_smallest_pool_serves_a_chats_turns(overlap):
    world = hybrid(LEAST_STATES, overlap=overlap)
    assert [cached(world, range(length), 40) for length in (100, 200, 300)] == [0, 80, 192]


def test_an_overflow_retracts_its_snapshots():
    world, prompt = hybrid(), [OVERFLOWS, *range(100)]
    for _ in range(2):
        assert cached(world, prompt) == 0
    assert not world.scheduler.preemptions


def test_a_prefix_that_is_longer_than_its_question_has_a_snapshot_of_two_thirds():
    for prefix, question in product(range(160, 3200, 37), [1, 9, 30, 70, 150, 300, 700, 1500]):
        if question < prefix:
            lengths = snapshot_lengths(prefix + question, 0, 0, most_guesses=8)
            assert any(2 * prefix <= 3 * length <= 3 * prefix for length in lengths)


@pytest.mark.parametrize("states", [4, 6, 9, 12, 24])
def test_guesses_do_not_flush_a_system_prompt_from_a_small_pool(states):
    world = hybrid(states)
    prompts = [[*range(160), *[1000 + number] * 1200] for number in range(4)]
    assert [cached(world, prompt) for prompt in prompts][2:] == [160, 160]


def test_a_prefill_stops_seldom_and_never_for_a_few_tokens():
    assert snapshot_lengths(39, 0, 0, most_guesses=8) == []
    assert snapshot_lengths(128, 0, 0, most_guesses=8) == [112]
    for prompt in (40, 100, 1000, 250_000):
        lengths = snapshot_lengths(prompt, 0, prompt // 32 * 16, most_guesses=8)
        assert 0 < len(lengths) <= 8 and prompt - 48 < lengths[-1] < prompt
        assert all(after - before >= 32 for before, after in pairwise([0, *lengths]))


@both_ways
@pytest.mark.parametrize("states", [pytest.param(2, marks=pytest.mark.slow), 5, 24])
def test_under_random_traffic_every_state_has_its_sequences_history(states, overlap):
    seen = Counter()
    for seed in range(3):
        random = Random(seed)
        tokens, windows = random.choice([7, 48, 512]), [[None], [None, 20], []][seed]
        pages = most_pages(windows, tokens, 300) + 1
        world = hybrid(states, pages, windows=windows, tokens=tokens, overlap=overlap)
        texts = [random.choices(range(7), k=150) for _ in range(2)]
        texts.append([*texts[0][:70], OVERFLOWS, *texts[0]])
        for _ in range(24):
            request = world.add(
                random.choice(texts)[: random.choice([30, 90, 130, 200])],
                random.choice([1, 20, 70]),
                random.choice(["", "", "a"]),
                tenant=random.choice(["", "acme"]),
                constraints=random.choice([None, CONSTRAINED]),
                end_ids=random.choice([frozenset(), frozenset([3])]),
                score_prompt=random.random() < 0.1,
            )
            for _ in range(random.randrange(25)):
                world.masks.late = {own for own in world.open if random.random() < 0.2}
                world.step()
            texts.append([*request.prompt, *world.tokens(request), 1])
            if world.open and random.random() < 0.1:
                world.abort(random.choice(list(world.open)))
        world.masks.late = set()
        world.drain()
        cache = world.scheduler.cache
        assert cache.pool.used == cache.states.pool.used == 0
        seen["resumed"] += sum(
            bool(outputs[0].cached_tokens) for outputs in world.outputs.values() if outputs
        )
        seen["preempted"] += world.scheduler.preemptions
    assert seen["resumed"] and (seen["preempted"] or states == 2), seen
