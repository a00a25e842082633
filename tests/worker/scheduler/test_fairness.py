"""How the scheduler divides the batch, the pages, the slots and the steps between tenants."""

from collections import Counter
from random import Random

import pytest
from simulation import ADAPTERS, Simulation

from lorafleet.kernels.weights import Footprint

pytestmark = pytest.mark.slow

MANY = {f"{tenant}{number}": Footprint(1) for tenant in "abcde" for number in range(20)}
SEEDS = [*range(8), 22, 28, 48, 125]  # The last four contest shared, free and single slots.


def run(world, steps):
    for _ in range(steps):
        world.step()


def running(world):
    return Counter(sequence.tenant for sequence in world.scheduler.running)


def some_prompt(random, length):
    return random.choices(range(900), k=length)


@pytest.mark.parametrize("seed", SEEDS)
def test_floods_get_equal_parts_of_the_batch_however_many_adapters_and_requests_they_have(seed):
    """The rule is max-min fairness: no tenant waits while another runs two more than it does."""
    random = Random(seed)
    places = random.randint(6, 24)
    world = Simulation(MANY, pages=4000, slots=100, size=1000, sequences=places)
    asked = {tenant: random.choice([1, 2, 5, 40, 90]) for tenant in "abcde"[: random.randint(2, 5)]}
    for tenant, count in asked.items():
        own = random.choice([[""], [f"{tenant}0"], ["", *(f"{tenant}{n}" for n in range(20))]])
        for _ in range(count):
            world.add(some_prompt(random, 3), 500, random.choice(own), tenant=tenant)
        run(world, random.randint(0, 5))
    run(world, 2 * places)
    shares, preemptions = running(world), world.scheduler.preemptions
    assert shares.total() == min(places, sum(asked.values()))
    assert all(shares[t] == asked[t] or shares[t] + 1 >= max(shares.values()) for t in asked)
    run(world, 20)
    assert world.scheduler.preemptions == preemptions  # It has settled.


@pytest.mark.parametrize("seed", SEEDS)
def test_a_quiet_tenant_is_answered_within_a_few_steps_whatever_another_sends(seed):
    random = Random(seed)
    limits = {"slots": random.randint(2, 4), "sequences": random.randint(2, 8), "tokens": 32}
    world = Simulation(MANY, pages=random.choice([70, 400]), **limits)
    own = random.choice([[""], ["a0"], [f"a{n}" for n in range(20)]])
    longest = random.choice([3, 30, 400])

    def flooded_step():
        while len(world.open) < 30:
            prompt = some_prompt(random, random.randint(1, longest))
            world.add(prompt, random.choice([1, 100]), random.choice(own), tenant="loud")
        world.step()

    for _ in range(6):
        for _ in range(random.randint(1, 15)):
            flooded_step()
        digest = random.choice(["", "b0", "b1", own[0]])
        request = world.add(some_prompt(random, 8), 3, digest, tenant="quiet")
        for _ in range(6):
            flooded_step()
        assert len(world.tokens(request)) == 3


@pytest.mark.parametrize("seed", SEEDS)
def test_nobody_starves_and_little_is_recomputed_while_every_tenant_floods(seed):
    random = Random(seed)
    limits = {"slots": random.randint(1, 3), "heads": 1, "sequences": random.choice([2, 10])}
    world = Simulation(ADAPTERS, pages=random.choice([8, 40]), size=55, tokens=32, **limits)
    habits = {
        tenant: (random.sample(["", *ADAPTERS], random.randint(1, 4)), random.choice([2, 90]))
        for tenant in "abc"
    }
    added = []
    for step in range(500):
        for tenant, (digests, longest) in habits.items():
            if sum(each.tenant == tenant for each in world.open.values()) < 5:
                prompt = some_prompt(random, random.randint(1, longest))
                fields = random.randint(1, 9), random.choice(digests)
                added.append((step, world.add(prompt, *fields, tenant=tenant)))
        assert world.step()
    assert not [request for step, request in added if step < 200 and request.id in world.open]
    assert world.scheduler.preemptions < len(added)


def test_long_prompts_take_their_part_of_the_pages_and_not_of_the_batch():
    world, random = Simulation(pages=100, sequences=20), Random(0)
    for tenant, length, count in (("long", 380, 10), ("short", 3, 40)):
        for _ in range(count):
            world.add(some_prompt(random, length), 20, tenant=tenant)
        run(world, 6)
    # Half of the pages, and at least half of the batch.
    assert running(world)["long"] in (2, 3) and running(world)["short"] >= 10


def test_a_tenant_never_gives_up_its_last_sequence():
    world = Simulation(pages=8)
    large = world.add(range(120), 8, tenant="large")
    world.step()
    for _ in range(7):
        world.add([1], 1, tenant="small")
        world.step()
    assert len(world.tokens(large)) == 8 and not world.scheduler.preemptions


def test_one_long_prompt_and_many_short_ones_are_read_at_about_the_same_rate():
    world, random = Simulation(pages=1000, tokens=40), Random(0)
    world.add(some_prompt(random, 3000), tenant="long")
    world.step()
    for _ in range(300):
        world.add(some_prompt(random, 10), tenant="short")
    tenants, read = {number: each.tenant for number, each in world.open.items()}, Counter()
    for _ in range(20):
        for chunk in world.step():
            read[tenants[chunk.request_id]] += len(chunk.token_ids)
    assert read == {"long": 400, "short": 400}


def test_a_tenant_that_holds_every_slot_gives_up_half_of_them_and_no_more():
    world = Simulation(MANY, slots=6, pages=400)
    for tenant in "ab":
        for number in range(20):
            world.add([1], 100, f"{tenant}{number}", tenant=tenant)
        run(world, 10)
    assert running(world) == {"a": 3, "b": 3} and world.scheduler.preemptions == 3


def test_a_tenant_that_waits_for_slots_drains_its_own_and_not_a_quiet_tenants():
    world = Simulation(MANY, slots=3)
    world.add([1], 100, "b0", tenant="quiet")
    world.step()
    for number in range(20):
        world.add([1], 100, f"a{number}", tenant="loud")
    run(world, 3)
    request = world.add([1], 1, "b0", tenant="quiet")
    world.step()
    assert world.tokens(request)


def test_a_busy_tenants_second_adapter_gets_a_slot_beside_a_lighter_tenants_endless_line():
    world, random = Simulation(MANY, slots=2, pages=400), Random(0)
    for step in range(60):
        world.add([1], 9, "a0", tenant="busy")
        world.add([1], 3, f"b{random.randrange(20)}", tenant="light")
        if step == 20:
            request = world.add([1], 1, "a1", tenant="busy")
        world.step()
    assert world.tokens(request)


def test_tenants_take_turns_at_loading_adapters():
    world = Simulation()
    for digest in ("a0", "a1", "a2", "b0", "b1", "c0"):
        world.add([1], 1, digest, tenant=digest[0])
    assert [ref.digest for ref in world.scheduler.wanted()] == ["a0", "b0", "c0", "a1", "b1", "a2"]
