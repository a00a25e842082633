"""Launches `Backend.mix_experts`: routing, two grouped products with their LoRA, and the sum.

Every grid follows from the batch's `Shape`, and nothing is read back, so a CUDA graph can hold the
layer. It takes four launches, whatever the number of experts. A batch that needs several programs
to route it adds one. Each of the two stages adds two if an adapter changes it, one more if by a
whole matrix, and one if it has an act-order.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...interface import ExpertActivation, Experts, Part, Stack
from .. import abi
from ..abi import padded, power_of_two, tiles_for
from ..device import Device
from ..device_batch import Changes, DeviceBatch
from ..linear.lora import RANKS
from ..linear.packing import Matrix
from ..linear.whole import WHOLE_OUTS
from .combine import combine
from .lora import expand_experts, multiply_whole_experts, shrink_experts
from .product import INPUTS, KIND, ORDER, PART_FIELDS, multiply_experts, reorder_pairs
from .routing import Pairs, route
from .tiles import EXPERTS, ExpertsCase, ExpertsTile


class Mixture:
    """Launches the `mix_experts` op for one layer."""

    def __init__(self, device: Device, slots: Tensor, experts: Experts[Matrix]) -> None:
        self._device, self._slots, self._experts = device, slots, experts
        self._gate_up = _Stage(device, slots, (experts.gate, experts.up), experts.activation)
        self._down = _Stage(device, slots, (experts.down,), None)

    def run(
        self, x: Tensor, scores: Tensor, shared: Tensor | None, out: Tensor, layout: DeviceBatch
    ) -> None:
        routing, gate, changes = self._experts.routing, self._experts.gate, layout.shape.changes
        case = ExpertsCase(
            rows=layout.shape.rows,
            experts=len(self._experts),
            chosen=routing.chosen,
            hidden=x.shape[1],
            size=gate.weight[0].outputs,
            code=gate.weight[0].format.code,
            adapted=self._gate_up.is_changed(changes) or self._down.is_changed(changes),
        )
        tile = self._device.tiles(x.dtype).choose(EXPERTS, case)
        pairs = route(self._device, scores[:, : case.experts], routing, tile.rows, layout)
        activated = self._gate_up.run(x, pairs.tokens, pairs, changes, tile)
        results = self._down.run(activated, None, pairs, changes, tile)
        scales = self._experts.scales
        combine(self._device, self._slots, results, pairs, scales, shared, scores, out)


class _Stage:
    """Half of every expert's MLP: the gate and the up projection with their activation, or down."""

    def __init__(
        self,
        device: Device,
        slots: Tensor,
        parts: Sequence[Part[Stack[Matrix]]],
        activation: ExpertActivation | None,
    ) -> None:
        self._device, self._slots, self._parts, self._activation = device, slots, parts, activation
        by_expert = list(zip(*(part.weight for part in parts), strict=True))
        self._count, self._outputs = len(by_expert), by_expert[0][0].outputs

        kinds: dict[object, int] = {}
        self._kinds: list[tuple[Matrix, ...]] = []  # The weights of one expert of each kind.
        table = np.zeros((self._count, len(parts), PART_FIELDS.value), np.int64)
        for expert, weights in enumerate(by_expert):
            kind = kinds.setdefault(tuple((w.format, id(w.levels)) for w in weights), len(kinds))
            if kind == len(self._kinds):
                self._kinds.append(weights)
            for row, part, weight in zip(table[expert], parts, weights, strict=True):
                fields = {
                    abi.SITE.value: part.site,
                    abi.OUTPUTS.value: weight.outputs,
                    abi.BASE_BIAS.value: 0 if part.bias is None else abi.address(part.bias[expert]),
                    abi.CODES.value: abi.address(weight.codes),
                    abi.SCALES.value: abi.address(weight.scales),
                    abi.ZEROS.value: abi.address(weight.zeros),
                    ORDER.value: abi.address(weight.order),
                    INPUTS.value: weight.inputs,
                    KIND.value: kind,
                }
                row[list(fields)] = list(fields.values())
        self._table = device.upload(table)

        # A quantizer gives an expert's gate and up one act-order, so one copy of x serves both.
        self._reordered_copies = 0
        if any(weight.order is not None for weights in by_expert for weight in weights):
            shared = all(weights[0].order is weights[-1].order for weights in by_expert)
            self._reordered_copies = 1 if shared else 2
        self._reordered_width = padded(int(table[..., INPUTS.value].max()), abi.ROW_UNIT.value)

    def is_changed(self, changes: Changes) -> bool:
        return any(changes.touches(part.site) for part in self._parts)

    def run(
        self, x: Tensor, tokens: Tensor | None, pairs: Pairs, changes: Changes, tile: ExpertsTile
    ) -> Tensor:
        """Launch the stage, and return its result, [pairs, outputs].

        x has a row for each pair, or else `tokens` gives each pair's row.
        """
        out = x.new_empty(len(pairs), self._outputs)
        if not self.is_changed(changes):
            self._multiply(x, tokens, out, pairs, tile)
            return out

        products = x.new_empty(len(pairs), 2 * self._outputs) if self._activation else out
        multiply = partial(self._multiply, x, tokens, products, pairs, tile)
        ranks = padded(max(1, changes.lora_rank), RANKS.value)
        shape = len(self._parts), tile.splits_of(x.shape[1]), len(pairs), ranks
        shrunk = x.new_empty(shape, dtype=torch.float32)
        if changes.lora_rank:
            shrink = partial(self._shrink, x, tokens, shrunk, pairs, tile)
            self._device.side_by_side(multiply, shrink)
        else:
            multiply()
        if any(changes.replaces(part.site) for part in self._parts):
            self._multiply_wholes(x, tokens, products, pairs, tile)
        self._expand(products, shrunk, out, pairs, tile)
        return out

    def _multiply(
        self, x: Tensor, tokens: Tensor | None, out: Tensor, pairs: Pairs, tile: ExpertsTile
    ) -> None:
        """Launch the base's product, once for each kind of expert.

        If `out` has room for the gate and the up projection, the activation is left out.
        """
        x_up, is_gated = x, self._activation is not None
        if self._reordered_copies:
            copies = self._reordered(x, tokens, pairs)
            x, x_up, tokens = copies[0], copies[-1], None
        outputs = tile.outputs if is_gated else tile.down_outputs
        for kind, weights in enumerate(self._kinds):
            self._device.launch(
                multiply_experts,
                (len(pairs.tiles) * tiles_for(self._outputs, outputs),),
                *(x, x_up, x.stride(0), tokens, out, pairs.tiles, self._table),
                *(weights[0].levels, weights[-1].levels, x.shape[1], self._outputs),
                *(kind, int(out.shape[1] == self._outputs)),
                FORMAT=weights[0].format,
                UP_FORMAT=weights[1].format if is_gated else None,
                ACTIVATION=self._activation,
                REORDERED=self._reordered_copies > 0,
                ROWS=tile.rows,
                OUTS=outputs,
                DEPTH=tile.depth,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )

    def _reordered(self, x: Tensor, tokens: Tensor | None, pairs: Pairs) -> Tensor:
        """Copies of each pair's inputs in its expert's act-orders, [copies, pairs, width]."""
        copies, width = self._reordered_copies, self._reordered_width
        out = x.new_empty(copies, len(pairs), width)
        self._device.launch(
            reorder_pairs,
            (tiles_for(len(pairs), 4), tiles_for(width, 256), copies),
            *(x, x.stride(0), tokens, pairs.keys, pairs.live_rows, out, self._table),
            *(len(pairs), width),
            COUNT=self._count,
            CHOSEN=pairs.chosen,
            PARTS=len(self._parts),
            ROWS=4,
            COLUMNS=256,
        )
        return out

    def _shrink(
        self, x: Tensor, tokens: Tensor | None, shrunk: Tensor, pairs: Pairs, tile: ExpertsTile
    ) -> None:
        parts, splits, room, ranks = shrunk.shape
        self._device.launch(
            shrink_experts,
            (*_windows_and_lanes(pairs, tile), parts * splits),
            *(x, x.stride(0), tokens, shrunk, pairs.keys, pairs.live_rows, self._slots),
            *(self._table, room, ranks, splits, x.shape[1]),
            COUNT=self._count,
            CHOSEN=pairs.chosen,
            ROWS=tile.window,
            DEPTH=min(tile.shrink_inputs, max(32, power_of_two(x.shape[1]))),
            STAGES=min(3, tile.stages),
            num_stages=1,
        )

    def _multiply_wholes(
        self, x: Tensor, tokens: Tensor | None, products: Tensor, pairs: Pairs, tile: ExpertsTile
    ) -> None:
        parts = len(self._parts)
        self._device.launch(
            multiply_whole_experts,
            (*_windows_and_lanes(pairs, tile), tiles_for(self._outputs, WHOLE_OUTS.value) * parts),
            *(x, x.stride(0), tokens, products, pairs.keys, pairs.live_rows, self._slots),
            *(self._table, x.shape[1], self._outputs),
            COUNT=self._count,
            CHOSEN=pairs.chosen,
            PARTS=parts,
            ROWS=tile.window,
            num_stages=1,
        )

    def _expand(
        self, products: Tensor, shrunk: Tensor, out: Tensor, pairs: Pairs, tile: ExpertsTile
    ) -> None:
        _, splits, room, ranks = shrunk.shape
        outputs = tile.expand_outputs // len(self._parts)
        self._device.launch(
            expand_experts,
            (*_windows_and_lanes(pairs, tile), tiles_for(self._outputs, outputs)),
            *(products, out, shrunk, pairs.keys, pairs.live_rows, self._slots, self._table),
            *(room, ranks, splits, self._outputs),
            COUNT=self._count,
            CHOSEN=pairs.chosen,
            ACTIVATION=self._activation,
            ROWS=tile.window,
            OUTS=outputs,
            num_stages=1,
        )


def _windows_and_lanes(pairs: Pairs, tile: ExpertsTile) -> tuple[int, int]:
    return tiles_for(len(pairs), tile.window), min(tile.lanes, tile.window, len(pairs))
