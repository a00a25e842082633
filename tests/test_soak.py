"""Two replicas of two ranks each, under mixed traffic and changes, while their parts are killed.

It lasts one minute. `make soak` sets SOAK_MINUTES, and SOAK_SEED chooses other draws.
"""

import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from random import Random

import pytest
import servers
import tiny
from soak import known, vitals
from soak.callers import Callers
from soak.registrar import KEPT_VERSIONS, Registrar

pytestmark = pytest.mark.slow

MINUTES, SEED = float(os.environ.get("SOAK_MINUTES", 1)), int(os.environ.get("SOAK_SEED", 0))
CALLERS = 8
VICTIMS = ("replica", "Redis", "rank")


@contextmanager
def traffic(callers, registrar, random):
    stop = threading.Event()

    def repeat(action, pause=0):
        while not stop.wait(pause):
            action()

    with ThreadPoolExecutor(CALLERS + 1) as pool:
        calls = (partial(callers.call, Random(random.random())) for _ in range(CALLERS))
        threads = [pool.submit(repeat, call) for call in calls]
        threads.append(pool.submit(repeat, registrar.change, 0.1))
        try:
            yield
        finally:
            stop.set()
    for thread in threads:
        thread.result()


def kill_and_await_successor(server, victim, lasting):
    def redis():
        names = "redis-server", "valkey-server"
        return {each.pid for each in server.processes() if each.info["name"] in names}

    if victim == "Redis":
        os.kill(pid := min(redis()), signal.SIGKILL)
        servers.wait_for(lambda: redis() - {pid} and server.http.get("/v1/adapters").is_success)
    else:
        (other,) = servers.wait_for(lambda: [r for r in server.replicas() if r["id"] != lasting])
        os.kill(other["pids"][victim == "rank"], signal.SIGKILL)
        before = {lasting, other["id"]}
        servers.wait_for(lambda: {each["id"] for each in server.replicas()} - before, pause=1)


def test_nothing_is_wrong_lost_hung_or_leaked_while_parts_are_killed(tmp_path):
    base, root = tiny.make_base(tmp_path / "base", max_position_embeddings=4096), tmp_path / "root"
    prompts, random = known.make_prompts(), Random(SEED)
    tunes = known.make_tunes(root, base, prompts)
    most_tokens = {prompt: min(len(each.answers[prompt]) for each in tunes) for prompt in prompts}
    flags = ["--replicas=2", "--tensor-parallel-size=2", "--max-loras=3", "--max-heads=2"]
    flags += [f"--keep-versions={KEPT_VERSIONS}", f"--adapter-root={root}", "--kv-cache-gib=0.005"]
    with servers.serving(base, tmp_path / "data", *flags) as server:
        registrar = Registrar(server, root, tunes[1:], Random(random.random()))
        callers = Callers(server, registrar, tunes[0], prompts, most_tokens)
        # A kill would hide a leak, so one replica is spared.
        lasting, kills, samples = server.replicas()[0]["id"], Counter(), []
        began, moves = time.monotonic(), 0
        # A short run's kills may all miss the requests, so it goes on until one has moved.
        while kills.total() < len(VICTIMS) * (1 if moves else 4) or (
            time.monotonic() < began + 60 * MINUTES
        ):
            victim = VICTIMS[kills.total() % len(VICTIMS)]
            with traffic(callers, registrar, random):
                time.sleep(random.uniform(0.2, 1) * min(3 * MINUTES, 30))
                kill_and_await_successor(server, victim, lasting)
                time.sleep(2)
            kills[victim] += 1
            callers.assert_every_answer_was_right()
            registrar.assert_nothing_is_lost()
            server.wait_for_load(running=0)
            servers.wait_for(lambda: not server.metric("kv_cache_usage_ratio"))
            samples.append(vitals.measure(server, lasting, registrar.kept))
            shown = (f"{part} {value:.0f} {unit}" for (part, unit), value in samples[-1].items())
            print(f"{time.monotonic() - began:.0f} s:", ", ".join(shown), flush=True)
            moves = server.metric("request_moves_total")
        print(dict(kills), dict(registrar.done), dict(callers.done), f"{moves:.0f} moves", sep="\n")
        assert moves and callers.done["checked against PEFT"] and registrar.done["replaced"]
        assert vitals.growth(samples) == {}
        server.process.terminate()
        server.assert_clean_exit()
