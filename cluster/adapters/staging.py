"""Copies an adapter from its source and checks it against the base, on other threads."""

import asyncio
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ...worker.scheduler.slots import Capacity
from ...worker.shares import Turns
from ..base_model import ServedModel
from ..budget import Budget
from ..errors import StoreUnavailable, reason
from ..registry.records import Content, Origin
from ..store.store import Store, digest_files
from .limits import file_limit, require_within
from .sources import CopyFrom

_FETCHES = 32

T = TypeVar("T")


class Copy(NamedTuple):
    """An adapter's files in a scratch folder, where their source can no longer change them."""

    folder: Path
    origin: Origin


class Staging:
    def __init__(
        self, served: ServedModel, room: Callable[[], Capacity], store: Store, folder: Path
    ) -> None:
        """`room()` is what the replicas have for adapters. `folder` may lie in the store."""
        self.limit = file_limit(served.base, room())
        self.uploads = Budget("disk space for uploads", 8 * self.limit)
        self._unpacked = Turns(_FETCHES // 2)  # A small archive can expand to the limit.
        self._served, self._room, self._store, self._folder = served, room, store, folder
        # Apart, so that slow downloads hold up no check, and checks' memory stays bounded.
        self._copiers = ThreadPoolExecutor(2 * _FETCHES, "copier")  # Half stay free for writes.
        self._checkers = ThreadPoolExecutor(4, "checker")

    async def copying(self, call: Callable[..., T], *arguments: object) -> T:
        return await _outcome(self._copiers.submit(self._store.bounded, call, *arguments))

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        """Every write of a registration happens within one, so a full disk is reported here."""
        folder = self._folder / secrets.token_hex(8)
        try:
            try:
                await self.copying(partial(folder.mkdir, parents=True))
                yield folder
            finally:
                await self.copying(shutil.rmtree, folder, True)
        except OSError as cause:
            raise StoreUnavailable(f"The store cannot be written: {reason(cause)}.") from cause

    @asynccontextmanager
    async def copied(self, fetch: CopyFrom, tenant: str = "") -> AsyncIterator[Copy]:
        async with self._unpacked.turn(tenant), self.scratch() as folder:
            await self.copying((staged := folder / "adapter").mkdir)
            yield Copy(staged, await self.copying(fetch, staged, self.limit))

    async def check(self, copy: Copy) -> Content:
        """Raises AdapterError if the adapter is refused."""
        return await _outcome(self._checkers.submit(self._store.bounded, self._check, copy))

    async def digest(self, copy: Copy, without: Collection[str] = ()) -> str:
        return await self.copying(
            lambda: digest_files(
                [path for path in copy.folder.iterdir() if path.name not in without]
            )
        )

    def _check(self, copy: Copy) -> Content:
        staged, origin = copy
        files = list(staged.iterdir())
        sizes = {path.name: path.stat().st_size for path in files}
        require_within(sizes, self.limit)
        report = self._served.inspect(staged)
        self._room().require_room(report.footprint)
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
