"""The buffer between a job's deltas and their reader.

Sending a message costs more than making a token does, so deltas are gathered and handed over at
intervals. The engine never waits for a reader. The gateway reads as fast as it can, and buffers for
slow callers within its own budget, so deltas pile up here only if the gateway has stalled. Past
`LIMITS.queue.unread_tokens` the job fails.
"""

import asyncio
from collections.abc import Callable

from ...models.limits import LIMITS
from ..engine.request import GenerationError
from .delta import Delta
from .job import Job

_FULL_MESSAGE = 2**14
"""So many tokens and log-probabilities are handed over at once, without waiting for the timer."""
_UNSTREAMED_SECONDS = 1.0
"""The interval for a job that is not streamed. If it is aborted or moved, it loses no more."""


class OutputStream:
    """Gathers one job's deltas into messages, for one reader."""

    def __init__(self, job: Job, choices: int, abort: Callable[[], None]) -> None:
        """`abort` ends all of the job's requests, and may be called more than once."""
        self._deltas: list[Delta] = []
        self._open_choices = choices
        self._streamed = job.stream
        self._abort = abort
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
        if deltas[-1].finish:
            self._open_choices -= 1
        unread = len(self._deltas) * self._entries_per_delta
        if not self._open_choices:
            self.close()  # Now, since the reader may be slow.
            self._ready.set()
        elif unread > LIMITS.queue.unread_tokens:
            self.fail(
                GenerationError(
                    f"The answer was not read: over {LIMITS.queue.unread_tokens} of its tokens and "
                    "log-probabilities were waiting."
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
        deltas, self._deltas = self._deltas, []
        self._timer = None
        return deltas

    def fail(self, error: Exception) -> None:
        """End the job now, since its reader may never come, and have `take` raise the error."""
        self._error = error
        self._deltas = []
        self._ready.set()
        self.close()

    def close(self) -> None:
        """Abort whatever still runs, and free what the job holds."""
        self._abort()
