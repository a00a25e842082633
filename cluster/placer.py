"""Runs placement rounds, in whichever gateway holds the lease."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

from redis import RedisError

from ..worker.request import AdapterRef
from .catalog import Catalog
from .fleet import Fleet
from .messages import Steering
from .placement import place
from .registry import Registry, Version

_ROUND_SECONDS = 1.0
_LEASE_SECONDS = 10


async def place_forever(registry: Registry, catalog: Catalog, fleet: Fleet) -> None:
    renew_at = 0.0  # Each renewal is a write that Redis syncs to disk.
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(fleet.round_due.wait(), _ROUND_SECONDS)
        fleet.round_due.clear()
        with suppress(RedisError):  # The replicas keep their last orders until it is back.
            if (now := time.monotonic()) >= renew_at:
                if not await registry.lead(catalog.holder, _LEASE_SECONDS):
                    continue
                renew_at = now + _LEASE_SECONDS / 2
            _place(await registry.steered(), catalog, fleet)


def _place(versions: Iterable[Version], catalog: Catalog, fleet: Fleet) -> None:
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
    fleet.order(actions, Steering.of(pinned, steered))
