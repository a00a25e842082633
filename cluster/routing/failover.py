"""Failover: continues a request on another replica when its own replica is lost.

The gateway keeps each choice's prompt and tokens. The next replica recomputes them, replays them
through its detokenizer and parser without sending anything, and generates from there. Sampling's
random numbers depend only on the seed, the choice and the position, so the caller notices no break
in the output.
"""

from collections.abc import Iterable
from dataclasses import replace

from ...models.limits import LIMITS
from ...worker.engine.request import AdapterRef
from ...worker.frontend.delta import Delta
from ...worker.frontend.job import Job, Progress
from ..errors import Unavailable
from .view import FleetView, ReplicaView


class Transcript:
    """The tokens of one job that have reached the gateway."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._prompts: dict[int, tuple[int, ...]] = {}
        self._tokens: dict[int, list[int]] = {}
        self._finished: set[int] = set()

    def record(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            if delta.usage:
                self._prompts[delta.choice] = delta.usage.prompt_ids
                self._tokens[delta.choice] = []
            if delta.token is not None:
                self._tokens[delta.choice].append(delta.token)
            if delta.finish:
                self._finished.add(delta.choice)

    @property
    def open_choices(self) -> int:
        return len(self._job.prompts) * self._job.n - len(self._finished)

    def rest(self) -> Job:
        """The job that yields exactly the deltas that are still missing."""
        progress = {
            choice: Progress(self._prompts[choice], tuple(tokens), choice in self._finished)
            for choice, tokens in self._tokens.items()
        }
        return replace(self._job, progress=progress)


class Moves:
    """Picks the replicas that one request tries, and remembers those that it has lost."""

    def __init__(self, view: FleetView, adapter: AdapterRef | None) -> None:
        self.lost: list[str] = []
        self._view = view
        self._adapter = adapter
        self._cause = ""

    def next(self) -> ReplicaView:
        """The replica to try next. Raises Unavailable once there is none."""
        may_move = len(self.lost) <= LIMITS.gateway.request_moves
        if may_move and (replica := self._view.route(self._adapter, self.lost)):
            return replica
        if not self.lost:
            raise Unavailable("No replica is ready.")
        why = (
            "no other replica is ready"
            if may_move
            else f"it has moved {LIMITS.gateway.request_moves} times"
        )
        raise Unavailable(f"The replica that had this request failed ({self._cause}), and {why}.")

    def lose(self, name: str, cause: str) -> None:
        """Record that a replica failed, and stop routing to it until it answers a poll."""
        self._view.remove(name)
        self.lost.append(name)
        self._cause = cause.rstrip(".")
