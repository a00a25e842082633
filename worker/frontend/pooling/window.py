"""Feeds a pooling job's inputs to the engine a few steps ahead, so that jobs take turns.

The engine serves one tenant's requests for one adapter in the order of their arrival. If a batch of
thousands went there whole, a single query for the same embedder would wait for all of it.
"""

from collections import deque
from collections.abc import Iterable

from ....models.limits import LIMITS
from ...engine.request import Request

_STEPS_AHEAD = 4
"""Two steps may be in flight, and the others cover the time that a result takes to come back."""


class Window:
    """The requests of one pooling job that are in the engine, and those that are held back."""

    def __init__(self, requests: Iterable[Request], step_tokens: int) -> None:
        """`step_tokens` is the most tokens that the engine computes in one step."""
        self._held = deque(requests)
        self._wanted_tokens = _STEPS_AHEAD * step_tokens
        self._inputs = self._tokens = 0

    def fill(self) -> list[Request]:
        """Return the held requests that must go to the engine now."""
        due = []
        while self._held and self._has_room():
            request = self._held.popleft()
            self._inputs += 1
            self._tokens += len(request.prompt)
            due.append(request)
        return due

    def remove(self, request: Request) -> None:
        """Make room, since the engine has finished a request."""
        self._inputs -= 1
        self._tokens -= len(request.prompt)

    def _has_room(self) -> bool:
        if self._inputs >= LIMITS.queue.open_inputs:
            return False
        # However long an input is, the next must be there when it ends.
        return self._inputs < 2 or self._tokens < self._wanted_tokens
