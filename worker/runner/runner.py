"""Runs a plan on every rank, and turns its logits and hidden states into outputs.

A step takes three calls. `launch` queues the forward pass, the pooling and the head, `sample`
queues the draws and the copy of all results to the host, and `collect` waits for that copy. Nothing
else waits for the device. On the CPU nothing is queued, so each call does its work itself.

The step before may be collected between a step's `launch` and its `sample`. So the forward pass
need not wait for the host to read the last tokens, while a grammar's mask can depend on them.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Download
from ..engine.request import GenerationError, LogprobsMode, Output
from ..scheduler.plan import Plan, ScoredRun
from . import logprobs
from .leader import Followers
from .pooler import Pooler, TaskHeads
from .rank import PackedAdapters, Rank
from .sampler import Sampler

NOT_FINITE = "The model's output is not finite: its weights overflow. Try the dtype float32."


class Forward(NamedTuple):
    """A step whose forward pass has been launched, and whose tokens are still to be sampled."""

    plan: Plan
    batch: Batch
    logits: Tensor | None
    """A row for each of the step's draws, or None if it has none."""
    pooled: list[Tensor]
    """A table of results for each `PooledRun`."""


class InFlight(NamedTuple):
    """A step that has been launched in full."""

    plan: Plan
    results: Download | None
    """The step's result tables, flattened and joined, on their way to the host.

    It is None if the step samples, scores and pools nothing, as in the middle of a prompt.
    """
    shapes: list[torch.Size]
    """The shapes of the tables in `results`.

    One for each `PooledRun` comes first, then the tables of the sampled tokens, if there are any,
    and then one for each `ScoredRun`.
    """
    reported: dict[int, int]
    """The number of top log-probabilities to report, by the index of the sampled token.

    Only tokens whose requests ask for log-probabilities have an entry.
    """


class Runner:
    """Runs each step from rank 0: sends the plan to the followers, runs the model, and samples."""

    def __init__(
        self,
        rank: Rank,
        followers: Followers,
        packed: PackedAdapters,
        heads: TaskHeads,
        mode: LogprobsMode,
    ) -> None:
        self._rank, self._ops, self._followers, self._packed = rank, rank.backend, followers, packed
        self._sampler = Sampler(rank.backend, rank.inputs.rows, mode)
        self._pooler = Pooler(rank.backend, heads)
        self._normalize = mode.endswith("logprobs")
        self._drawn: Tensor | None = None
        """The newest sampled tokens, on the device, where the next step may read them."""

    def launch(self, plan: Plan) -> Forward:
        """Start a step's forward pass on every rank, its pooling and the logits to sample from."""
        self._followers.check()
        if plan.is_empty:
            return Forward(plan, Batch([]), None, [])
        self._followers.send_plan(plan)
        with self._followers.explaining_errors():
            batch = self._rank.forward(plan, self._packed, self._drawn)
            pooled = self._pool(plan, batch) if plan.pooled else []
            logits = self._rank.draw_logits(plan, batch) if plan.drawing else None
        for row, request in plan.new_requests.items():
            if not request.pooled:
                self._sampler.set_row(row, request)
        return Forward(plan, batch, logits, pooled)

    def _pool(self, plan: Plan, batch: Batch) -> list[Tensor]:
        tables = []
        for runs, indices in plan.pooled_groups():
            tables += self._pooler.pool(runs, self._rank.final_states(batch, indices))
        return tables

    def sample(self, forward: Forward) -> InFlight:
        """Start the rest of a step: its draws, its prompts' scores and their copy to the host."""
        plan, batch, logits, pooled = forward
        tables = pooled.copy()
        reported: dict[int, int] = {}
        with self._followers.explaining_errors():
            if logits is not None:
                draws = self._sampler.draw(logits, plan.draw_rows, plan.draw_positions, plan.masks)
                self._drawn, reported = draws.drawn, draws.reported
                tables.append(draws.drawn)
                if draws.scores is not None:
                    tables.append(draws.scores)
            tables += [self._score_prompt(run, batch) for run in plan.scored]
            results = self._ops.download_later(_join(tables)) if tables else None
        return InFlight(plan, results, [table.shape for table in tables], reported)

    def _score_prompt(self, run: ScoredRun, batch: Batch) -> Tensor:
        targets, tables, done = self._ops.upload(np.array(run.targets)), [], 0
        for logits in self._rank.prompt_logits(run, batch):
            tokens = targets[done : done + len(logits)]
            tables.append(logprobs.tabulate(logits, tokens, run.likeliest, self._normalize))
            done += len(logits)
        return torch.cat(tables)

    def collect(self, step: InFlight) -> list[Output]:
        """Wait for a step, and return an output for each of its chunks."""
        plan = step.plan
        with self._followers.explaining_errors():
            values = np.empty(0) if step.results is None else step.results.wait()
        self._followers.confirm_step()
        tables = _split(values, step.shapes)
        outputs = list(map(Output, plan.request_ids))
        for pooled in plan.pooled:
            _read_pooled(outputs[pooled.chunk], next(tables))
        if plan.drawing:
            _read_draws([outputs[chunk] for chunk in plan.drawing], step.reported, tables)
        for run, table in zip(plan.scored, tables, strict=True):
            if logprobs.are_finite(table):
                scores = tuple(logprobs.read(row, run.likeliest) for row in table)
                outputs[run.chunk].prompt_scores = scores
            else:
                _fail(outputs[run.chunk])
        return outputs


def _join(tables: list[Tensor]) -> Tensor:
    """The tables end to end, so that one copy brings them to the host. All are float32."""
    return tables[0] if len(tables) == 1 else torch.cat([table.flatten() for table in tables])


def _split(values: NDArray[Any], shapes: list[torch.Size]) -> Iterator[NDArray[Any]]:
    """Undo `_join`."""
    if len(shapes) == 1:
        yield values
        return
    start = 0
    for shape in shapes:
        yield values[start : start + shape.numel()].reshape(shape)
        start += shape.numel()


def _read_pooled(output: Output, table: NDArray[Any]) -> None:
    """Add a pooled run's results to its chunk's output, or an error if the states overflowed."""
    if not np.isfinite(table).all():
        _fail(output)
    elif len(table):  # It is copied, as a view would keep the whole step's pinned memory.
        earlier = [] if output.pooled is None else [output.pooled]
        output.pooled = np.concatenate([*earlier, table])


def _read_draws(
    outputs: list[Output], reported: dict[int, int], tables: Iterator[NDArray[Any]]
) -> None:
    """Put each sampled token and score into its output, or an error if the logits overflowed."""
    drawn = next(tables)
    tokens, peaks = drawn[:, 0].astype(int).tolist(), drawn[:, 1].tolist()
    if reported:
        for (draw, likeliest), row in zip(reported.items(), next(tables), strict=True):
            outputs[draw].scores = (logprobs.read(row, likeliest),)
    for output, token in zip(outputs, tokens, strict=True):
        output.tokens = (token,)
    if not math.isfinite(sum(peaks)):
        for output, peak in zip(outputs, peaks, strict=True):
            if not math.isfinite(peak):
                _fail(output)


def _fail(output: Output) -> None:
    output.tokens, output.scores, output.error = (), (), GenerationError(NOT_FINITE)
