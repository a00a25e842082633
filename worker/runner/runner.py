"""Runs a plan on every rank, and turns the logits into results, with one wait for the device."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.request import LogprobsMode, Score
from ..scheduler.plan import Plan, Result, Task
from . import logprobs as scores
from . import sampler as sampling
from .leader import Followers
from .rank import Rank

Tables = Iterator[NDArray[Any]]


class Runner:
    def __init__(
        self, rank: Rank, followers: Followers, packed: Callable[[str], Any], mode: LogprobsMode
    ) -> None:
        self._rank, self._ops, self._followers, self._packed = rank, rank.backend, followers, packed
        self._processed, self._normalize = mode.startswith("processed"), mode.endswith("logprobs")

    def run(self, plan: Plan) -> list[Result]:
        with self._followers.running(plan):
            logits = self._rank.run(plan, self._packed)
            drawing = [task for task in plan.tasks if task.draw]
            tables = self._draw(drawing, next(logits)) if drawing else []
            tables += [self._score_prompt(task, logits) for task in plan.tasks if task.targets]
            next(logits, None)  # A step that needs no logits has not begun yet.

            fetched = self._fetch(tables)  # Lazy: a step in the middle of a prompt need not wait.
            drawn = iter(_read_draws(drawing, fetched) if drawing else ())
            results = [next(drawn) if task.draw else Result() for task in plan.tasks]
            return [
                _with_targets(result, task, next(fetched)) if task.targets else result
                for task, result in zip(plan.tasks, results, strict=True)
            ]

    def _draw(self, tasks: Sequence[Task], logits: Tensor) -> list[Tensor]:
        """The tokens, the largest logits, and the scores if any task wants them."""
        ops, draws = self._ops, [task.draw for task in tasks if task.draw]
        counts = {row: task.logprobs for row, task in enumerate(tasks) if task.logprobs is not None}
        if not counts:
            return list(sampling.choose_rows(ops, logits, draws))
        rows = ops.upload(np.array(list(counts)))
        scored = logits[rows]  # A copy, since choosing changes them.
        tokens, peaks = sampling.choose_rows(ops, logits, draws)
        if self._processed:
            scored = sampling.processed(ops, scored, [draws[row] for row in counts], tokens[rows])
        table = scores.tabulate(scored, tokens[rows], max(counts.values()), self._normalize)
        return [tokens, peaks, table]

    def _score_prompt(self, task: Task, batches: Iterator[Tensor]) -> Tensor:
        targets, tables = self._ops.upload(np.array(task.targets)), []
        while len(targets):
            logits = next(batches)
            own, targets = targets[: len(logits)], targets[len(logits) :]
            tables.append(scores.tabulate(logits, own, task.target_logprobs, self._normalize))
        return torch.cat(tables)

    def _fetch(self, tables: list[Tensor]) -> Tables:
        values = self._ops.download(torch.cat([table.flatten().double() for table in tables]))
        for table in tables:
            yield values[: table.numel()].reshape(table.shape)
            values = values[table.numel() :]


def _read_draws(tasks: Sequence[Task], tables: Tables) -> list[Result]:
    tokens, peaks = next(tables).tolist(), next(tables).tolist()
    rows = iter(next(tables) if any(task.logprobs is not None for task in tasks) else ())

    def score(task: Task) -> Score | None:
        return None if task.logprobs is None else scores.read(next(rows), task.logprobs)

    return [
        Result(int(token), own) if math.isfinite(peak) else Result(finite=False)
        for token, peak, own in zip(tokens, peaks, map(score, tasks), strict=True)
    ]


def _with_targets(result: Result, task: Task, table: NDArray[Any]) -> Result:
    target_scores = tuple(scores.read(row, task.target_logprobs) for row in table)
    finite = result.finite and all(math.isfinite(each.logprob) for each in target_scores)
    return replace(result, target_scores=target_scores, finite=finite)
