"""A replica's memory while 1,000 adapters come and go, on SmolLM2-135M in int4.

Each is new content. One in ten has a whole embedding and head of its own, of 57 MB each.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .watched import Watched, watched

WARM_UP, ADAPTERS, STRETCH = 100, 1000, 100
TARGET_MB = 20


def _megabytes_after(server: Watched, numbers: range) -> float:
    def load_and_drop(number: int) -> None:
        server.register(name := f"a{number}", number, tables=number % 10 == 0)
        server.ask(name)
        server.http.delete(f"/v1/adapters/{name}").raise_for_status()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load_and_drop, numbers))
    while server.status()["slots"]["used"]:
        time.sleep(0.5)
    time.sleep(2)
    return server.megabytes()


def measure(workdir: Path) -> bool:
    with watched(workdir) as server:
        sizes = [_megabytes_after(server, range(WARM_UP))]
        for first in range(WARM_UP, WARM_UP + ADAPTERS, STRETCH):
            sizes.append(_megabytes_after(server, range(first, first + STRETCH)))
        loads = server.status()["loads"]
    print(f"MB after warm-up, and after each {STRETCH}:", *(f"{size:.0f}" for size in sizes))
    grown = sizes[-1] - sizes[0]
    print(f"In {loads - WARM_UP:,} loads it grew by {grown:.1f} MB; the limit is {TARGET_MB}.")
    return grown < TARGET_MB
