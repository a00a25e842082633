"""The way of an adapter: checked against the base, copied to the store, then published."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

from redis import RedisError

from ...models.errors import AdapterAbsent, refusing
from ...worker.request import AdapterRef, LoadError
from ..errors import Unavailable
from ..names import name_fault, parse_model, shorten, unknown
from ..settings import Settings
from .collector import Collector
from .lookups import Lookups
from .records import Change, Version
from .registry import Mode, Registry
from .sources import CopyFrom, Sources
from .staging import Staging
from .store import Store

logger = logging.getLogger(__name__)


class Replicas(Protocol):
    async def forget(self, digests: Collection[str]) -> None: ...
    def replaced(self, old: str, new: AdapterRef, /) -> None: ...
    def steered(self) -> None: ...


class Catalog:
    def __init__(
        self,
        settings: Settings,
        staging: Staging,
        registry: Registry,
        store: Store,
        replicas: Replicas,
        holder: str,
    ) -> None:
        """`holder` names this gateway in leases."""
        self.staging, self.registry, self.holder = staging, registry, holder
        self._base_name, self._store, self._replicas = settings.base_name, store, replicas
        self._lookups = Lookups(registry)
        self.collector = Collector(registry, self._lookups, store, holder, replicas.forget)
        self._automatic = Sources([settings.auto_register]) if settings.auto_register else None
        self._first_uses: dict[str, asyncio.Task[None]] = {}

    async def register(self, name: str, fetch: CopyFrom, mode: Mode) -> Change | None:
        """Returns None if `mode` refuses. The name must be valid."""
        with refusing(shorten(name)):
            async with self.staging.checked(fetch) as (staged, content):
                with self.collector.holding(content.digest):
                    place = await self.registry.reserve(content.digest)
                    await self.staging.copying(self._store.commit, staged, place)
                    content = content.model_copy(update={"place": place})
                    change = await self.registry.publish(name, content, mode)
                    self._apply(change)
        return change

    async def register_at_start(self, name: str, source: str) -> None:
        """Register, unless the name has ever had this content, or had it from a lost source."""
        try:
            change = await self.register(name, Sources(None).fetch(source, True), "once")
        except (AdapterAbsent, Unavailable) as error:
            if not await self.registry.has_flag(name, source):
                raise
            why = error.__cause__ if isinstance(error, AdapterAbsent) else error
            logger.warning('Adapter "%s" stays as it is: %s', name, why)
        else:
            await self.registry.note_flag(name, source)
            for warning in change.version.content.warnings if change else ():
                logger.warning('Adapter "%s": %s', name, warning)
        await self._lookups.resolve(name)  # It is known from now on, should Redis go away.

    async def learn_names_forever(self) -> None:
        await self._lookups.learn_forever()

    async def steer(
        self, name: str, number: int | None, pinned: bool | None, min_replicas: int | None
    ) -> None:
        if (change := await self.registry.steer(name, number, pinned, min_replicas)) is None:
            raise unknown(name if number is None else f"{name}@{number}")
        self._apply(change)
        self._replicas.steered()

    def _apply(self, change: Change | None) -> None:
        if change:
            self._lookups.changed(change)
            if change.dropped:
                self.collector.wake()
            if change.replaced:
                self._replicas.replaced(change.replaced, self.ref(change.active))

    async def delete(self, name: str) -> None:
        found = not name_fault(name, "") and await self.registry.delete(name)
        self._lookups.deleted(name)
        if not found:
            raise unknown(name)
        self.collector.wake()

    async def resolve(self, model: str, first_use: bool = False) -> Version | None:
        """The version that a request's `model` names. None is the base."""
        if model == self._base_name:
            return None
        if (parsed := parse_model(model)) is None:
            raise unknown(model)
        version = await self._lookups.resolve(*parsed)
        if version is None and first_use and self._automatic and parsed[1] is None:
            await self._register_first_use(model, self._automatic)
            version = await self._lookups.resolve(model)
        if version is None:
            raise unknown(model)
        return version

    async def _register_first_use(self, name: str, sources: Sources) -> None:
        """Once for all the requests that come together, and whether or not they hang up."""

        async def register() -> None:
            try:
                if await self.staging.copying(sources.has, name):
                    await self.register(name, sources.fetch(name), "create")
            finally:
                del self._first_uses[name]

        if (task := self._first_uses.get(name)) is None:
            task = self._first_uses[name] = asyncio.create_task(register())
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([task])
        task.result()

    def ref(self, version: Version) -> AdapterRef:
        content = version.content
        return AdapterRef(
            digest=content.digest,
            folder=Path(self._store.folder(content.place)),
            vocab_size=content.vocab_size,
            file_bytes=content.bytes,
            name=version.name,
            version=version.number,
            footprint=content.footprint(self.registry.exact),
        )

    @asynccontextmanager
    async def using(self, model: str) -> AsyncIterator[AdapterRef | None]:
        """Resolve `model`, and keep its files until the request ends."""
        if (version := await self.resolve(model, first_use=True)) is None:
            yield None
            return
        try:
            with self.collector.holding(version.content.digest):
                yield self.ref(version)
        except LoadError as error:
            with suppress(RedisError):
                await self.registry.note_load_error(version.name, version.number, str(error))
            raise type(error)(f'Adapter "{version.name}" could not be loaded. {error}') from error
