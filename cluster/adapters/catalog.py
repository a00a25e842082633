"""The way of an adapter: checked against the base, copied to the store, then published."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from redis import RedisError

from ...models.adapter.folder import PROCESSOR_FILES
from ...models.errors import AdapterAbsent, AdapterError, refusing
from ...worker.engine.request import AdapterRef, LoadError
from ..errors import NotFound, Unavailable
from ..names import parse_model, shorten, unknown
from ..registry.records import Change, Content, Flag, Record, Version
from ..registry.registry import Registry
from ..registry.rules import Mode, Steering, has_had
from ..settings import Settings
from ..store.store import Store
from .garbage import GarbageCollector
from .name_cache import NameCache
from .sources import CopyFrom, Sources
from .staging import Copy, Staging

logger = logging.getLogger(__name__)

Warn = Callable[[Sequence[str]], None]


class Replicas(Protocol):
    async def forget(self, digests: Collection[str]) -> None: ...
    def replaced(self, old: str, new: AdapterRef, /) -> None: ...
    def steered(self) -> None: ...


class Registration(NamedTuple):
    version: Version
    """The version that has the registered content."""
    change: Change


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
        self._lookups = NameCache(registry)
        self.collector = GarbageCollector(registry, self._lookups, store, holder, replicas.forget)
        self._automatic = Sources([settings.auto_register]) if settings.auto_register else None
        self._first_uses: dict[str, asyncio.Task[None]] = {}

    async def register(
        self, name: str, fetch: CopyFrom, mode: Mode, note: str | None = None, tenant: str = ""
    ) -> Registration | None:
        """Returns None if `mode` refuses. The name must be valid."""
        with refusing(shorten(name)):
            async with self.staging.copied(fetch, tenant) as copy:
                content = await self.staging.check(copy)
                return await self._publish(
                    name, copy, content.model_copy(update={"note": note}), mode
                )

    async def _publish(
        self, name: str, copy: Copy, content: Content, mode: Mode
    ) -> Registration | None:
        with self.collector.holding(content.digest):
            place = await self.registry.reserve(content.digest)
            await self.staging.copying(self._store.commit, copy.folder, place)
            content = content.model_copy(update={"place": place})
            if (change := await self.registry.publish(name, content, mode)) is None:
                return None
        self._apply(change)
        version = change.after.version(change.after.number_of(content.digest) or 0)
        assert version is not None
        for warning in version.content.warnings:
            logger.warning('Adapter "%s@%d": %s', name, version.number, warning)
        for number in change.dropped:
            logger.info('Adapter "%s@%d" is dropped, by --keep-versions.', name, number)
        return Registration(version, change)

    async def register_at_start(self, name: str, source: str) -> None:
        """Register, unless the name has ever had this content, or had it from a lost source."""
        record, noted = await self.registry.record(name), source.encode(errors="replace").decode()
        try:
            with refusing(shorten(name)):
                async with self.staging.copied(Sources(None).fetch(source, True)) as copy:
                    digest = await self._publish_once(record, copy)
        except (AdapterAbsent, Unavailable) as error:
            if record.flag is None or record.flag.source != noted:
                raise
            why = error.__cause__ if isinstance(error, AdapterAbsent) else error
            logger.warning('Adapter "%s" stays as it is: %s', name, why)
        else:
            await self.registry.note_flag(name, Flag(source=noted, digest=digest))
        await self._lookups.resolve(name)  # It is known from now on, should Redis go away.

    async def _publish_once(self, record: Record, copy: Copy) -> str:
        """Returns the copy's digest. Content that the name has had is never refused."""
        earlier = None
        if record.flag and record.flag.digest is None:  # Format 1 kept no processor files.
            earlier = await self.staging.digest(copy, without=PROCESSOR_FILES)
        known = earlier is not None and has_had(record, earlier)
        try:
            content = await self.staging.check(copy)
        except AdapterError as refusal:
            digest = await self.staging.digest(copy)
            if not (known or has_had(record, digest)):
                raise
            message = 'Adapter "%s" stays as it is, though it would be refused today: %s'
            logger.warning(message, record.name, refusal)
            return digest
        serving = record.active is not None and record.active.content.digest == earlier
        if not known or (serving and "processor" in content.features):
            await self._publish(record.name, copy, content, "once")
        return content.digest

    async def learn_names_forever(self) -> None:
        await self._lookups.learn_forever()

    async def steer(self, name: str, steering: Steering) -> Record:
        self._apply(change := await self.registry.steer(name, steering))
        self._replicas.steered()
        return change.after

    async def delete(self, name: str, number: int | None = None) -> None:
        """Delete one version, or the whole name."""
        self._apply(await self.registry.delete(name, number))

    def _apply(self, change: Change) -> None:
        self._lookups.changed(change.after)
        if change.dropped:
            self.collector.wake()
        if change.replaced and change.after.active:
            self._replicas.replaced(change.replaced, self.ref(change.after.active))

    async def resolve(self, model: str) -> Version | None:
        """The version that a request's `model` names. None is the base."""
        if model == self._base_name:
            return None
        if (parsed := parse_model(model)) is None:
            raise unknown(model)
        if (version := await self._lookups.resolve(*parsed)) is None:
            raise unknown(model)
        return version

    async def _resolve_or_register(self, model: str, warn: Warn, tenant: str) -> Version | None:
        try:
            return await self.resolve(model)
        except NotFound:
            if self._automatic is None or parse_model(model) != (model, None):
                raise
        await self._register_first_use(model, self._automatic, tenant)
        if version := await self.resolve(model):
            warn(version.content.warnings)
        return version

    async def _register_first_use(self, name: str, sources: Sources, tenant: str) -> None:
        """Once for all the requests that come together, and whether or not they hang up."""

        async def register() -> None:
            try:
                if await self.staging.copying(sources.has, name):
                    await self.register(name, sources.fetch(name), "create", tenant=tenant)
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
    async def using(
        self, model: str, warn: Warn = lambda _: None, tenant: str = ""
    ) -> AsyncIterator[AdapterRef | None]:
        """Resolve `model`, and keep its files until the request ends.

        If this first use registers the adapter, that takes a turn of `tenant`, and `warn` gets
        the registration's warnings.
        """
        if (version := await self._resolve_or_register(model, warn, tenant)) is None:
            yield None
            return
        try:
            with self.collector.holding(version.content.digest):
                yield self.ref(version)
        except LoadError as error:
            with suppress(RedisError):
                await self.registry.note_load_error(version.name, version.number, str(error))
            raise type(error)(f'Adapter "{version.name}" could not be loaded. {error}') from error
