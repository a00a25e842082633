"""Turns the final hidden states of pooled requests into their results, on rank 0's device.

- Everything is float32, and nothing waits for the device.
- A reduction over several runs keeps its partial result by row. A sequence never resumes past
  `PooledRange.start`, and the run that begins there starts afresh. So a preemption counts nothing
  twice.
- A head is uploaded when there are rows for it, and one at a time. So it takes no lasting device
  memory, and a step in flight does not depend on the host cache.
"""

from collections.abc import Callable
from itertools import groupby
from math import nan

import torch
from torch import Tensor

from ...kernels.interface import AnyBackend
from ...models.tasks.head import TaskHead
from ..scheduler.plan import PooledRun

TaskHeads = Callable[[str], TaskHead | None]
"""A function from a loaded adapter's digest to its head, if it has one."""


class Pooler:
    """Reduces hidden states, and applies each adapter's head to them."""

    def __init__(self, ops: AnyBackend, heads: TaskHeads) -> None:
        self._ops, self._heads = ops, heads
        self._partial: dict[int, Tensor] = {}
        """The reduction of the runs so far, [1, hidden], by row."""

    def pool(self, runs: list[PooledRun], states: Tensor) -> list[Tensor]:
        """Return a table of results for each run, which has no rows while a reduction goes on.

        `states` has the states of all runs' tokens, end to end, and is overwritten.
        """
        # A maximum or a head's activation could hide an infinity, but not a NaN.
        states.nan_to_num_(nan, nan, nan)
        by_run = zip(runs, states.split([run.length for run in runs]), strict=True)
        tables = []
        for digest, of_adapter in groupby(by_run, lambda pair: pair[0].digest):
            tables += self._apply_head(digest, [self._reduce(run, own) for run, own in of_adapter])
        return tables

    def _apply_head(self, digest: str, tables: list[Tensor]) -> list[Tensor]:
        head = self._heads(digest) if digest else None
        if head is None or not any(map(len, tables)):
            return tables
        head = head.moved(lambda tensor: self._ops.upload(tensor.numpy()))
        return [head(rows) if len(rows) else rows for rows in tables]

    def _reduce(self, run: PooledRun, states: Tensor) -> Tensor:
        """Add a run to its request's reduction, and return the rows that are then complete."""
        pooled, end = run.pooled, run.position + run.length
        if pooled.reduction == "each":
            return states
        if pooled.reduction == "max":
            reduced, join = states.amax(0, keepdim=True), torch.maximum
        else:
            weights = self._ops.upload(pooled.weights(run.position, end))
            reduced, join = weights[None] @ states, torch.add
        if run.position > pooled.start:
            reduced = join(self._partial.pop(run.row), reduced)
        if end == pooled.end:
            return reduced
        self._partial[run.row] = reduced
        return reduced[:0]
