"""The operands that all kernels of the gated delta rule share, and how they read a token's.

A head's state lies transposed, as [value_size, key_size]. Its rows never mix, so programs can
divide them among themselves, and each one's share is contiguous.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...interface import L2_EPSILON
from ..rowwise import replaced
from .tiles import state_at

EPSILON, LOG2_E = tl.constexpr(L2_EPSILON), tl.constexpr(math.log2(math.e))
LEAST_DECAY = tl.constexpr(-64.0)
"""The base-2 logarithm below which a token's decay is as good as zero.

Prefill takes differences of these logarithms' running sums, which a huge term would drown.
"""


class Rule(NamedTuple):
    """The operands of `Backend.delta_rule`: tensors at the launch, and pointers in a kernel."""

    qkv: Any
    qkv_stride: Any
    ba: Any
    ba_stride: Any
    out: Any
    out_stride: Any
    states: Any
    states_stride: Any
    block_table: Any
    rates: Any
    step_bias: Any
    token_slots: Any
    slots: Any
    KEY_HEADS: tl.constexpr
    HEADS: tl.constexpr
    """The number of value heads. A plain `head` is one of these."""
    KEY_SIZE: tl.constexpr
    KEY_WIDTH: tl.constexpr
    """KEY_SIZE, padded to a power of two."""
    VALUE_SIZE: tl.constexpr


@triton.jit
def _unit_rows(pointers: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, wanted, 0.0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) + EPSILON)


@triton.jit
def unit_queries_and_keys(
    rule: Rule, tokens: tl.tensor, live: tl.tensor, head: tl.tensor
) -> tl.tuple:
    """A head's q and k for tokens: [n, 1], at unit length, each as float32 [n, KEY_WIDTH]."""
    columns = tl.arange(0, rule.KEY_WIDTH)[None, :]
    key_head, wanted = head // (rule.HEADS // rule.KEY_HEADS), live & (columns < rule.KEY_SIZE)
    queries = rule.qkv + tokens * rule.qkv_stride + (key_head * rule.KEY_SIZE + columns)
    return _unit_rows(queries, wanted), _unit_rows(queries + rule.KEY_HEADS * rule.KEY_SIZE, wanted)


@triton.jit
def value_pointers(rule: Rule, tokens: tl.tensor, head: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Pointers to some `values` of a head in v and in the output."""
    columns = head * rule.VALUE_SIZE + values
    v = rule.qkv + 2 * rule.KEY_HEADS * rule.KEY_SIZE + tokens * rule.qkv_stride + columns
    return v, rule.out + tokens * rule.out_stride + columns


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # 1 + small would lose the digits of a head that forgets slowly.
    series = small * (1 - small * (0.5 - small * (1 / 3)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def rate_and_step_bias(
    rule: Rule, token: tl.tensor, head: tl.tensor, rates_site: tl.tensor, step_bias_site: tl.tensor
) -> tl.tuple:
    """A head's rate and step bias, as the token's adapter has them.

    The sites are not in `rule`, whose integers Triton would compile a kernel's variants for.
    """
    slot = tl.load(rule.token_slots + token)
    rates = replaced(rule.slots, slot, rates_site, rule.rates)
    step_bias = replaced(rule.slots, slot, step_bias_site, rule.step_bias)
    return tl.load(rates + head), tl.load(step_bias + head)


@triton.jit
def strengths_and_decays(
    rule: Rule,
    tokens: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    rate: tl.tensor,
    step_bias: tl.tensor,
) -> tl.tuple:
    """How strongly tokens write, and the base-2 logarithms of their decays. Both are 0 if dead."""
    ba = rule.ba + tokens * rule.ba_stride + head
    b, a = tl.load(ba, live, 0.0).to(tl.float32), tl.load(ba + rule.HEADS, live, 0.0).to(tl.float32)
    decays = -LOG2_E * rate * _softplus(a + step_bias)
    decays = tl.where(decays < LEAST_DECAY, LEAST_DECAY, decays)
    return tl.where(live, 1 / (1 + tl.exp(-b)), 0.0), tl.where(live, decays, 0.0)


@triton.jit
def state_pointers(rule: Rule, entry: tl.tensor, head: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Pointers to the rows `values`: [n, 1] of a head in an entry's state, and their mask."""
    state = state_at(rule.states, rule.states_stride, rule.block_table, entry)
    columns = tl.arange(0, rule.KEY_WIDTH)[None, :]
    rows = state + head * (rule.VALUE_SIZE * rule.KEY_SIZE) + values * rule.KEY_SIZE
    return rows + columns, (values < rule.VALUE_SIZE) & (columns < rule.KEY_SIZE)
