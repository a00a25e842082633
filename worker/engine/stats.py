"""Notes what an engine does and how long it takes, until somebody collects that for metrics."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..scheduler.plan import Plan
from .request import AdapterRef, Output

Tier = Literal["device", "host", "store"]
"""The nearest place that holds an adapter's weights."""
Kind = Literal[
    "step", "token_gap", "preemption", "load", "load_failure", "device_eviction", "host_eviction"
]

_UNCOLLECTED = 65_536
"""The most events that are kept while nobody takes them."""


class Event(NamedTuple):
    """Something that happened in an engine, which a metric counts."""

    kind: Kind
    value: float = 0
    """A step's sequences, or the seconds of a gap or a load."""
    adapter: AdapterRef | None = None


class Waits(NamedTuple):
    """What a job's first token waited for in the replica."""

    tier: Tier | None
    """Where the job's adapter was when the job came."""
    queued: float
    """Seconds from the job's arrival until it joined the batch."""
    held: float
    """Seconds for which the job's first token has been waiting to be sent."""


@dataclass(slots=True)
class Timing:
    """The moments of one job's start, on the monotonic clock. The front end fills them in."""

    tier: Tier | None = None
    arrived: float = field(default_factory=time.monotonic)
    admitted: float = 0
    first_output: float = 0

    def note_output(self, output: Output) -> None:
        """Keep the moments of the job's first output, and ignore later ones."""
        if not self.first_output:
            self.admitted, self.first_output = output.admitted_at, time.monotonic()

    def waits(self) -> Waits:
        return Waits(self.tier, self.admitted - self.arrived, time.monotonic() - self.first_output)


class EngineStats:
    """An engine's recent events. Any thread may `note` or `take`; the rest is for the engine's."""

    def __init__(self) -> None:
        self._events = deque[tuple[Event, int]](maxlen=_UNCOLLECTED)
        self.steps = 0
        self._admitted_at: dict[int, float] = {}
        self._last_output: dict[int, float] = {}
        self._preemptions = 0

    def note(self, event: Event, times: int = 1) -> None:
        self._events.append((event, times))

    def take(self) -> Counter[Event]:
        """Remove and return the events, so that each counts once however many gateways ask."""
        taken = Counter[Event]()
        for _ in range(len(self._events)):
            event, times = self._events.popleft()
            taken[event] += times
        return taken

    def planned(self, plan: Plan, preemptions: int) -> None:
        """Note a step's size and admissions. `preemptions` is the scheduler's count so far."""
        if plan.request_ids:
            self.steps += 1
            self.note(Event("step", len(plan.request_ids)))
        if preemptions > self._preemptions:
            self.note(Event("preemption"), preemptions - self._preemptions)
            self._preemptions = preemptions
        for request in plan.new_requests.values():
            self._admitted_at.setdefault(request.id, time.monotonic())

    def produced(self, outputs: list[Output]) -> None:
        """Note the gaps between each request's tokens, and stamp its first output."""
        now = time.monotonic()
        earlier = []
        for output in outputs:
            last = self._last_output.get(output.request_id)
            if last is None:
                output.admitted_at = self._admitted_at.get(output.request_id, now)
            else:
                earlier.append(last)
            self._last_output[output.request_id] = now
            if output.finish or output.error:
                self.forget(output.request_id)
        for last, tokens in Counter(earlier).items():
            self.note(Event("token_gap", now - last), tokens)

    def forget(self, request_id: int) -> None:
        """Drop what is known of a request that has ended."""
        self._admitted_at.pop(request_id, None)
        self._last_output.pop(request_id, None)
