"""Pairs over a layer's fused experts, as one ordinary pair for each expert.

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

from ...kernels.weights import Update
from ..checkpoint.base import BaseCheckpoint
from ..errors import AdapterError
from ..sites import Place
from .config import AdapterConfig
from .folder import CONFIG_FILE
from .keys import Saved
from .lowrank import read_pair, require_pair, select_outputs

PARAMETERS = {"gate_up_proj": ("expert_gate", "expert_up"), "down_proj": ("expert_down",)}
"""The fused weights of a layer's experts, with the roles that each one stacks."""

_PEFTS_ORDER, _GROUPED = "rank_major", "grouped_by_expert"
_FIRST_UNSWAPPED = (0, 19, 1)


@dataclass(frozen=True)
class Packing:
    """Which weight a fused pair adapts, and how its values lie."""

    layer: int
    parameter: str
    transposed: bool
    order: str | None
    """Of B's columns, as Unsloth marked it. Without a mark, it is PEFT's."""
    doubt: str | None
    """Why the file does not tell, if it does not. The pair is then read as PEFT reads it today."""


def read_packings(
    modules: Mapping[str, Saved], config: AdapterConfig, base: BaseCheckpoint
) -> dict[str, Packing]:
    """The packing of each fused pair among `modules`, which are under their canonical names."""
    layers = {name: layer for name, layer in _fused_layers(base).items() if name in modules}
    fits = {name: _fit(modules[name], base) for name in layers}
    shown = {transposed for _, transposed in fits.values() if transposed is not None}
    # One trainer wrote the whole file, so a square weight lies as the others do.
    whole_file = shown.pop() if len(shown) == 1 else _swapped_by(config.peft_version)
    packings = {}
    for name, (parameter, own) in fits.items():
        saved, transposed = modules[name], whole_file if own is None else own
        order, doubt = _order_of_b(saved, parameter, config, base)
        if transposed is None:
            doubt = (
                f"The layout of {saved.keys['a']} cannot be told. PEFT 0.18 and 0.19.0 saved "
                f"expert pairs transposed, this base's {parameter} is square, and its "
                f"{CONFIG_FILE} names no release of PEFT. Set peft_version there to the release "
                'that trained it, such as "0.18.1" or "0.19.1".'
            )
        if not saved.tensors["b"].any():  # Untrained, so every layout gives the same.
            doubt = None
        packings[name] = Packing(layers[name], parameter, bool(transposed), order, doubt)
    return packings


def split_experts(
    saved: Saved, packing: Packing, config: AdapterConfig, base: BaseCheckpoint
) -> Iterator[tuple[int, Update]]:
    """Yield each site's update."""
    count, roles = _count(base), PARAMETERS[packing.parameter]
    a, b = saved.tensors["a"].unflatten(0, (count, -1)), saved.tensors["b"]
    if packing.order == _GROUPED:
        b = b.unflatten(1, (count, -1)).permute(1, 0, 2)
    else:
        b = b.unflatten(1, (-1, count)).permute(2, 0, 1)
    if packing.transposed:
        a, b = b.mT, a.mT
    # Now a is [expert, rank, in] and b is [expert, out, rank].
    outputs, inputs = _shape(packing.parameter, base)
    target = f"{saved.name.removesuffix('.base_layer')}.{packing.parameter}"
    first = read_pair(
        replace(saved, tensors={"a": a[0], "b": b[0]}), config, target, outputs, inputs
    )
    size = outputs // len(roles)
    for expert in range(count):
        update = replace(first, a=a[expert], b=b[expert])
        for index, role in enumerate(roles):
            site = base.layout.sites[Place(role, packing.layer, expert)]
            yield site.number, select_outputs(update, slice(index * size, (index + 1) * size))


def _fused_layers(base: BaseCheckpoint) -> dict[str, int]:
    """The modules under which PEFT saves fused pairs, with their layers."""
    if base.spec.experts is None:
        return {}
    holder = base.spec.names["expert_gate"].partition(".{expert}")[0]
    return {
        holder.format(layer=index) + nesting: index
        for index, layer in enumerate(base.spec.layers)
        if layer.has_experts
        for nesting in ("", ".base_layer")  # A second adapted parameter wraps the first.
    }


def _count(base: BaseCheckpoint) -> int:
    assert base.spec.experts is not None
    return base.spec.experts.count


def _shape(parameter: str, base: BaseCheckpoint) -> tuple[int, int]:
    """The outputs and inputs of one expert's share."""
    assert base.spec.experts is not None
    hidden, size = base.spec.hidden_size, base.spec.experts.size
    return (hidden, size) if parameter == "down_proj" else (2 * size, hidden)


def _fit(saved: Saved, base: BaseCheckpoint) -> tuple[str, bool | None]:
    """The parameter, which the key does not name, and whether it is transposed (None if square)."""
    saved.allow_only("a", "b")
    a, b = require_pair(saved)
    assert a is not None and b is not None
    if a.ndim != 2 or b.ndim != 2 or len(a) % _count(base) or b.shape[1] % _count(base):
        raise AdapterError(
            f"It was made for another base: the shapes of {saved.keys['a']} and its partner do not "
            f"divide among {_count(base)} experts."
        )
    product = len(b), a.shape[1]
    for parameter in PARAMETERS:
        shape = _shape(parameter, base)
        if product in (shape, shape[::-1]):
            return parameter, None if shape[0] == shape[1] else product != shape
    needed = " or ".join(f"{list(_shape(name, base))} for {name}" for name in PARAMETERS)
    raise AdapterError(
        f"It was made for another base: {saved.keys['a']} and its partner give each expert the "
        f"shape {list(product)}, and this base needs {needed}."
    )


def _swapped_by(peft_version: Any) -> bool | None:
    """Whether that PEFT swapped in and out. None if the version does not settle it."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(\.dev)?", str(peft_version))
    if match is None:
        return None
    release = tuple(map(int, match.groups()[:3]))
    if match[4] and release <= _FIRST_UNSWAPPED:  # The order changed twice between releases.
        return None
    return release < _FIRST_UNSWAPPED


def _order_of_b(
    saved: Saved, parameter: str, config: AdapterConfig, base: BaseCheckpoint
) -> tuple[str | None, str | None]:
    """The order of B's columns if the config marks it, and any doubt about that order."""
    mapping = _section(config.auto_mapping)
    record = _section(config.unsloth_fused_expert_lora or mapping.get("unsloth_fused_expert_lora"))
    own = _section(_section(record.get("parameters")).get(parameter))
    marks = (own.get("lora_B_layout"), record.get("lora_B_layout"), config.lora_B_layout)
    order = next((mark for mark in marks if mark is not None), None)
    choice = (
        f'Set lora_B_layout in its {CONFIG_FILE} to "{_GROUPED}" if Unsloth trained it before '
        f'September 2026, or to "{_PEFTS_ORDER}" if a later Unsloth or plain PEFT did.'
    )
    if (of_a := record.get("lora_A_layout", _GROUPED)) != _GROUPED:
        return None, f'Its lora_A_layout is "{of_a}", and only "{_GROUPED}" is read.'
    if order in (_PEFTS_ORDER, _GROUPED):
        return order, None
    if order is not None:
        return None, f'Its lora_B_layout is "{order}", which is unknown. {choice}'
    rank_one = saved.tensors["b"].shape[1] == _count(base)  # The two orders are then one.
    if "unsloth" in str(mapping) and not rank_one:
        return None, (
            f"The layout of {saved.keys['b']} cannot be told. Unsloth saved it, and has ordered "
            f"its experts' columns in two ways that have the same shape. {choice}"
        )
    return None, None


def _section(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
