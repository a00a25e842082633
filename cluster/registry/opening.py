"""Opens the registry at a gateway's start: checks its base, migrates it, and updates Redis."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import StartError
from ..store.store import FORMAT, Store
from . import scripts
from .format_1 import Contents, Format1
from .journal import Journal
from .registry import Registry

logger = logging.getLogger(__name__)

_OTHER_BASE = "The registry belongs to another base model; use another --data-dir or --store-url."


async def open_registry(registry: Registry, rounded: Sequence[str], layers: str | None) -> None:
    """Make the registry ready for use. Raises StartError.

    `rounded` and `layers` are the base's fingerprints, which must agree with the stored ones.
    `layers` is None for a quantized checkpoint.
    """
    store, call_store = registry.journal.store, registry.replay.call_store
    old = Format1(registry.connection, registry.fleet)
    async with registry.mirror.locked():
        marker = await call_store(store.require_marker)
        about = await old.about()
        known = about if marker["format"] == 1 else marker
        _require_same_base(known, rounded, layers)
        if marker["format"] == 1 and about:  # After a downgrade, the journal and mirror are stale.
            await call_store(registry.journal.discard)
            await registry.mirror.clear("migrating")

        mirrored = await registry.mirror.position() is not None
        begun = mirrored or await call_store(registry.journal.exists)
        if not (begun or about) and await call_store(store.has_adapters):
            raise StartError(_no_registry(store.url, marker["format"]))
        if "rounded" not in marker:  # First, so that no gateway of format 1 can start from now on.
            fields = {
                "format": FORMAT,
                "rounded": known.get("rounded", " ".join(rounded)),
                "layers": known.get("layers"),
            }
            await call_store(store.update_marker, fields)

        migrated = await _migrate(old) if about and not begun else Contents()
        if not begun:
            await call_store(registry.journal.begin, migrated.records)
        if migrated.records:
            await registry.replay.rebuild("in format 1")
        await registry.replay.synchronize()
    await registry.replay.audit(contents=True)
    for name, error in migrated.errors.items():
        await registry.mirror.run(scripts.NOTE_ERROR, name, error)
    if about and not await old.in_use():
        await old.delete()
    if layers and not known.get("layers"):
        await _adopt_layers(registry, layers)


def rebuildable(store: Store) -> bool:
    """Whether the store alone holds the whole registry, so that Redis may start empty."""
    try:
        return store.require_marker()["format"] == FORMAT and Journal(store).exists()
    except OSError:
        return False


def _require_same_base(
    known: Mapping[str, Any], rounded: Sequence[str], layers: str | None
) -> None:
    if known.get("rounded") and set(known["rounded"].split()).isdisjoint(rounded):
        raise StartError(_OTHER_BASE)
    if layers and known.get("layers") not in (None, layers):
        raise StartError(_OTHER_BASE)


async def _adopt_layers(registry: Registry, layers: str) -> None:
    """Store the base's `layers` fingerprint in a registry that has none yet.

    If the registry already holds adapters, this only logs a warning, since they may have been
    registered on other weights.
    """
    if await registry.count():
        logger.warning(
            "The adapters were registered on a quantized checkpoint, so a fine-tune that is "
            "merged into this base's layers would go unnoticed."
        )
    else:
        await registry.replay.call_store(registry.journal.store.update_marker, {"layers": layers})


async def _migrate(old: Format1) -> Contents:
    """Stop gateways of format 1 from changing their registry, and read it."""
    await old.freeze()
    contents = await old.read()
    logger.info("Migrating %d names from format 1 to format %d.", len(contents.records), FORMAT)
    return contents


def _no_registry(url: str, store_format: int) -> str:
    """The error for a store that holds adapters' files and no names for them."""
    if store_format == 1:
        fault = "whose names only its own Redis has; start with that --redis-url or --data-dir"
    else:
        fault = "but has lost its registry/ folder; restore that"
    return (
        f"The store in {url} holds adapters, {fault}, or move its adapters/ folder aside and "
        "register them again."
    )
