"""Measure lorafleet beside its peers and the machine's ceilings, and check its accuracy.

Whatever is missing is built first: llama.cpp, vLLM's environment, the models and the adapters.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from lorafleet.models.checkpoint.base import BaseCheckpoint

from . import (
    accuracy,
    activated,
    classifiers,
    compare,
    load,
    long_context,
    machine,
    prepare,
    report,
    servers,
    steps,
)
from .shapes import SHAPES

HERE = Path(__file__).resolve().parent
SYSTEMS = ["llama-q4_0", "lorafleet-int4", "engine-int4", "lorafleet-int4-avx2"]
SYSTEMS += ["llama-q8_0", "lorafleet-int8", "vllm", "peft"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    systems = [system for system in SYSTEMS if machine.has("avx512bw") or "avx2" not in system]
    dtypes, faster = (
        ["bfloat16", "float32"],
        "bfloat16" if machine.has("avx512_bf16") else "float32",
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS))
    add("--systems", nargs="+", choices=SYSTEMS, default=systems)
    add("--scenarios", nargs="+", choices=compare.SCENARIOS, default=list(compare.SCENARIOS))
    add("--repeats", type=int, default=3, help="runs, of which the median counts; default: 3")
    add("--quick", action="store_true", help="send half as many requests")
    add("--no-accuracy", action="store_true", help="skip the accuracy check")
    add("--shape", choices=SHAPES, help="compare on random weights of this shape, not on SmolLM2")
    add("--workdir", type=Path, default=HERE.parent / ".cache/bench", help="default: .cache/bench")
    add("--timeout", type=float, default=1800, help="seconds allowed for each scenario")
    add("--threads", type=int, default=os.cpu_count(), help="for llama.cpp and PEFT")
    add("--llama", type=Path, metavar="DIR", help="reuse what install-llama put in DIR")
    add("--llama-options", type=shlex.split, default=[], help="more llama-server options")
    add("--vllm-python", metavar="PROGRAM", help="reuse a Python that has vLLM")
    add("--vllm-dtype", choices=dtypes, default=faster)
    add("--peft-dtype", choices=dtypes, default=faster)
    add("--lorafleet", default=servers.LORAFLEET, metavar="PROGRAM")
    add("--output", type=Path, help="for the comparison's runs; default: WORKDIR/results.json")
    add("--lock", type=Path, help="a file to flock during each scenario")
    args = parser.parse_args()
    if args.shape:
        args.only = ["compare"]
    args.peers = args.workdir.resolve()
    args.workdir = args.peers / (args.shape or "")
    args.output = args.output or args.workdir / "results.json"
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.llama and not has_llama(args.llama):
        parser.error(f"{args.llama / 'bin'} must hold llama-server and llama-quantize")
    if not shutil.which(args.lorafleet):
        parser.error(f"{args.lorafleet} not found; install the project or use --lorafleet")
    return args


def has_llama(folder: Path) -> bool:
    return all((folder / "bin" / name).is_file() for name in ("llama-server", "llama-quantize"))


def install(peer: str, folder: Path) -> None:
    print(f"Installing {peer} in {folder}: up to ten minutes on two cores", file=sys.stderr)
    command = ["bash", str(HERE / f"install-{peer}"), str(folder)]
    if subprocess.call(command, env=os.environ | {"PYTHON": sys.executable}, stdout=sys.stderr):
        sys.exit(f"{peer} did not install. --help shows how to reuse a copy or leave it out.")


def set_up(args: argparse.Namespace) -> None:
    llama = None
    serves = {"compare", "long"} & set(args.only)
    if serves and any(system.startswith("llama") for system in args.systems):
        llama = args.llama = args.llama or args.peers / "llama"
        if not has_llama(args.llama):
            install("llama", args.llama)
    if "compare" in args.only and "vllm" in args.systems and not args.vllm_python:
        if not (args.peers / "vllm/installed").exists():
            install("vllm", args.peers / "vllm")
        args.vllm_python = str(args.peers / "vllm/bin/python")
    prepare.prepare(args.workdir, llama, args.shape or prepare.MODEL)


def compare_systems(args: argparse.Namespace) -> None:
    ceilings, results = machine.ceilings(args.workdir), compare.compare(args)
    report.comparison(results, args.scenarios)
    base, work = BaseCheckpoint(args.workdir / "model"), load.Workload()
    tokens = (work.prompt_tokens + work.output_tokens - 1) / work.output_tokens
    report.shares(
        results, ceilings, tokens * steps.values(base, "linear") + steps.values(base, "head")
    )
    report.plot(results, args.scenarios, args.workdir / "speed.svg")
    print(f"\nThe plot is {args.workdir / 'speed.svg'}.\nProcessor: {machine.describe()}")
    if ceilings:
        read, products, _ = (ceiling / 1e9 for ceiling in ceilings)
        print(f"Ceilings: {read:.0f} GB/s read, {products:.0f} G int8 multiply-adds/s")


def check_accuracy(args: argparse.Namespace) -> None:
    kinds = [kind for kind in accuracy.PEERS if f"lorafleet-{kind}" in args.systems]
    if kinds and not args.no_accuracy and not accuracy.check(args.lorafleet, args.workdir, kinds):
        sys.exit(1)


PARTS = {
    "compare": compare_systems,
    "long": long_context.measure,
    "classifiers": classifiers.measure,
    "activated": activated.measure,
    "heads": steps.own_heads,
    "sampling": steps.sampling_cost,
    "larger": steps.larger_model,
    "accuracy": check_accuracy,
}


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the server too.
    set_up(args)
    for part in args.only:
        try:
            PARTS[part](args)
        except (OSError, RuntimeError, subprocess.CalledProcessError, httpx.HTTPError) as error:
            sys.exit(f"The part {part} did not finish: {error!r}")


if __name__ == "__main__":
    main()
