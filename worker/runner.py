"""Runs a plan on every rank, and turns the logits into results."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from . import sampling
from .followers import Followers
from .plan import Plan, Result, Task
from .rank import Rank
from .request import Score


class Runner:
    def __init__(self, rank: Rank, followers: Followers, packed: Callable[[str], Any]) -> None:
        self._rank, self._followers, self._packed = rank, followers, packed

    def run(self, plan: Plan) -> list[Result]:
        self._followers.run(plan)
        logits = self._rank.run(plan, self._packed)
        results = self._draw(plan.tasks, logits)
        for index, task in enumerate(plan.tasks):
            if task.targets:
                scores = _score_prompt(task, logits)
                finite = results[index].finite and all(math.isfinite(s.logprob) for s in scores)
                results[index] = replace(results[index], target_scores=scores, finite=finite)
        next(logits, None)  # A step that needs no logits has not begun yet.
        return results

    def _draw(self, tasks: tuple[Task, ...], batches: Iterator[Tensor]) -> list[Result]:
        results = [Result()] * len(tasks)
        draws = [(index, task.draw) for index, task in enumerate(tasks) if task.draw]
        if not draws:
            return results
        logits = next(batches)
        peaks = self._rank.backend.peaks(logits)
        for row, ((index, draw), (token, peak)) in enumerate(zip(draws, peaks, strict=True)):
            if not math.isfinite(peak):
                results[index] = Result(finite=False)
                continue
            if not sampling.is_plain_greedy(draw):
                token = sampling.choose(logits[row], draw)
            score = None
            if (count := tasks[index].logprobs) is not None:
                (score,) = sampling.score(logits[row : row + 1], [token], count)
            results[index] = Result(token, score)
        return results


def _score_prompt(task: Task, batches: Iterator[Tensor]) -> tuple[Score, ...]:
    scores: list[Score] = []
    while len(scores) < len(task.targets):
        logits = next(batches)
        targets = task.targets[len(scores) : len(scores) + len(logits)]
        scores += sampling.score(logits, list(targets), task.logprobs or 0)
    return tuple(scores)
