"""The scheduler's record of one step, which it keeps from `plan` until `apply`."""

from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from ...kernels.batch import Overlay
from ...models.media.placeholders import overlay
from .plan import POOLED_TOKENS, Plan, PooledRun, ScoredRun
from .sequence import Sequence


class Step:
    """The sequences that take part in a step, and what the step will do for each."""

    def __init__(self) -> None:
        self.starts: dict[Sequence, int] = {}
        """The position at which each sequence's chunk starts. The chunk ends at `computed`."""
        self.awaited: dict[int, Sequence] = {}
        """The sequences whose outputs count, by request id. Any other output is dropped."""
        self.drawing: list[Sequence] = []
        """The sequences that sample a token, in the order of the step's draws."""
        self.ending: dict[int, Sequence] = {}
        """The sequences that need no later step whatever they draw, by request id."""
        self.unsettled: list[Sequence] = []
        """The sequences whose chunk is a placeholder, and that need the token itself.

        They need it to fetch a mask, or to publish the page that it fills.
        """
        self.activating: list[Sequence] = []
        """The sequences whose chunk ends at their activation, so that their slot changes next."""

    def write_plan(self) -> Plan:
        """Lay out the chunks by slot, and note which of them draw a token or end their sequence."""
        sequences = sorted(self.starts, key=attrgetter("slot"))
        counts, drawing = [], []
        scored: list[ScoredRun] = []
        pooled: list[PooledRun] = []
        token_ids: list[int] = []
        overlays: list[tuple[int, Overlay]] = []
        for chunk, sequence in enumerate(sequences):
            request, start, end = sequence.request, self.starts[sequence], sequence.computed
            if request.pooled:
                pooled += _pooled_runs(sequence, chunk, start, len(token_ids))
            elif start < sequence.prompt_length - 1 and sequence.scoring:
                scored += _scored_runs(sequence, chunk, start, len(token_ids))
            # Beside virtual tokens, PEFT hides the ids from which M-RoPE's positions are found.
            mrope = not request.virtual_tokens
            if request.media and (media := overlay(request.media, start, end, mrope)):
                overlays.append((len(token_ids), media))
            counts.append(end - start)
            token_ids += sequence.tokens[start:end]
            if end == len(sequence.tokens):
                room = 0 if sequence.constraint_end else sequence.final_length - end
                if room > 0:
                    drawing.append(chunk)
                if room <= 1:
                    self.ending[request.id] = sequence
        self.awaited = {sequence.id: sequence for sequence in sequences}
        self.drawing = [sequences[chunk] for chunk in drawing]
        return Plan(
            rows=np.array([sequence.row for sequence in sequences], np.intp),
            counts=np.array(counts, np.int32),
            token_ids=np.array(token_ids, np.int32),
            drawing=drawing,
            scored=scored,
            pooled=pooled,
            overlays=overlays,
            request_ids=list(self.awaited),
            draw_rows=[sequence.row for sequence in self.drawing],
            draw_positions=[sequence.computed for sequence in self.drawing],
        )

    def add_placeholders(self) -> None:
        """Give each sequence that draws a token in this step a placeholder for that token."""
        for draw, sequence in enumerate(self.drawing):
            if sequence.id in self.awaited:
                sequence.tokens.append(-1 - draw)


def _pooled_runs(sequence: Sequence, chunk: int, start: int, index: int) -> Iterator[PooledRun]:
    """The pooled tokens of a chunk that begins at position `start`, and at `index` in the plan."""
    pooled = sequence.request.pooled
    assert pooled is not None
    end = min(sequence.computed, pooled.end)
    for position in range(max(start, pooled.start), end, POOLED_TOKENS):
        first, length = index + position - start, min(end - position, POOLED_TOKENS)
        yield PooledRun(chunk, first, length, position, pooled, sequence.row, sequence.digest)


def _scored_runs(sequence: Sequence, chunk: int, start: int, index: int) -> Iterator[ScoredRun]:
    """The scored tokens of such a chunk. A virtual token's logits score nothing."""
    position = max(start, sequence.request.virtual_tokens)
    if targets := tuple(sequence.tokens[position + 1 : sequence.computed + 1]):
        likeliest = sequence.request.options.prompt_logprobs or 0
        yield ScoredRun(chunk, index + position - start, targets, likeliest)
