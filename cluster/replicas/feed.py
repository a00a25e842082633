"""The replica's end of a feed: it runs one gateway's calls, and gathers their output into updates.

A message costs more than many tokens do, and its cost falls on the process whose engine must keep
a GPU busy. So all that a gateway has open on a replica shares one stream of messages.

Invariants:

- A call is in `_open` from its post until it is cancelled or has ended. Its end goes into exactly
  one update, with or after its last deltas, and a cancelled call has no end.
- A feed ends by itself only when it has had no call for `IDLE_SECONDS`, and all ends are sent. So
  it holds a draining replica up exactly as long as its calls need, and a gateway that still has
  calls when the feed ends knows that they never began.
- However a feed ends, as when its gateway dies, its calls are aborted.
"""

import asyncio
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field

from ...worker.engine.stats import Timing
from ...worker.frontend.async_engine import AsyncEngine
from ...worker.frontend.job import Job
from ...worker.frontend.stream import OutputStream, Pacer
from .messages import Answer, Post, Update

IDLE_SECONDS = 1.0
"""How long a feed without calls stays open for the gateway's next."""
_FULL_UPDATE = 2**11
"""The number of tokens and log-probabilities past which an update takes no further job's.

The engine's thread may have to wait while an update is made and pickled.
"""


@dataclass(slots=True)
class _Call:
    """A job or a question, for as long as it is open on the replica."""

    number: int
    starting: asyncio.Task[None] = field(init=False)
    """The task that preprocesses the job, or answers the question."""
    stream: OutputStream | None = None
    timing: Timing | None = field(default_factory=Timing)
    """The job's timestamps, until they have been sent with its first deltas."""


class Feed:
    """One gateway's open calls on this replica."""

    def __init__(self, engine: AsyncEngine, for_gateway: Callable[[Exception], Exception]) -> None:
        """`for_gateway` turns a call's error into the one that the gateway should get."""
        self._engine = engine
        self._for_gateway = for_gateway
        self._pacer = Pacer()
        self._open: dict[int, _Call] = {}
        self._by_stream: dict[OutputStream, _Call] = {}
        self._ends: dict[int, Exception | Answer | None] = {}
        """The ends that the next update will carry."""

    def apply(self, post: Post) -> None:
        """Start a post's new calls, and abort those that it cancels."""
        for number, pickled in post.calls.items():
            call = self._open[number] = _Call(number)
            call.starting = asyncio.create_task(self._start(call, pickled))
        for number in post.cancelled:
            if number in self._open:
                self._abort(self._open[number])
        if not self._open:
            self._pacer.wake()  # So that the idle time begins.

    async def next_update(self) -> Update | None:
        """Wait until an update is due, and return it. Returns None when the feed should end."""
        while True:
            if self._open or self._ends:
                await self._pacer.wait()
            else:
                try:
                    async with asyncio.timeout(IDLE_SECONDS):
                        await self._pacer.wait()
                except TimeoutError:
                    if not (self._open or self._ends):
                        return None
            update = self._gather()
            if update.deltas or update.ends:
                return update

    def close(self) -> None:
        for call in list(self._open.values()):
            self._abort(call)

    async def _start(self, call: _Call, pickled: bytes) -> None:
        try:
            request = pickle.loads(pickled)
            if isinstance(request, Job):
                call.stream = await self._engine.submit(request, self._pacer, call.timing)
                self._by_stream[call.stream] = call
                if call.number not in self._open:  # A library has swallowed the cancellation.
                    self._abort(call)
                return
            self._end(call, await request.answer(self._engine))
        except Exception as error:
            self._end(call, self._for_gateway(error))
        self._pacer.wake()

    def _gather(self) -> Update:
        """Make an update from the streams that are due. Once it is full, the rest stay due."""
        update, entries = Update({}, {}, self._ends), 0
        for stream in self._pacer.due():
            call = self._by_stream.get(stream)
            if call is None:
                continue
            entries += stream.unread
            if deltas := stream.take():
                update.deltas[call.number] = list(map(tuple, deltas))
                if call.timing:
                    update.waits[call.number], call.timing = call.timing.waits(), None
                    entries += sum(delta.candidates for delta in deltas)  # The prompt's scores.
            if stream.error:
                self._end(call, self._for_gateway(stream.error))
            elif not stream.open_choices:
                self._end(call, None)
            if entries > _FULL_UPDATE:
                break
        self._ends = {}
        return update

    def _end(self, call: _Call, end: Exception | Answer | None) -> None:
        if self._remove(call):
            self._ends[call.number] = end

    def _abort(self, call: _Call) -> None:
        call.starting.cancel()
        if call.stream:
            call.stream.close()
        self._remove(call)

    def _remove(self, call: _Call) -> bool:
        """Forget a call, and return whether it was still open."""
        if call.stream:
            del self._by_stream[call.stream]
        return self._open.pop(call.number, None) is not None
