"""Runs a plan on the model."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ..kernels.batch import Batch
from ..kernels.interface import AnyBackend
from ..models.decoder import Decoder
from . import sampling
from .plan import Plan, Result, Task
from .request import Score

_SCORED_ROWS = 32  # A prompt's logits exist only this many rows at a time.


class Runner:
    def __init__(
        self, decoder: Decoder, backend: AnyBackend, pages: int, packed: Callable[[str], Any]
    ) -> None:
        self._decoder, self._backend, self._packed = decoder, backend, packed
        self._forward = decoder.bind(pages)

    def run(self, plan: Plan) -> list[Result]:
        for slot, digest in plan.installs:
            self._backend.install(slot, self._packed(digest) if digest else None)
        if not plan.tasks:
            return []
        batch = Batch.of([task.chunk for task in plan.tasks])
        self._forward(batch)
        bounds = list(accumulate((len(task.chunk.token_ids) for task in plan.tasks), initial=0))
        results = self._draw(batch, plan.tasks, bounds)
        for index, task in enumerate(plan.tasks):
            if task.targets:
                scores = self._score_prompt(batch, task, bounds[index])
                finite = results[index].finite and all(math.isfinite(s.logprob) for s in scores)
                results[index] = replace(results[index], target_scores=scores, finite=finite)
        return results

    def _draw(self, batch: Batch, tasks: tuple[Task, ...], bounds: list[int]) -> list[Result]:
        results = [Result()] * len(tasks)
        draws = [(index, task.draw) for index, task in enumerate(tasks) if task.draw]
        if not draws:
            return results
        logits = self._decoder.logits(batch, [bounds[index + 1] - 1 for index, _ in draws])
        peaks = self._backend.peaks(logits)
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

    def _score_prompt(self, batch: Batch, task: Task, first_row: int) -> tuple[Score, ...]:
        scores: list[Score] = []
        for start in range(0, len(task.targets), _SCORED_ROWS):
            targets = list(task.targets[start : start + _SCORED_ROWS])
            rows = list(range(first_row + start, first_row + start + len(targets)))
            scores += sampling.score(self._decoder.logits(batch, rows), targets, task.logprobs or 0)
        return tuple(scores)
