"""Measure lorafleet beside llama.cpp, then check what its quantization costs in accuracy.

Whatever is missing is built first: llama.cpp, the model and the adapters.
"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from . import accuracy, compare, prepare

HERE = Path(__file__).resolve().parent


def has_llama(folder: Path) -> bool:
    return all((folder / "bin" / name).is_file() for name in ("llama-server", "llama-quantize"))


def build_llama(folder: Path) -> None:
    print(f"Building llama.cpp in {folder}: about ten minutes on two cores", file=sys.stderr)
    command = ["bash", str(HERE / "install-llama"), str(folder)]
    if subprocess.call(command, env=os.environ | {"PYTHON": sys.executable}, stdout=sys.stderr):
        sys.exit("llama.cpp did not build. It needs a C++ compiler; --llama DIR reuses a build.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--workdir", type=Path, default=HERE.parent / ".cache/bench", help="default: .cache/bench")
    add("--llama", type=Path, metavar="DIR", help="reuse the llama.cpp build in DIR/bin")
    add("--no-accuracy", action="store_true", help="skip the accuracy check")
    compare.add_options(parser)
    args = parser.parse_args()
    args.workdir = args.workdir.resolve()
    if args.llama and not has_llama(args.llama):
        parser.error(f"{args.llama / 'bin'} must hold llama-server and llama-quantize")
    if kinds(args, "lorafleet") and not shutil.which(args.lorafleet):
        parser.error(f"{args.lorafleet} not found; install the project or use --lorafleet")
    return args


def kinds(args: argparse.Namespace, family: str) -> list[str]:
    """The weight formats that were chosen for one family of systems."""
    return [name.partition("-")[2] for name in args.systems if name.startswith(f"{family}-")]


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the server too.
    quantizer = None
    if kinds(args, "llama"):
        llama = args.llama or args.workdir / "llama"
        if not has_llama(llama):
            build_llama(llama)
        args.llama_server = str(llama / "bin" / "llama-server")
        quantizer = str(llama / "bin" / "llama-quantize")
    prepare.prepare(args.workdir, quantizer)
    passed = compare.compare(args)
    if not args.no_accuracy and (ours := kinds(args, "lorafleet")):
        print("\nChecking accuracy against float32", flush=True)
        try:
            passed &= accuracy.check(args.lorafleet, args.workdir, ours)
        except (RuntimeError, httpx.HTTPError) as error:
            sys.exit(f"The accuracy check did not finish: {error}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
