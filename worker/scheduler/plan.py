"""One step's work and its results. A plan holds no tensors, so it is cheap to send."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ...kernels.batch import Chunk
from ..engine.request import Score
from ..options import GenerationOptions
from ..structured.token_mask import Bits

Tokens = Sequence[int] | NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Draw:
    """Choose the token that follows a chunk."""

    sampling: GenerationOptions
    position: int
    banned: frozenset[int] = frozenset()
    prompt: Tokens = ()
    """Its distinct tokens. Only where a penalty needs them, as with the next."""
    generated: tuple[int, ...] = ()
    allowed: Callable[[], Bits] | None = None
    """It is called late, so that a grammar's work overlaps the device's."""
    choice: int = 0


@dataclass(frozen=True, slots=True)
class Task:
    request_id: int
    chunk: Chunk
    draw: Draw | None
    logprobs: int | None
    targets: tuple[int, ...] = ()
    """Prompt tokens to score: those that follow the chunk's first tokens."""
    target_logprobs: int = 0


@dataclass(frozen=True)
class Plan:
    tasks: tuple[Task, ...]
    """Sorted by slot."""
    installs: tuple[tuple[int, str | None], ...] = ()
    """Slots that change first, each with the digest of its new adapter or None."""

    def without_sampling(self) -> "Plan":
        """The other ranks need only which tasks draw. A draw may hold a history or a matcher."""
        bare = Draw(GenerationOptions(), 0)
        return replace(self, tasks=tuple(replace(t, draw=t.draw and bare) for t in self.tasks))


@dataclass(frozen=True, slots=True)
class Result:
    """One for each task."""

    token: int | None = None
    score: Score | None = None
    target_scores: tuple[Score, ...] = ()
    finite: bool = True
