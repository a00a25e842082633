"""The way of an adapter: checked against the base, copied to the store, then published."""

import asyncio
import logging
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from redis import RedisError

from ..models.errors import AdapterError, AdapterTooLarge, RequestError
from ..worker.request import AdapterRef, LoadError
from ..worker.sizes import GIB, size
from ..worker.slots import Capacity
from .errors import NotFound
from .names import name_fault, parse_model, shorten
from .registry import Content, Mode, Registry, Version
from .served import Served
from .store import Store, digest_files

logger = logging.getLogger(__name__)

_AT_ONCE = 4  # Registrations that are copied and checked side by side.


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Put the adapter's name in front of the reason."""
    try:
        yield
    except AdapterError as reason:
        raise type(reason)(f'Adapter "{shorten(name)}" is refused. {reason}') from reason


def unknown(model: str) -> NotFound:
    return NotFound(f'The model "{shorten(model)}" does not exist.')


class Catalog:
    def __init__(
        self,
        served: Served,
        capacity: Capacity,
        registry: Registry,
        store: Store,
        forget: Callable[[str], Awaitable[None]],
    ) -> None:
        """`forget` tells the replicas to drop a digest."""
        self.registry = registry
        self._served, self._capacity, self._store, self._forget = served, capacity, store, forget
        self._leases = Counter[str]()
        self._files_lock = asyncio.Lock()  # Keeps collection apart from a commit and its record.
        self._registrations = asyncio.Semaphore(_AT_ONCE)
        self._garbage_due = asyncio.Event()
        self._leased_garbage: set[str] = set()

    async def register(self, name: str, files: Sequence[Path], mode: Mode) -> tuple[Version, bool]:
        """Returns the version, and whether the name is new. The name must be valid."""
        async with self._registrations:
            with self._store.staging() as staged:
                content = await asyncio.to_thread(self._copy_and_check, files, staged)
                async with self._files_lock:
                    await asyncio.to_thread(self._store.commit, staged, content.digest)
                    published = await self.registry.publish(name, content, mode)
        if published is None:
            self._garbage_due.set()
            message = (
                f'The adapter "{name}" has already been loaded. Set load_inplace to replace it.'
            )
            raise RequestError(message, "lora_name")
        return published

    async def register_once(self, name: str, files: Sequence[Path]) -> Version | None:
        """Register, unless the name has ever had this content."""
        if await self.registry.has_had(name, await asyncio.to_thread(digest_files, files)):
            return None
        return (await self.register(name, files, "activate"))[0]

    def _copy_and_check(self, files: Sequence[Path], staged: Path) -> Content:
        """It is the copy that is checked, since the source may still be changing."""
        try:
            total = sum(path.stat().st_size for path in files)
            # A file may hold each table three times over, in twice the width that is served.
            if total > (limit := 6 * self._capacity.bytes + GIB // 4):
                raise AdapterTooLarge(
                    f"Its files take {size(total)}, and the limit is {size(limit)}."
                )
            copies = [shutil.copyfile(path, staged / path.name) for path in files]
        except (FileNotFoundError, PermissionError) as cause:
            raise AdapterError(f"{cause.filename} cannot be read: {cause.strerror}.") from cause
        report = self._served.inspect(staged)
        self._capacity.require_room(report.footprint)
        return Content(
            digest=digest_files(copies),
            bytes=sum(path.stat().st_size for path in copies),
            vocab_size=report.vocab_size,
            features=report.features,
            warnings=tuple(map(_storable, report.warnings)),
            source=_storable(str(files[0].parent.absolute())),
            created=int(time.time()),
        )

    async def resolve(self, model: str) -> Version | None:
        """The version that a request's `model` names. None is the base."""
        if model == self._served.settings.base_name:
            return None
        if (parsed := parse_model(model)) and (version := await self.registry.resolve(*parsed)):
            return version
        raise unknown(model)

    @asynccontextmanager
    async def using(self, model: str) -> AsyncIterator[AdapterRef | None]:
        """Resolve `model`, and keep its files until the request ends."""
        if (version := await self.resolve(model)) is None:
            yield None
            return
        content, digest = version.content, version.content.digest
        folder = self._store.folder(digest)
        self._leases[digest] += 1
        try:
            yield AdapterRef(
                digest, folder, content.vocab_size, content.bytes, version.name, version.number
            )
        except LoadError as error:
            await self.registry.note_load_error(version.name, version.number, str(error))
            raise LoadError(f'Adapter "{version.name}" could not be loaded. {error}') from error
        finally:
            self._leases[digest] -= 1
            if not self._leases[digest]:
                del self._leases[digest]
                if digest in self._leased_garbage:
                    self._garbage_due.set()

    async def delete(self, name: str) -> None:
        if name_fault(name, "") or not await self.registry.delete(name):
            raise unknown(name)
        self._garbage_due.set()

    async def collect_forever(self) -> None:
        """Free what deleted adapters held. An empty or foreign registry names no garbage."""
        while True:
            self._garbage_due.clear()
            try:
                await self._collect()
            except RedisError as error:
                logger.warning("Deleted adapters stay on disk until Redis is back: %s", error)
                await asyncio.sleep(5)
            else:
                await self._garbage_due.wait()

    async def _collect(self) -> None:
        async with self._files_lock:
            self._leased_garbage = await self.registry.garbage()
            free = [digest for digest in self._leased_garbage if digest not in self._leases]
            for digest in free:
                await asyncio.to_thread(self._store.remove, digest)
                await self.registry.collected(digest)
                self._leased_garbage.remove(digest)
        for digest in free:
            await self._forget(digest)


def _storable(text: str) -> str:
    """Paths and JSON can hold lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
