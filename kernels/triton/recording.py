"""A recorded step. Decoding replays graphs, and a batch that none covers launches op by op."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ..batch import Batch
from ..tape import Tape
from .abi import tiles_for
from .attention import SHORT
from .device import Device, Work
from .device_batch import DECODING_TILE, PREFILL_TILE, DeviceBatch, Shape, encode

Op = Callable[[DeviceBatch], None]
"""It never sees the batch itself, so what a graph has captured of it cannot go stale."""

_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128)
_LORA_RANK = 256
_PAGES = 2**20
_LONG = 2**31


def graph_shapes(most_rows: int) -> list[Shape]:
    """The cheapest first. The base alone launches no LoRA, and a short context no splits."""
    buckets = [*(rows for rows in _BUCKETS if rows < most_rows), most_rows]
    return [
        Shape(rows, True, rows, rows, rows, _LORA_RANK, longest)
        if adapted
        else Shape(rows, True, tiles_for(rows, DECODING_TILE), 0, rows, 0, longest)
        for rows, adapted, longest in product(buckets, (False, True), (SHORT, _LONG))
    ]


def _covers(graph: Shape, shape: Shape) -> bool:
    sizes = ("rows", "adapter_tiles", "lora_rank", "longest")
    return shape.decoding and all(getattr(graph, size) >= getattr(shape, size) for size in sizes)


def _run(ops: Sequence[Op], layout: DeviceBatch) -> None:
    for op in ops:
        op(layout)


def _works(tape: Tape[Op], shape: Shape, array: Tensor) -> list[Work]:
    """One for each run of ops."""
    layout = DeviceBatch.over(shape, array)
    return [partial(_run, entry, layout) for entry in tape if isinstance(entry, list)]


def warm_up(device: Device, tape: Tape[Op], most_rows: int) -> None:
    """Launch each size of tile once, on nothing but padding."""
    for rows in {
        min(each, most_rows) for each in (1, DECODING_TILE + 1, PREFILL_TILE + 1, most_rows)
    }:
        shape = Shape(rows, False, 1, 1, 1, 1, SHORT)
        padding = torch.zeros(shape.starts[-1] + 1, dtype=torch.int32, device=device.place)
        for work in _works(tape, shape, padding):
            device.warm_up(work)


class Recording:
    def __init__(self, device: Device, tape: Tape[Op], tokens: int, sequences: int) -> None:
        """`tokens` and `sequences` are the most in a step."""
        self._device, self._tape = device, tape
        shapes = graph_shapes(min(tokens, sequences))
        size = max(shape.starts[-1] for shape in shapes) + _PAGES
        self._array = torch.zeros(size, dtype=torch.int32, device=device.place)
        # The array holds only padding now, so none of this writes to a KV page.
        self._graphs = {
            shape: [device.capture(work) for work in _works(tape, shape, self._array)]
            for shape in shapes
        }
        warm_up(device, tape, tokens)

    def run(self, batch: Batch, shape: Shape) -> None:
        graph = next((each for each in self._graphs if _covers(each, shape)), None)
        if graph and len(batch.pages) < _PAGES:
            array = encode(batch, graph)
            self._device.upload(array, self._array[: len(array)])
            works = iter(self._graphs[graph])
        else:
            works = iter(_works(self._tape, shape, self._device.upload(encode(batch, shape))))
        for entry in self._tape:
            if isinstance(entry, list):
                next(works)()
            else:
                entry(batch)

    def close(self) -> None:
        self._tape, self._graphs = [], {}
