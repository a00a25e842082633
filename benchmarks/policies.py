"""Compare lorafleet's routing and placement with simpler policies, in the simulator."""

from __future__ import annotations

import gc
from pathlib import Path

import numpy as np

from .simulation import POLICIES, Assumptions, Outcome, World, traffic

WINDOW = 20  # Seconds, for each point of the plot.
COLORS = ("#0072b2", "#d55e00", "#999999", "#009e73")


def simulate(given: Assumptions) -> dict[str, Outcome]:
    arrivals = traffic(given)
    gc.freeze()  # A gateway does not hold its future traffic, so collections must not walk it.
    try:
        return {name: World(given, policy).run(arrivals) for name, policy in POLICIES.items()}
    finally:
        gc.unfreeze()


def summarize(outcome: Outcome, start: float, end: float) -> tuple[float, float, float]:
    """Loads for 100 requests, and the mean and p99 wait of the requests that came in that time."""
    waits = [wait for when, wait in outcome.waits if start <= when < end]
    loads = sum(start <= when < end for when in outcome.loads)
    return 100 * loads / len(waits), float(np.mean(waits)), float(np.percentile(waits, 99))


def plot(given: Assumptions, outcomes: dict[str, Outcome], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loads, waits = figure.subplots(1, 2)
    starts = range(0, given.seconds, WINDOW)
    for (name, outcome), color in zip(outcomes.items(), COLORS, strict=True):
        points = np.array([summarize(outcome, start, start + WINDOW) for start in starts])
        loads.plot(starts, points[:, 0], color=color, label=name)
        waits.plot(starts, points[:, 2], color=color)
    loads.set(title="Cold loads for 100 requests", xlabel="seconds", ylim=0)
    waits.set(title="p99 wait, seconds", xlabel="seconds", yscale="log")
    waits.yaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside lower center", ncols=len(outcomes), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lorafleet"}):
        figure.savefig(path, metadata={"Date": None})


def measure(workdir: Path) -> bool:
    given = Assumptions()
    outcomes = simulate(given)
    print("| Policy | Cold loads for 100 requests | Mean wait | p99 wait |\n|---|---|---|---|")
    for name, outcome in outcomes.items():
        loads, mean, p99 = summarize(outcome, given.warm_up, given.seconds)
        print(f"| {name} | {loads:.1f} | {mean:.2f} s | {p99:.2f} s |")
    ours = outcomes["lorafleet"]
    for work, seconds in (("Reading the statuses", ours.polls), ("A placement round", ours.rounds)):
        median, p99 = 1000 * np.percentile(seconds[given.warm_up :], [50, 99])
        print(f"{work}: {median:.1f} ms of processor time, and {p99:.1f} ms at p99.")
    plot(given, outcomes, workdir / "placement.svg")
    print(f"The plot is {workdir / 'placement.svg'}.")
    return True  # It has no target.
