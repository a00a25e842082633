"""Paged attention for any mix of prefill and decoding, in one to three launches.

A layer's cache is [pages, 2, kv_heads, PAGE_SIZE, head_size]: keys, then values. Invariants:

- `attend_pages` runs once for each list of `QueryTiles` that the step has room for, and then
  `join_splits` if a context may be split. Neither reads or writes a padding row.
- A key or value that none of a program's rows may see is never loaded, since it may be unwritten or
  freed, and even a weight of zero would spread a NaN.
- Keys are taken in blocks that start at multiples of the block's size. So in a context that is not
  split, the order of a row's sums does not depend on the rows beside it.
- Scores are in base 2: a key's weight is 2 ** (score - the row's peak).
"""

import math

import torch
from torch import Tensor

import triton
import triton.language as tl

from ...batch import PAGE_SIZE
from ...interface import Attention, PagedCache, Part
from ..abi import tiles_for
from ..device import Device
from ..device_batch import DeviceBatch
from ..rowwise import replaced
from .tiles import JOIN_FIELDS, LONG_TILE, TILE_FIELDS, most_splits
from .tuning import DECODE_ATTENTION, PREFILL_ATTENTION, AttentionCase, AttentionTile

_NO_WINDOW = 2**30
_JOINED_VALUES = 512  # The outputs for one turn of a program of `join_splits`.

PAGE = tl.constexpr(PAGE_SIZE)
TILE_ROW, JOIN_ROW = tl.constexpr(TILE_FIELDS), tl.constexpr(JOIN_FIELDS)
LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)
"""The peak of a row that has seen no key. With minus infinity, differences would be NaN."""


@triton.jit
def _row_starts(
    offsets: tl.tensor, members: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Where each row starts in a buffer, from its token's offset and its place in its group."""
    return (offsets.to(tl.int64) * stride + members * SIZE)[:, None]


@triton.jit
def _below(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Whether 0 <= values < limit, in one comparison."""
    return values.to(tl.uint32) < limit.to(tl.uint32)


@triton.jit
def _pages(
    block_table: tl.tensor, start: tl.tensor, high: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """Look up the pages of KEYS keys from `start`. The page before `high` stands for later ones."""
    entries = start // PAGE + tl.arange(0, KEYS // PAGE)
    return tl.load(block_table + tl.minimum(entries, (high - 1) // PAGE))


@triton.jit
def _attend_split(
    q: tl.tensor,
    earliest: tl.tensor,
    latest: tl.tensor,
    positions: tl.tensor,
    ahead: tl.tensor,
    sinks: tl.tensor,
    head_cache: tl.tensor,
    block_table: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    SOFT_CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    BRANCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Run the online softmax of the rows `q` over one split of their context.

    `earliest` is the first row's position, and `latest` that of the last key that any row sees.
    `ahead` has the later tokens that each row sees, and `sinks` each row's sink; either may be
    None. Returns each row's weighted sum of values, the total of its weights, and its peak.
    """
    low, high = tl.maximum(earliest - window + 1, 0), latest + 1
    origin = low // KEYS * KEYS
    share = (high - origin + splits * KEYS - 1) // (splits * KEYS) * KEYS
    begin = origin + split * share
    keys, columns = tl.arange(0, KEYS), tl.arange(0, q.shape[1])[None, :]
    in_page = tl.broadcast_to(tl.arange(0, PAGE)[None, :], KEYS // PAGE, PAGE).reshape(KEYS)
    head_cache += in_page[:, None] * SIZE + columns
    factor = scale * LOG2_E if SOFT_CAP is None else SOFT_CAP * LOG2_E

    peak = tl.full((q.shape[0],), LOWEST, tl.float32)
    total, sums = tl.full((q.shape[0],), 0, tl.float32), tl.full(q.shape, 0, tl.float32)
    if sinks is not None:  # The first split takes the sink, as a key whose value is zero.
        peak, total = tl.where(split == 0, sinks * LOG2_E, peak), tl.where(split == 0, 1.0, total)
    # Pages are looked up a turn ahead. Otherwise Triton gives half of its stages to the look-up.
    pages = _pages(block_table, begin, high, KEYS)
    for start in range(begin, tl.minimum(begin + share, high), KEYS):
        page = tl.broadcast_to(pages[:, None], KEYS // PAGE, PAGE).reshape(KEYS)
        at = head_cache + page[:, None].to(tl.int64) * (2 * KV_HEADS * PAGE * SIZE)
        written = _below(start - low + keys, high - low)[:, None] & (columns < SIZE)
        pages = _pages(block_table, start + KEYS, high, KEYS)

        scores = tl.dot(q, tl.trans(tl.load(at, written, 0.0)), input_precision="ieee")
        if SOFT_CAP is not None:  # tanh(scores * scale / SOFT_CAP)
            scores = 1 - 2 / (1 + tl.exp2(scores * (scale * (2 * LOG2_E / SOFT_CAP))))
        # Only a block on the diagonal, or on the window's edge, has keys that some row cannot see.
        if not BRANCH or (start + KEYS - 1 > earliest) | (latest - start >= window):
            distances = (positions - start)[:, None] - keys[None, :]
            if ahead is None:
                seen = _below(distances, window)
            else:
                seen = _below(distances + ahead[:, None], window + ahead[:, None])
            scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights, fade = tl.exp2(scores * factor - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 1)
        values = tl.load(at + KV_HEADS * PAGE * SIZE, written, 0.0)
        sums = tl.dot(weights.to(q.dtype), values, sums * fade[:, None], input_precision="ieee")
    return sums, total, peak


@triton.jit(do_not_specialize=["sinks_site", "window", "most_splits"])
def attend_pages(
    queries: tl.tensor,
    stride: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    tiles: tl.tensor,
    lookahead: tl.tensor,
    sinks: tl.tensor,
    sinks_site: tl.tensor,
    token_slots: tl.tensor,
    slots: tl.tensor,
    window: tl.tensor,
    most_splits: tl.tensor,
    scale: tl.tensor,
    SOFT_CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BRANCH: tl.constexpr,
) -> None:
    """Compute attention for one list of query tiles.

    A *task* is ROWS rows of a tile, each one query head at one token. They share a KV head, so that
    its keys are read once for them all. Tasks are dealt to the programs forth and back, which evens
    out their work, since the longest come first.

    A tile of a split context writes its result to partials: [partials, heads, SIZE], and the
    logarithm of its softmax's total to log_totals: [partials, heads].
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    blocks = (tl.load(tiles + 1) * GROUP + ROWS - 1) // ROWS
    tasks = tl.load(tiles) * blocks * KV_HEADS
    # Whatever the compiler hoisted out of this loop would take registers from the loop over keys.
    for dealt in tl.range(0, tasks, programs, disable_licm=True):
        task = dealt + tl.where(dealt // programs % 2 == 0, program, programs - 1 - program)
        tile = tiles + (1 + tl.minimum(task, tasks - 1) // (blocks * KV_HEADS)) * TILE_ROW
        token, count, past = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
        table_start, all_splits = tl.load(tile + 3), tl.load(tile + 4)
        first_partial, split = tl.load(tile + 5), tl.load(tile + 6)
        splits = tl.minimum(all_splits, most_splits)
        kv_head, first = task % KV_HEADS, (blocks - 1 - task // KV_HEADS % blocks) * ROWS
        if (task < tasks) & (first < count * GROUP) & (split < splits):
            rows, columns = first + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
            offsets, members = rows // GROUP, rows % GROUP
            wanted = (offsets < count)[:, None] & (columns < SIZE)
            source = queries + token * stride + kv_head * (GROUP * SIZE)
            q = tl.load(source + _row_starts(offsets, members, stride, SIZE) + columns, wanted, 0.0)
            last, ahead, row_sinks = tl.minimum((first + ROWS - 1) // GROUP, count - 1), None, None
            if lookahead is not None:
                ahead = tl.load(lookahead + token + offsets, offsets < count, 0)
                last += tl.load(lookahead + token + last)
            if sinks is not None:
                own = replaced(slots, tl.load(token_slots + token), sinks_site, sinks)
                row_sinks = tl.load(own + kv_head * GROUP + members)
            sums, total, peak = _attend_split(
                q,
                past + first // GROUP,
                past + last,
                past + offsets,
                ahead,
                row_sinks,
                cache + kv_head * (PAGE * SIZE),
                block_table + table_start,
                split,
                splits,
                window,
                scale,
                SOFT_CAP,
                KV_HEADS,
                SIZE,
                KEYS,
                BRANCH,
            )
            if splits > 1:
                places = (first_partial + offsets * all_splits + split) * KV_HEADS + kv_head
                places = places * GROUP + members
                mean = sums * tl.where(total == 0, 0.0, 1 / total)[:, None]  # It may have no key.
                tl.store(partials + places[:, None] * SIZE + columns, mean, wanted)
                tl.store(log_totals + places, peak + tl.log2(total), offsets < count)
            else:
                target = out + token * out_stride + kv_head * (GROUP * SIZE)
                at = target + _row_starts(offsets, members, out_stride, SIZE) + columns
                tl.store(at, sums * (1 / total)[:, None], wanted)


@triton.jit(do_not_specialize=["most_splits"])
def join_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    joins: tl.tensor,
    most_splits: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Combine each listed token's partials, weighted by their softmax totals.

    A task is ROWS heads of one token.
    """
    BLOCKS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    for task in range(tl.program_id(0), tl.load(joins) * BLOCKS, tl.num_programs(0)):
        join = joins + (1 + task // BLOCKS) * JOIN_ROW
        token, first_partial = tl.load(join).to(tl.int64), tl.load(join + 2)
        splits = tl.minimum(tl.load(join + 1), most_splits)
        heads = task % BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
        columns = tl.arange(0, WIDTH)[None, :]
        live = (heads < HEADS) & (columns < SIZE)
        peak = tl.full((ROWS, 1), LOWEST, tl.float32)
        total, sums = tl.full((ROWS, 1), 0, tl.float32), tl.full((ROWS, WIDTH), 0, tl.float32)
        for split in tl.range(splits, num_stages=8):
            places = (first_partial + split) * HEADS + heads
            log_total = tl.load(log_totals + places, heads < HEADS, 0.0)
            mean = tl.load(partials + places * SIZE + columns, live, 0.0)
            higher = tl.maximum(peak, log_total)
            weight, fade = tl.exp2(log_total - higher), tl.exp2(peak - higher)
            peak, total, sums = higher, total * fade + weight, sums * fade + weight * mean
        target = out + token * out_stride + heads * SIZE + columns
        tl.store(target, sums / total, live)


def attend(
    device: Device,
    slots: Tensor,
    qkv: Tensor,
    attention: Attention,
    cache: PagedCache,
    sinks: Part[Tensor] | None,
    out: Tensor,
    batch: DeviceBatch,
) -> None:
    """Launch `Backend.attend` on written pages: attend, and join the splits of long contexts."""
    rows, room, tiles = batch.shape.rows, batch.shape.queries, device.tiles(qkv.dtype)
    short_tiles, long_tiles, joins = batch.query_tiles
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    case, group = AttentionCase(rows, heads, kv_heads, size), heads // kv_heads
    splits = most_splits(attention.window or None)
    joined = room.joins > 0 and splits > 1
    count = room.partials * heads if joined else 1
    partials = torch.empty(count * size, dtype=torch.float32, device=device.place)
    log_totals = torch.empty(count, dtype=torch.float32, device=device.place)

    def launch(tile: AttentionTile, listed: Tensor, most_tiles: int, tokens: int) -> None:
        tasks = most_tiles * tiles_for(tokens * group, tile.queries) * kv_heads
        device.launch(
            attend_pages,
            (tiles.target.programs(tasks, tile.occupancy),),
            *(qkv, qkv.stride(0), cache.pages, cache.block_table, out, out.stride(0)),
            *(partials, log_totals, listed, batch.lookahead if attention.looks_ahead else None),
            *((sinks.weight, sinks.site, batch.slots, slots) if sinks else (None,) * 4),
            *(min(attention.window or _NO_WINDOW, _NO_WINDOW), splits, float(attention.scale)),
            SOFT_CAP=attention.soft_cap or None,
            KV_HEADS=kv_heads,
            GROUP=group,
            SIZE=size,
            WIDTH=case.width,
            ROWS=tile.queries,
            KEYS=tile.keys,
            BRANCH=tile.branch,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def decode() -> None:
        launch(tiles.choose(DECODE_ATTENTION, case), short_tiles, room.short, 1)

    def prefill() -> None:
        launch(tiles.choose(PREFILL_ATTENTION, case), long_tiles, room.long, min(rows, LONG_TILE))

    # One is bound by arithmetic, and the other by memory.
    device.launch_present(prefill if room.long else None, decode if room.short else None)

    if joined:
        block = max(1, _JOINED_VALUES // case.width)
        tasks = room.joins * tiles_for(heads, block)
        device.launch(
            join_splits,
            (tiles.target.programs(tasks, tiles.choose(DECODE_ATTENTION, case).occupancy),),
            *(partials, log_totals, out, out.stride(0), joins, splits),
            HEADS=heads,
            SIZE=size,
            WIDTH=case.width,
            ROWS=block,
        )
