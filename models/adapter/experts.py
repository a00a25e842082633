"""Reads LoRA on a fused parameter, which holds all of a layer's experts, as stacked updates.

Today's PEFT saves A as [expert, rank, in] and B as [out, rank, expert], each flattened to a matrix.
Two other layouts have the same keys, and a file may be in both:

- Up to 0.19.0, PEFT swapped in and out, so each expert's product is transposed. Shapes show that
  unless the weight is square. Then the file's other expert weight does, or else `peft_version`.
- Until September 2026, Unsloth trained B as [out, expert, rank]. No shape shows that, only the
  `lora_B_layout` that it has written since.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...kernels.weights import StackedUpdate
from ..checkpoint.base import BaseCheckpoint
from ..errors import AdapterError
from ..sites import FusedParameter, Site
from .config import AdapterConfig
from .folder import CONFIG_FILE
from .keys import Saved
from .lowrank import read_pair, require_pair

_PEFTS_ORDER, _GROUPED = "rank_major", "grouped_by_expert"
_FIRST_UNSWAPPED = (0, 19, 1)  # The release of PEFT that stopped swapping in and out.


@dataclass(frozen=True)
class Packing:
    """The fused expert parameter that a saved LoRA pair adapts, and the pair's layout."""

    parameter: FusedParameter
    transposed: bool
    """Whether each expert's B @ A is [in, out], as PEFT 0.18 saved it, and not [out, in]."""
    order: str | None
    """The order of B's columns, from Unsloth's `lora_B_layout`. None means PEFT's order."""
    doubt: str | None
    """A message that says why the file's layout is ambiguous, or None if it is clear.

    An ambiguous LoRA pair is read as PEFT reads it today.
    """


def read_packings(
    modules: Mapping[str, Saved], config: AdapterConfig, base: BaseCheckpoint
) -> dict[str, Packing]:
    """Work out the layout of each LoRA pair that adapts a fused expert parameter.

    `modules` and the result are keyed by the modules' canonical names.
    """
    matches = {
        name: _match_shapes(modules[name], candidates)
        for name, candidates in _parameters_by_module(base).items()
        if name in modules
    }
    shown = {transposed for _, transposed in matches.values() if transposed is not None}
    # One trainer wrote the whole file, so a square weight has the same layout as the others.
    whole_file = shown.pop() if len(shown) == 1 else _swapped_by(config.peft_version)
    packings = {}
    for name, (parameter, by_shape) in matches.items():
        saved = modules[name]
        transposed = whole_file if by_shape is None else by_shape
        order, doubt = _order_of_b(saved, parameter, config)
        if transposed is None:
            doubt = (
                f"The layout of {saved.keys['a']} cannot be told. PEFT 0.18 and 0.19.0 saved "
                f"expert pairs transposed, this base's {parameter.attribute} is square, and its "
                f"{CONFIG_FILE} names no release of PEFT. Set peft_version there to the release "
                'that trained it, such as "0.18.1" or "0.19.1".'
            )
        if not saved.tensors["b"].any():  # Untrained, so every layout gives the same.
            doubt = None
        packings[name] = Packing(parameter, bool(transposed), order, doubt)
    return packings


def read_fused_pair(
    saved: Saved, packing: Packing, config: AdapterConfig
) -> Iterator[tuple[Site, StackedUpdate]]:
    """Yield each site of a fused expert parameter, with the saved LoRA pair's update of it.

    The updates are views of the saved tensors.
    """
    experts, outputs, inputs = packing.parameter.shape
    a, b = saved.tensors["a"].unflatten(0, (experts, -1)), saved.tensors["b"]
    if packing.order == _GROUPED:
        b = b.unflatten(1, (experts, -1)).permute(1, 0, 2)
    else:
        b = b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    if packing.transposed:
        a, b = b.mT, a.mT
    # Now a is [expert, rank, in] and b is [expert, out, rank]. One expert's pair stands for all.
    target = f"{saved.name.removesuffix('.base_layer')}.{packing.parameter.attribute}"
    first = replace(saved, tensors={"a": a[0], "b": b[0]})
    scale = read_pair(first, config, target, outputs, inputs).scale
    for site, rows in packing.parameter.rows():
        yield site, StackedUpdate(tuple(range(experts)), a, b[:, rows], scale)


def _parameters_by_module(base: BaseCheckpoint) -> dict[str, list[FusedParameter]]:
    """Map each module name under which PEFT saves fused LoRA to the parameters it may mean."""
    found: dict[str, list[FusedParameter]] = {}
    for parameter in base.site_map.fused.values():
        module = parameter.name.rpartition(".")[0]
        for nesting in ("", ".base_layer"):  # A second adapted parameter wraps the first.
            found.setdefault(module + nesting, []).append(parameter)
    return found


def _match_shapes(
    saved: Saved, candidates: list[FusedParameter]
) -> tuple[FusedParameter, bool | None]:
    """Find which fused parameter a LoRA pair adapts from its shapes, since its key does not say.

    Returns the parameter, and whether the pair is transposed, which is None for a square weight.
    """
    saved.allow_only("a", "b")
    a, b = require_pair(saved)
    assert a is not None and b is not None
    experts = candidates[0].shape[0]
    if a.ndim != 2 or b.ndim != 2 or len(a) % experts or b.shape[1] % experts:
        raise AdapterError(
            f"It was made for another base: the shapes of {saved.keys['a']} and its partner do not "
            f"divide among {experts} experts."
        )
    product = len(b), a.shape[1]
    for parameter in candidates:
        shape = parameter.shape[1:]
        if product in (shape, shape[::-1]):
            return parameter, None if shape[0] == shape[1] else product != shape
    needed = " or ".join(f"{list(p.shape[1:])} for {p.attribute}" for p in candidates)
    raise AdapterError(
        f"It was made for another base: {saved.keys['a']} and its partner give each expert the "
        f"shape {list(product)}, and this base needs {needed}."
    )


def _swapped_by(peft_version: Any) -> bool | None:
    """Whether this version of PEFT saved experts' LoRA transposed, or None if that is unknown."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(\.dev)?", str(peft_version))
    if match is None:
        return None
    release = tuple(map(int, match.groups()[:3]))
    if match[4] and release <= _FIRST_UNSWAPPED:  # The order changed twice between releases.
        return None
    return release < _FIRST_UNSWAPPED


def _order_of_b(
    saved: Saved, parameter: FusedParameter, config: AdapterConfig
) -> tuple[str | None, str | None]:
    """The order of lora_B's columns if the config states it, and a message if it is in doubt."""
    mapping = _section(config.auto_mapping)
    record = _section(config.unsloth_fused_expert_lora or mapping.get("unsloth_fused_expert_lora"))
    entry = _section(_section(record.get("parameters")).get(parameter.attribute))
    marks = (entry.get("lora_B_layout"), record.get("lora_B_layout"), config.lora_B_layout)
    order = next((mark for mark in marks if mark is not None), None)
    choice = (
        f'Set lora_B_layout in its {CONFIG_FILE} to "{_GROUPED}" if Unsloth trained it before '
        f'September 2026, or to "{_PEFTS_ORDER}" if a later Unsloth or plain PEFT did.'
    )
    order_of_a = record.get("lora_A_layout", _GROUPED)
    if order_of_a != _GROUPED:
        return None, f'Its lora_A_layout is "{order_of_a}", and only "{_GROUPED}" is read.'
    if order in (_PEFTS_ORDER, _GROUPED):
        return order, None
    if order is not None:
        return None, f'Its lora_B_layout is "{order}", which is unknown. {choice}'
    # At rank 1 both orders are the same.
    rank_one = saved.tensors["b"].shape[1] == parameter.shape[0]
    if "unsloth" in str(mapping) and not rank_one:
        return None, (
            f"The layout of {saved.keys['b']} cannot be told. Unsloth saved it, and has ordered "
            f"its experts' columns in two ways that have the same shape. {choice}"
        )
    return None, None


def _section(value: Any) -> dict[str, Any]:
    """A part of the config that should be an object, or an empty one if it is anything else."""
    return value if isinstance(value, dict) else {}
