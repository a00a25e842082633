"""Writes each change to the store's journal, then to Redis, and only then acknowledges it.

- A change is decided from the mirror at the journal's last number, and written under the next.
  Only one gateway can create that number. Any other decides again from the new records.
- Once the journal has a change, it has happened. If Redis misses it, replay.py applies it later.
- Changes that arrive during a write share the next one. Each sees those before it in the batch,
  and one that is refused leaves the others alone.
- A task of its own does the writing, so a caller who hangs up never leaves a change half done.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ...models.limits import LIMITS
from ..errors import Conflict, NotFound, StoreUnavailable, Unavailable
from .journal import Journal
from .mirror import Mirror, MirrorOutOfSync
from .records import Change, Record
from .replay import Replay

_MOST_AT_ONCE = 200

Edit = Callable[[Record, Mapping[str, Record]], Awaitable[Record]]
"""A function that computes a name's next record.

Its arguments are the present record, and the records that the same batch has already changed, by
name.
"""


@dataclass
class _Pending:
    """A change that waits to be written, and the future that its caller awaits."""

    name: str
    edit: Edit
    outcome: asyncio.Future[Change]


class Writer:
    """One gateway's queue of changes, which it writes in batches."""

    def __init__(self, mirror: Mirror, journal: Journal, replay: Replay) -> None:
        self._mirror = mirror
        self._journal = journal
        self._replay = replay
        self._waiting: list[_Pending] = []
        self._task: asyncio.Task[None] | None = None

    async def change(self, name: str, edit: Edit) -> Change:
        """Edit a name's record durably.

        After a RedisError or Unavailable, the change may or may not have been made.
        """
        pending = _Pending(name, edit, asyncio.get_running_loop().create_future())
        self._waiting.append(pending)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._write_all())
        try:
            async with asyncio.timeout(LIMITS.storage.change_seconds):
                return await pending.outcome
        except TimeoutError:
            raise StoreUnavailable("The store has not taken the change in time.") from None

    async def fence(self) -> None:
        """Write an empty change to the journal, so that no change decided earlier can be written.

        Such a change finds its number taken, and must be decided again.
        """
        async with self._mirror.locked():
            while not await self._write(await self._replay.synchronize(), {}):
                pass

    async def _write_all(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[:_MOST_AT_ONCE], self._waiting[_MOST_AT_ONCE:]
            outcomes: list[Change | Exception]
            try:
                async with self._mirror.locked():
                    outcomes = await self._write_batch(batch)
            except Exception as error:
                outcomes = [error] * len(batch)
            for pending, outcome in zip(batch, outcomes, strict=True):
                with suppress(asyncio.InvalidStateError):  # Its caller has left.
                    if isinstance(outcome, Change):
                        pending.outcome.set_result(outcome)
                    else:
                        pending.outcome.set_exception(outcome)

    async def _write_batch(self, batch: list[_Pending]) -> list[Change | Exception]:
        """Apply a batch's edits and write them as one change. Returns each edit's result or error.

        If another gateway takes the change's number first, the edits are applied again to the new
        records.
        """
        while True:
            position = await self._replay.synchronize()
            stored = await self._mirror.records([pending.name for pending in batch])
            changed: dict[str, Record] = {}
            outcomes = [
                await _decide(pending, changed.get(pending.name, record), changed)
                for pending, record in zip(batch, stored, strict=True)
            ]
            if not changed or await self._write(position, changed):
                return outcomes

    async def _write(self, position: int, changed: Mapping[str, Record]) -> bool:
        """Write the change after `position`. Returns False if another gateway has done so first."""
        texts = {name: record.as_json() for name, record in changed.items()}
        if not await self._replay.call_store(self._journal.append, position + 1, texts):
            return False
        if await self._mirror.apply(position, position + 1, changed.values()):
            self._mirror.seen = max(self._mirror.seen, position + 1)
        elif await self._replay.synchronize() <= position:
            raise MirrorOutOfSync
        return True


async def _decide(
    pending: _Pending, before: Record, changed: dict[str, Record]
) -> Change | Exception:
    """Run one edit, and add its result to `changed`. An edit whose caller has left is skipped."""
    if pending.outcome.done():
        return Change(before, before)
    try:
        after = await pending.edit(before, changed)
    except (Conflict, NotFound, Unavailable) as refusal:
        return refusal
    if after != before:
        changed[pending.name] = after
    return Change(before, after)
