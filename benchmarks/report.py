"""The comparison as tables and as a plot."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .compare import SLOW, Results
from .machine import Ceilings

SPEED, FIRST_TOKEN = "tokens_per_second", "median_ttft_ms"
PAIRS = [
    ("lorafleet-int4", "llama-q4_0"),
    ("lorafleet-int8", "llama-q8_0"),
    ("lorafleet-int4-avx2", "llama-q4_0"),
    ("lorafleet-int4", "engine-int4"),
]
COLOURS = {"lorafleet": "#0b6e99", "llama": "#d9822b", "vllm": "#7a7a7a", "peft": "#7a7a7a"}


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    print("", title, "", *lines, sep="\n", flush=True)


def comparison(results: Results, scenarios: Sequence[str]) -> None:
    for title, name in (("Output tokens a second", SPEED), ("ms to the first token", FIRST_TOKEN)):
        rows = [
            [
                system,
                *(
                    f"{by_scenario[scenario][name]:.1f}" if scenario in by_scenario else ""
                    for scenario in scenarios
                ),
            ]
            for system, by_scenario in results.items()
            if name == SPEED or system not in SLOW  # With one round, all their requests queue.
        ]
        for ours, theirs in (pair for pair in PAIRS if set(pair) <= results.keys()):
            ratios = {
                s: results[ours][s][name] / figures[name] for s, figures in results[theirs].items()
            }
            cells = (
                f"{ratios[scenario]:.2f}" if scenario in ratios else "" for scenario in scenarios
            )
            rows.append([f"{ours} / {theirs}", *cells])
        table(title, ["System", *scenarios], rows)


def shares(results: Results, ceilings: Ceilings | None, products: float) -> None:
    """`products` is how many multiply-adds of the base each output token takes."""
    rows = []
    for system, by_scenario in results.items():
        if (
            system.startswith("lorafleet")
            and {"batch-base", "batch-distinct"} <= by_scenario.keys()
        ):
            base, distinct = by_scenario["batch-base"][SPEED], by_scenario["batch-distinct"][SPEED]
            known = ceilings and not system.endswith("avx2")  # The ceiling is AVX-512's.
            ceiling = f"{distinct * products / ceilings.int8_products:.0%}" if known else ""
            rows.append([system, f"{distinct / base:.0%}", ceiling])
    table("batch-distinct, as a share", ["System", "Of batch-base", "Of the int8 ceiling"], rows)


def plot(results: Results, scenarios: Sequence[str], path: Path) -> None:
    systems = [system for system in results if not system.startswith("engine")]
    colours = [COLOURS[system.partition("-")[0]] for system in systems]
    figure = Figure(figsize=(1.5 + 1.8 * len(scenarios), 2.8), layout="constrained")
    (panels,) = figure.subplots(1, len(scenarios), sharey=True, squeeze=False)
    for panel, scenario in zip(panels, scenarios, strict=True):
        speeds = [results[system][scenario][SPEED] for system in systems]
        panel.bar_label(panel.barh(systems, speeds, color=colours), fmt="%.0f", padding=2)
        panel.set(title=scenario, xticks=[], xlim=(0, 1.25 * max(speeds)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Output tokens a second", fontsize="medium")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lorafleet"}):
        figure.savefig(path, metadata={"Date": None})
