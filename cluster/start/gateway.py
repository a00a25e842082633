"""Assembles and runs a gateway, for `lorafleet serve` and `serve deploy` alike. It needs no Ray.

    store, address = open_store(settings, served.base)
    async with running_gateway(served, store, address, estimate) as running:
        ...  # `running.app` answers HTTP from here on, and /ready says 503.
        await running.connect(transport)

Only a replica knows how much room there is for adapters. So over HTTP, registrations and pins get a
503 until one has answered. The adapters of `--adapter` are registered earlier, against an estimate,
so that a wrong one is refused before the model is loaded; `connect` checks them again.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from redis import RedisError

from ...models.checkpoint.base import BaseCheckpoint
from ...worker.engine.memory_plan import MemoryPlan, describe_context
from ...worker.scheduler.slots import Capacity
from ...worker.scratch import make_private_folder
from ...worker.sizes import GIB
from ..adapters.catalog import Catalog
from ..adapters.staging import Staging
from ..api.gateway import Gateway
from ..api.middleware.keys import Keys
from ..api.server import create_api
from ..base_model import ServedModel, engine_settings
from ..errors import Conflict, StartError, StoreUnavailable, Unavailable, reason
from ..holdings import Holdings
from ..metrics.counts import Counts, Recorder
from ..metrics.scrape import Counted, Scrape, Scraper
from ..registry.connection import RedisConnection
from ..registry.opening import open_registry
from ..registry.registry import Registry
from ..replicas.messages import ReplicaProfile
from ..replicas.transport import Transport
from ..routing.client import ReplicaClient
from ..routing.placement_loop import place_forever
from ..settings import Settings
from ..store.claims import claimed_folder
from ..store.reader import StoreAddress
from ..store.store import Store, locate_store
from .data_folder import locate_data, note_store

logger = logging.getLogger(__name__)


class Primary(NamedTuple):
    """What a secondary gateway of `--gateways` has from the primary."""

    counts: Recorder
    scrape: Scrape
    started: int


class RunningGateway:
    """A gateway's ASGI application, and the background tasks that it needs."""

    def __init__(self, gateway: Gateway, replicas: ReplicaClient) -> None:
        self.gateway = gateway
        self.app = create_api(gateway)
        self.failure = asyncio.get_running_loop().create_future()
        """A future whose result is the exception of the first background task that fails."""
        self._replicas = replicas
        self._tasks: list[asyncio.Task[None]] = []

    async def connect(self, transport: Transport) -> ReplicaProfile:
        """Wait for one replica, begin routing to all, and return that replica's profile.

        Raises AdapterError if what an `--adapter` has just added does not fit the replicas' plan.
        """
        profile = await first_profile(transport, self.gateway.settings)
        await self.gateway.catalog.confirm_start(profile.memory.capacity)
        self._replicas.memory = profile.memory
        self._replicas.attach(transport)
        await self._replicas.statuses()
        self.spawn(self._replicas.watch_forever())
        return profile

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` in the background, until it ends or the gateway does."""
        self.supervise(asyncio.create_task(work))

    def supervise(self, task: asyncio.Task[None]) -> None:
        """Treat a task's exception as the gateway's failure, and cancel the task at shutdown."""

        def note_failure(_: object) -> None:
            if not task.cancelled() and task.exception() and not self.failure.done():
                self.failure.set_result(task.exception())

        task.add_done_callback(note_failure)
        self._tasks.append(task)

    def check(self) -> None:
        """Raise the exception of a background task, if one has failed."""
        if self.failure.done():
            raise self.failure.result()

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()


@asynccontextmanager
async def running_gateway(
    served: ServedModel,
    store: Store,
    address: StoreAddress,
    estimate: MemoryPlan,
    *,
    keys: Keys | None = None,
    redis_url: str | None = None,
    app_name: str = "lorafleet",
    gateway_id: str = "gateway",
    counts: Counts | None = None,
    counted: Counted | None = None,
    holdings: Holdings | None = None,
    on_change: Callable[[str], None] | None = None,
    primary: Primary | None = None,
) -> AsyncIterator[RunningGateway]:
    """Open the registry, register the `--adapter`s, and run the gateway's background tasks.

    `keys` and `redis_url` default to those of the settings. Gateways with one `app_name` share
    replicas, and one of them places adapters. `gateway_id` names this one in leases.

    The rest is for one gateway of several. `counted` collects this one's `counts` and those of the
    others, `holdings` are the limits that they share, and `on_change` tells them of a changed name.
    A secondary gateway gives its `primary`, to which it leaves the registry's opening, the metrics
    and placement. Raises StartError or AdapterError.
    """
    settings, counts, holdings = served.settings, counts or Counts(), holdings or Holdings()
    recorder = primary.counts if primary else counts
    replicas = ReplicaClient(address.fleet, recorder.events)
    room = _Room(replicas, estimate)
    async with AsyncExitStack() as stack:
        redis = RedisConnection(redis_url or settings.redis_url or "")
        stack.push_async_callback(redis.close)
        await redis.open()
        redis.on_error = recorder.registry_error
        scratch = stack.enter_context(_staging_folder(served, store, address))

        exact = settings.dtype == "float32"
        registry = Registry(
            redis, store, address.fleet, room.capacity, settings.keep_versions, app_name, exact
        )
        with room.estimated():
            staging = Staging(served, room.capacity, store, scratch, holdings)
            catalog = Catalog(settings, staging, registry, store, replicas, gateway_id, on_change)
            if not primary:
                await _open_catalog(catalog, served)
        scraper = Scraper(counts, replicas, registry, settings.base_name, counted)
        tower = served.base.spec.tower
        gateway = Gateway(
            settings=settings,
            plan=room.plan,
            keys=keys or Keys(settings),
            catalog=catalog,
            replicas=replicas,
            counts=recorder,
            scrape=primary.scrape if primary else scraper.text,
            media=tower.kind if tower else None,
            holdings=holdings,
            started=primary.started if primary else int(time.time()),
        )

        running = RunningGateway(gateway, replicas)
        running.supervise(await stack.enter_async_context(catalog.collector.leased()))
        stack.callback(running.cancel_tasks)
        if not primary:
            running.spawn(place_forever(catalog, replicas))
        running.spawn(catalog.learn_names_forever())
        yield running


def open_store(settings: Settings, base: BaseCheckpoint) -> tuple[Store, StoreAddress]:
    """Open or create the store, and return it with the address by which replicas open it.

    Raises StartError.
    """
    store = locate_store(settings.store_url or str(locate_data(settings, base) / "store"))
    cache_bytes = int(settings.store_cache_gib * GIB)
    return store, StoreAddress(store.url, store.open(base.fingerprint), cache_bytes)


async def first_profile(transport: Transport, settings: Settings) -> ReplicaProfile:
    """Wait for a replica that has these settings, and return its profile.

    Replicas with other settings are left from an earlier deployment, and are ignored.
    """
    while True:
        for answer in await transport.broadcast("profile"):
            if isinstance(answer, ReplicaProfile) and settings.same_for_replicas(answer.settings):
                return answer
        await asyncio.sleep(0.2)


def describe_model(profile: ReplicaProfile) -> str:
    """The base's name and its context length, for the log."""
    context = describe_context(profile.memory, engine_settings(profile.settings))
    text_only = ", text only, for lack of memory" if profile.memory.why_text_only else ""
    return f"{profile.settings.base_name}, {context}{text_only}"


class _Room:
    """The gateway's source for the replicas' memory plan: an estimate, until a replica reports."""

    def __init__(self, replicas: ReplicaClient, estimate: MemoryPlan) -> None:
        self._replicas = replicas
        self._estimate = estimate
        self._may_estimate = False

    def plan(self) -> MemoryPlan:
        """The replicas' memory plan, or else the estimate.

        Use this for reporting, not for checks.
        """
        return self._replicas.memory or self._estimate

    def capacity(self) -> Capacity:
        """A replica's capacity, which adapters and pins must fit.

        Raises Unavailable until a replica has reported, except inside `estimated`.
        """
        if self._replicas.memory is None and not self._may_estimate:
            raise Unavailable(
                "The room for adapters is not known until a replica has started; try again once "
                "/ready answers 200."
            )
        return self.plan().capacity

    @contextmanager
    def estimated(self) -> Iterator[None]:
        """Let `capacity` use the estimate, for the time before the gateway answers HTTP."""
        self._may_estimate = True
        try:
            yield
        finally:
            self._may_estimate = False


@contextmanager
def _staging_folder(served: ServedModel, store: Store, address: StoreAddress) -> Iterator[Path]:
    """This gateway's folder for adapters that are being checked. It is removed at the end."""
    data = locate_data(served.settings, served.base)
    with suppress(OSError):  # Under `serve deploy`, a folder store needs no data folder.
        note_store(data, address.fleet, store.url)
    with ExitStack() as stack:
        try:
            parent = store.staging(data)
            make_private_folder(parent)
            folder = stack.enter_context(claimed_folder(parent, "gateway-"))
        except OSError as cause:
            why = reason(cause)
            raise StartError(f"The store in {store.url} cannot be written: {why}.") from cause
        yield folder


async def _open_catalog(catalog: Catalog, served: ServedModel) -> None:
    """Open the registry for this base, and register the `--adapter`s."""
    settings, registry = served.settings, catalog.registry
    try:
        try:
            rounded = served.base.rounded_fingerprints()
            await open_registry(registry, rounded, served.layers_fingerprint())
        except StoreUnavailable as cause:
            raise StartError(str(cause)) from cause
        if await registry.resolve(settings.base_name):
            raise StartError(
                f'"{settings.base_name}" is a registered adapter, whose requests the base would '
                "answer; use another --served-model-name."
            )
        async with catalog.collector.leased():
            for name, source in settings.startup_adapters:
                logger.info('Registering "%s".', name)
                await catalog.register_at_start(name, source)
    except RedisError as cause:
        raise StartError(f"Redis cannot be used: {cause}") from cause
    except (Unavailable, Conflict, OSError) as cause:
        raise StartError(f"--adapter: {cause}") from cause
