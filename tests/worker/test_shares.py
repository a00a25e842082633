"""The rule by which tenants divide whatever is limited."""

import asyncio
import threading
from collections import deque
from random import Random

import pytest

from lorafleet.worker.shares import Shares, Turns

LIMIT = 4096


def fill(shares, tenant, amount=1):
    taken = 0
    while shares.admits(tenant, amount, LIMIT):
        shares.add(tenant, amount)
        taken += amount
    return taken


def test_a_lone_tenant_gets_the_limit_and_no_row_of_floods_shuts_out_the_next():
    shares = Shares()
    taken = [fill(shares, str(tenant)) for tenant in range(80)]
    assert taken[:2] == [LIMIT, LIMIT // 3] and min(taken) > 0 and shares.total < 2 * LIMIT


@pytest.mark.parametrize("seed", range(5))
def test_tenants_that_keep_asking_end_with_equal_parts_however_often_they_ask(seed):
    random, shares, queue = Random(seed), Shares(), deque()
    tenants = [str(number) for number in range(random.randint(2, 6))]
    for _ in range(3000):
        # The first is always first in line, and the others ask now and then.
        for tenant in (tenants[0], random.choice(tenants)):
            queue += [tenant] * (fill(shares, tenant, 16) // 16)
        assert shares.total <= 2 * LIMIT
        ended = queue[index := random.randrange(len(queue))]
        del queue[index]
        shares.add(ended, -16)
    assert all(abs(shares[tenant] - LIMIT / len(tenants)) < LIMIT / 20 for tenant in tenants)


def test_turns_alternate_between_tenants_and_each_ones_come_in_order():
    async def order():
        turns, served = Turns(1), []

        async def work(name):
            async with turns.turn(name[0]):
                served.append(name)
                await asyncio.sleep(0)

        await asyncio.gather(*map(work, ["a1", "a2", "a3", "a4", "b1", "b2", "c1"]))
        return served

    assert asyncio.run(order()) == ["a1", "a2", "b1", "c1", "a3", "b2", "a4"]


def test_turns_that_are_held_for_long_keep_no_other_tenant_waiting():
    async def beside_a_flood():
        turns = Turns(6)
        flood = [asyncio.create_task(turns.acquire("loud")) for _ in range(20)]
        await asyncio.sleep(0)
        await asyncio.wait_for(turns.acquire("quiet"), 10)
        return sum(task.done() for task in flood)

    assert asyncio.run(beside_a_flood()) == 6


@pytest.mark.parametrize("granted", [False, True])
def test_a_cancelled_waiter_passes_its_turn_on(granted):
    async def cancel():
        turns = Turns(1)
        await turns.acquire("a")
        gone, last = (asyncio.create_task(turns.acquire(tenant)) for tenant in "bc")
        await asyncio.sleep(0)
        if granted:
            turns.release("a"), gone.cancel()
        else:
            gone.cancel(), turns.release("a")
        await asyncio.wait_for(last, 10)
        return gone.cancelled()

    assert asyncio.run(cancel())


def test_a_turn_on_a_thread_lasts_until_its_work_ends_though_the_caller_has_left():
    async def hang_up_and_ask_again():
        turns, began, may_end = Turns(1), asyncio.Event(), threading.Event()
        loop = asyncio.get_running_loop()

        def slow():
            loop.call_soon_threadsafe(began.set)
            may_end.wait(20)

        first = asyncio.create_task(turns.in_thread("loud", slow))
        await began.wait()
        first.cancel()
        await asyncio.wait([first])
        second = asyncio.create_task(turns.acquire("loud"))
        await asyncio.sleep(0)
        overlapped = second.done()
        may_end.set()
        await second
        return overlapped

    assert not asyncio.run(hang_up_and_ask_again())
