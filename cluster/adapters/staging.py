"""Copies an adapter from its source and checks it against the base, on other threads."""

import asyncio
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ...models.adapter.registration.blend import write_blend
from ...models.adapter.starts.start import Start
from ...models.adapter.tasks.reading import remove_unread_files
from ...models.limits import LIMITS
from ...worker.scheduler.slots import Capacity
from ...worker.shares import Turns
from ..base_model import ServedModel
from ..budget import Budget
from ..errors import StoreUnavailable, reason
from ..holdings import Holdings
from ..registry.records import Content, Origin, storable
from ..store.store import Store, digest_files
from .blends import Weighted, blend_origin, copy_parts
from .file_sizes import file_limit, require_within
from .sources import CopyFrom
from .starts import StartsWriter

T = TypeVar("T")


class Copy(NamedTuple):
    """An adapter's files in a scratch folder, where their source can no longer change them."""

    folder: Path
    origin: Origin


class Checked(NamedTuple):
    """The description of a copy that was accepted."""

    content: Content
    starts: Sequence[Start]
    """The starting pairs that must be added to the copy before it is stored."""


class Staging:
    """Copies and checks new adapters, in scratch folders and on threads, before they are stored."""

    def __init__(
        self,
        served: ServedModel,
        room: Callable[[], Capacity],
        store: Store,
        folder: Path,
        holdings: Holdings | None = None,
    ) -> None:
        """Set up the size limits and the thread pools for registrations.

        `room()` returns a replica's capacity for adapters. Scratch folders are made in `folder`,
        which may lie in the store. The gateways that share `holdings` share the limits.
        """
        holdings = holdings or Holdings()
        self.limit = file_limit(served.base, room())
        """The most bytes that an adapter's files or an upload may take."""
        disk = LIMITS.upload.disk_factor * self.limit
        self.uploads = Budget("disk space for uploads", disk, held=holdings.uploads)
        copies = max(2, LIMITS.upload.concurrent_copies // holdings.gateways)
        # Concurrent copies are limited, since even a small archive can expand to the size limit.
        self._turns = Turns(copies // 2)
        self._served = served
        self._room = room
        self._store = store
        self._folder = folder
        # Two pools, so that slow downloads hold up no check, and checks' memory stays bounded.
        self._copiers = ThreadPoolExecutor(2 * copies, "copier")  # Half stay free for writes.
        self._checkers = ThreadPoolExecutor(4, "checker")
        self.starts = StartsWriter(served.base, store, self.on_thread)

    async def on_thread(self, call: Callable[..., T], *arguments: object) -> T:
        """Run blocking file work on a thread, and give up if the store hangs."""
        return await _outcome(self._copiers.submit(self._store.bounded, call, *arguments))

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        """Yield a new scratch folder, and remove it after the block.

        A registration writes only inside such a block, so this is where an OSError, such as a full
        disk, becomes StoreUnavailable.
        """
        folder = self._folder / secrets.token_hex(8)
        try:
            try:
                await self.on_thread(partial(folder.mkdir, parents=True))
                yield folder
            finally:
                await self.on_thread(partial(shutil.rmtree, folder, ignore_errors=True))
        except OSError as cause:
            raise StoreUnavailable(f"The store cannot be written: {reason(cause)}.") from cause

    @asynccontextmanager
    async def copied(self, fetch: CopyFrom, tenant: str = "") -> AsyncIterator[Copy]:
        """Copy an adapter into a scratch folder, and yield the copy.

        The number of copies at one time is limited, so this may first wait for the tenant's turn.
        """
        async with self._turns.turn(tenant), self.scratch() as folder:
            staged = folder / "adapter"
            await self.on_thread(staged.mkdir)
            yield Copy(staged, await self.on_thread(fetch, staged, self.limit))

    def blend(self, blend: Sequence[Weighted], target: Path, limit: int) -> Origin:
        """Write a blend's files into `target`, as a `CopyFrom` writes those of a source."""
        parts, served = copy_parts(blend, self._store, target.parent, limit), self._served
        arguments = parts, target, served.base, served.tokenizers, limit
        self._checkers.submit(write_blend, *arguments).result()  # That pool bounds the memory.
        return blend_origin(blend)

    async def check(self, copy: Copy) -> Checked:
        """Check a copy against the base, and describe it. Raises AdapterError if it is refused."""
        return await _outcome(self._checkers.submit(self._store.bounded, self._check, copy))

    async def digest(self, copy: Copy, without: Collection[str] = ()) -> str:
        """The digest of a copy's files, leaving out those named in `without`."""
        files = await self.on_thread(self._kept_files, copy)
        return await self.on_thread(digest_files, [f for f in files if f.name not in without])

    def _kept_files(self, copy: Copy) -> list[Path]:
        """Remove the files that the adapter's task does not read, and list the others."""
        remove_unread_files(copy.folder, self._served.base.spec)
        return list(copy.folder.iterdir())

    def _check(self, copy: Copy) -> Checked:
        staged, origin = copy
        require_within({path.name: path.stat().st_size for path in staged.iterdir()}, self.limit)
        report = self._served.inspect(staged)
        files = self._kept_files(copy)
        self._room().require_room(report.footprint)
        half, full = report.both_footprints
        tables = half.table_bytes.items()
        content = Content(
            digest=digest_files(files),
            place="",
            bytes=sum(path.stat().st_size for path in files),
            own_bytes=(half.own_bytes, full.own_bytes),
            tables=tuple((table, (size, full.table_bytes[table])) for table, size in tables),
            vocab_size=report.vocab_size,
            task=report.task,
            features=report.features,
            warnings=tuple(map(storable, report.warnings)),
            source=storable(origin.source),
            commit=origin.commit,
            created=int(time.time()),
        )
        return Checked(content, report.starts)


async def _outcome(work: Future[T]) -> T:
    """Await a thread's result. If cancelled, still wait for the thread to finish.

    Otherwise the caller would remove the scratch folder and release the lease while the thread uses
    them.
    """
    try:
        return await asyncio.wrap_future(work)
    finally:
        if not work.done():
            with suppress(Exception):
                await asyncio.wrap_future(work)
