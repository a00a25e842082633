"""The embedding lookup, with each token's adapter applied.

A token's row comes from the base's table, or from the adapter's if it has a whole one. The
adapter's LoRA update is then added. A row that the adapter replaces overrides both.
"""

import numpy as np
from torch import Tensor

import triton
import triton.language as tl

from ..interface import Lookup, Part
from . import abi
from .abi import (
    A_WIDTH,
    ADAPTER,
    BIAS,
    FIELDS,
    GAIN,
    LORA_RANK,
    ROW_COUNT,
    ROW_IDS,
    ROW_UNIT,
    ROW_VALUES,
    SCALE,
    TABLE,
    TABLE_HEIGHT,
    A,
    B,
)
from .device import Device
from .device_batch import DeviceBatch
from .linear.lora import RANKS
from .linear.matmul import read_values
from .linear.packing import Matrix
from .linear.tiles import TILE


@triton.jit
def _row_of(ids: tl.tensor, row_ids: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The index of each id in the sorted `row_ids`, or -1 for an id that is not there."""
    place = ids * 0
    while count > 1:
        half = count // 2
        place += tl.where(tl.load(row_ids + place + half) <= ids, half, 0)
        count -= half
    return tl.where(tl.load(row_ids + place) == ids, place, -1)


@triton.jit(do_not_specialize=["room", "site", "first_id", "id_count"])
def look_up(
    out: tl.tensor,
    out_stride: tl.tensor,
    token_ids: tl.tensor,
    tiles: tl.tensor,
    room: tl.tensor,
    slots: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    places: tl.tensor,
    aliases: tl.tensor,
    site: tl.tensor,
    first_id: tl.tensor,
    id_count: tl.tensor,
    height: tl.tensor,
    hidden: tl.tensor,
    scale: tl.tensor,
    FORMAT: tl.constexpr,
    ALIASES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Look up embeddings: out = scale * each token's embedding.

    The grid is (programs that take turns at the tiles, columns). If the base's table has an
    act-order, `places` gives the index at which each column is stored. Otherwise it is None.
    `aliases` has ALIASES pairs of a token and the token whose row it takes.
    """
    TYPE: tl.constexpr = out.dtype.element_ty
    FLOATS: tl.constexpr = tl.pointer_type(tl.float32)
    turn = tl.program_id(0)
    while tl.load(tiles + turn * 4 + 2, turn < room, 0) > 0:
        tile = tiles + turn * 4
        slot, count = slots + tl.load(tile) * FIELDS, tl.load(tile + 2)
        offsets = tl.arange(0, ROWS)[:, None]
        tokens, live = tl.load(tile + 1).to(tl.int64) + offsets, offsets < count
        columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        inside = columns < hidden
        given = tl.load(token_ids + tokens, live, 0)
        meant = given
        for pair in tl.static_range(ALIASES):
            is_alias = given == tl.load(aliases + 2 * pair)
            meant = tl.where(is_alias, tl.load(aliases + 2 * pair + 1), meant)
        ids = (meant - first_id).to(tl.int64)
        held = live & (ids >= 0) & (ids < id_count)

        table = tl.load(slot + TABLE)
        if table != 0:
            table_height = tl.load(slot + TABLE_HEIGHT)
            at = ids * ((hidden + ROW_UNIT - 1) // ROW_UNIT * ROW_UNIT) + columns
            in_table = held & (ids < table_height) & inside
            y = tl.load(table.to(tl.pointer_type(TYPE)) + at, in_table, 0.0).to(tl.float32)
        else:
            stored = columns if places is None else tl.load(places + columns, inside, 0)
            in_base = held & (ids < height) & inside
            y = read_values(
                codes, scales, zeros, levels, height, hidden, ids, stored, in_base, FORMAT
            )

        adapter = tl.load(slot + ADAPTER)
        update = adapter.to(tl.pointer_type(tl.int64)) + site * FIELDS
        lora_rank, a_width = tl.load(update + LORA_RANK).to(tl.int32), tl.load(update + A_WIDTH)
        for first in range(0, lora_rank, RANKS):
            ranks = (first + tl.arange(0, RANKS)).to(tl.int64)
            a = (adapter + tl.load(update + A)).to(tl.pointer_type(TYPE)) + ranks[None, :] * a_width
            low = tl.load(a + ids, held & (ids < a_width) & (ranks[None, :] < lora_rank), 0.0)
            b = (adapter + tl.load(update + B)).to(tl.pointer_type(TYPE)) + columns
            b += ranks[:, None] * ((hidden + ROW_UNIT - 1) // ROW_UNIT * ROW_UNIT)
            weights = tl.load(b, inside & (ranks[:, None] < lora_rank), 0.0)
            lora_scale = tl.load(update + SCALE).to(tl.int32).to(tl.float32, bitcast=True)
            y += lora_scale * tl.dot(low, weights, input_precision="ieee")
        gain, bias = tl.load(update + GAIN), tl.load(update + BIAS)
        if gain != 0:
            y *= tl.load((adapter + gain).to(FLOATS) + columns, inside)
        if bias != 0:
            y += tl.load((adapter + bias).to(FLOATS) + columns, inside)

        row_count = tl.load(slot + ROW_COUNT)
        if row_count > 0:
            found = _row_of(ids, tl.load(slot + ROW_IDS).to(tl.pointer_type(tl.int32)), row_count)
            replaced = tl.load(slot + ROW_VALUES).to(FLOATS) + found * hidden + columns
            y = tl.where(found >= 0, tl.load(replaced, (found >= 0) & inside, 0.0), y)
        tl.store(out + tokens * out_stride + columns, tl.where(held, y * scale, 0.0), live & inside)
        turn += tl.num_programs(0)


class Embedding:
    """Launches the `embed` op for one embedding table."""

    def __init__(self, device: Device, slots: Tensor, table: Part[Matrix], lookup: Lookup) -> None:
        self._device, self._slots, self._table, self._lookup = device, slots, table, lookup
        self._aliases = (
            device.upload(np.array(lookup.aliases, np.int32)) if lookup.aliases else None
        )
        self._places: Tensor | None = None
        order = table.weight.order
        if order is not None:  # Padding, at -1, is sorted to the end.
            self._places = (order % (len(order) + 1)).argsort()

    def run(self, scale: float, out: Tensor, layout: DeviceBatch) -> None:
        ids = self._lookup.ids
        weight, shape, hidden = self._table.weight, layout.shape, out.shape[1]
        room, blocks = shape.tokens.tiles, abi.tiles_for(hidden, 64)
        enough = max(abi.tiles_for(shape.rows, TILE), 8 * self._device.processors // blocks)
        self._device.launch(
            look_up,
            (min(room, enough), blocks),
            *(out, out.stride(0), layout.token_ids, layout.token_tiles[0], room, self._slots),
            *(weight.codes, weight.scales, weight.zeros, weight.levels),
            *(self._places, self._aliases),
            *(self._table.site, ids.start, len(ids), weight.outputs, hidden, float(scale)),
            FORMAT=weight.format,
            ALIASES=len(self._lookup.aliases),
            ROWS=TILE,
            COLUMNS=64,
            num_stages=1,
        )
