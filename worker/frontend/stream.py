"""The buffers between jobs' deltas and their reader, and the pacing of that reader's messages.

Sending a message costs more than making a token does, so deltas are gathered and handed over at
intervals. One `Pacer` keeps the time for all the streams of one reader, such as a gateway, so that
they share its messages. A stream's first deltas and a job's end do not wait for the interval, and
take no other stream along.

The engine never waits for a reader. The gateway reads as fast as it can, and buffers for slow
callers within its own budget, so deltas pile up here only if the gateway has stalled. A job fails
if it has more than `LIMITS.queue.unread_tokens` unread. A job whose reader lags also fails if all
jobs together have more than `LIMITS.queue.total_unread_tokens` unread.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...models.limits import LIMITS
from ..engine.request import GenerationError
from .delta import Delta
from .job import Job

_FULL_MESSAGE = 2**14
"""The number of tokens and log-probabilities past which a message does not wait for the timer."""
_BEHIND = 2 * _FULL_MESSAGE
"""The number of unread tokens and log-probabilities past which a job's reader counts as lagging."""
_NUMBERS_PER_TOKEN = 64
"""How many numbers of a pooled result count as one token, since they take about as much memory."""
_UNSTREAMED_SECONDS = 1.0
"""The most seconds between the messages of a job that is not streamed.

If the job is aborted or moves to another replica, it loses no more than this much output.
"""


@dataclass
class Backlog:
    """The total of unread tokens and log-probabilities, over all of an engine's streams."""

    unread: int = 0


class Pacer:
    """Tells one reader which of its streams are due to be read."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due = OrderedDict["OutputStream", None]()
        self._ready = asyncio.Event()
        self._streamed: dict[OutputStream, None] = {}
        """The streams that wait for the next tick. A timer runs while there are any."""
        self._unstreamed: dict[OutputStream, None] = {}
        self._next_tick = 0.0

    async def wait(self) -> None:
        """Wait until a stream is due, or `wake` is called."""
        if not self._due:
            await self._ready.wait()
        self._ready.clear()

    def due(self) -> Iterator["OutputStream"]:
        """Remove and yield the streams that are due, the longest due first."""
        while self._due:
            yield self._due.popitem(last=False)[0]

    def wake(self) -> None:
        self._ready.set()

    def hurry(self, stream: "OutputStream") -> None:
        """Make a stream due now."""
        self._due[stream] = None
        self._ready.set()

    def at_next_tick(self, stream: "OutputStream", interval: float) -> None:
        """Make a stream due `interval` seconds after the last tick, or now if that has passed."""
        if not self._streamed:
            when = max(self._next_tick, self._loop.time())
            self._loop.call_at(when, self._release, self._streamed)
            self._next_tick = when + interval
        self._streamed[stream] = None

    def at_leisure(self, stream: "OutputStream") -> None:
        """Make the stream of a job that is not streamed due within `_UNSTREAMED_SECONDS`."""
        if not self._unstreamed:
            self._loop.call_later(_UNSTREAMED_SECONDS, self._release, self._unstreamed)
        self._unstreamed[stream] = None

    def _release(self, waiting: dict["OutputStream", None]) -> None:
        self._due.update(waiting)
        waiting.clear()
        self._ready.set()


class OutputStream:
    """Gathers one job's deltas until its reader takes them."""

    def __init__(
        self, job: Job, choices: int, abort: Callable[[], None], backlog: Backlog, pacer: Pacer
    ) -> None:
        """Make the stream of a job with `choices` open choices.

        `abort` ends all of the job's requests, and may be called more than once.
        """
        self.open_choices = choices
        """The choices that have not finished. At 0, `take` returns the job's last deltas."""
        self.error: Exception | None = None
        """Why the job failed. It then has no more deltas."""
        self.unread = 0
        """How many tokens and log-probabilities the unread deltas count as."""
        self._entries_per_delta = 1 if job.options.logprobs is None else 2 + job.options.logprobs
        self._deltas: list[Delta] = []
        self._streamed = job.stream
        self._abort = abort
        self._backlog = backlog
        self._pacer = pacer
        self._is_first = True
        self._may_wait = min(_FULL_MESSAGE, LIMITS.queue.unread_tokens)

    def put(self, deltas: list[Delta], interval: float) -> None:
        """Add one choice's new deltas. A stream's messages are `interval` seconds apart."""
        was_empty = not self._deltas
        self._deltas += deltas
        entries, last = len(deltas) * self._entries_per_delta, deltas[-1]
        if last.finish:
            self.open_choices -= 1
            if last.pooled:
                entries += last.pooled.values.size // _NUMBERS_PER_TOKEN
        self.unread += entries
        self._backlog.unread += entries
        if not self.open_choices:
            # Clean up the job's requests now, since the reader may be slow to close the stream.
            self._abort()
            self._pacer.hurry(self)
        elif self.unread > self._may_wait:
            self._hurry_or_fail(self.unread)
        elif was_empty:
            self._schedule(interval)

    def take(self) -> list[Delta]:
        """Remove the unread deltas, which may be none, and return them."""
        deltas, self._deltas = self._deltas, []
        self._backlog.unread -= self.unread
        self.unread = 0
        return deltas

    def fail(self, error: Exception) -> None:
        """End the job now, since its reader may never come, and leave the error for the reader."""
        self.error = error
        self._pacer.hurry(self)
        self.close()

    def close(self) -> None:
        """Abort whatever still runs, and free what the job holds."""
        self.take()
        self._abort()

    def _schedule(self, interval: float) -> None:
        if not self._streamed:
            self._pacer.at_leisure(self)
        elif self._is_first:
            self._is_first = False
            self._pacer.hurry(self)
        else:
            self._pacer.at_next_tick(self, interval)

    def _hurry_or_fail(self, unread: int) -> None:
        """Have a full message read now, or fail the job if its reader is too far behind."""
        all_lag = unread > _BEHIND and self._backlog.unread > LIMITS.queue.total_unread_tokens
        if all_lag or unread > LIMITS.queue.unread_tokens:
            waiting = f"{unread} of its tokens and log-probabilities were waiting"
            self.fail(GenerationError(f"The answer was not read: {waiting}."))
        else:
            self._pacer.hurry(self)
