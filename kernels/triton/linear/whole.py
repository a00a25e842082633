"""The `multiply_wholes` kernel, for the tokens whose adapter has a whole matrix at a site.

It runs between the base's product and `finish`, and writes over those tokens' sums. So it needs no
scratch, and a batch without whole matrices launches nothing more than it would otherwise.
"""

import triton
import triton.language as tl

from ..abi import A_WIDTH, ADAPTER, FIELDS, ROW_UNIT, WHOLE
from .lora import TILE_ROWS

WHOLE_OUTS = tl.constexpr(32)
"""How many outputs of a whole matrix a program computes."""
_DEPTH = tl.constexpr(64)


@triton.jit
def times_whole(
    x: tl.tensor,
    live: tl.tensor,
    inputs: tl.tensor,
    adapter: tl.tensor,
    update: tl.tensor,
    columns: tl.tensor,
    outputs: tl.tensor,
) -> tl.tensor:
    """x @ whole[columns].T, in float32. columns: [1, WHOLE_OUTS]. The rest is as for `times_a`."""
    step, address = tl.arange(0, _DEPTH), adapter + tl.load(update + WHOLE)
    whole = tl.multiple_of(address.to(tl.pointer_type(x.dtype.element_ty)), 16)
    whole += columns * tl.multiple_of(tl.load(update + A_WIDTH), ROW_UNIT) + step[:, None]
    x += step[None, :]
    sums = tl.full((x.shape[0], WHOLE_OUTS), 0, tl.float32)
    for start in tl.range(0, inputs, _DEPTH, num_stages=4):
        inside = step < inputs - start
        values = tl.load(x + start, live & inside[None, :], 0.0)
        weights = tl.load(whole + start, (columns < outputs) & inside[:, None], 0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["room", "site", "start", "splits"])
def multiply_wholes(
    x: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.tensor,
    sums: tl.tensor,
    sums_stride: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    tiles: tl.tensor,
    room: tl.tensor,
    slots: tl.tensor,
    site: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
) -> None:
    """Replace the sums of the part at `site`, which has `outputs` from column `start` on.

    sums: [rows, splits, width]. The first split takes the product, and the others zero. The grid is
    (lanes, tiles of outputs), and the lanes take turns at the token tiles that have an adapter.
    """
    columns = (tl.program_id(1) * WHOLE_OUTS + tl.arange(0, WHOLE_OUTS))[None, :]
    offsets, index = tl.arange(0, TILE_ROWS)[:, None], tl.program_id(0)
    while tl.load(tiles + index * 4, index < room, 0) != 0:
        tile = tiles + index * 4
        adapter = tl.load(slots + tl.load(tile) * FIELDS + ADAPTER)
        update = adapter.to(tl.pointer_type(tl.int64)) + site * FIELDS
        if tl.load(update + WHOLE) != 0:
            tokens, live = tl.load(tile + 1).to(tl.int64) + offsets, offsets < tl.load(tile + 2)
            y = times_whole(x + tokens * x_stride, live, inputs, adapter, update, columns, outputs)
            out = sums + tokens * sums_stride + (start + columns)
            for split in range(splits):
                share = tl.where(split == 0, y, 0.0)
                tl.store(out + split * width, share, live & (columns < outputs))
        index += tl.num_programs(0)
