"""Run the same scenarios on several multi-LoRA systems and print one table."""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import platform
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from . import load, servers
from .servers import ADAPTERS, BASE, SLOTS

SYSTEMS = ["llama-q4_0", "llama-q8_0", "vllm", "peft", "lorafleet-int4", "lorafleet-int8"]
SAME_WIDTH = {"lorafleet-int4": "llama-q4_0", "lorafleet-int8": "llama-q8_0"}
SCENARIOS = {  # The model that each client asks for.
    "solo-base": [BASE],
    "solo-adapter": ADAPTERS[:1],
    "batch-base": [BASE] * SLOTS,
    "batch-one": ADAPTERS[:1] * SLOTS,
    "batch-distinct": ADAPTERS,
}
Runner = Callable[[Sequence[str], load.Workload], load.Result]
Record = dict[str, Any]
Results = dict[str, dict[str, Record]]  # By system, then scenario.


@contextmanager
def started(system: str, args: argparse.Namespace) -> Iterator[Runner]:
    family, _, kind = system.partition("-")
    if family == "peft":
        from .baseline import Baseline  # Only this system needs torch.

        yield Baseline(args.workdir, args.peft_dtype, args.threads).run
        return
    with tempfile.TemporaryDirectory() as data:
        if family == "llama":
            server = servers.llama_cpp(args.llama_server, args.workdir, kind, args.threads)
            server.command.extend(args.llama_options)
        elif family == "vllm":
            server = servers.vllm(args.vllm_python, args.workdir, args.vllm_dtype)
        else:
            server = servers.lorafleet(args.lorafleet, args.workdir, kind, Path(data))
        with servers.running(server, args.workdir / f"{system}.log") as url:
            yield lambda models, work: load.run(url, [server.fields(m) for m in models], work)


@contextmanager
def locked(path: Path | None) -> Iterator[None]:
    with open(path or os.devnull, "a") as file:
        if path:
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def measure(system: str, args: argparse.Namespace) -> Iterator[tuple[str, Record]]:
    """Yield each scenario's figures. After a failure, the rest carry its message."""
    pending = list(args.scenarios)
    try:
        with started(system, args) as run:
            while pending:
                models = SCENARIOS[pending[0]]
                rounds = (4 if len(models) == 1 else 2) // (2 if args.quick else 1)
                seed = 2 * list(SCENARIOS).index(pending[0])
                work = load.Workload(rounds=rounds, seed=seed, timeout=args.timeout)
                warm_up = replace(work, rounds=1, prompt_tokens=8, output_tokens=4, seed=seed + 1)
                with locked(args.lock):
                    run(models, warm_up)
                    result = run(models, work)
                yield pending.pop(0), asdict(result)
    except (OSError, RuntimeError) as error:
        for scenario in pending:
            yield scenario, {"error": f"stopped at {pending[0]}: {error}"}


def ratio(ours: Record, theirs: Record) -> str:
    if "error" in ours or "error" in theirs:
        return "failed"
    return f"{ours['tokens_per_second'] / theirs['tokens_per_second']:.2f}x"


def table(results: Results, scenarios: Sequence[str]) -> str:
    cell = (
        "{tokens_per_second:.1f} / {median_ttft_ms:.0f} / {median_tpot_ms:.0f} ({load_average:.1f})"
    )
    rows = [["system", *scenarios], ["---"] * (1 + len(scenarios))]
    for system, records in results.items():
        ordered = [records[scenario] for scenario in scenarios]
        rows.append([system, *("failed" if "error" in r else cell.format(**r) for r in ordered)])
    for ours, theirs in SAME_WIDTH.items():
        if ours in results and theirs in results:
            ratios = [ratio(results[ours][name], results[theirs][name]) for name in scenarios]
            rows.append([f"{ours} / {theirs}", *ratios])
    legend = "Output tokens/s / median ms to first token / median ms per token (load average)"
    return "\n".join([legend, "", *(f"| {' | '.join(row)} |" for row in rows)])


def processor() -> str:
    """The processor's name. Virtual machines blur it, so its family and model follow."""
    with suppress(OSError, KeyError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        cpu = {key.strip(): value.strip() for key, _, value in lines}
        return f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})"
    return platform.processor() or platform.machine()


def compare(args: argparse.Namespace) -> bool:
    """Measure each system, save and print the figures, and return whether none failed."""
    output = args.output or args.workdir / "results.json"
    results: Results = {}
    for system in args.systems:
        print(f"Starting {system}", file=sys.stderr)
        for scenario, record in measure(system, args):
            print(system, scenario, json.dumps(record), file=sys.stderr)
            results.setdefault(system, {})[scenario] = record
            output.write_text(json.dumps(results, indent=2) + "\n")
    print(table(results, args.scenarios))
    print(f"\nProcessor: {processor()}, {os.cpu_count()} logical cores", flush=True)
    return not any("error" in r for records in results.values() for r in records.values())


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--systems", nargs="+", choices=SYSTEMS, default=["llama-q4_0", "lorafleet-int4"])
    add("--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    add("--quick", action="store_true", help="send half as many requests")
    add("--output", type=Path, help="the JSON file (default: WORKDIR/results.json)")
    add("--timeout", type=float, default=900, help="seconds allowed for each scenario")
    add("--lock", type=Path, help="a file to flock during each scenario")
    add("--threads", type=int, default=os.cpu_count(), help="for llama.cpp and PEFT")
    add("--llama-options", type=shlex.split, default=[], help="more llama-server options")
    add("--vllm-python", default=sys.executable, metavar="PROGRAM", help="a Python with vLLM")
    add("--vllm-dtype", choices=["bfloat16", "float32"], default="bfloat16")
    add("--peft-dtype", choices=["bfloat16", "float32"], default="float32")
    add("--lorafleet", default=servers.LORAFLEET, metavar="PROGRAM")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path, help="a folder written by benchmarks.prepare")
    parser.add_argument("--llama-server", default="llama-server", metavar="PROGRAM")
    add_options(parser)
    args = parser.parse_args()
    args.workdir = args.workdir.resolve()
    if not (args.workdir / "adapters" / ADAPTERS[-1]).is_dir():
        parser.error("run python -m benchmarks.prepare on WORKDIR first")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the server too.
    sys.exit(not compare(args))


if __name__ == "__main__":
    main()
