"""Records the ops of a step, so that a back end can replay them without the model's code."""

from collections.abc import Callable
from typing import Generic, TypeVar

from .batch import Batch

Step = Callable[[Batch], None]
"""A function that runs some ops on a batch."""

Op = TypeVar("Op")  # One op with its arguments, in a back end's own form.

Tape = list[list[Op] | Step]
"""A recorded step: lists of consecutive ops, and between them Python calls that run every time."""


class Recorder(Generic[Op]):
    """Collects the ops that a back end is given during `record`, in place of running them."""

    def __init__(self) -> None:
        self._tape: Tape[Op] | None = None

    @property
    def is_recording(self) -> bool:
        return self._tape is not None

    def record(self, step: Step) -> Tape[Op]:
        """Call `step` with an empty batch, and return a tape of its ops. Recordings may nest."""
        tape: Tape[Op] = []
        outer, self._tape = self._tape, tape
        try:
            step(Batch([]))
        finally:
            self._tape = outer
        return tape

    def add(self, op: Op) -> None:
        """Append an op to the recording in progress."""
        assert self._tape is not None
        last = self._tape[-1] if self._tape else None
        if isinstance(last, list):
            last.append(op)
        else:
            self._tape.append([op])

    def call(self, step: Step, batch: Batch) -> None:
        """Run `step` now, or, during a recording, put it on the tape."""
        if self._tape is None:
            step(batch)
        else:
            self._tape.append(step)
