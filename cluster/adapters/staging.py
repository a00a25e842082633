"""Copies an adapter from its source and checks it against the base, on other threads."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ...worker.slots import Capacity
from ..budget import Budget
from ..errors import Unavailable, reason
from ..served import Served
from .limits import file_limit, require_within
from .records import Content, Origin
from .sources import CopyFrom
from .store import digest_files

_FETCHES = 32

T = TypeVar("T")


class Staging:
    def __init__(self, served: Served, capacity: Capacity, folder: Path) -> None:
        self.limit = file_limit(served.base, capacity)
        self.uploads = Budget("disk space for uploads", 8 * self.limit)
        self._unpacked = asyncio.Semaphore(_FETCHES)  # A small archive can expand to the limit.
        self._served, self._capacity, self._folder = served, capacity, folder
        # Apart, so that slow downloads hold up no check, and checks' memory stays bounded.
        self._copiers = ThreadPoolExecutor(2 * _FETCHES, "copier")  # Half stay free for writes.
        self._checkers = ThreadPoolExecutor(4, "checker")

    async def copying(self, call: Callable[..., T], *arguments: object) -> T:
        return await _outcome(self._copiers.submit(call, *arguments))

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        """Every write of a registration happens within one, so a full disk is reported here."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            try:
                yield folder
            finally:
                await self.copying(shutil.rmtree, folder, True)
        except OSError as cause:
            raise Unavailable(f"The store cannot be written: {reason(cause)}.") from cause

    @asynccontextmanager
    async def checked(self, fetch: CopyFrom) -> AsyncIterator[tuple[Path, Content]]:
        """It is the copy that is checked, since the source may still be changing."""
        async with self._unpacked, self.scratch() as folder:
            (staged := folder / "adapter").mkdir()
            origin = await self.copying(fetch, staged, self.limit)
            check = self._checkers.submit(self._check, staged, origin)
            yield staged, await _outcome(check)

    def _check(self, staged: Path, origin: Origin) -> Content:
        files = list(staged.iterdir())
        sizes = {path.name: path.stat().st_size for path in files}
        require_within(sizes, self.limit)
        report = self._served.inspect(staged)
        self._capacity.require_room(report.footprint)
        narrow, exact = report.both_footprints
        return Content(
            digest=digest_files(files),
            place="",
            bytes=sum(sizes.values()),
            own_bytes=(narrow.own_bytes, exact.own_bytes),
            tables=tuple((d, (n, exact.table_bytes[d])) for d, n in narrow.table_bytes.items()),
            vocab_size=report.vocab_size,
            features=report.features,
            warnings=tuple(map(_storable, report.warnings)),
            source=_storable(origin.source),
            commit=origin.commit,
            created=int(time.time()),
        )


async def _outcome(work: Future[T]) -> T:
    """If the caller hangs up, its folder and its lease must still outlast the thread."""
    try:
        return await asyncio.wrap_future(work)
    finally:
        if not work.done():
            with suppress(Exception):
                await asyncio.wrap_future(work)


def _storable(text: str) -> str:
    """Paths and JSON can hold lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
