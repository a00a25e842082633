"""The gated delta rule for long chunks, in its chunked form: products over *blocks* of tokens.

Take a block that starts from the state S, [keys, values]. Let d[i] be the decay from its start
through token i, and F[i, j] = d[i] / d[j] for j <= i. Token i adds outer(k[i], U[i]) to the state,
where U[i] depends on the U before it. That is a triangular system, with this solution:

    U = W @ (V - d * (K @ S))        W = inverse(I + below_diagonal(beta * F * (K @ K.T))) * beta.T
    out = d * (Q @ S) + P @ U        P = F * (Q @ K.T)
    next S = d[-1] * S + K.T @ (d[-1] / d * U)

- W and P do not depend on S, so `solve_blocks` computes them for all blocks at once. `scan_blocks`
  then carries the state through a chunk's blocks in its registers, in float32.
- Blocks start at the chunk's first token. A block's rows past the chunk's end count as zeros, and
  are never read or written, so scratch memory has a row for each token and padding may hold NaN.
- Ratios of decays come from differences of logarithms, so none overflows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .delta_inputs import (
    Rule,
    rate_and_step_bias,
    state_pointers,
    strengths_and_decays,
    unit_queries_and_keys,
    value_pointers,
)
from .tiles import listed_chunk


class Solved(NamedTuple):
    """What `solve_blocks` leaves for `scan_blocks`, with a row for each token."""

    units: Any
    """q and k at unit length, [rows, KEY_HEADS, 2, KEY_WIDTH]."""
    weights: Any
    """The token's rows of W and P, [rows, HEADS, 2, BLOCK]."""
    decays: Any
    """The base-2 logarithm of d, float32 [rows, HEADS]."""
    BLOCK: tl.constexpr


@triton.jit
def _solved_pointers(rule: Rule, solved: Solved, token: tl.tensor, head: tl.tensor) -> tl.tuple:
    """Pointers to a head's q, W and decays in the block from `token`. k follows q, and P W."""
    UNITS: tl.constexpr = 2 * rule.KEY_WIDTH
    WEIGHTS: tl.constexpr = 2 * solved.BLOCK
    rows, key_head = tl.arange(0, solved.BLOCK), head // (rule.HEADS // rule.KEY_HEADS)
    units = solved.units + (token * rule.KEY_HEADS + key_head) * UNITS
    weights = solved.weights + (token * rule.HEADS + head) * WEIGHTS
    return (
        units + rows[:, None] * (rule.KEY_HEADS * UNITS) + tl.arange(0, rule.KEY_WIDTH)[None, :],
        weights + rows[:, None] * (rule.HEADS * WEIGHTS) + rows[None, :],
        solved.decays + (token * rule.HEADS + head) + rows * rule.HEADS,
    )


@triton.jit
def _invert(lower: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The inverse of I + lower, which is 2 ** LEVELS square and zero from its diagonal up.

    Each level joins the inverses A and B of neighbouring squares on the diagonal: below A it puts
    -B @ lower @ A. For the delta rule, no entry of these products exceeds one. A series in powers
    of `lower` would take as many products, but its terms grow huge when keys are alike.
    """
    rows = tl.arange(0, lower.shape[0])
    apart = rows[:, None] ^ rows[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(lower.dtype)
    for level in tl.range(1, LEVELS, num_stages=1):
        left = tl.dot(inverse, lower, input_precision="ieee").to(lower.dtype)
        joined = tl.dot(left, inverse, input_precision="ieee")
        inverse = tl.where(apart >> level == 1, (-joined).to(lower.dtype), inverse)
    return inverse


@triton.jit(do_not_specialize=["rates_site", "step_bias_site"])
def solve_blocks(
    rule: Rule,
    solved: Solved,
    pieces: tl.tensor,
    rates_site: tl.tensor,
    step_bias_site: tl.tensor,
    PARTS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """Fill `solved` for the listed pieces, each of PARTS blocks. A task is one head of a block."""
    BLOCK: tl.constexpr = solved.BLOCK
    TYPE: tl.constexpr = solved.units.dtype.element_ty
    # The inverse needs no range, so it takes float16's three further bits over bfloat16's.
    INVERSE_TYPE: tl.constexpr = tl.float32 if TYPE.is_fp32() else tl.float16
    tasks = tl.load(pieces) * (PARTS * rule.HEADS)
    for dealt in tl.range(0, tasks - tl.program_id(0), tl.num_programs(0), disable_licm=True):
        task = dealt + tl.program_id(0)
        token, count, _, _, first = listed_chunk(pieces, task // (PARTS * rule.HEADS))
        head, first = task % rule.HEADS, first + task // rule.HEADS % PARTS * BLOCK
        if first < count:
            rows = tl.arange(0, BLOCK)
            tokens, live = token + first + rows, rows < count - first
            units, weights, decays = _solved_pointers(rule, solved, token + first, head)
            rate, step_bias = rate_and_step_bias(rule, token, head, rates_site, step_bias_site)
            strengths, own_decays = strengths_and_decays(rule, tokens, live, head, rate, step_bias)
            so_far = tl.cumsum(own_decays, 0)
            tl.store(decays, so_far, live)

            q, k = unit_queries_and_keys(rule, tokens[:, None], live[:, None], head)
            q, k = q.to(TYPE), k.to(TYPE)
            if head % (rule.HEADS // rule.KEY_HEADS) == 0:
                tl.store(units, q, live[:, None])
                tl.store(units + rule.KEY_WIDTH, k, live[:, None])

            is_seen = rows[:, None] >= rows[None, :]
            fades = tl.exp2(tl.where(is_seen, so_far[:, None] - so_far[None, :], float("-inf")))
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            tl.store(weights + BLOCK, scores * fades, live[:, None])
            overlaps = tl.dot(k, tl.trans(k), input_precision="ieee") * fades * strengths[:, None]
            lower = tl.where(rows[:, None] > rows[None, :], overlaps, 0.0).to(INVERSE_TYPE)
            inverse = _invert(lower, LEVELS).to(tl.float32)
            tl.store(weights, inverse * strengths[None, :], live[:, None])


@triton.jit
def scan_blocks(rule: Rule, solved: Solved, chunks: tl.tensor, VALUES: tl.constexpr) -> None:
    """Carry the states through the listed chunks. A task is VALUES rows of one head's state.

    All products are transposed. The state and what follows from it are then their left operands,
    which tensor cores take from registers, and every right operand can be loaded ahead.
    """
    BLOCK: tl.constexpr = solved.BLOCK
    TYPE: tl.constexpr = solved.units.dtype.element_ty
    SLICES: tl.constexpr = (rule.VALUE_SIZE + VALUES - 1) // VALUES
    tasks = tl.load(chunks) * (rule.HEADS * SLICES)
    for dealt in tl.range(0, tasks - tl.program_id(0), tl.num_programs(0), disable_licm=True):
        task = dealt + tl.program_id(0)
        token, count, past, entry, _ = listed_chunk(chunks, task // (rule.HEADS * SLICES))
        head, values = task // SLICES % rule.HEADS, task % SLICES * VALUES + tl.arange(0, VALUES)
        source, inside = state_pointers(rule, entry, head, values[:, None])
        state = tl.load(source, tl.where(past > 0, inside, False), 0.0)
        for first in range(0, count, BLOCK):
            rows = tl.arange(0, BLOCK)
            tokens, live = token + first + rows, rows < count - first
            units, weights, decays = _solved_pointers(rule, solved, token + first, head)
            v, out = value_pointers(rule, tokens[:, None], head, values[None, :])
            wanted = live[:, None] & (values < rule.VALUE_SIZE)[None, :]
            so_far = tl.load(decays, live, 0.0)
            last = token + tl.minimum(first + BLOCK, count) - 1
            whole = tl.load(solved.decays + last * rule.HEADS + head)

            k, rounded = tl.load(units + rule.KEY_WIDTH, live[:, None], 0.0), state.to(TYPE)
            known = tl.dot(rounded, tl.trans(k), input_precision="ieee") * tl.exp2(so_far)[None, :]
            # V has a product of its own, so that it waits in shared memory and not in registers.
            w = tl.trans(tl.load(weights, live[:, None], 0.0))
            written = tl.dot(tl.trans(tl.load(v, wanted, 0.0)), w, input_precision="ieee")
            written = tl.dot((-known).to(TYPE), w, written, input_precision="ieee")

            q, p = tl.load(units, live[:, None], 0.0), tl.load(weights + BLOCK, live[:, None], 0.0)
            read = tl.dot(rounded, tl.trans(q), input_precision="ieee") * tl.exp2(so_far)[None, :]
            read = tl.dot(written.to(TYPE), tl.trans(p), read, input_precision="ieee")
            tl.store(out, tl.trans((read * rule.KEY_SIZE**-0.5).to(TYPE)), wanted)

            faded = (written * tl.exp2(whole - so_far)[None, :]).to(TYPE)
            state = tl.dot(faded, k, state * tl.exp2(whole), input_precision="ieee")
        tl.debug_barrier()  # Another thread may read what this one overwrites.
        target, _ = state_pointers(rule, entry + 1, head, values[:, None])
        tl.store(target, state, inside)
