"""Keeps the mirror in Redis and the journal in the store level with each other.

The journal is written first, so the mirror is normally the one to repair: by the changes that it
lacks, or anew. Should the journal lose files while the mirror is sound, the mirror's records
become its next snapshot.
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
from .mirror import Mirror, Unsound
from .records import Record

logger = logging.getLogger(__name__)

CHECK_SECONDS = 2.0
AUDIT_SECONDS = 60.0
CHANGES_PER_SNAPSHOT = 500
QUIET_SECONDS = 10.0
"""After a repair, gateways have so long to renew their lost leases before anything is collected."""
_BATCH = 500
_LOSES_MORE = "It has lost data again; if it evicts keys, set its maxmemory-policy to noeviction."

T = TypeVar("T")


class Replay:
    def __init__(self, mirror: Mirror, journal: Journal) -> None:
        self._mirror, self._journal = mirror, journal
        self._threads = ThreadPoolExecutor(4, "journal")  # Its own, since the store may hang.

    async def in_store(self, call: Callable[..., T], *arguments: object) -> T:
        """Run a blocking call on the store. Raises StoreUnavailable, caused by an OSError."""
        work = self._threads.submit(self._journal.store.bounded, call, *arguments)
        try:
            return await asyncio.wrap_future(work)
        except OSError as cause:
            raise StoreUnavailable(f"The store cannot be used: {reason(cause)}.") from cause

    async def level(self) -> int:
        """Bring the mirror to the journal's last change, and return its number. Hold the lock."""
        mirror = self._mirror
        if (position := await mirror.position()) is None:
            position = await self.rebuild("empty or damaged")
        elif (changes := await self.in_store(self._journal.after, position)) is None:
            position = await self.rebuild("behind")
        elif changes:
            position = await self._catch_up(position, changes)
        if position < mirror.seen:
            logger.error(
                "Both Redis and the store have gone back from change %d to change %d.",
                *(mirror.seen, position),
            )
        mirror.seen = position
        return position

    async def repair(self) -> None:
        """Take the lock and level the mirror, unless it is level."""
        if not await self._is_level():
            async with self._mirror.locked():
                await self.level()

    async def _catch_up(self, position: int, changes: Sequence[Records]) -> int:
        last = position + len(changes)
        self._mirror.seen = max(self._mirror.seen, last)
        await self._load(position, last, changes)
        logger.warning(
            "Redis was behind the store, at change %d of %d. The registry is rebuilt from there.",
            *(position, last),
        )
        return last

    async def rebuild(self, state: str) -> int:
        """Fill the mirror anew, and log that Redis was in that state. Hold the lock."""
        began, start = time.monotonic(), secrets.token_hex(4)
        await self._mirror.clear(f"rebuilding-{start}")  # First, so that no gateway reads it.
        last, parts = await self.in_store(self._journal.load)
        await self._load(f"rebuilding-{start}", last, parts)
        if last or any(parts):  # Else the fleet is new.
            logger.warning(
                "Redis was %s. The registry is rebuilt from the store, to change %d, in %.1f s.",
                *(state, last, time.monotonic() - began),
            )
        return last

    async def _load(self, position: int | str, last: int, parts: Sequence[Records]) -> None:
        """Apply the parts in batches, between which the mirror is unreadable."""
        current = merged(parts)
        texts, token = list(current.values()), secrets.token_hex(4)
        for start in range(0, len(texts), _BATCH):
            records = map(Record.model_validate_json, texts[start : start + _BATCH])
            if not await self._mirror.apply(position, step := f"loading-{token}-{start}", records):
                raise Unsound
            position = step
        released = await asyncio.to_thread(_earlier_places, parts, current)
        quiet_seconds = QUIET_SECONDS if last or current else 0
        if not await self._mirror.apply(position, last, [], released, quiet_seconds):
            raise Unsound

    async def audit(self, contents: bool = False) -> None:
        """Look for files that the journal has lost, and keep it short.

        With `contents`, read them too, which shows those that are damaged.
        """
        if (position := await self._mirror.position()) is None:
            return
        try:
            extent = await self.in_store(self._journal.extent)
            if min(position, extent.last) - extent.snapshot >= CHANGES_PER_SNAPSHOT:
                await self.in_store(self._journal.compact, position)
            elif contents:
                await self.in_store(self._journal.load)
            fault = "it is behind Redis" if extent.last < position else None
        except StoreUnavailable as error:
            if not isinstance(error.__cause__, JournalDamaged):
                raise
            fault = reason(error.__cause__)
        if fault:
            await self.in_store(self._journal.write_snapshot, *await self._mirror.everything())
            await self.in_store(self._journal.load)  # Redis may have lacked the same change.
            logger.warning("The store's registry is written anew from Redis, since %s.", fault)

    async def maintain_forever(self) -> None:
        """In two tasks, so that a long compaction never holds up a repair."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._check_forever())
            tasks.create_task(self._audit_forever())

    async def _check_forever(self) -> None:
        mirror, said = self._mirror, ""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    await mirror.suspect.wait()
            try:
                await self.repair()
                said = ""
            except (RedisError, StoreUnavailable) as error:
                why = _LOSES_MORE if isinstance(error, Unsound) else str(error)
                if mirror.suspect.is_set() and not mirror.link.down and why != said:
                    logger.error("Redis cannot be rebuilt yet. %s", said := why)
                await asyncio.sleep(CHECK_SECONDS / 4)
            else:
                mirror.suspect.clear()

    async def _is_level(self) -> bool:
        seen, position = self._mirror.seen, await self._mirror.position()
        if position is None or position < seen:
            return False
        return await self.in_store(self._journal.after, position) == []

    async def _audit_forever(self) -> None:
        audited_at, audited = time.monotonic(), self._mirror.seen
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            busy = self._mirror.seen >= audited + CHANGES_PER_SNAPSHOT
            if busy or time.monotonic() > audited_at + AUDIT_SECONDS:
                audited_at, audited = time.monotonic(), self._mirror.seen
                try:
                    await self.audit()
                except RedisError:
                    pass  # The link has logged it.
                except StoreUnavailable as error:
                    logger.warning("%s", error)


def _earlier_places(parts: Sequence[Records], current: Records) -> dict[str, str]:
    """By digest, the places in records that were replaced. Their files may still be stored."""
    replaced = (text for part in parts for name, text in part.items() if text != current[name])
    return {
        content.digest: content.place
        for text in replaced
        for content in Record.model_validate_json(text).versions.values()
    }
