"""Makes changes durable: first in the store's journal, then in Redis, and only then acknowledged.

Changes that arrive while one is being written share the next write. A task of its own does the
writing, so a caller who hangs up never leaves one half done.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ..errors import Conflict, NotFound, StoreUnavailable, Unavailable
from .journal import Journal
from .mirror import Mirror, Unsound
from .records import Change, Record
from .replay import Replay

PATIENCE_SECONDS = 25.0
_MOST_AT_ONCE = 200

Edit = Callable[[Record, Mapping[str, Record]], Awaitable[Record]]
"""Gives a name's next record, from its present one and the others that are not in Redis yet."""


@dataclass
class _Request:
    name: str
    edit: Edit
    outcome: asyncio.Future[Change]


class Writer:
    def __init__(self, mirror: Mirror, journal: Journal, replay: Replay) -> None:
        self._mirror, self._journal, self._replay = mirror, journal, replay
        self._waiting: list[_Request] = []
        self._task: asyncio.Task[None] | None = None

    async def change(self, name: str, edit: Edit) -> Change:
        """After a RedisError or Unavailable, the change may or may not have been made."""
        request = _Request(name, edit, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._write_all())
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                return await request.outcome
        except TimeoutError:
            raise StoreUnavailable("The store has not taken the change in time.") from None

    async def fence(self) -> None:
        """Write an empty change, after which no change that was decided earlier can still land."""
        async with self._mirror.locked():
            while not await self._write(await self._replay.level(), {}):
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
            for request, outcome in zip(batch, outcomes, strict=True):
                with suppress(asyncio.InvalidStateError):  # Its caller has left.
                    if isinstance(outcome, Change):
                        request.outcome.set_result(outcome)
                    else:
                        request.outcome.set_exception(outcome)

    async def _write_batch(self, batch: list[_Request]) -> list[Change | Exception]:
        while True:
            position = await self._replay.level()
            stored = await self._mirror.records([request.name for request in batch])
            changed: dict[str, Record] = {}
            outcomes = [
                await _decide(request, changed.get(request.name, record), changed)
                for request, record in zip(batch, stored, strict=True)
            ]
            if not changed or await self._write(position, changed):
                return outcomes

    async def _write(self, position: int, changed: Mapping[str, Record]) -> bool:
        """Returns False if another gateway has written first."""
        texts = {name: record.as_json() for name, record in changed.items()}
        if not await self._replay.in_store(self._journal.append, position + 1, texts):
            return False
        if await self._mirror.apply(position, position + 1, changed.values()):
            self._mirror.seen = max(self._mirror.seen, position + 1)
        elif await self._replay.level() <= position:
            raise Unsound
        return True


async def _decide(
    request: _Request, before: Record, changed: dict[str, Record]
) -> Change | Exception:
    if request.outcome.done():
        return Change(before, before)
    try:
        after = await request.edit(before, changed)
    except (Conflict, NotFound, Unavailable) as refusal:
        return refusal
    if after != before:
        changed[request.name] = after
    return Change(before, after)
