"""A prompt of 4,096 tokens, alone and beside a running stream. It also measures idling."""

import argparse
import asyncio
import time
from itertools import pairwise

import httpx
import psutil

from . import load, report
from .compare import Figures, medians
from .servers import ADAPTERS
from .systems import serving

PROMPT, OUTPUT, CONTEXT = 4096, 64, 4352
IDLE_SECONDS = 30


def _body(fields: load.Fields, prompt_tokens: int, tokens: int, seed: int) -> load.Fields:
    [[prompt]] = load.make_prompts(1, load.Workload(1, prompt_tokens, seed=seed))
    return load.greedy_stream(tokens) | fields | {"prompt": prompt}


async def _longest_pause(http: httpx.AsyncClient, fields: load.Fields, seed: int) -> float:
    """Both ask for one adapter, since llama.cpp would not run them together otherwise."""
    arrivals: list[float] = []
    stream = asyncio.create_task(load.complete(http, _body(fields, 8, PROMPT, seed), arrivals))
    while not (arrivals or stream.done()):
        await asyncio.sleep(0.01)
    await load.complete(http, _body(fields, PROMPT, 1, seed + 1))
    if stream.done():
        raise load.LoadError("the stream ended before the long prompt") from stream.exception()
    stream.cancel()
    return max(later - earlier for earlier, later in pairwise([*arrivals, time.perf_counter()]))


async def _measure(url: str, fields: load.Fields, repeats: int) -> Figures:
    async with load.connect(url) as http:
        await load.complete(http, _body(fields, 8, 4, repeats))
        runs = []
        for seed in range(repeats):
            timing = await load.complete(http, _body(fields, PROMPT, OUTPUT, seed))
            decoding = (OUTPUT - 1) / (timing.last - timing.first)
            runs.append({"prefill": PROMPT / timing.first, "decoding": decoding})
        return medians(runs) | {"pause": await _longest_pause(http, fields, repeats + 1)}


def _idle_share() -> float:
    """Of one core, for all the processes below this one."""

    def seconds() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    time.sleep(5)
    processes = psutil.Process().children(recursive=True)
    before = seconds()
    time.sleep(IDLE_SECONDS)
    return (seconds() - before) / IDLE_SECONDS


def measure(args: argparse.Namespace) -> None:
    rows = []
    for system in (each for each in ("lorafleet-int4", "llama-q4_0") if each in args.systems):
        with serving(system, args, CONTEXT, slots=2) as (url, server):
            work = _measure(url, server.fields(ADAPTERS[0]), args.repeats)
            figures = asyncio.run(asyncio.wait_for(work, args.timeout))
            idle = f"{_idle_share():.1%}" if system.startswith("lorafleet") else ""
        rows.append([system, *(f"{each:.1f}" for each in figures.values()), idle])
    header = ["System", "Prefill, tokens/s", "Decoding", "Longest pause, s", "Of a core when idle"]
    report.table(f"A prompt of {PROMPT} tokens, with an adapter", header, rows)
