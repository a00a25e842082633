"""Time the kernels, the engine and the server on this GPU, beside their peers, on random weights.

Every result is checked before it is timed. Each stage has a process and a deadline of its own.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import arguments
from .isolation import note, run_isolated
from .rehearsal import NOTICE, REHEARSING
from .report import disagreement, report
from .stages import ceilings, projections, sampling, serving, steps


class Stage(NamedTuple):
    session: Callable
    cases: list
    seconds: int
    """The time that it may take, if so much is left. It gets more if later stages can spare it."""
    grace: int = 2


STAGES = {
    "ceilings": Stage(ceilings.session, ceilings.CASES, 40),
    "steps": Stage(steps.session, steps.DENSE, 150),
    "projections": Stage(projections.session, projections.CASES, 120),
    "engine": Stage(serving.engine_session, serving.CASES, 200),
    "http": Stage(serving.http_session, serving.CASES, 200, grace=35),
    "sampling": Stage(sampling.session, sampling.CASES, 40),
    "experts": Stage(steps.session, steps.EXPERTS, 80),
    "recurrent": Stage(steps.session, steps.RECURRENT, 90),
    "packed": Stage(steps.session, steps.PACKED, 130),
}
"""The stages, the most valuable first."""


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    known = ", ".join(STAGES)
    parser.add_argument("stages", nargs="*", help=f"of {known}; default: all")
    arguments.add_common(parser, journal="benchmark.jsonl")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; the stages are {known}")
    arguments.gpu_name(parser)
    names = options.stages or list(STAGES)
    if {"steps", "packed", "experts", "recurrent"} & set(names):
        names.insert(0, "ceilings")
    if REHEARSING:
        print(NOTICE)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.cores, records = len(os.sched_getaffinity(0)), []
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        for record in run_stages(list(dict.fromkeys(names)), options, began + options.seconds):
            records.append(record)
            note(options.journal, record)
    records += filter(None, [disagreement(records)])
    finish(records)


def run_stages(names, options, end):
    for index, name in enumerate(names):
        session, cases, seconds, grace = STAGES[name]
        now, wanted = time.monotonic(), sum(STAGES[later].seconds for later in names[index:])
        deadline = min(end, now + seconds * max(1, (end - now) / wanted))
        print(f"{name}: up to {max(deadline - now, 0):.0f} s", flush=True)
        patience = (deadline - now) * (1 if len(cases) == 1 else 2 / 3)
        for record in run_isolated(partial(session, options), cases, deadline, patience, grace):
            yield {"stage": name} | record


def finish(records):
    """Print what has no result and why, and then the tables. Exit with 1 if anything failed."""
    failures = [r for r in records if {"error", "peer_error"} & r.keys() and "left" not in r]
    for record in failures:
        about = (record[name] for name in ("stage", "case", "peer") if name in record)
        print(f"FAILED: {', '.join(about)}: {record.get('error') or record['peer_error']}")
    for stage, count in Counter(record["stage"] for record in records if "left" in record).items():
        print(f"The time ran out for {count} of the cases of `{stage}`; run that stage alone.")
    for reason in sorted({record["skipped"] for record in records if "skipped" in record}):
        print(f"Skipped: {reason}.")
    report(records)
    if failures:
        sys.exit("\nSome cases failed: see the lines above the tables.")


if __name__ == "__main__":
    main()
