"""Compare this checkout with another install of lorafleet, in the scenarios of `make bench`.

Both servers stay up, and take turns at each scenario in alternating order. That shows a change of
a few percent, which the machine's noise hides when each system runs its scenarios in one go.
"""

import argparse
import shlex
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from . import load, prepare, report, servers
from .compare import SCENARIOS

WORKDIR = Path(__file__).resolve().parents[1] / ".cache/bench"


def start(stack, name, command, kind):
    """Start a server with that command in place of `lorafleet`, and return its URL."""
    data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    server = servers.lorafleet(command[-1], WORKDIR, kind, data)
    server.command[:0] = command[:-1]
    began = time.perf_counter()
    url = stack.enter_context(servers.running(server, WORKDIR / f"{name}.log"))
    print(f"The {name} server was ready after {time.perf_counter() - began:.1f} s.")
    return url


def compare(urls, models, turns, first_seed):
    """A row of the table: each server's median speed, and the mean of the turns' ratios."""
    clients, speeds = [{"model": model} for model in models], {name: [] for name in urls}
    for turn in range(turns):
        work = load.Workload(rounds=2 if len(models) == 1 else 1, seed=first_seed + turn)
        for name in sorted(urls, reverse=turn % 2 == 1):
            load.run(urls[name], clients, replace(work, rounds=1, prompt_tokens=8, output_tokens=4))
            speeds[name].append(load.run(urls[name], clients, work).tokens_per_second)
    ratios = [ours / theirs for ours, theirs in zip(speeds["this"], speeds["other"], strict=True)]
    medians = [f"{statistics.median(speeds[name]):.1f}" for name in ("this", "other")]
    return [
        *medians,
        f"{statistics.mean(ratios):.3f} ± {statistics.stdev(ratios) / turns**0.5:.3f}",
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.release", description=__doc__)
    parser.add_argument("other", type=shlex.split, help="the command of the other lorafleet")
    parser.add_argument("--turns", type=int, default=6, help="at least 2; default: 6")
    parser.add_argument("--quantization", choices=["int4", "int8"], default="int4")
    args = parser.parse_args()
    if args.turns < 2:
        parser.error("--turns must be at least 2")
    prepare.prepare(WORKDIR, None)
    with ExitStack() as stack:
        commands = {"other": args.other, "this": [servers.LORAFLEET]}
        urls = {name: start(stack, name, commands[name], args.quantization) for name in commands}
        rows = [
            [scenario, *compare(urls, models, args.turns, number * args.turns)]
            for number, (scenario, models) in enumerate(SCENARIOS.items())
        ]
    header = ["Scenario", "This", "Other", "Ratio, with its standard error"]
    report.table("Output tokens a second", header, rows)


if __name__ == "__main__":
    main()
