"""The causal convolution, whose state is a sequence's last inputs: [width - 1, channels].

A state may be changed in place. So one program both reads and writes each of its channels: the one
with the chunk's first tokens, which are all those that reach back into the state.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

import triton
import triton.language as tl

from ...interface import Convolution, StateCache
from ..abi import power_of_two, tiles_for
from ..device import Device
from ..device_batch import DeviceBatch
from ..rowwise import gated, norm_weights
from .tiles import PIECE, listed_chunk, state_at
from .tuning import CONVOLUTION, ConvolutionCase


@triton.jit
def _inputs(
    x: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    state_end: tl.tensor | None,
    past: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """The inputs at offsets: [n, 1] from a chunk's start. Those before it are in its state."""
    in_chunk = inside & (offsets >= 0) & (offsets < count)
    values = tl.load(x + offsets.to(tl.int64) * x_stride, in_chunk, 0.0).to(tl.float32)
    if state_end is not None:
        values += tl.load(
            state_end + offsets * CHANNELS, inside & (offsets < 0) & (offsets >= -past), 0.0
        )
    return values


@triton.jit
def _weighted_sums(
    taps: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    state_end: tl.tensor | None,
    past: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    sums = tl.full((offsets.shape[0], inside.shape[1]), 0, tl.float32)
    for tap in tl.static_range(WIDTH):
        earlier = offsets - (WIDTH - 1 - tap)
        values = _inputs(x, x_stride, count, state_end, past, earlier, inside, CHANNELS)
        sums += tl.load(taps + tap * CHANNELS, inside, 0.0) * values
    return sums


@triton.jit(do_not_specialize=["site"])
def convolve_chunks(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    states: tl.tensor,
    states_stride: tl.tensor,
    block_table: tl.tensor,
    listed: tl.tensor,
    weight: tl.tensor,
    token_slots: tl.tensor,
    slots: tl.tensor,
    site: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The kernel of `Backend.convolve`, for one list of single tokens or of pieces.

    A row of the list has PARTS runs of ROWS tokens, and a task is COLUMNS channels of one run.
    KEPT is WIDTH - 1, rounded up to a power of two.
    """
    BLOCKS: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    tasks = tl.load(listed) * (PARTS * BLOCKS)
    for dealt in range(0, tasks - tl.program_id(0), tl.num_programs(0)):
        task = dealt + tl.program_id(0)
        token, count, past, entry, first = listed_chunk(listed, task // (PARTS * BLOCKS))
        first += task // BLOCKS % PARTS * ROWS
        if first < count:
            offsets = first + tl.arange(0, ROWS)[:, None]
            columns = task % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            inputs, inside = x + token * x_stride + columns, columns < CHANNELS
            slot = tl.load(token_slots + token + tl.full((1, 1), 0, tl.int32))
            taps = norm_weights(slots, slot, site, weight.to(tl.int64)) + columns
            if PARTS * ROWS > 1 and first > 0:
                sums = _weighted_sums(
                    taps, inputs, x_stride, count, None, past, offsets, inside, CHANNELS, WIDTH
                )
            else:
                source = state_at(states, states_stride, block_table, entry)
                target = state_at(states, states_stride, block_table, entry + 1)
                end = source + (WIDTH - 1) * CHANNELS + columns
                sums = _weighted_sums(
                    taps, inputs, x_stride, count, end, past, offsets, inside, CHANNELS, WIDTH
                )
                kept = tl.arange(0, KEPT)[:, None]
                last = count - (WIDTH - 1) + kept
                values = _inputs(inputs, x_stride, count, end, past, last, inside, CHANNELS)
                tl.debug_barrier()  # Another thread may read what this one overwrites.
                tl.store(target + kept * CHANNELS + columns, values, inside & (kept < WIDTH - 1))
            outputs = out + (token + offsets) * out_stride + columns
            tl.store(outputs, gated(sums, 1.0, ACTIVATION), inside & (offsets < count))


@dataclass(frozen=True, eq=False)
class Convolve:
    """The op of `Backend.convolve`."""

    device: Device
    slots: Tensor
    x: Tensor
    convolution: Convolution
    cache: StateCache
    out: Tensor

    def __post_init__(self) -> None:
        if (width := len(self.convolution.weight)) > PIECE:
            raise ValueError(f"Triton's convolutions have at most {PIECE} taps, not {width}.")

    def __call__(self, batch: DeviceBatch) -> None:
        room, (single, _, pieces) = batch.shape.states, batch.state_tiles
        decode = partial(self._launch, batch, single, room.single, 1)
        prefill = partial(self._launch, batch, pieces, room.pieces, PIECE)
        self.device.launch_present(
            prefill if room.pieces else None, decode if room.single else None
        )

    def _launch(self, batch: DeviceBatch, listed: Tensor, room: int, most_tokens: int) -> None:
        """Launch a list that has room for `room` rows, each of up to `most_tokens` tokens."""
        x, out, states, weight = self.x, self.out, self.cache.values, self.convolution.weight
        (width, channels), tiles = weight.shape, self.device.tiles(x.dtype)
        case = ConvolutionCase(batch.shape.rows, channels, width, most_tokens == 1)
        tile, kept = tiles.choose(CONVOLUTION, case), power_of_two(width - 1)
        rows = min(max(tile.tokens, kept), most_tokens)
        columns = min(tile.channels, power_of_two(channels))
        tasks = room * (most_tokens // rows) * tiles_for(channels, columns)
        self.device.launch(
            convolve_chunks,
            (tiles.target.programs(tasks, tile.occupancy),),
            *(x, x.stride(0), out, out.stride(0), states, states.stride(0)),
            *(self.cache.block_table, listed, weight, batch.slots, self.slots),
            self.convolution.site,
            ACTIVATION=self.convolution.activation,
            CHANNELS=channels,
            WIDTH=width,
            KEPT=kept,
            PARTS=most_tokens // rows,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=tile.warps,
            num_stages=1,
        )
