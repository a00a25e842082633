"""The grouped head: tokens are gathered by table, so that each whole table is read once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from .batch import Batch
from .interface import Backend, M, Part
from .weights import TableChange


@dataclass(frozen=True)
class OwnHead(Generic[M]):
    """What an adapter has of its own, besides the update of the head's site."""

    vocab_size: int
    table: M | None
    rows: TableChange


def grouped_logits(
    ops: Backend[M, Any],
    x: Tensor,
    head: Part[M],
    vocab_size: int,
    batch: Batch,
    own_head: Callable[[int], OwnHead[M] | None],
) -> Tensor:
    """`Backend.logits`, by way of `project`. `vocab_size` is the base's."""
    runs = [(own_head(slot), start, end) for slot, start, end in batch.segments]
    width = max([vocab_size, *(own.vocab_size for own, *_ in runs if own)])
    out = torch.empty(len(batch), width, device=x.device)

    groups: dict[int, tuple[M, list[int]]] = {}
    for own, start, end in runs:
        table = own.table if own and own.table else head.weight
        groups.setdefault(id(table), (table, []))[1].extend(range(start, end))
    for table, rows in groups.values():
        parts, first, last = [Part(table, head.site)], rows[0], rows[-1] + 1
        if last - first == len(rows):
            ops.project(x[first:last], parts, batch.select(rows), out[first:last])
        else:
            scattered, index = out.new_empty(len(rows), width), ops.upload(np.array(rows))
            ops.project(x[index], parts, batch.select(rows), scattered)
            out[index] = scattered

    for own, start, end in runs:
        if own and len(own.rows.row_ids):
            own.rows.overwrite(x[start:end], out[start:end])
        if (size := own.vocab_size if own else vocab_size) < width:
            out[start:end, size:].fill_(-torch.inf)
    return out
