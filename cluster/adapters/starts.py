"""Adds the starting pairs of PiSSA and OLoRA to a new adapter's copy, which may take minutes.

- The pairs come from the base, or from a file that a gateway once wrote. No source supplies them.
- A registration works out a few pairs at a time, so registrations take turns. One whose pairs are
  known waits for no other, and OLoRA's quick ones never wait for PiSSA's.
- A registration whose caller has hung up stops, so retries do not pile up, and it cannot replace a
  later version. Its pairs are kept, so a retry goes on from there.
"""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from ...models.adapter.folder import STARTS_FILE
from ...models.adapter.starts.file import pack_starts, unpack_starts
from ...models.adapter.starts.finder import StartingPairs
from ...models.adapter.starts.start import Init, Pair, Start
from ...models.checkpoint.base import BaseCheckpoint
from ...models.errors import AdapterError, RequestError
from ..registry.records import Content
from ..store.store import Store

logger = logging.getLogger(__name__)

HasHungUp = Callable[[], Awaitable[bool]]
"""A function that tells whether a registration's caller has left."""

_THREADS = min(max(2, len(os.sched_getaffinity(0)) // 4), 8)  # The replicas need the other cores.


class StartsWriter:
    """Finds the starting pairs that new adapters need, and writes their files."""

    def __init__(
        self, base: BaseCheckpoint, store: Store, on_thread: Callable[..., Awaitable[Any]]
    ) -> None:
        """Create the writer of one gateway. `on_thread` runs blocking file work."""
        self._store, self._on_thread = store, on_thread
        self._pairs = StartingPairs(base)
        self._threads = {init: ThreadPoolExecutor(_THREADS, init) for init in get_args(Init)}

    async def add(
        self,
        starts: Sequence[Start],
        folder: Path,
        content: Content,
        earlier: Sequence[Content],
        has_hung_up: HasHungUp | None,
    ) -> Content:
        """Write these pairs into an adapter's `folder`, and return its `content` with their size.

        Pairs are taken over from the name's `earlier` versions, the oldest first, if they can be.
        """
        stored = await self._on_thread(self._read_stored, starts[0].init, content, earlier)
        known = ((start.key, self._pairs.known(start, stored.get(start.key))) for start in starts)
        pairs = {key: pair for key, pair in known if pair}
        if missing := [start for start in starts if start.key not in pairs]:
            began = time.monotonic()
            logger.info("Working out %d starting pairs for %s.", len(missing), content.source)
            pairs |= await self._work_out(missing, has_hung_up)
            logger.info("Worked out the starting pairs in %.0f s.", time.monotonic() - began)
        path = folder / STARTS_FILE
        added = await self._on_thread(lambda: path.write_bytes(pack_starts(pairs)))
        return content.model_copy(update={"bytes": content.bytes + added})

    def _read_stored(
        self, init: Init, content: Content, earlier: Sequence[Content]
    ) -> dict[str, Pair]:
        """The starting pairs of the version with the same files, or else of the last like it."""
        same = [version for version in earlier if version.digest == content.digest]
        alike = [version for version in earlier if init in version.features]
        if alike:
            file = self._store.read(f"adapters/{(same or alike)[-1].place}/{STARTS_FILE}")
            with suppress(AdapterError):  # Damaged pairs are worked out again.
                return unpack_starts(file or b"")
        return {}

    async def _work_out(
        self, starts: Sequence[Start], has_hung_up: HasHungUp | None
    ) -> dict[str, Pair]:
        loop, pairs = asyncio.get_running_loop(), dict[str, Pair]()
        # Weights of one shape take about as long, so no thread waits long for the rest of a batch.
        ordered = sorted(starts, key=lambda start: start.module.shape)
        for first in range(0, len(ordered), _THREADS):
            batch = ordered[first : first + _THREADS]
            work = (loop.run_in_executor(self._threads[s.init], self._pairs.find, s) for s in batch)
            pairs.update(zip((s.key for s in batch), await asyncio.gather(*work), strict=True))
            if has_hung_up and await has_hung_up():
                raise RequestError("The caller hung up before the starting pairs were worked out.")
        return pairs
