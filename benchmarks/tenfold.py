"""Time and memory at ten times the usual size, on SmolLM2-135M in int4.

Each size has a fresh server. Memory is what its replica has gained by the end, since it keeps the
pages and the adapters that it has used.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from . import load, machine, report, servers
from .watched import Watched, watched

MARGIN = 1.3
"""For the machine's noise."""
# Multiply-adds of SmolLM2-135M's layers: in int8 for a token, and in float32 for each pair of
# tokens in attention.
_FOR_A_TOKEN, _FOR_A_PAIR = 106e6, 2 * 576 * 30


class Job(NamedTuple):
    """One kind of work, with its usual size."""

    usual: int
    run: Callable[[Watched, int], object]
    work: Callable[[int, float], float] = lambda size, float_cost: size
    """How its arithmetic grows, if a multiply-add in float32 costs that many in int8."""


def _complete(server: Watched, model: str = servers.BASE, clients: int = 1, **sizes: int) -> None:
    load.run(server.url, [{"model": model}] * clients, load.Workload(rounds=1, **sizes))


def _serve_rank(server: Watched, lora_rank: int) -> None:
    server.register("wide", 0, lora_rank=lora_rank)
    _complete(server, "wide")


def _serve_adapters(server: Watched, count: int) -> None:
    def serve(number: int) -> None:
        server.register(f"a{number}", number)
        server.ask(f"a{number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(count)))


JOBS = {
    "Tokens in a prompt": Job(
        800,
        lambda server, tokens: _complete(server, prompt_tokens=tokens, output_tokens=1),
        lambda tokens, float_cost: tokens * _FOR_A_TOKEN + tokens**2 / 2 * _FOR_A_PAIR * float_cost,
    ),
    "Concurrent requests": Job(16, lambda server, clients: _complete(server, clients=clients)),
    "LoRA rank": Job(32, _serve_rank),
    "Adapters": Job(100, _serve_adapters),
}


def _cost(workdir: Path, job: Job, size: int) -> tuple[float, float]:
    with watched(workdir) as server:
        _complete(server, prompt_tokens=256, output_tokens=4, seed=1)
        before, began = server.megabytes(), time.perf_counter()
        job.run(server, size)
        return time.perf_counter() - began, server.megabytes() - before


def measure(workdir: Path) -> bool:
    rows, met, ceilings = [], True, machine.ceilings(workdir)
    float_cost = ceilings.int8_products / ceilings.float_products if ceilings else 1
    print(f"At this machine's ceilings, float32 costs {float_cost:.1f} times as much as int8.")
    for name, job in JOBS.items():
        sizes = job.usual, 10 * job.usual
        seconds, megabytes = zip(*(_cost(workdir, job, size) for size in sizes), strict=True)
        needs = job.work(sizes[1], float_cost) / job.work(sizes[0], float_cost), 10
        rows.append([name, "{:,} and {:,}".format(*sizes)])
        for (small, large), need in zip((seconds, megabytes), needs, strict=True):
            rows[-1] += f"{small:.1f} and {large:.1f}", f"{large / small:.1f} ({need:.0f})"
            met &= large / small <= MARGIN * need
    header = ["What grows", "Sizes", "Seconds", "Ratio", "MB", "Ratio"]
    report.table("In brackets, what the job itself needs", header, rows)
    return met
