"""Runs the same scenarios on several multi-LoRA systems, and keeps the median of several runs."""

import argparse
import fcntl
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

from . import load
from .servers import ADAPTERS, BASE, SLOTS
from .systems import started

SCENARIOS = {  # The model that each client asks for.
    "solo-base": [BASE],
    "solo-adapter": ADAPTERS[:1],
    "batch-base": [BASE] * SLOTS,
    "batch-one": ADAPTERS[:1] * SLOTS,
    "batch-distinct": ADAPTERS,
}
SLOW = ("vllm", "peft")
"""They always get half as many requests, or they would take an hour on two cores."""

Figures = dict[str, float]
Results = dict[str, dict[str, Figures]]  # By system, then scenario.


def medians(runs: Sequence[Mapping[str, float]]) -> Figures:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def measure(system: str, args: argparse.Namespace) -> Iterator[tuple[str, Figures]]:
    with started(system, args) as run:
        for scenario in args.scenarios:
            if system.startswith("engine") and scenario != "batch-distinct":
                continue
            models, seed = SCENARIOS[scenario], 2 * list(SCENARIOS).index(scenario)
            rounds = (4 if len(models) == 1 else 2) // (2 if args.quick or system in SLOW else 1)
            work = load.Workload(rounds=rounds, seed=seed, timeout=args.timeout)
            warm_up = replace(work, rounds=1, prompt_tokens=8, output_tokens=4, seed=seed + 1)
            with open(args.lock or os.devnull, "a") as lock:
                if args.lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                run(models, warm_up)
                result = run(models, work)
            yield scenario, asdict(result)


def compare(args: argparse.Namespace) -> Results:
    """The systems take turns, so that a slow spell of the machine spoils only one run of each."""
    runs: dict[str, dict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    for system in args.systems * args.repeats:
        for scenario, figures in measure(system, args):
            print(system, scenario, json.dumps(figures), file=sys.stderr)
            runs[system][scenario].append(figures)
            args.output.write_text(json.dumps(runs, indent=2) + "\n")
    return {
        system: {scenario: medians(turns) for scenario, turns in scenarios.items()}
        for system, scenarios in runs.items()
    }
