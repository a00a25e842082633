"""Measure what many adapters cost. It exits with 1 if a target is missed.

Models and adapters are written first, if they are missing. They take about 7 GB.
"""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path

from . import churn, cold, names, policies, tenfold, zipf

PARTS = {"zipf": zipf, "cold": cold, "names": names, "simulate": policies}
PARTS |= {"churn": churn, "tenfold": tenfold}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    default = Path(__file__).resolve().parent.parent / ".cache/bench"
    parser.add_argument("--workdir", type=Path, default=default, help="default: .cache/bench")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the servers too.
    args.workdir.mkdir(parents=True, exist_ok=True)
    missed = []
    for name in args.only:
        print(f"\n{PARTS[name].__doc__.splitlines()[0]}\n", flush=True)
        if not PARTS[name].measure(args.workdir.resolve()):
            missed.append(name)
    if missed:
        sys.exit(f"Targets missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
