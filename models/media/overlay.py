"""Puts images and audio into a recorded step, without cutting it.

Before the step, `Overlays.stage` writes the batch's overlays into fixed buffers, and marks their
tokens. Within the step, `ops.overlay` moves the marked rows to where they belong:

- The tower's embeddings replace those of the placeholder tokens.
- M-RoPE's angles replace those of the tokens' indices.
- Under DeepStack, the tower's further outputs are added to the residual stream, one in each of the
  first layers.

So no block knows of media, and a step without any costs a few ops that find nothing marked.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...kernels.batch import Batch, Floats
from ...kernels.interface import AnyBackend
from ..layers.rope import RotaryAngles
from ..parallel import Shard
from ..spec import TowerSpec


class _Marks:
    """A buffer that is 1 for each token of the step that has an overlay, and otherwise 0."""

    def __init__(self, ops: AnyBackend, max_tokens: int) -> None:
        self.values = ops.buffer(max_tokens, 1, exact=True)
        self._any = False

    def clear(self) -> None:
        if self._any:
            self.values.zero_()
            self._any = False

    def mark_run(self, start: int, end: int) -> None:
        self.values[start:end].fill_(1)
        self._any = True

    def mark(self, tokens: Tensor) -> None:
        self.values.index_fill_(0, tokens, 1)
        self._any = True


class Overlays:
    """One rank's buffers for overlays, and the ops that apply them."""

    def __init__(
        self,
        ops: AnyBackend,
        tower: TowerSpec,
        shard: Shard,
        angles: Collection[RotaryAngles],
        max_tokens: int,
    ) -> None:
        self._ops, self._tower, self._hidden_size = ops, tower, shard.spec.hidden_size
        # The tower's output 0 is the embedding, and output k + 1 belongs to layer k.
        outputs = [layer + 1 for layer in shard.layers if layer < tower.deep_layers]
        if shard.is_first:
            outputs.append(0)
        self._outputs = {output: ops.buffer(max_tokens, self._hidden_size) for output in outputs}
        self._angles = [
            (own, torch.zeros_like(own.values)) for own in (angles if tower.rotary_axes else ())
        ]
        self._axes = torch.tensor(tower.rotary_axes, dtype=torch.long).to(ops.device)
        self._embedded, self._turned = _Marks(ops, max_tokens), _Marks(ops, max_tokens)

    # Before a step.

    def stage(self, batch: Batch) -> Batch:
        """Write the batch's overlays into the buffers, and return the batch to run."""
        self._embedded.clear()
        self._turned.clear()
        if not batch.overlays:
            return batch
        runs = [
            (first + offset, rows)
            for first, overlay in batch.overlays
            for offset, rows in overlay.embeddings
        ]
        if self._outputs:
            self._stage_embeddings(runs)
        if self._angles:
            self._stage_angles(batch)
        if not self._tower.bidirectional_tokens:
            return batch
        lookahead = np.zeros(len(batch), np.int32)
        for start, rows in runs:  # Each is a whole image, since the scheduler cuts none.
            lookahead[start : start + len(rows)] = np.arange(len(rows))[::-1]
        return replace(batch, lookahead=lookahead)

    def _stage_embeddings(self, runs: list[tuple[int, Floats]]) -> None:
        for start, rows in runs:
            end = start + len(rows)
            outputs = self._ops.upload(rows).split(self._hidden_size, 1)
            for output, buffer in self._outputs.items():
                buffer[start:end] = outputs[output]
            self._embedded.mark_run(start, end)

    def _stage_angles(self, batch: Batch) -> None:
        # One upload serves the whole batch. A row is: time, height, width, rotary set, token.
        rows = []
        for first, overlay in batch.overlays:
            if overlay.axes is None:
                continue
            tokens = np.arange(first, first + len(overlay.axes))
            rows.append(np.column_stack([overlay.axes, batch.rotary_sets[tokens], tokens]))
        if not rows:
            return
        table = self._ops.upload(np.concatenate(rows))
        for own, buffer in self._angles:
            buffer[table[:, 4]] = own.at(table[:, self._axes], table[:, 3])
        self._turned.mark(table[:, 4])

    # Within a step.

    def replace_inputs(self, residual: Tensor, batch: Batch) -> None:
        """Replace embeddings and angles, once the tokens' own have been computed."""
        if 0 in self._outputs:
            self._ops.overlay(residual, self._outputs[0], self._embedded.values, batch)
        for own, buffer in self._angles:
            self._ops.overlay(own.values, buffer, self._turned.values, batch)

    def add_deep(self, layer: int, residual: Tensor, batch: Batch) -> None:
        """Add what DeepStack has for a layer to the residual stream, once that layer has run."""
        if layer + 1 in self._outputs:
            rows = self._outputs[layer + 1]
            self._ops.overlay(residual, rows, self._embedded.values, batch, add=True)
