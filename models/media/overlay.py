"""Puts images and audio into a step, after the tokens' own embeddings and angles are computed.

The towers' embeddings replace those of the placeholder tokens, and M-RoPE's positions replace the
tokens' indices. So no kernel and no block knows of media.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import AnyBackend
from ..layers.rope import RotaryAngles


class OverlayWriter:
    """Writes a batch's overlays into one rank's buffers."""

    def __init__(
        self,
        ops: AnyBackend,
        embeddings: Tensor | None,
        angles: Collection[RotaryAngles],
        rotary_axes: tuple[int, ...],
    ) -> None:
        """Keep the buffers to write to.

        `embeddings` holds the tokens' embeddings, and is None after the first pipeline stage.
        """
        self._ops, self._embeddings, self._angles = ops, embeddings, angles
        self._axes = torch.tensor(rotary_axes, dtype=torch.long).to(ops.device)

    def __call__(self, batch: Batch) -> None:
        if self._embeddings is not None:
            for first, overlay in batch.overlays:
                for offset, rows in overlay.embeddings:
                    start = first + offset
                    self._embeddings[start : start + len(rows)] = self._ops.upload(rows)
        self._write_angles(batch)

    def _write_angles(self, batch: Batch) -> None:
        # One upload serves the whole batch. A row is: time, height, width, rotary set, token.
        rows = []
        for first, overlay in batch.overlays:
            if overlay.axes is not None:
                tokens = np.arange(first, first + len(overlay.axes))
                rows.append(np.column_stack([overlay.axes, batch.rotary_sets[tokens], tokens]))
        if rows:
            table = self._ops.upload(np.concatenate(rows))
            for angles in self._angles:
                angles.overwrite(table[:, 4], table[:, self._axes], table[:, 3])
