"""Two replicas of two ranks each, under mixed traffic and changes, while their parts are killed.

By default it kills each kind of part once. `make soak` sets SOAK_MINUTES, for which the kills go
on, and SOAK_SEED chooses other draws.
"""

import os
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from random import Random

import clusters
import pytest
import servers
import tiny
from clusters import wait_for
from soak import known, vitals
from soak.callers import Callers
from soak.registrar import KEPT_VERSIONS, Registrar

pytestmark = pytest.mark.cluster

MINUTES = float(os.environ.get("SOAK_MINUTES", 0))
SEED = int(os.environ.get("SOAK_SEED", 0))
CALLERS = 8
VICTIMS = ("replica", "Redis", "rank")


@contextmanager
def traffic(callers, registrar, random):
    """Keep calling and changing adapters. Yields an event that thins the traffic while set."""
    thin = threading.Event()

    def paced(action, pause):
        time.sleep(0.5 if thin.is_set() else pause)
        action()

    calls = [partial(callers.call, Random(random.random())) for _ in range(CALLERS)]
    requests = [partial(paced, call, 0) for call in calls]
    with servers.repeating([*requests, partial(paced, registrar.change, 0.1)]):
        yield thin


def kill(server, victim, spared):
    """Kill one part, and return a function that says whether its successor serves."""

    def redis_pids():
        names = "redis-server", "valkey-server"
        return {process.pid for process in server.processes() if process.info["name"] in names}

    if victim == "Redis":
        pid = min(redis_pids())
        os.kill(pid, signal.SIGKILL)
        return lambda: redis_pids() - {pid} and server.http.get("/v1/adapters").is_success
    (other,) = wait_for(lambda: [r for r in server.replicas() if r["id"] != spared])
    os.kill(other["pids"][1 if victim == "rank" else 0], signal.SIGKILL)
    return lambda: {replica["id"] for replica in server.replicas()} - {spared, other["id"]}


def test_nothing_is_wrong_lost_hung_or_leaked_while_parts_are_killed(tmp_path):
    base, root = tiny.make_base(tmp_path / "base", max_position_embeddings=4096), tmp_path / "root"
    prompts, random = known.make_prompts(), Random(SEED)
    tunes = known.make_tunes(root, base, prompts)
    most_tokens = {prompt: min(len(tune.answers[prompt]) for tune in tunes) for prompt in prompts}
    flags = ["--replicas=2", "--tensor-parallel-size=2", "--max-loras=3", "--max-heads=2"]
    flags += [f"--keep-versions={KEPT_VERSIONS}", f"--adapter-root={root}", "--kv-cache-gib=0.005"]
    with clusters.serving(base, tmp_path / "data", *flags) as server:
        registrar = Registrar(server, root, tunes[1:], Random(random.random()))
        callers = Callers(server, registrar, tunes[0], prompts, most_tokens)
        # A kill would hide a leak, so one replica is spared.
        spared, kills, samples = server.replicas()[0]["id"], Counter(), []
        began, moves = time.monotonic(), 0
        # A short run's kills may all miss the requests, so it goes on until one has moved.
        while kills.total() < len(VICTIMS) * (1 if moves else 4) or (
            time.monotonic() < began + 60 * MINUTES
        ):
            victim = VICTIMS[kills.total() % len(VICTIMS)]
            with traffic(callers, registrar, random) as thin:
                time.sleep(random.uniform(0.2, 1) * min(2 + 3 * MINUTES, 30))
                replaced = kill(server, victim, spared)
                if not MINUTES:  # On few cores, full traffic would triple a successor's start.
                    thin.set()
                wait_for(replaced, pause=0.5)
                thin.clear()
                time.sleep(2)
            kills[victim] += 1
            callers.assert_every_answer_was_right()
            registrar.assert_nothing_is_lost()
            server.wait_for_load(running=0)
            wait_for(lambda: not server.metric("kv_cache_usage_ratio"))
            samples.append(vitals.measure(server, spared, registrar.kept))
            shown = (f"{part} {value:.0f} {unit}" for (part, unit), value in samples[-1].items())
            print(f"{time.monotonic() - began:.0f} s:", ", ".join(shown), flush=True)
            moves = server.metric("request_moves_total")
        print(dict(kills), dict(registrar.done), dict(callers.done), f"{moves:.0f} moves", sep="\n")
        assert moves and callers.done["checked against PEFT"] and registrar.done["replaced"]
        assert vitals.growth(samples, warm=MINUTES > 0) == {}
        server.process.terminate()
        server.assert_clean_exit()
