"""The catalog, through which a gateway registers, changes and looks up adapters.

A new adapter is checked against the base, copied to the store, and then published in the registry.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from redis import RedisError

from ...models.adapter.folder import PROCESSOR_FILES
from ...models.errors import AdapterAbsent, AdapterError, RequestError, refusing
from ...worker.engine.request import AdapterRef, LoadError
from ...worker.scheduler.slots import Capacity
from ..errors import NotFound, Unavailable
from ..names import parse_model, shorten, unknown
from ..registry.records import Change, Flag, Record, Version, storable
from ..registry.registry import Registry
from ..registry.rules import Mode, Patch, has_had
from ..settings import Settings
from ..store.store import Store
from .blends import Weighted
from .garbage import GarbageCollector
from .name_cache import NameCache
from .sources import CopyFrom, Sources
from .staging import Checked, Copy, Staging
from .starts import HasHungUp

logger = logging.getLogger(__name__)

Warn = Callable[[Sequence[str]], None]
"""A callback that receives a registration's warnings."""


class Replicas(Protocol):
    """The calls by which the catalog notifies the replicas. `ReplicaClient` implements them."""

    async def forget(self, digests: Collection[str]) -> None:
        """Tell the replicas to drop the adapters with these digests, which no version refers to."""

    def replaced(self, old: str, new: AdapterRef, /) -> None:
        """Preload the version `new` on every replica that holds the digest `old`."""

    def placement_changed(self) -> None:
        """Run placement soon, since a name's pin or min_replicas may have changed."""


class Registration(NamedTuple):
    """The result of a registration: the version, and the change to the adapter's record."""

    version: Version
    """The version that has the registered content."""
    change: Change


class Catalog:
    """Registers, changes and deletes adapters, and resolves each request's `model` to one."""

    def __init__(
        self,
        settings: Settings,
        staging: Staging,
        registry: Registry,
        store: Store,
        replicas: Replicas,
        holder: str,
        on_change: Callable[[str], None] | None = None,
    ) -> None:
        """Create the catalog of one gateway.

        `holder` is that gateway's id in leases, and `on_change` gets each name that it changes.
        """
        self._on_change = on_change
        self.staging = staging
        self.registry = registry
        self.holder = holder
        self._base_name = settings.base_name
        self._store = store
        self._replicas = replicas
        self._names = NameCache(registry)
        self.collector = GarbageCollector(registry, self._names, store, holder, replicas.forget)
        self._automatic = Sources([settings.auto_register]) if settings.auto_register else None
        self._first_uses: dict[str, asyncio.Task[None]] = {}
        self._unconfirmed: list[Registration] = []
        """The versions that `--adapter` added at this start, and `confirm_start` has yet to check.
        """

    async def register(
        self,
        name: str,
        fetch: CopyFrom,
        mode: Mode,
        note: str | None = None,
        tenant: str = "",
        has_hung_up: HasHungUp | None = None,
    ) -> Registration | None:
        """Copy, check, store and publish an adapter under `name`, which must already be valid.

        Returns None if `mode` forbids the change, as "create" does for a name that exists. Raises
        AdapterError if the adapter is refused.
        """
        with refusing(shorten(name)):
            async with self.staging.copied(fetch, tenant) as copy:
                checked = await self.staging.check(copy)
                return await self._publish(name, copy, checked, mode, note, has_hung_up)

    @asynccontextmanager
    async def blending(self, weights: Mapping[str, float]) -> AsyncIterator[CopyFrom]:
        """Yield a function for `register` that writes the blend of the adapters with these names.

        Their files stay in the store during the block, even if they are deleted. Raises NotFound.
        """
        blend = []
        with ExitStack() as held:
            for model, weight in weights.items():
                version = await self.resolve(model)
                if version is None:
                    raise RequestError(f'"{model}" is the base, and only adapters blend.', "blend")
                held.enter_context(self.collector.holding(version.content.digest))
                blend.append(Weighted(version, weight))
            yield partial(self.staging.blend, blend)

    async def _publish(
        self,
        name: str,
        copy: Copy,
        checked: Checked,
        mode: Mode,
        note: str | None = None,
        has_hung_up: HasHungUp | None = None,
    ) -> Registration | None:
        """Commit a checked copy to the store, and then make it a version of the name."""
        content, starts = checked
        if starts:
            versions = (await self.registry.record(name)).versions
            earlier = [versions[number] for number in sorted(versions)]
            content = await self.staging.starts.add(
                starts, copy.folder, content, earlier, has_hung_up
            )
        with self.collector.holding(content.digest):
            place = await self.registry.reserve(content.digest)
            await self.staging.on_thread(self._store.commit, copy.folder, place)
            content = content.model_copy(update={"place": place, "note": note})
            change = await self.registry.publish(name, content, mode)
        if change is None:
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
        """Register the adapter of an `--adapter` flag, unless the name has ever had this content.

        If the source is missing or unreachable, but an earlier start registered it under this name,
        this only logs a warning.
        """
        record = await self.registry.record(name)
        noted = storable(source)
        try:
            with refusing(shorten(name)):
                fetch = Sources(None).fetch(source, bare_hub_names=True)
                async with self.staging.copied(fetch) as copy:
                    digest = await self._publish_once(record, copy)
        except (AdapterAbsent, Unavailable) as error:
            if record.flag is None or record.flag.source != noted:
                raise
            why = error.__cause__ if isinstance(error, AdapterAbsent) else error
            logger.warning('Adapter "%s" stays as it is: %s', name, why)
        else:
            await self.registry.note_flag(name, Flag(source=noted, digest=digest))
        await self._names.resolve(name)  # Cache the name, in case Redis becomes unreachable.

    async def _publish_once(self, record: Record, copy: Copy) -> str:
        """Publish the copy if the name has never had it, and return its digest.

        Content that the name has had is not refused, even if today's checks would refuse it.
        """
        old_digest = None
        if record.flag and record.flag.digest is None:  # Format 1 kept no processor files.
            old_digest = await self.staging.digest(copy, without=PROCESSOR_FILES)
        known = old_digest is not None and has_had(record, old_digest)
        try:
            checked = await self.staging.check(copy)
        except AdapterError as refusal:
            digest = await self.staging.digest(copy)
            if not (known or has_had(record, digest)):
                raise
            message = 'Adapter "%s" stays as it is, though it would be refused today: %s'
            logger.warning(message, record.name, refusal)
            return digest
        serving = record.active is not None and record.active.content.digest == old_digest
        if not known or (serving and "processor" in checked.content.features):
            added = await self._publish(record.name, copy, checked, "once")
            if added:
                self._unconfirmed.append(added)
        return checked.content.digest

    async def confirm_start(self, room: Capacity) -> None:
        """Check that the versions which `--adapter` has just added fit a replica's real capacity.

        Each version that does not fit is withdrawn, and AdapterError is raised for the first of
        them.
        """
        refusals = []
        added, self._unconfirmed = self._unconfirmed, []
        for version, change in added:
            try:
                with refusing(shorten(version.name)):
                    room.require_room(version.content.footprint(self.registry.float32))
            except AdapterError as refusal:
                refusals.append(refusal)
                with suppress(RedisError):
                    flag = change.before.flag
                    self._apply(await self.registry.withdraw(version.name, version.number, flag))
        if refusals:
            raise refusals[0]

    async def learn_names_forever(self) -> None:
        """Refresh the name cache at intervals, so that adapters still resolve if Redis is down."""
        await self._names.learn_forever()

    async def patch(self, name: str, settings: Patch) -> Record:
        """Apply a PATCH to a name, and return its new record."""
        change = await self.registry.patch(name, settings)
        self._apply(change)
        self._replicas.placement_changed()
        return change.after

    async def delete(self, name: str, number: int | None = None) -> None:
        """Delete one version, or the whole name."""
        self._apply(await self.registry.delete(name, number))

    def _apply(self, change: Change) -> None:
        """Tell the name cache, the garbage collector and the replicas of a change."""
        self._names.changed(change.after)
        if self._on_change:
            self._on_change(change.after.name)
        if change.dropped:
            self.collector.wake()
        if change.replaced and change.after.active:
            self._replicas.replaced(change.replaced, self.ref(change.after.active))

    async def changed_elsewhere(self, name: str) -> None:
        """Learn of another gateway's change.

        Requests would find it in Redis anyway. This is for the time when Redis is away.
        """
        with suppress(RedisError):
            await self._names.reread(name)

    async def resolve(self, model: str) -> Version | None:
        """The version that a request's `model` names, or None for the base. Raises NotFound."""
        if model == self._base_name:
            return None
        parsed = parse_model(model)
        version = await self._names.resolve(*parsed) if parsed else None
        if version is None:
            raise unknown(model)
        return version

    async def _resolve_or_register(self, model: str, warn: Warn, tenant: str) -> Version | None:
        """Resolve `model`, after registering it from --auto-register if it is unknown."""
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
        """Register an adapter from --auto-register, when a request first names it.

        Concurrent requests for the name share one registration, which goes on even if they all
        disconnect.
        """

        async def register() -> None:
            try:
                if await self.staging.on_thread(sources.has, name):
                    await self.register(name, sources.fetch(name), "create", tenant=tenant)
            finally:
                del self._first_uses[name]

        task = self._first_uses.get(name)
        if task is None:
            task = self._first_uses[name] = asyncio.create_task(register())
            # Read its error, which asyncio would log if every request had hung up.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([task])
        task.result()

    def ref(self, version: Version) -> AdapterRef:
        """The `AdapterRef` with which a replica can find and load a version."""
        content = version.content
        return AdapterRef(
            digest=content.digest,
            folder=Path(self._store.folder(content.place)),
            vocab_size=content.vocab_size,
            file_bytes=content.bytes,
            name=version.name,
            version=version.number,
            task=content.task,
            footprint=content.footprint(self.registry.float32),
        )

    @asynccontextmanager
    async def using(
        self, model: str, warn: Warn = lambda _: None, tenant: str = ""
    ) -> AsyncIterator[AdapterRef | None]:
        """Yield the adapter that `model` names, and keep its files in the store during the block.

        The base yields None. If --auto-register registers the adapter now, the copying counts
        against `tenant`'s share of concurrent copies, and `warn` gets the registration's warnings.
        """
        version = await self._resolve_or_register(model, warn, tenant)
        if version is None:
            yield None
            return
        try:
            with self.collector.holding(version.content.digest):
                yield self.ref(version)
        except LoadError as error:
            with suppress(RedisError):
                await self.registry.note_load_error(version.name, version.number, str(error))
            raise type(error)(f'Adapter "{version.name}" could not be loaded. {error}') from error
