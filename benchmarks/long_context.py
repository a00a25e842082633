"""A prompt of 4,096 tokens, alone and beside a running stream. It also measures idling."""

import argparse
import asyncio
import statistics
import time
from itertools import pairwise

import httpx
import psutil

from . import load, report
from .compare import Figures, medians
from .servers import ADAPTERS
from .systems import serving

PROMPT, OUTPUT, CONTEXT = 4096, 64, 4352
IDLE_SECONDS = 15
SYSTEMS = ("llama-q4_0", "lorafleet-int4")


def _body(fields: load.Fields, prompt_tokens: int, tokens: int, seed: int) -> load.Fields:
    [[prompt]] = load.make_prompts(1, load.Workload(1, prompt_tokens, seed=seed))
    return load.greedy_stream(tokens) | fields | {"prompt": prompt}


async def _beside_a_stream(http: httpx.AsyncClient, fields: load.Fields) -> Figures:
    """Both ask for one adapter, since llama.cpp would not run them together otherwise."""
    arrivals: list[float] = []
    stream = asyncio.create_task(load.complete(http, _body(fields, 8, PROMPT, 2), arrivals))
    while not (arrivals or stream.done()):
        await asyncio.sleep(0.01)
    timing = await load.complete(http, _body(fields, PROMPT, 1, 3))
    if stream.done():
        raise load.LoadError("the stream ended before the long prompt") from stream.exception()
    stream.cancel()
    pauses = (later - earlier for earlier, later in pairwise([*arrivals, time.perf_counter()]))
    return {"Prefill beside a stream": PROMPT / timing.first, "Its longest pause, s": max(pauses)}


async def _measure(url: str, fields: load.Fields) -> Figures:
    async with load.connect(url) as http:
        await load.complete(http, _body(fields, 8, 4, 0))
        timing = await load.complete(http, _body(fields, PROMPT, OUTPUT, 1))
        decoding = (OUTPUT - 1) / (timing.last - timing.first)
        alone = {"Prefill, tokens/s": PROMPT / timing.first, "Decoding": decoding}
        return alone | await _beside_a_stream(http, fields)


def _idle_share() -> float:
    """Of one core, for all the processes below this one."""

    def seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    time.sleep(2)
    processes = psutil.Process().children(recursive=True)
    before = seconds()
    time.sleep(IDLE_SECONDS)
    return (seconds() - before) / IDLE_SECONDS


def measure(args: argparse.Namespace) -> None:
    runs: dict[str, list[Figures]] = {system: [] for system in SYSTEMS if system in args.systems}
    idle = []
    for system in list(runs) * args.repeats:
        with serving(system, args, CONTEXT, slots=2) as (url, server):
            work = _measure(url, server.fields(ADAPTERS[0]))
            runs[system].append(asyncio.run(asyncio.wait_for(work, args.timeout)))
            if system.startswith("lorafleet"):
                idle.append(_idle_share())
    if results := {system: medians(turns) for system, turns in runs.items()}:
        rows = [
            [name, *(f"{x:.1f}" for x in figures.values())] for name, figures in results.items()
        ]
        header = ["System", *next(iter(results.values()))]
        report.table(f"A prompt of {PROMPT} tokens, with an adapter", header, rows)
    if idle:
        print(f"\nAn idle fleet uses {statistics.median(idle):.1%} of one core.")
