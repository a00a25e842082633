"""Keeps the mirror in Redis and the journal in the store in sync.

- The journal is written first, so the mirror is normally the one to repair. It gets the changes
  that it lacks, or is rebuilt if it is damaged or a snapshot has replaced those changes.
- A repair holds the writer's lock and applies records in batches. Between them the position is a
  random word, so nobody reads half a repair, and of two repairs at once only one can finish.
- Redis may have lost the leases too, so nothing is collected for a while after a repair.
- Should the journal lose files while the mirror is sound, the mirror's records become its next
  snapshot.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from redis import RedisError

from ..errors import StoreUnavailable, reason
from .journal import Journal, JournalDamaged, Records, merged
from .mirror import Mirror, MirrorOutOfSync
from .records import Record

logger = logging.getLogger(__name__)

CHECK_SECONDS = 2.0
"""How often the mirror is compared with the journal."""
_AUDIT_SECONDS = 60.0
"""How often the journal is searched for lost files."""
CHANGES_PER_SNAPSHOT = 500
"""The number of changes after which the journal is compacted."""
QUIET_SECONDS = 10.0
"""The pause in garbage collection after a repair, in which gateways can renew lost leases."""
_BATCH = 500
_LOSES_MORE = "It has lost data again; if it evicts keys, set its maxmemory-policy to noeviction."

T = TypeVar("T")


class Replay:
    """Repairs the mirror from the journal, and audits and compacts the journal."""

    def __init__(self, mirror: Mirror, journal: Journal) -> None:
        self._mirror, self._journal = mirror, journal
        self._threads = ThreadPoolExecutor(4, "journal")  # A hung store blocks only these.

    async def call_store(self, call: Callable[..., T], *arguments: object) -> T:
        """Run a blocking call on the store. Raises StoreUnavailable, caused by an OSError."""
        work = self._threads.submit(self._journal.store.bounded, call, *arguments)
        try:
            return await asyncio.wrap_future(work)
        except OSError as cause:
            raise StoreUnavailable(f"The store cannot be used: {reason(cause)}.") from cause

    async def synchronize(self) -> int:
        """Bring the mirror to the journal's last change, and return that change's number.

        The caller holds the writer's lock.
        """
        mirror = self._mirror
        position = await mirror.position()
        if position is None:
            position = await self.rebuild("empty or damaged")
        elif (changes := await self.call_store(self._journal.after, position)) is None:
            position = await self.rebuild("behind")
        elif changes:
            position = await self._catch_up(position, changes)
        if position < mirror.seen:
            logger.error(
                "Both Redis and the store have gone back from change %d to change %d.",
                mirror.seen,
                position,
            )
        mirror.seen = position
        return position

    async def repair(self) -> None:
        """Take the writer's lock and synchronize the mirror, unless it is in sync."""
        if not await self._is_in_sync():
            async with self._mirror.locked():
                await self.synchronize()

    async def _catch_up(self, position: int, changes: Sequence[Records]) -> int:
        """Apply the changes that follow the mirror's position, and return the new position."""
        last = position + len(changes)
        self._mirror.seen = max(self._mirror.seen, last)
        await self._load(position, last, changes)
        logger.warning(
            "Redis was behind the store, at change %d of %d. The registry is rebuilt from there.",
            position,
            last,
        )
        return last

    async def rebuild(self, state: str) -> int:
        """Fill the mirror anew from the journal, and return its position.

        The caller holds the writer's lock. `state` says, for the log, what was wrong with Redis.
        """
        began = time.monotonic()
        placeholder = f"rebuilding-{secrets.token_hex(4)}"
        await self._mirror.clear(placeholder)  # First, so that no gateway reads it.
        last, parts = await self.call_store(self._journal.load)
        await self._load(placeholder, last, parts)
        if last or any(parts):  # Else the fleet is new.
            logger.warning(
                "Redis was %s. The registry is rebuilt from the store, to change %d, in %.1f s.",
                state,
                last,
                time.monotonic() - began,
            )
        return last

    async def _load(self, position: int | str, last: int, parts: Sequence[Records]) -> None:
        """Apply the journal's `parts`, and so move the mirror from `position` to `last`."""
        current = merged(parts)
        texts, token = list(current.values()), secrets.token_hex(4)
        for start in range(0, len(texts), _BATCH):
            records = map(Record.model_validate_json, texts[start : start + _BATCH])
            step = f"loading-{token}-{start}"
            if not await self._mirror.apply(position, step, records):
                raise MirrorOutOfSync
            position = step
        released = await asyncio.to_thread(_earlier_places, parts, current)
        quiet_seconds = QUIET_SECONDS if last or current else 0
        if not await self._mirror.apply(position, last, [], released, quiet_seconds):
            raise MirrorOutOfSync

    async def audit(self, contents: bool = False) -> None:
        """Compact the journal if it is long, and rewrite it from Redis if it has lost files.

        With `contents`, the files are read too, which shows those that are damaged.
        """
        position = await self._mirror.position()
        if position is None:
            return
        try:
            extent = await self.call_store(self._journal.extent)
            if min(position, extent.last) - extent.snapshot >= CHANGES_PER_SNAPSHOT:
                await self.call_store(self._journal.compact, position)
            elif contents:
                await self.call_store(self._journal.load)
            fault = "it is behind Redis" if extent.last < position else None
        except StoreUnavailable as error:
            if not isinstance(error.__cause__, JournalDamaged):
                raise
            fault = reason(error.__cause__)
        if fault:
            await self.call_store(self._journal.write_snapshot, *await self._mirror.everything())
            await self.call_store(self._journal.load)  # Redis may have lacked the same change.
            logger.warning("The store's registry is written anew from Redis, since %s.", fault)

    async def maintain_forever(self) -> None:
        """Keep checking the mirror and auditing the journal, until cancelled.

        The two run in separate tasks, so that a compaction never delays a repair.
        """
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._check_forever())
            tasks.create_task(self._audit_forever())

    async def _check_forever(self) -> None:
        """Repair the mirror at intervals, and at once when a call has found it out of sync."""
        mirror, logged = self._mirror, ""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    await mirror.suspect.wait()
            try:
                await self.repair()
                logged = ""
            except (RedisError, StoreUnavailable) as error:
                why = _LOSES_MORE if isinstance(error, MirrorOutOfSync) else str(error)
                if mirror.suspect.is_set() and not mirror.connection.down and why != logged:
                    logger.error("Redis cannot be rebuilt yet. %s", why)
                    logged = why
                await asyncio.sleep(CHECK_SECONDS / 4)
            else:
                mirror.suspect.clear()

    async def _is_in_sync(self) -> bool:
        seen, position = self._mirror.seen, await self._mirror.position()
        if position is None or position < seen:
            return False
        return await self.call_store(self._journal.after, position) == []

    async def _audit_forever(self) -> None:
        audited_at, audited = time.monotonic(), self._mirror.seen
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            busy = self._mirror.seen >= audited + CHANGES_PER_SNAPSHOT
            if busy or time.monotonic() > audited_at + _AUDIT_SECONDS:
                audited_at, audited = time.monotonic(), self._mirror.seen
                try:
                    await self.audit()
                except RedisError:
                    pass  # The connection has logged it.
                except StoreUnavailable as error:
                    logger.warning("%s", error)


def _earlier_places(parts: Sequence[Records], current: Records) -> dict[str, str]:
    """The store folders, by digest, of the versions in records that later changes replaced.

    Their files may still be in the store, and must be collected if no version refers to them.
    """
    replaced = (text for part in parts for name, text in part.items() if text != current[name])
    return {
        content.digest: content.place
        for text in replaced
        for content in Record.model_validate_json(text).versions.values()
    }
