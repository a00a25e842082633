"""The persistent batch, kept from step to step. Every rank updates its copy from each plan."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import AnyBackend
from ..scheduler.pages import pages_for
from ..scheduler.plan import Plan


class InputBatch:
    """What the forward pass must know of the running sequences, in arrays by row.

    A row's values mean nothing once its sequence has stopped, and nothing clears them.
    """

    def __init__(self, ops: AnyBackend, rows: int, strides: Sequence[int], max_length: int) -> None:
        """`strides` has the factor on each block table's page numbers (models/kv_groups.py)."""
        self._ops, self._strides = ops, strides
        self.rows = rows
        self._lengths = np.zeros(rows, np.int32)
        """How many tokens each row has in the KV cache, once the last batch has run."""
        self._slots = np.zeros(rows, np.int32)
        self._rotary_sets = np.zeros(rows, np.int32)
        self._width = max(pages_for(max_length), 2)  # A `StateCache` reads two entries.
        shape = (len(strides), rows, self._width)
        self.block_tables = torch.zeros(shape, dtype=torch.int32, device=ops.device)
        """Each row's page numbers for each group of layers, and then its recurrent states, if any.

        The tensor stays on the device, and its address never changes.
        """
        self._entries = self.block_tables.view(-1)
        self._decoding = np.ones((rows, 4), np.int32)
        """`Batch.chunks` of a step in which all rows decode, as far as that is always the same."""
        self._decoding[:, 0] = np.arange(rows)

    def update(self, plan: Plan) -> None:
        """Write the plan's new rows and new block table entries into the arrays."""
        for row, slot, rotary_set, length in plan.new_rows:
            self._slots[row] = slot
            self._rotary_sets[row] = rotary_set
            self._lengths[row] = length
        if plan.page_writes:
            rows, width = self.rows, self._width
            entries = [(group * rows + row) * width + i for group, row, i in plan.page_writes]
            pages = [
                page * self._strides[group] for (group, _, _), page in plan.page_writes.items()
            ]
            writes = np.array([entries, pages], np.int32)
            self._ops.write_entries(self._entries, writes[0], writes[1])

    def next_batch(self, plan: Plan, drawn: Tensor | None = None) -> Batch:
        """Build the kernels' `Batch` from the plan, and add each chunk to its row's length.

        `drawn` has the tokens of the step before, for which the plan's negative ids stand.
        """
        rows, counts = plan.rows, plan.counts
        past, slots, rotary_sets = self._lengths[rows], self._slots[rows], self._rotary_sets[rows]
        self._lengths[rows] = past + counts
        chunks, positions = self._decoding[: len(rows)].copy(), past
        chunks[:, 2], chunks[:, 3] = past, rows * self._width
        if len(plan.token_ids) > len(rows):
            starts = counts.cumsum(dtype=np.int32) - counts
            chunks[:, 0], chunks[:, 1] = starts, counts
            indices = np.arange(len(plan.token_ids), dtype=np.int32)
            positions = indices + (past - starts).repeat(counts)
            slots, rotary_sets = slots.repeat(counts), rotary_sets.repeat(counts)
        return Batch(
            slots.tolist(), plan.token_ids, positions, rotary_sets, chunks, plan.overlays, drawn
        )
