"""Launches a fused projection: the base's product with `shrink` beside it, and then `finish`.

- A projection that no adapter changes does no LoRA work, and has no `finish` unless there are
  splits to add, a bias, or an epilogue that saves a launch.
- `multiply` leaves float32 for `finish`, so an output is rounded once. cuBLAS and other large
  products leave the type of `out`, since float32 would double their traffic and take memory.
- All scratch is allocated on the main stream, before `shrink` forks from it.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import triton.language as tl

from ...interface import Part
from .. import abi
from ..abi import padded, power_of_two, tiles_for
from ..device import Device
from ..device_batch import DeviceBatch
from .epilogues import Epilogue, Normalized, Plain
from .finish import Terms, finish
from .lora import FOUND_FIELDS, RANKS, Shrinking, shrink
from .matmul import dense_rows, reorder
from .packing import Matrix
from .product import multiply, part_ends
from .tiles import SLICES
from .tunables import (
    FINISH,
    PRODUCT,
    SHRINK,
    FinishCase,
    FinishTile,
    ProductCase,
    ProductTile,
    ShrinkCase,
    ShrinkTile,
)
from .whole import WHOLE_OUTS, multiply_wholes

_MOST_UNROUNDED_ROWS = 512
"""The most rows for which an unsplit product goes to `finish` through float32 scratch."""
_WHOLE_LANES = 16
"""The most token tiles that are multiplied by a part's whole matrices at once."""


class _Shrink(NamedTuple):
    """The arguments of `shrink`, which `multiply` takes too."""

    op: Shrinking | None = None
    tiles: int = 0
    parts: int = 0
    programs: int = 0


class Projection:
    """Launches the `project` op for one list of parts."""

    def __init__(self, device: Device, slots: Tensor, parts: Sequence[Part[Matrix]]) -> None:
        self._device, self._slots, self._parts = device, slots, parts
        self.outputs = [part.weight.outputs for part in parts]
        self._starts, self._ends = [0, *accumulate(self.outputs)], part_ends(self.outputs)
        self._width = self._ends[-1]
        table = np.zeros((len(parts), abi.FIELDS.value), np.int64)
        for row, part in zip(table, parts, strict=True):
            weight = part.weight
            addresses = map(abi.address, (weight.codes, weight.scales, weight.zeros))
            row[: abi.BASE_BIAS.value] = part.site, weight.outputs, *addresses
        self._table = device.upload(table)
        self._bias = self._joined_biases()

    def _joined_biases(self) -> Tensor | None:
        """The parts' biases side by side, or None if none has one."""
        if all(part.bias is None for part in self._parts):
            return None
        joined = torch.zeros(self._width, device=self._device.place)
        for part, bias in zip(self._parts, joined.split(self.outputs), strict=True):
            if part.bias is not None:
                bias.copy_(part.bias)
        return joined

    def run(
        self, x: Tensor, out: Tensor, batch: DeviceBatch, epilogue: Epilogue | None = None
    ) -> None:
        """Launch the projection of the first rows of x into out, and then the epilogue's ops.

        There are three ways. Usually `finish` follows the product, and does the epilogue. If the
        product alone is the whole result, there is no `finish`. If the epilogue does not pay in
        this batch, the projection runs without it, and its ops follow as launches of their own.
        """
        adapted = any(batch.shape.changes.touches(part.site) for part in self._parts)
        product = self._product_tile(x, batch.shape.rows)
        is_complete = not adapted and product.splits == 1 and self._bias is None
        ending = epilogue or Plain(out)
        if is_complete and isinstance(ending, Plain | Normalized):  # `finish` would save no launch.
            self._start(x, out, batch, product, adapted)
        else:
            tile = self._finish_tile(x, batch.shape.rows, ending, adapted)
            if epilogue is None or tile.fused:
                terms = self._launch_terms(x, out, batch, product, tile, adapted)
                self._finish(terms, ending, batch, tile)
                return
            self.run(x, out, batch)
        for op in ending.ops:
            op(batch)

    def _launch_terms(
        self,
        x: Tensor,
        out: Tensor,
        batch: DeviceBatch,
        product: ProductTile,
        tile: FinishTile,
        adapted: bool,
    ) -> Terms:
        """Launch all that comes before `finish`, and return what that leaves for it."""
        rows, sums = batch.shape.rows, out
        may_round = product.cublas or rows > _MOST_UNROUNDED_ROWS or out.dtype == torch.float32
        if product.splits > 1 or not may_round:
            sums = self._scratch(rows, product.splits * self._width)
        lora = self._start(x, sums, batch, product, adapted)
        self._multiply_wholes(x, sums, batch, product.splits)
        thread_columns = max(1, tile.columns // (32 * tile.warps))
        return Terms(
            *(sums, sums.stride(0), self._ends, self._bias, batch.slots),
            shrunk=lora and lora.shrunk,
            found=lora and lora.found,
            most_ranks=lora and lora.most_ranks,
            TYPE=tl.constexpr(abi.element(x.dtype)),
            SPLITS=tl.constexpr(product.splits),
            SHRINK_SPLITS=lora and lora.SPLITS,
            THREAD_BYTES=tl.constexpr(min(16, thread_columns * x.itemsize)),
        )

    def _finish_tile(self, x: Tensor, rows: int, epilogue: Epilogue, adapted: bool) -> FinishTile:
        case = FinishCase(rows, self._width, epilogue.name, adapted)
        tile = self._device.tiles(x.dtype).choose(FINISH, case)
        tile = tile._replace(columns=max(self._fitted(tile.columns), epilogue.least_lanes))
        if not adapted:
            return tile._replace(listed=False)
        if tile.listed:  # A tile of very wide heads needs the registers of more threads.
            tile = tile._replace(warps=max(tile.warps, epilogue.least_lanes // 32))
        # A listed tile has too many rows for the one program that normalizes them.
        is_apart = tile.listed and isinstance(epilogue, Normalized)
        return tile._replace(rows=1, fused=tile.fused and not is_apart)

    def _product_tile(self, x: Tensor, rows: int) -> ProductTile:
        code = self._parts[0].weight.format.code
        case = ProductCase(rows, x.shape[1], self._width, len(self._parts), code)
        tile = self._device.tiles(x.dtype).choose(PRODUCT, case)
        if tile.cublas and x.dtype != torch.float32:
            return tile._replace(splits=1)
        return tile._replace(cublas=False, outputs=self._fitted(tile.outputs))

    def _start(
        self, x: Tensor, sums: Tensor, batch: DeviceBatch, product: ProductTile, adapted: bool
    ) -> Shrinking | None:
        """Launch the base's product and, if `adapted`, `shrink`, whose operands this returns."""
        device, rows = self._device, batch.shape.rows
        base = partial(self._multiply, x, sums, rows, product)
        if not adapted:
            base(_Shrink())
            return None
        packed = self._parts[0].weight.format.code != "dense"
        case = ShrinkCase(rows, x.shape[1], len(self._parts), packed)
        tile = device.tiles(x.dtype).choose(SHRINK, case)
        arguments = self._shrink_arguments(x, batch, tile)
        if tile.forked or product.cublas:
            grid = (arguments.programs,)
            side = partial(device.launch, shrink, grid, *arguments, num_warps=tile.warps)
            device.side_by_side(partial(base, _Shrink()), side)
        else:
            base(arguments)
        return arguments.op

    def _shrink_arguments(self, x: Tensor, batch: DeviceBatch, tile: ShrinkTile) -> _Shrink:
        shape, parts, room = batch.shape, len(self._parts), len(self._ends)
        most_ranks = padded(max(1, shape.changes.lora_rank), RANKS.value)
        op = Shrinking(
            *(x, x.stride(0), x.shape[1], batch.token_tiles[0], self._slots, self._table),
            shrunk=self._scratch(shape.rows, room * most_ranks * tile.splits),
            found=self._scratch(shape.rows, room * FOUND_FIELDS.value, torch.int64),
            most_ranks=most_ranks,
            PARTS=tl.constexpr(room),
            SPLITS=tl.constexpr(tile.splits),
            DEPTH=tl.constexpr(min(tile.depth, max(32, power_of_two(x.shape[1])))),
            STAGES=tl.constexpr(tile.stages),
        )
        turns = shape.tokens.tiles * parts * tile.splits
        programs = min(turns, tile.programs * self._device.processors)
        return _Shrink(op, shape.tokens.tiles, parts, programs)

    def _multiply(
        self, x: Tensor, sums: Tensor, rows: int, tile: ProductTile, beside: _Shrink
    ) -> None:
        """Launch the base's product, once for each run of parts that are stored alike."""

        def kind(index: int) -> object:
            weight = self._parts[index].weight
            return weight.format, id(weight.order), id(weight.levels)

        device = self._device
        for _, alike in groupby(range(len(self._parts)), kind):
            run = list(alike)
            weight = self._parts[run[0]].weight
            values = x if weight.order is None else self._reordered(x, weight.order, rows)
            if tile.cublas:
                for index in run:
                    matrix = dense_rows(device, self._parts[index].weight, x.dtype)
                    columns = slice(self._starts[index], self._starts[index + 1])
                    device.matmul(values[:rows], matrix[:, : values.shape[1]], sums[:rows, columns])
                continue
            outputs = [self.outputs[index] for index in run]
            blocks = sum(tiles_for(count, tile.outputs) for count in outputs)
            device.launch(
                multiply,
                (beside.programs + tiles_for(rows, tile.rows) * tile.splits * blocks,),
                *(values, values.stride(0), sums[:, self._starts[run[0]] :], sums.stride(0)),
                *(self._table[run[0] :], part_ends(outputs), weight.levels),
                *(rows, values.shape[1], self._width, tile.splits, *beside),
                FORMAT=weight.format,
                ROWS=tile.rows,
                OUTS=tile.outputs,
                DEPTH=tile.depth,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
            beside = _Shrink()

    def _multiply_wholes(self, x: Tensor, sums: Tensor, batch: DeviceBatch, splits: int) -> None:
        """Launch the product anew for the tokens whose adapters replace a part's matrix."""
        room = batch.shape.tokens.tiles
        for part, start, outputs in zip(self._parts, self._starts, self.outputs, strict=False):
            if batch.shape.changes.replaces(part.site):
                self._device.launch(
                    multiply_wholes,
                    (min(room, _WHOLE_LANES), tiles_for(outputs, WHOLE_OUTS.value)),
                    *(x, x.stride(0), x.shape[1], sums, sums.stride(0), self._width, splits),
                    *(batch.token_tiles[0], room, self._slots, part.site, start, outputs),
                    num_stages=1,
                )

    def _reordered(self, x: Tensor, order: Tensor, rows: int) -> Tensor:
        """A copy of x with its columns in a weight's act-order."""
        out = x.new_empty(rows, len(order))
        grid = tiles_for(rows, 4), tiles_for(len(order), 256)
        arguments = x, x.stride(0), order, out, rows, len(order)
        self._device.launch(reorder, grid, *arguments, ROWS=4, COLUMNS=256)
        return out

    def _finish(
        self, terms: Terms, epilogue: Epilogue, batch: DeviceBatch, tile: FinishTile
    ) -> None:
        block, tile_slice = tile.columns, 0
        if tile.listed:
            block = max(block, self._fitted(SLICES * tile.slice))
            tile_slice = min(block, max(tile.slice, block // SLICES, epilogue.least_lanes))
        blocks = epilogue.blocks(self.outputs, block)
        tasks, room = None, batch.shape.rows
        programs = tiles_for(room, tile.rows) * blocks
        if tile.listed:
            # Tiles fill a quarter of the room at least, so few of these programs have no task.
            tasks, room = batch.token_tiles[1], batch.shape.tokens.tasks
            enough = max(tiles_for(room, SLICES) * blocks, tile.programs * self._device.processors)
            programs = min(room * blocks, enough)
        self._device.launch(
            finish,
            (programs,),
            *(terms, epilogue.operands(batch), tasks, room, blocks),
            EPILOGUE=type(epilogue).function,
            BLOCK=block,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            SLICE=tile_slice,
            num_warps=tile.warps,
            num_stages=1,
        )

    def _fitted(self, outputs: int) -> int:
        """Reduce a tile's number of outputs to suit a narrow layer, such as a router."""
        return min(outputs, max(64, power_of_two(max(self.outputs))))

    def _scratch(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(rows, width, dtype=dtype, device=self._device.place)
