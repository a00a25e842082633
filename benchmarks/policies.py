"""Compare lorafleet's routing and placement with simpler policies, in the simulator."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from .simulation import POLICIES, Assumptions, Outcome, World, traffic

WINDOW = 20  # Seconds, for each point of the plot.
STYLES = (
    {"color": "#56b4e9", "linewidth": 4},
    {"color": "#d55e00"},
    {"color": "#777777"},
    {"color": "#000000", "linestyle": "dotted"},
)


class Summary(NamedTuple):
    """One policy's figures over a stretch of the simulation."""

    loads: float
    """For 100 requests."""
    p99_wait: float
    mean_time: float


def simulate(given: Assumptions) -> dict[str, Outcome]:
    arrivals = traffic(given)
    gc.freeze()  # A gateway does not hold its future traffic, so collections must not walk it.
    try:
        return {name: World(given, policy).run(arrivals) for name, policy in POLICIES.items()}
    finally:
        gc.unfreeze()


def summarize(outcome: Outcome, start: float, end: float) -> Summary:
    """Of the requests that came in that time."""
    _, waits, runs = np.array(
        [request for request in outcome.requests if start <= request[0] < end]
    ).T
    loads = sum(start <= when < end for when in outcome.loads)
    return Summary(100 * loads / len(waits), np.percentile(waits, 99), np.mean(waits + runs))


def plot(given: Assumptions, outcomes: dict[str, Outcome], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loads, waits = figure.subplots(1, 2)
    starts = range(0, given.seconds, WINDOW)
    for (name, outcome), style in zip(outcomes.items(), STYLES, strict=True):
        points = [summarize(outcome, start, start + WINDOW) for start in starts]
        loads.plot(starts, [point.loads for point in points], label=name, **style)
        waits.plot(starts, [point.p99_wait for point in points], **style)
    loads.set(title="Cold loads for 100 requests", xlabel="seconds", ylim=0)
    waits.set(title="p99 wait, seconds", xlabel="seconds", yscale="log")
    waits.yaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside lower center", ncols=len(outcomes), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lorafleet"}):
        figure.savefig(path, metadata={"Date": None})


def measure(workdir: Path) -> bool:
    given = Assumptions()
    outcomes = simulate(given)
    print("| Policy | Cold loads for 100 requests | p99 wait | Mean time |\n|---|---|---|---|")
    for name, outcome in outcomes.items():
        loads, p99, mean = summarize(outcome, given.warm_up, given.seconds)
        print(f"| {name} | {loads:.1f} | {p99:.2f} s | {mean:.2f} s |")
    ours = outcomes["lorafleet"]
    for work, seconds in (("Reading the statuses", ours.polls), ("A placement round", ours.rounds)):
        median, p99 = 1000 * np.percentile(seconds[given.warm_up :], [50, 99])
        print(f"{work}: {median:.1f} ms of processor time, and {p99:.1f} ms at p99.")
    plot(given, outcomes, workdir / "placement.svg")
    print(f"The plot is {workdir / 'placement.svg'}.")
    return True  # It has no target.
