"""Runs placement rounds, in whichever gateway holds the lease."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

from redis import RedisError

from ...worker.engine.request import AdapterRef
from ..adapters.catalog import Catalog
from ..registry.records import Version
from ..replicas.messages import Retention
from .client import ReplicaClient
from .placement import place

_ROUND_SECONDS = 1.0
_LEASE_SECONDS = 10


async def place_forever(catalog: Catalog, fleet: ReplicaClient) -> None:
    leading, renew_at = False, 0.0  # Each renewal is a write that Redis syncs to disk.
    steered: list[Version] = []
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(fleet.placement_due.wait(), _ROUND_SECONDS)
        fleet.placement_due.clear()
        with suppress(RedisError):  # Until it is back, the last leader goes on with the last pins.
            if (now := time.monotonic()) >= renew_at or not leading:
                leading = await catalog.registry.lead(catalog.holder, _LEASE_SECONDS)
                renew_at = now + _LEASE_SECONDS / 2
            if leading:
                steered = await catalog.registry.steered()
        if leading:
            _place(steered, catalog, fleet)


def _place(versions: Iterable[Version], catalog: Catalog, fleet: ReplicaClient) -> None:
    steered: dict[str, tuple[AdapterRef, int]] = {}
    pinned = set()
    for version in versions:  # Several names may have one digest.
        ref = catalog.ref(version)
        _, copies = steered.get(ref.digest, (ref, 1))
        steered[ref.digest] = ref, max(copies, version.min_replicas)
        if version.pinned:
            pinned.add(ref.digest)
    now = time.monotonic()
    actions = place(fleet.view.snapshot(steered, now), now)
    fleet.view.placed(actions, now)
    fleet.send_orders(actions, Retention.of(pinned, steered))
