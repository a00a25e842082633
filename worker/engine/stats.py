"""Notes what an engine does and how long it takes, until somebody collects that for metrics."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..scheduler.plan import Plan
from .request import AdapterRef, Output

Tier = Literal["device", "host", "store"]
Kind = Literal[
    "step", "token_gap", "preemption", "load", "load_failure", "device_eviction", "host_eviction"
]

_UNCOLLECTED = 65_536


class Event(NamedTuple):
    kind: Kind
    value: float = 0
    """A step's sequences, or the seconds of a gap or a load."""
    adapter: AdapterRef | None = None


class Waits(NamedTuple):
    tier: Tier | None
    """Where the job's adapter was when the job came."""
    queued: float
    """Seconds from then until it joined the batch."""
    held: float
    """Seconds for which its first token has been waiting to be sent."""


@dataclass(slots=True)
class Timing:
    """Of one job. The engine's thread writes it before the job's first output."""

    tier: Tier | None = None
    arrived: float = field(default_factory=time.monotonic)
    admitted: float = 0
    first_output: float = 0

    def waits(self) -> Waits:
        return Waits(self.tier, self.admitted - self.arrived, time.monotonic() - self.first_output)


class EngineStats:
    """Any thread may note or take events. The rest is for the engine's thread."""

    def __init__(self) -> None:
        self._events = deque[tuple[Event, int]](maxlen=_UNCOLLECTED)
        self._unanswered: dict[int, Timing] = {}
        self._last_output: dict[int, float] = {}
        self._preemptions = 0

    def note(self, event: Event, times: int = 1) -> None:
        self._events.append((event, times))

    def take(self) -> Counter[Event]:
        """Each event is given out once, so it is counted once however many gateways ask."""
        taken = Counter[Event]()
        for _ in range(len(self._events)):
            event, times = self._events.popleft()
            taken[event] += times
        return taken

    def arrived(self, request_id: int, timing: Timing) -> None:
        self._unanswered[request_id] = timing

    def left(self, request_id: int) -> None:
        self._unanswered.pop(request_id, None)
        self._last_output.pop(request_id, None)

    def planned(self, plan: Plan, preemptions: int) -> None:
        """`preemptions` is the scheduler's count so far."""
        if plan.tasks:
            self.note(Event("step", len(plan.tasks)))
        if preemptions > self._preemptions:
            self.note(Event("preemption"), preemptions - self._preemptions)
            self._preemptions = preemptions
        for task in plan.tasks if self._unanswered else ():
            if (timing := self._unanswered.get(task.request_id)) and not timing.admitted:
                timing.admitted = time.monotonic()

    def produced(self, outputs: list[Output]) -> None:
        now, gaps = time.monotonic(), Counter[float]()
        for output in outputs:
            if last := self._last_output.get(output.request_id):
                gaps[now - last] += 1
            elif timing := self._unanswered.pop(output.request_id, None):
                timing.first_output = timing.first_output or now
            self._last_output[output.request_id] = now
            if output.finish or output.error:
                self.left(output.request_id)
        for seconds, tokens in gaps.items():
            self.note(Event("token_gap", seconds), tokens)
