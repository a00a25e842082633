"""What eight activated adapters cost on one long document, in prefills of that document."""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path

from . import load, prepare, report, servers

DOCUMENT, QUESTION, CONTEXT = 2048, 16, 2304
INVOCATIONS = {f"activated-{name}": [10 + i, 30, 31] for i, name in enumerate(servers.ADAPTERS[:8])}
"""Each adapter's invocation. No document has these tokens."""
PREFILL = "One prefill, on the base"


def _bodies(document: list[int]) -> list[load.Fields]:
    """A request for each adapter: the document, then the adapter's invocation and a question."""
    return [
        {"model": name, "prompt": [*document, *invocation, *document[:QUESTION]]}
        for name, invocation in INVOCATIONS.items()
    ]


async def _seconds(url: str, bodies: Sequence[load.Fields], at_once: bool) -> float:
    """The time until each request has its first token."""
    async with load.connect(url) as http:
        requests = (load.complete(http, load.greedy_stream(1) | body) for body in bodies)
        start = time.perf_counter()
        if at_once:
            await asyncio.gather(*requests)
        else:
            for request in requests:
                await request
        return time.perf_counter() - start


def _race(url: str, repeats: int) -> dict[str, list[float]]:
    """Each case's seconds in each turn. Every case gets a new document, so none is cached."""
    seeds, times = count(), defaultdict(list)

    def document(tokens: int = DOCUMENT) -> list[int]:
        return load.make_prompts(1, load.Workload(1, tokens, seed=next(seeds)))[0][0]

    asyncio.run(_seconds(url, _bodies(document(QUESTION)), at_once=True))  # It loads the adapters.
    for _ in range(repeats):
        cases = {
            PREFILL: ([{"model": servers.BASE, "prompt": document()}], False),
            "Eight adapters, one after another": (_bodies(document()), False),
            "Eight adapters at once": (_bodies(document()), True),
        }
        for name, (bodies, at_once) in cases.items():
            times[name].append(asyncio.run(_seconds(url, bodies, at_once)))
    return times


def measure(args: argparse.Namespace) -> None:
    folder = args.workdir / "activated"
    prepare.write_once(folder, partial(prepare.write_activated, args.workdir, INVOCATIONS))
    adapters = [folder / name for name in INVOCATIONS]
    with tempfile.TemporaryDirectory() as data:
        server = servers.lorafleet(
            args.lorafleet, args.workdir, "int8", Path(data), CONTEXT, adapters
        )
        with servers.running(server, args.workdir / "activated.log") as url:
            times = _race(url, args.repeats)
    prefill, rows = statistics.median(times[PREFILL]), []
    for name, turns in times.items():
        median, spread = statistics.median(turns), f"{min(turns):.2f} to {max(turns):.2f}"
        rows.append([name, f"{median:.2f}", spread, f"{median / prefill:.2f}"])
    header = ["Requests", "Seconds", "Range", "In prefills"]
    report.table(f"A document of {DOCUMENT} tokens, at int8", header, rows)
