"""What a cold rank-16 adapter adds to the time to first token, on SmolLM2-360M in int4."""

from __future__ import annotations

import statistics
import tempfile
from itertools import count
from pathlib import Path

from . import load, prepare, servers

PROMPT_TOKENS = 128


def measure(workdir: Path) -> bool:
    prepare.prepare(workdir, llama=None)
    with tempfile.TemporaryDirectory(dir=workdir) as data:
        server = servers.lorafleet(servers.LORAFLEET, workdir, "int4", Path(data))
        with servers.running(server, workdir / "cold.log") as url:
            seeds = count()

            def first_token(model: str, tokens: int = PROMPT_TOKENS) -> float:
                work = load.Workload(1, tokens, 1, next(seeds))
                return load.run(url, [{"model": model}], work).median_ttft_ms

            for _ in range(3):
                first_token(servers.BASE)
            trials = [(first_token(a), first_token(a), first_token(a, 1)) for a in servers.ADAPTERS]
    cold, warm, short = map(statistics.median, zip(*trials, strict=True))
    added = statistics.median(first - second for first, second, _ in trials)
    # This leaves out HTTP and Ray, and a whole step of one token too, which is on the safe side.
    prefill = warm - short
    print(
        "| Cold | Warm | Warm, 1 token | A cold adapter adds | Prefill | Ratio |\n"
        + "|---" * 6
        + "|"
    )
    times = " | ".join(f"{time_ms:.0f} ms" for time_ms in (cold, warm, short, added, prefill))
    print(f"| {times} | {added / prefill:.2f} |")
    return added < prefill
