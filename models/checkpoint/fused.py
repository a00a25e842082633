"""Finds each expert's weights in files that hold all of a layer's experts in fused parameters.

An expert's slice of a fused parameter gets checkpoint entries of its own, as if it were a module
named `{parameter}.{expert}`. Dense and quantized weights are then read as any other module's.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...kernels.weights import EVERY
from ..errors import ModelError
from ..sites import FusedParameter, Module, SiteMap
from .tensorfile import Entry

SUFFIXES = {
    "": "weight",
    "_bias": "bias",
    "_scale_inv": "weight_scale_inv",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
    "_blocks": "blocks",
    "_scales": "scales",
}
"""The endings of a fused parameter's tensors in files, each with its suffix in a slice."""


class Place(NamedTuple):
    """Where the files have a module: the module whose tensors hold it, and which of its outputs."""

    holder: Module
    rows: slice = EVERY


def unfuse(entries: dict[str, Entry], site_map: SiteMap) -> dict[str, Place]:
    """Add entries for each expert's slices, and return the place of every module that is fused."""
    transposed = _are_transposed(entries, site_map.fused.values())
    places: dict[str, Place] = {}
    for parameter in site_map.fused.values():
        first = site_map.modules[parameter.sites[0].modules[0]]
        tensors = {
            suffix: entries[parameter.name + ending]
            for ending, suffix in SUFFIXES.items()
            if parameter.name + ending in entries
        }
        if not tensors or first.weight_name in entries:
            continue
        experts, *shape = parameter.shape
        for suffix, fused in tensors.items():
            _check_shape(fused, suffix, parameter, transposed)
            # MXFP4 has the outputs first, even beside dense layers that do not.
            slices = _slices(fused, experts, transposed and suffix != "scales")
            for expert, entry in enumerate(slices):
                entries[f"{parameter.name}.{expert}.{suffix}"] = entry
        holders = [
            Module(f"{parameter.name}.{expert}", "linear", tuple(shape), first.has_bias)
            for expert in range(experts)
        ]
        for names, rows in parameter.modules():
            places |= {name: Place(holders[expert], rows) for expert, name in enumerate(names)}
    return places


def _are_transposed(entries: Mapping[str, Entry], parameters: Iterable[FusedParameter]) -> bool:
    """Whether the files have [experts, inputs, outputs].

    An expert's fused gate and up and its down cannot both be square, so the shapes always tell.
    """
    for parameter in parameters:
        experts, outputs, inputs = parameter.shape
        entry = entries.get(parameter.name)
        if entry and entry.dtype == "U8":  # A byte holds two inputs' codes.
            inputs //= 2
        if entry and outputs != inputs:
            return entry.shape == (experts, inputs, outputs)
    return False


def _check_shape(fused: Entry, suffix: str, parameter: FusedParameter, transposed: bool) -> None:
    """Check a fused tensor's shape. A format's reader checks the rest of codes and scales."""
    experts, outputs, inputs = parameter.shape
    expected = [experts, *fused.shape[1:]]
    if suffix.startswith("weight_scale") and math.prod(fused.shape) == 1:
        return  # All experts share this scale.
    if suffix == "weight" and "F" in fused.dtype:
        expected = [experts, inputs, outputs] if transposed else [experts, outputs, inputs]
    elif suffix == "bias":
        expected = [experts, outputs]
    if list(fused.shape) != expected:
        raise ModelError(
            f"{fused.key} has the shape {list(fused.shape)}, but config.json implies {expected}."
        )


def _slices(fused: Entry, experts: int, transposed: bool) -> Iterator[Entry]:
    """An entry for each expert's slice of a fused tensor, with the outputs first."""
    one = replace(fused, shape=fused.shape[1:])
    if transposed and len(one.shape) == 2:
        one = replace(one, shape=one.shape[::-1], transposed=True)
    size = one.nbytes if fused.shape[:1] == (experts,) else 0
    for expert in range(experts):
        yield replace(one, end=fused.end - (experts - 1 - expert) * size)
