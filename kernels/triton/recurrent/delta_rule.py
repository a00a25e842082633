"""The gated delta rule for any mix of decoding and prefill, in one to three launches.

Chunks of one token take `update_states`, which reads and writes each state once and needs no tensor
cores. Longer ones take the two kernels of `delta_prefill.py`. Each value of a state is read and
written by one program, so a state may be changed in place.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import triton
import triton.language as tl

from ...interface import DeltaRule, StateCache
from ..abi import power_of_two, tiles_for
from ..device import Device
from ..device_batch import DeviceBatch
from .delta_inputs import (
    Rule,
    rate_and_step_bias,
    state_pointers,
    strengths_and_decays,
    unit_queries_and_keys,
    value_pointers,
)
from .delta_prefill import Solved, scan_blocks, solve_blocks
from .tiles import PIECE, listed_chunk
from .tuning import DECODE_DELTA, PREFILL_DELTA, DeltaCase


@triton.jit(do_not_specialize=["rates_site", "step_bias_site"])
def update_states(
    rule: Rule,
    chunks: tl.tensor,
    rates_site: tl.tensor,
    step_bias_site: tl.tensor,
    VALUES: tl.constexpr,
) -> None:
    """Apply the listed chunks of one token. A task is VALUES rows of one head's state."""
    SLICES: tl.constexpr = (rule.VALUE_SIZE + VALUES - 1) // VALUES
    tasks = tl.load(chunks) * (rule.HEADS * SLICES)
    for dealt in range(0, tasks - tl.program_id(0), tl.num_programs(0)):
        task = dealt + tl.program_id(0)
        token, _, past, entry, _ = listed_chunk(chunks, task // (rule.HEADS * SLICES))
        head = task // SLICES % rule.HEADS
        values = task % SLICES * VALUES + tl.arange(0, VALUES)[:, None]
        source, inside = state_pointers(rule, entry, head, values)
        target, _ = state_pointers(rule, entry + 1, head, values)
        state = tl.load(source, tl.where(past > 0, inside, False), 0.0)
        v, out = value_pointers(rule, token, head, values)
        value = tl.load(v, values < rule.VALUE_SIZE, 0.0).to(tl.float32)
        live = tl.full((1, 1), 1, tl.int1)
        q, k = unit_queries_and_keys(rule, token, live, head)
        rate, step_bias = rate_and_step_bias(rule, token, head, rates_site, step_bias_site)
        strength, decay = strengths_and_decays(
            rule, token, tl.full((), 1, tl.int1), head, rate, step_bias
        )

        state *= tl.exp2(decay)
        state += k * (strength * (value - tl.sum(state * k, 1, keep_dims=True)))
        tl.debug_barrier()  # Another thread may read what this one overwrites.
        tl.store(target, state, inside)
        read = tl.sum(state * q, 1, keep_dims=True) * rule.KEY_SIZE**-0.5
        tl.store(out, read, values < rule.VALUE_SIZE)


@dataclass(frozen=True, eq=False)
class ApplyDeltaRule:
    """The op of `Backend.delta_rule`."""

    device: Device
    slots: Tensor
    qkv: Tensor
    ba: Tensor
    rule: DeltaRule
    cache: StateCache
    out: Tensor

    def __call__(self, batch: DeviceBatch) -> None:
        qkv, ba, out, rule, states = self.qkv, self.ba, self.out, self.rule, self.cache.values
        sizes = rule.key_heads, rule.value_heads, rule.key_size, rule.value_size
        case, room = DeltaCase(batch.shape.rows, *sizes), batch.shape.states
        operands = Rule(
            *(qkv, qkv.stride(0), ba, ba.stride(0), out, out.stride(0)),
            *(states, states.stride(0), self.cache.block_table),
            *(rule.rates.weight, rule.step_bias.weight, batch.slots, self.slots),
            KEY_HEADS=tl.constexpr(rule.key_heads),
            HEADS=tl.constexpr(rule.value_heads),
            KEY_SIZE=tl.constexpr(rule.key_size),
            KEY_WIDTH=tl.constexpr(case.key_width),
            VALUE_SIZE=tl.constexpr(rule.value_size),
        )
        # One is bound by the latency of its products, and the other by memory.
        prefill, decode = (partial(f, operands, case, batch) for f in (self._prefill, self._decode))
        self.device.launch_present(prefill if room.long else None, decode if room.single else None)

    def _decode(self, operands: Rule, case: DeltaCase, batch: DeviceBatch) -> None:
        tiles = self.device.tiles(self.qkv.dtype)
        tile = tiles.choose(DECODE_DELTA, case)
        values = min(tile.values, power_of_two(case.value_size))
        tasks = batch.shape.states.single * case.value_heads * tiles_for(case.value_size, values)
        self.device.launch(
            update_states,
            (tiles.target.programs(tasks, tile.occupancy),),
            *(operands, batch.state_tiles[0], self.rule.rates.site, self.rule.step_bias.site),
            VALUES=values,
            num_warps=tile.warps,
            num_stages=1,
        )

    def _prefill(self, operands: Rule, case: DeltaCase, batch: DeviceBatch) -> None:
        tiles, room = self.device.tiles(self.qkv.dtype), batch.shape.states
        tile, (_, chunks, pieces) = tiles.choose(PREFILL_DELTA, case), batch.state_tiles
        scratch = partial(torch.empty, case.rows, dtype=self.qkv.dtype, device=self.device.place)
        solved = Solved(
            units=scratch(case.key_heads * 2 * case.key_width),
            weights=scratch(case.value_heads * 2 * tile.tokens),
            decays=scratch(case.value_heads, dtype=torch.float32),
            BLOCK=tl.constexpr(tile.tokens),
        )
        parts = PIECE // tile.tokens
        self.device.launch(
            solve_blocks,
            (tiles.target.programs(room.pieces * parts * case.value_heads, tile.occupancy),),
            *(operands, solved, pieces, self.rule.rates.site, self.rule.step_bias.site),
            PARTS=parts,
            LEVELS=tile.tokens.bit_length() - 1,
            num_warps=tile.solve_warps,
            num_stages=1,
        )
        values = min(tile.values, max(16, power_of_two(case.value_size)))
        tasks = room.long * case.value_heads * tiles_for(case.value_size, values)
        self.device.launch(
            scan_blocks,
            (tiles.target.programs(tasks, tile.occupancy),),
            *(operands, solved, chunks),
            VALUES=values,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
