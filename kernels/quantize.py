"""Rounding to integers: of dense weights, and for the CPU's integer tile, of FP8 and of tables.

A rounded weight has a float16 scale for each group of inputs.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .weights import QuantizedWeight

GROUP = 32
"""How many consecutive inputs share a scale. Each group is rounded without regard to others."""
# How many values are rounded at a time, so that the search for scales stays in the CPU's cache.
_CHUNK = 2**17
# The int4 scales that are tried: each maps a group's largest value to a code of this magnitude.
_INT4_REACHES = (7.0, 7.5, 8.0, 8.5, 9.0)


def quantize(weight: Tensor, bits: int) -> QuantizedWeight:
    """Quantize a weight to 4 or 8 bits. The scales add half a bit for each value."""
    outputs, inputs = weight.shape
    padded = inputs + -inputs % GROUP
    codes = torch.empty(outputs, padded, dtype=torch.uint8)
    scales = torch.empty(outputs, padded // GROUP, dtype=torch.float16)
    zero, step = 2 ** (bits - 1), max(1, _CHUNK // padded)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        groups = pad(weight[rows].float(), (0, padded - inputs)).unflatten(1, (-1, GROUP))
        scales[rows] = _search_scales(groups) if bits == 4 else _covering_scales(groups)
        codes[rows] = _round(groups, scales[rows].float(), zero).add_(zero).flatten(1)
    groups = torch.arange(inputs) // GROUP
    return QuantizedWeight("int4" if bits == 4 else "int8", codes[:, :inputs], scales, groups)


def _round(groups: Tensor, scales: Tensor, zero: int) -> Tensor:
    """Round each value to the nearest signed code, from -zero to zero - 1.

    A group whose scale is zero gets codes of zero.
    """
    inverse = scales.reciprocal().nan_to_num_(posinf=0, neginf=0)
    return (groups * inverse[..., None]).round_().clamp_(-zero, zero - 1)


def _covering_scales(groups: Tensor) -> Tensor:
    """The int8 scales at which no value is clipped, even once they are rounded to float16."""
    return groups.abs().amax(-1) / 127 + 2**-25  # Half of float16's least step.


def _search_scales(groups: Tensor) -> Tensor:
    """Pick each group's int4 scale for the least squared error.

    The scale's sign puts the largest value on the negative side, which has one more code.
    """
    low, high = groups.amin(-1), groups.amax(-1)
    largest = torch.where(high > -low, high, low)
    best, best_gain = largest / -8, torch.zeros_like(largest)
    for reach in _INT4_REACHES:
        codes = _round(groups, largest / -reach, 8)
        overlap = (codes * groups).sum(-1)
        fitted = overlap / codes.square_().sum(-1).clamp_(min=1)
        gain = fitted * overlap  # How much this scale reduces the squared error.
        best = torch.where(gain > best_gain, fitted, best)
        best_gain = torch.maximum(gain, best_gain)
    return best


def fp8_as_int8(weight: QuantizedWeight) -> QuantizedWeight:
    """Round an FP8 weight to int8, in groups of GROUP inputs or fewer within its own groups.

    A group's scale is the old one times a power of two. FP8 has four significant bits, so the
    values in a group's four highest binades stay exact, and only the small ones are rounded.
    """
    outputs, inputs = weight.shape
    old_groups, order = weight.blocks(GROUP)
    padded = len(old_groups) * GROUP
    codes = torch.empty(outputs, padded, dtype=torch.uint8)
    scales = torch.empty(outputs, len(old_groups))
    step = max(1, _CHUNK // padded)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        old = weight.codes[rows]
        old = pad(old, (0, padded - inputs)) if order is None else old[:, order] * (order >= 0)
        # In a float16's fields, a code reads as 2 ** -8 of its level. torch's own cast is slower.
        fields = (old.view(torch.int8).short() << 7).bitwise_and_(~0x4000)
        groups = fields.view(torch.float16).float().unflatten(1, (-1, GROUP))
        units = torch.exp2(groups.abs().amax(-1).frexp().exponent - 7.0)
        codes[rows] = _round(groups, units, 128).add_(128).flatten(1)
        scales[rows] = units * 2**8 * weight.scales[rows][:, old_groups]
    # This brings the scales into the range in which float16 has all its precision.
    factor = 2.0 ** (math.frexp(scales.abs().max())[1] - 14)
    scales = scales.div_(factor).half()
    if order is None:
        codes, places = codes[:, :inputs], torch.arange(inputs)
    else:
        places = order.argsort()[padded - inputs :]
        codes = codes[:, places]
    return QuantizedWeight("int8", codes, scales, places // GROUP, factor=factor * weight.factor)


def integer_levels(levels: Tensor, reach: int) -> tuple[Tensor, float]:
    """The integers from -reach to reach, and the step, whose products are nearest to `levels`.

    Of equally good integers it takes the smallest, so FP4's levels become twice themselves.
    """
    levels = levels.double()
    largest = torch.arange(16, 16 * reach + 8, dtype=torch.float64) / 16
    integers = (largest[:, None] * levels / levels.abs().max()).nan_to_num_().round_()
    steps = integers @ levels / integers.square().sum(1).clamp_(min=1)
    errors = (integers * steps[:, None] - levels).norm(dim=1)
    best = int((errors <= errors.min() + 1e-9 * levels.norm()).nonzero()[0])
    return integers[best].int(), float(steps[best])
