"""Runs rounds of placement, in whichever gateway holds the placement lease."""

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


async def place_forever(catalog: Catalog, replicas: ReplicaClient) -> None:
    """Run placement every second, and on request, while this gateway holds the placement lease."""
    leading, renew_at = False, 0.0  # Each renewal is a write that Redis syncs to disk.
    kept: list[Version] = []
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ROUND_SECONDS):
                await replicas.placement_due.wait()
        replicas.placement_due.clear()
        # While Redis is down, the last leader goes on with the last pins.
        with suppress(RedisError):
            now = time.monotonic()
            if now >= renew_at or not leading:
                leading = await catalog.registry.lead(catalog.holder, _LEASE_SECONDS)
                renew_at = now + _LEASE_SECONDS / 2
            if leading:
                kept = await catalog.registry.with_placement_settings()
        if leading:
            _run_round(kept, catalog, replicas)


def _run_round(versions: Iterable[Version], catalog: Catalog, replicas: ReplicaClient) -> None:
    """Run one round of placement, and send its orders to the replicas.

    `versions` are the active versions that have a pin or a `min_replicas`.
    """
    kept: dict[str, tuple[AdapterRef, int]] = {}
    pinned = set()
    for version in versions:  # Several names may have one digest.
        ref = catalog.ref(version)
        _, copies = kept.get(ref.digest, (ref, 1))
        kept[ref.digest] = ref, max(copies, version.min_replicas)
        if version.pinned:
            pinned.add(ref.digest)
    now = time.monotonic()
    actions = place(replicas.view.snapshot(kept, now), now)
    replicas.view.placed(actions, now)
    replicas.send_orders(actions, Retention.of(pinned, kept))
