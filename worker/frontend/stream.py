"""The buffer between a job's deltas and their reader.

Sending a message costs more than making a token does, so deltas are gathered and handed over at
intervals. The engine never waits for a reader. The gateway reads as fast as it can, and buffers for
slow callers within its own budget, so deltas pile up here only if the gateway has stalled. A job
fails if it has more than `LIMITS.queue.unread_tokens` unread. A job whose reader lags also fails if
all jobs together have more than `LIMITS.queue.total_unread_tokens` unread.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from ...models.limits import LIMITS
from ..engine.request import GenerationError
from .delta import Delta
from .job import Job

_FULL_MESSAGE = 2**14
"""The number of tokens and log-probabilities past which a message does not wait for the timer."""
_BEHIND = 2 * _FULL_MESSAGE
"""The number of unread tokens and log-probabilities past which a job's reader counts as lagging."""
_UNSTREAMED_SECONDS = 1.0
"""The seconds between the messages of a job that is not streamed.

If the job is aborted or moves to another replica, it loses no more than this much output.
"""


@dataclass
class Backlog:
    """The total of unread tokens and log-probabilities, over all of an engine's streams."""

    unread: int = 0


class OutputStream:
    """Gathers one job's deltas into messages, for one reader."""

    def __init__(self, job: Job, choices: int, abort: Callable[[], None], backlog: Backlog) -> None:
        """Make the stream of a job with `choices` open choices.

        `abort` ends all of the job's requests, and may be called more than once.
        """
        self._deltas: list[Delta] = []
        self._open_choices = choices
        self._streamed = job.stream
        self._abort = abort
        self._backlog = backlog
        self._entries_per_delta = 1 if job.options.logprobs is None else 2 + job.options.logprobs
        self._error: Exception | None = None
        self._ready = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._due = 0.0 if job.stream else self._loop.time() + _UNSTREAMED_SECONDS
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_more(self) -> bool:
        """Whether `take` has anything left to return or to raise."""
        return bool(self._open_choices or self._deltas or self._error)

    def put(self, deltas: list[Delta], interval: float) -> None:
        """Add one choice's new deltas. A stream's messages are `interval` seconds apart."""
        self._deltas += deltas
        self._backlog.unread += len(deltas) * self._entries_per_delta
        if deltas[-1].finish:
            self._open_choices -= 1
        unread = len(self._deltas) * self._entries_per_delta
        if not self._open_choices:
            # Clean up the job's requests now, since the reader may be slow to close the stream.
            self._abort()
            self._ready.set()
        elif self._is_too_far_behind(unread):
            self.fail(
                GenerationError(
                    f"The answer was not read: {unread} of its tokens and log-probabilities were "
                    "waiting."
                )
            )
        elif unread > _FULL_MESSAGE:
            self._ready.set()
        elif self._timer is None:
            when = max(self._due, self._loop.time())
            self._timer = self._loop.call_at(when, self._ready.set)
            self._due = when + (interval if self._streamed else _UNSTREAMED_SECONDS)

    async def take(self) -> list[Delta]:
        """Wait until a message is due, and return all that is new, which may be nothing."""
        await self._ready.wait()
        self._ready.clear()
        if self._error:
            raise self._error
        self._timer = None
        return self._empty()

    def fail(self, error: Exception) -> None:
        """End the job now, since its reader may never come, and have `take` raise the error."""
        self._error = error
        self._ready.set()
        self.close()

    def close(self) -> None:
        """Abort whatever still runs, and free what the job holds."""
        self._empty()
        self._abort()

    def _is_too_far_behind(self, unread: int) -> bool:
        if unread > LIMITS.queue.unread_tokens:
            return True
        return unread > _BEHIND and self._backlog.unread > LIMITS.queue.total_unread_tokens

    def _empty(self) -> list[Delta]:
        """Remove the unread deltas, and return them."""
        deltas, self._deltas = self._deltas, []
        self._backlog.unread -= len(deltas) * self._entries_per_delta
        return deltas
