"""Routes tokens to their experts on the device.

A *pair* is one token with one of its chosen experts. Routing sorts the pairs by expert, and within
an expert by token, so that the experts' activations have a row for each pair in that order.

- The order depends only on the batch, and a token's results are added in the order of its choices,
  so every run gives the same bits.
- A padding row has no pairs, and nothing reads its scores or its activations.
- A token whose scores are not finite still gets distinct experts, with shares that are NaN.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import triton
import triton.language as tl

from ...interface import Routing
from ..abi import power_of_two, tiles_for
from ..device import Device
from ..device_batch import DeviceBatch

# The list of tiles has a row for each tile of the grouped product. The fields are the tile's
# expert, and that expert's first tile, first pair and number of pairs, which is 0 in a spare row.
TILE_FIELDS = tl.constexpr(4)
TILE_EXPERT, FIRST_TILE, FIRST_PAIR, PAIR_COUNT = map(tl.constexpr, range(4))

_SCORES = 4096  # The scores that one program routes, as far as that comes to 8 to 32 tokens.


@dataclass(frozen=True)
class Pairs:
    """A step's pairs on the device. Only the first `live_rows * chosen` of them exist."""

    live_rows: Tensor
    chosen: int
    tokens: Tensor
    """Each pair's token, int32 [pairs]."""
    keys: Tensor
    """Each pair's row in the table of slots times the number of experts, plus its expert."""
    places: Tensor
    """The pair of each of a token's choices, int32 [rows, chosen]."""
    shares: Tensor
    """The weight of each of a token's choices, float32 [rows, chosen]."""
    tiles: Tensor
    """The list of tiles, int32 [the most that any routing needs, TILE_FIELDS]."""

    def __len__(self) -> int:
        """The number of pairs that there is room for."""
        return len(self.tokens)


@triton.jit
def _place(
    picks: tl.tensor,
    totals: tl.tensor,
    earlier: tl.tensor,
    token_slots: tl.tensor,
    pair_tokens: tl.tensor,
    keys: tl.tensor,
    places: tl.tensor,
    tiles: tl.tensor,
    most_tiles: tl.tensor,
    tile_rows: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> None:
    """Write the pairs of this program's tokens, and its share of the list of tiles.

    picks: [tokens, experts], the number of the token's choice that is this expert, or -1.
    totals, earlier: [experts], the pairs of all tokens, and of the tokens of earlier programs.
    """
    ROWS: tl.constexpr = picks.shape[0]
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    experts = tl.arange(0, picks.shape[1])[None, :]
    picked = picks >= 0
    first_pairs = tl.cumsum(totals, 0) - totals
    pairs = (first_pairs + earlier)[None, :] + tl.cumsum(picked.to(tl.int32), 0) - 1
    slots = tl.load(token_slots + tokens, tl.max(picks, 1)[:, None] >= 0, 0)
    tl.store(pair_tokens + pairs, tokens, picked)
    tl.store(keys + pairs, slots * COUNT + experts, picked)
    tl.store(places + tokens * CHOSEN + picks, pairs, picked)

    tile_counts = (totals + tile_rows - 1) // tile_rows
    ends = tl.cumsum(tile_counts, 0)[None, :]
    starts = ends - tile_counts[None, :]
    for first in range(tl.program_id(0) * ROWS, most_tiles, tl.num_programs(0) * ROWS):
        numbers = first + tl.arange(0, ROWS)
        owner = (starts <= numbers[:, None]) & (numbers[:, None] < ends)
        tile, listed = tiles + numbers * TILE_FIELDS, numbers < most_tiles
        tl.store(tile + TILE_EXPERT, tl.sum(tl.where(owner, experts, 0), 1), listed)
        tl.store(tile + FIRST_TILE, tl.sum(tl.where(owner, starts, 0), 1), listed)
        tl.store(tile + FIRST_PAIR, tl.sum(tl.where(owner, first_pairs[None, :], 0), 1), listed)
        tl.store(tile + PAIR_COUNT, tl.sum(tl.where(owner, totals[None, :], 0), 1), listed)


@triton.jit(do_not_specialize=["most_tiles", "tile_rows"])
def choose_experts(
    scores: tl.tensor,
    scores_stride: tl.tensor,
    live_rows: tl.tensor,
    shares: tl.tensor,
    all_picks: tl.tensor,
    counts: tl.tensor,
    token_slots: tl.tensor,
    pair_tokens: tl.tensor,
    keys: tl.tensor,
    places: tl.tensor,
    tiles: tl.tensor,
    most_tiles: tl.tensor,
    tile_rows: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """Choose each token's experts and their shares. A program takes ROWS tokens.

    A lone program also sorts its pairs. Several leave that to `sort_pairs`, with their picks in
    all_picks: [programs * ROWS, WIDTH], and each expert's pairs in counts: [programs, WIDTH].
    """
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    experts = tl.arange(0, WIDTH)[None, :]
    free = (tokens < tl.load(live_rows)) & (experts < COUNT)
    values = tl.load(scores + tokens * scores_stride + experts, free, -float("inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 1)[:, None])
    values = tl.where(values == values, values, float("inf"))
    picks = tl.full((ROWS, WIDTH), -1, tl.int32)
    for choice in range(CHOSEN):
        best = tl.max(tl.where(free, values, -float("inf")), 1)[:, None]
        taken = experts == tl.min(tl.where(free & (values == best), experts, WIDTH), 1)[:, None]
        picks, free = tl.where(taken, choice, picks), free & ~taken
    picked = picks >= 0
    total = tl.sum(tl.where(picked, weights, 0.0) if RENORMALIZE else weights, 1)[:, None]
    tl.store(shares + tokens * CHOSEN + picks, weights / total, picked)

    totals = tl.sum(picked.to(tl.int32), 0)
    if tl.num_programs(0) == 1:
        _place(
            picks, totals, totals * 0, token_slots, pair_tokens, keys, places, tiles, most_tiles,
            tile_rows, COUNT, CHOSEN,
        )  # fmt: skip
    else:
        tl.store(all_picks + tokens * WIDTH + experts, picks)
        tl.store(counts + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), totals)


@triton.jit(do_not_specialize=["most_tiles", "tile_rows"])
def sort_pairs(
    all_picks: tl.tensor,
    counts: tl.tensor,
    token_slots: tl.tensor,
    pair_tokens: tl.tensor,
    keys: tl.tensor,
    places: tl.tensor,
    tiles: tl.tensor,
    most_tiles: tl.tensor,
    tile_rows: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Sort the pairs that the programs of `choose_experts` picked, on the same grid."""
    offsets, experts = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    totals, earlier = tl.full((ROWS, WIDTH), 0, tl.int32), tl.full((ROWS, WIDTH), 0, tl.int32)
    for first in range(0, tl.num_programs(0), ROWS):
        programs = first + offsets
        counted = tl.load(counts + programs * WIDTH + experts, programs < tl.num_programs(0), 0)
        totals += counted
        earlier += tl.where(programs < tl.program_id(0), counted, 0)
    picks = tl.load(all_picks + (tl.program_id(0) * ROWS + offsets) * WIDTH + experts).to(tl.int32)
    _place(
        picks, tl.sum(totals, 0), tl.sum(earlier, 0), token_slots, pair_tokens, keys, places,
        tiles, most_tiles, tile_rows, COUNT, CHOSEN,
    )  # fmt: skip


def route(
    device: Device, scores: Tensor, routing: Routing, tile_rows: int, layout: DeviceBatch
) -> Pairs:
    """Launch the routing of a batch, for a grouped product whose tiles have `tile_rows` pairs."""

    def scratch(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device.place)

    rows, count, chosen = layout.shape.rows, scores.shape[1], routing.chosen
    reached = min(count, rows * chosen)
    most_tiles = min(
        (rows * chosen + reached * (tile_rows - 1)) // tile_rows,
        reached * tiles_for(rows, tile_rows),
    )
    pairs = Pairs(
        live_rows=layout.header,
        chosen=chosen,
        tokens=scratch(rows * chosen),
        keys=scratch(rows * chosen),
        places=scratch(rows, chosen),
        shares=scratch(rows, chosen, dtype=torch.float32),
        tiles=scratch(most_tiles, TILE_FIELDS.value),
    )
    width = power_of_two(count)
    tokens = min(32, max(8, _SCORES // width))
    programs = tiles_for(rows, tokens)
    picked = scratch(programs * tokens, width, dtype=torch.int16), scratch(programs, width)
    sorting = *picked, layout.slots, pairs.tokens, pairs.keys, pairs.places, pairs.tiles
    sizes = {"COUNT": count, "WIDTH": width, "CHOSEN": chosen, "ROWS": tokens}
    sizes["num_warps"] = min(16, max(4, width // 8))
    device.launch(
        choose_experts,
        (programs,),
        *(scores, scores.stride(0), layout.header, pairs.shares),
        *(*sorting, most_tiles, tile_rows),
        RENORMALIZE=routing.renormalize,
        **sizes,
    )
    if programs > 1:
        device.launch(sort_pairs, (programs,), *sorting, most_tiles, tile_rows, **sizes)
    return pairs
