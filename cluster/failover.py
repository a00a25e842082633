"""What a caller has been given of a job, which is all that another replica needs to go on."""

from collections.abc import Iterable
from dataclasses import replace

from ..worker.job import Delta, Job, Progress

MAX_MOVES = 2
"""A request that kills its replica must not go on to kill them all."""


class Transcript:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._prompts: dict[int, tuple[int, ...]] = {}
        self._tokens: dict[int, list[int]] = {}
        self._finished: set[int] = set()

    def record(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            if delta.usage:
                self._prompts[delta.choice], self._tokens[delta.choice] = delta.usage.prompt_ids, []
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
