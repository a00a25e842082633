"""Adds up what a token's experts return, in the order of its choices."""

from torch import Tensor

import triton
import triton.language as tl

from ...interface import Part
from ..abi import ADAPTER, FIELDS, GAIN, power_of_two, tiles_for
from ..device import Device
from .routing import Pairs

_SUMMED = 1024  # The values that one program writes.


@triton.jit
def _scale(
    keys: tl.tensor,
    live: tl.tensor,
    scales: tl.tensor,
    site: tl.tensor,
    slots: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The factor on each pair's share: its adapter's for that expert, or else the base's."""
    is_adapted = live & (keys >= COUNT)
    adapter = tl.load(slots + keys // COUNT * FIELDS + ADAPTER, is_adapted, 0)
    gain = tl.load(adapter.to(tl.pointer_type(tl.int64)) + site * FIELDS + GAIN, is_adapted, 0)
    own = tl.load((adapter + gain).to(tl.pointer_type(tl.float32)) + keys % COUNT, gain != 0, 0.0)
    return tl.where(gain != 0, own, tl.load(scales + keys % COUNT, live, 0.0))


@triton.jit(do_not_specialize=["scales_site"])
def combine_experts(
    results: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    live_rows: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    scales: tl.tensor,
    scales_site: tl.tensor,
    shared: tl.tensor,
    shared_stride: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    hidden: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[t] = the sum of shares[t, k] * results[places[t, k]], in float32.

    `scales` and `shared` may be None. They act as in `Backend.mix_experts`.
    """
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = tokens < tl.load(live_rows)
    inside = live & (columns < hidden)
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    if shared is not None:
        score = tl.load(scores + tokens * scores_stride + COUNT, live, 0.0).to(tl.float32)
        output = tl.load(shared + tokens * shared_stride + columns, inside, 0.0).to(tl.float32)
        sums += output / (1 + tl.exp(-score))
    for choice in tl.static_range(CHOSEN):
        pair = tl.load(places + tokens * CHOSEN + choice, live, 0).to(tl.int64)
        share = tl.load(shares + tokens * CHOSEN + choice, live, 0.0)
        if scales is not None:
            share *= _scale(tl.load(keys + pair, live, 0), live, scales, scales_site, slots, COUNT)
        sums += share * tl.load(results + pair * hidden + columns, inside, 0.0).to(tl.float32)
    tl.store(out + tokens * out_stride + columns, sums, inside)


def combine(
    device: Device,
    slots: Tensor,
    results: Tensor,
    pairs: Pairs,
    scales: Part[Tensor] | None,
    shared: Tensor | None,
    scores: Tensor,
    out: Tensor,
) -> None:
    """Launch the weighted sum of each token's results, which are [pairs, hidden]."""
    hidden = results.shape[1]
    columns = min(_SUMMED, power_of_two(hidden))
    device.launch(
        combine_experts,
        (tiles_for(len(pairs.places), _SUMMED // columns), tiles_for(hidden, columns)),
        *(results, out, out.stride(0), pairs.live_rows, pairs.places, pairs.shares),
        *(pairs.keys, slots, scales.weight if scales else None, scales.site if scales else 0),
        *(shared, 0 if shared is None else shared.stride(0), scores, scores.stride(0), hidden),
        COUNT=scores.shape[1] - (shared is not None),
        CHOSEN=pairs.chosen,
        ROWS=_SUMMED // columns,
        COLUMNS=columns,
    )
