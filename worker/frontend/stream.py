"""Gathers a job's deltas into messages. Each message costs more than a token does."""

import asyncio
from collections.abc import Callable

from ...models.errors import RequestError
from ..engine.request import GenerationError
from .delta import Delta
from .job import Job

MAX_UNREAD = 2**15
"""Deltas and their candidates. Past this, a job pauses until its reader has caught up."""
PATIENCE_SECONDS = 300.0
"""Then a paused job fails, since it still holds places in the queue."""
MAX_UNSTREAMED = 2**22
"""Deltas and their candidates again. The caller holds them all until the job ends."""
_UNSTREAMED_SECONDS = 1.0  # So that a job that is aborted or moved has lost no more than this.


class OutputStream:
    def __init__(self, job: Job, choices: int, abort: Callable[[], None]) -> None:
        """`abort` ends all of the job's requests."""
        self._deltas: list[Delta] = []
        self._open = choices
        self.paused: set[int] = set()
        """The requests that wait for the reader."""
        self._stream, self._abort = job.stream, abort
        weight = 1 if job.logprobs is None else 2 + job.logprobs
        self._room, self._allowance = MAX_UNREAD // weight, MAX_UNSTREAMED // weight
        self._error: Exception | None = None
        self._ready, self._loop = asyncio.Event(), asyncio.get_running_loop()
        self._due = 0.0 if job.stream else self._loop.time() + _UNSTREAMED_SECONDS
        self._timer: asyncio.TimerHandle | None = None
        self._patience: asyncio.TimerHandle | None = None

    @property
    def has_more(self) -> bool:
        return bool(self._open or self._deltas or self._error)

    @property
    def overfull(self) -> bool:
        return len(self._deltas) > self._room

    def put(self, deltas: list[Delta], interval: float) -> None:
        self._deltas += deltas
        self._open -= deltas[-1].finish is not None
        if not self._open:
            self.close()  # Now, since its reader may be slow.
        if not self._open or 2 * len(self._deltas) > self._room:
            self._ready.set()
        elif self._timer is None:
            when = max(self._due, self._loop.time())
            self._timer = self._loop.call_at(when, self._ready.set)
            self._due = when + (interval if self._stream else _UNSTREAMED_SECONDS)

    async def take(self) -> list[Delta]:
        await self._ready.wait()
        self._ready.clear()
        if self._error:
            raise self._error
        deltas, self._deltas, self._timer = self._deltas, [], None
        self._allowance -= 0 if self._stream else len(deltas)
        if self._allowance < 0:
            raise RequestError(
                f"The answers have passed {MAX_UNSTREAMED} tokens and log-probabilities. "
                "Stream them, or ask for fewer.",
                "max_tokens",
            )
        return deltas

    def pause(self, request_id: int) -> bool:
        """Whether it was not paused yet."""
        if request_id in self.paused:
            return False
        if not self.paused:
            error = GenerationError(f"The answer was not read for {PATIENCE_SECONDS:g} s.")
            self._patience = self._loop.call_later(PATIENCE_SECONDS, self.fail, error)
        self.paused.add(request_id)
        return True

    def unpause(self) -> list[int]:
        if self._patience:
            self._patience.cancel()
        paused, self.paused = self.paused, set()
        return list(paused)

    def fail(self, error: Exception) -> None:
        """It frees what the job holds now, since its reader may never come."""
        self._error, self._deltas = error, []
        self._ready.set()
        self.close()

    def close(self) -> None:
        self.unpause()
        self._abort()
