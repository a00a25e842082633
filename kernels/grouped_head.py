"""Computes logits on the host, for a batch in which adapters may bring their own LM heads.

Tokens are grouped by the head that they use, so that each head's weight is read once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from .batch import Batch
from .interface import Backend, Head, M, Part
from .weights import TableChange

_NO_ROWS = TableChange()


@dataclass(frozen=True)
class OwnHead(Generic[M]):
    """An adapter's own vocabulary size, LM head and replaced rows of the head.

    A LoRA update of the head is not in here: `project` applies that, as at any other site.
    """

    vocab_size: int
    table: M | None
    """The adapter's own whole LM head, packed, or None if it uses the base's."""
    rows: TableChange
    """The single rows that the adapter replaces."""


def host_head(logits: Callable[[Tensor, Batch], Tensor], x: Tensor) -> Head:
    """Implement `Backend.record_head` from a function that computes the logits of all its rows."""

    def head(batch: Batch, tokens: Sequence[int]) -> Tensor:
        if len(tokens) == len(batch):
            return logits(x[: len(tokens)], batch)
        return logits(x[torch.tensor(tokens)], batch.select(tokens))

    return head


def grouped_logits(
    ops: Backend[M, Any],
    x: Tensor,
    head: Part[M],
    vocab_size: int,
    batch: Batch,
    own_head: Callable[[int], OwnHead[M] | None],
) -> Tensor:
    """Compute the logits of all rows of x, with one `project` call for each distinct head.

    `vocab_size` is the base's. `own_head` gives a slot's head, or None for the base's slot.
    """
    base: OwnHead[M] = OwnHead(vocab_size, None, _NO_ROWS)
    runs = [(own_head(slot) or base, start, end) for slot, start, end in batch.segments]
    width = max([vocab_size, *(adapted.vocab_size for adapted, _, _ in runs)])
    out = torch.empty(len(batch), width)

    rows_by_table: dict[int, tuple[M, list[int]]] = {}
    for adapted, start, end in runs:
        table = adapted.table or head.weight
        _, rows = rows_by_table.setdefault(id(table), (table, []))
        rows.extend(range(start, end))
    for table, rows in rows_by_table.values():
        parts = [Part(table, head.site)]
        start, end = rows[0], rows[-1] + 1
        if len(rows) == len(batch):
            ops.project(x, parts, batch, out)
        elif end - start == len(rows):  # Consecutive rows need no copy.
            ops.project(x[start:end], parts, batch.select(rows), out[start:end])
        else:
            index = torch.tensor(rows)
            gathered = out.new_empty(len(rows), width)
            ops.project(x[index], parts, batch.select(rows), gathered)
            out[index] = gathered

    for adapted, start, end in runs:
        if len(adapted.rows.row_ids):
            adapted.rows.overwrite(x[start:end], out[start:end])
        if adapted.vocab_size < width:
            out[start:end, adapted.vocab_size :].fill_(-torch.inf)
    return out
