"""The steps of a gateway's start that `lorafleet serve` and `serve deploy` share."""

import asyncio
import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from redis import RedisError

from ...models.checkpoint.base import BaseCheckpoint
from ...worker.engine.memory_plan import MemoryPlan
from ...worker.scheduler.slots import Capacity
from ...worker.scratch import make_private_folder
from ...worker.sizes import GIB
from ..adapters.catalog import Catalog
from ..adapters.staging import Staging
from ..api.gateway import Gateway
from ..api.middleware.keys import Keys
from ..base_model import ServedModel
from ..errors import Conflict, StartError, StoreUnavailable, Unavailable, reason
from ..metrics.counts import Counts
from ..metrics.scrape import AllCounts, Scraper
from ..registry.connection import RedisConnection
from ..registry.opening import open_registry
from ..registry.registry import Registry
from ..replicas.calls import broadcast
from ..replicas.messages import Profile
from ..routing.client import ReplicaClient
from ..settings import Settings
from ..store.claims import claimed_folder
from ..store.reader import StoreAddress
from ..store.store import Store, locate_store
from .data_folder import default_folder, note_store

logger = logging.getLogger(__name__)


def locate_data(settings: Settings, base: BaseCheckpoint) -> Path:
    data = settings.data_dir or default_folder(base.fingerprint)
    return data.expanduser().absolute()


def open_store(settings: Settings, base: BaseCheckpoint) -> tuple[Store, StoreAddress]:
    store = locate_store(settings.store_url or str(locate_data(settings, base) / "store"))
    cache_bytes = int(settings.store_cache_gib * GIB)
    return store, StoreAddress(store.url, store.open(base.fingerprint), cache_bytes)


@dataclass(frozen=True)
class Storage:
    store: Store
    address: StoreAddress
    staging: Path


def open_storage(stack: ExitStack, served: ServedModel) -> Storage:
    data = locate_data(served.settings, served.base)
    store, address = open_store(served.settings, served.base)
    with suppress(OSError):  # Under `serve deploy`, a folder store needs no data folder.
        note_store(data, address.fleet, store.url)
    try:
        make_private_folder(parent := store.staging(data))
        return Storage(store, address, stack.enter_context(claimed_folder(parent, "gateway-")))
    except OSError as cause:
        raise StartError(f"The store in {store.url} cannot be written: {reason(cause)}.") from cause


async def open_gateway(
    served: ServedModel,
    keys: Keys,
    storage: Storage,
    link: RedisConnection,
    estimate: MemoryPlan,
    *,
    app: str,
    holder: str,
    all_counts: AllCounts | None = None,
) -> Gateway:
    """`link` is open. `app` names the replicas that it shares with others, and `holder` itself.

    `estimate` stands in for the replicas' plan until one of them has answered.
    """
    settings, counts, fleet_id = served.settings, Counts(), storage.address.fleet
    link.on_error = counts.registry_errors.inc
    exact = settings.dtype == "float32"
    fleet, store = ReplicaClient(fleet_id, counts.events), storage.store

    def plan() -> MemoryPlan:
        return fleet.memory or estimate

    def room() -> Capacity:
        return plan().capacity

    registry = Registry(link, store, fleet_id, room, settings.keep_versions, app, exact)
    staging = Staging(served, room, store, storage.staging)
    catalog = Catalog(settings, staging, registry, store, fleet, holder)
    await _open_catalog(catalog, served)
    scraper = Scraper(counts, fleet, registry, settings.base_name, all_counts)
    media = tower.kind if (tower := served.base.spec.tower) else None
    return Gateway(settings, plan, keys, catalog, fleet, counts, scraper, media)


async def _open_catalog(catalog: Catalog, served: ServedModel) -> None:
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


async def first_profile(handle: Any, settings: Settings) -> Profile:
    """Wait for a replica with these settings. Others are left from an earlier deployment."""
    wanted = settings.for_replicas.model_dump()
    while True:
        for answer in await broadcast(handle, "profile"):
            if isinstance(answer, Profile) and answer.settings.model_dump() == wanted:
                return answer
        await asyncio.sleep(0.2)
