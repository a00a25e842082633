"""Reads changes to a fused parameter, which holds all of a layer's experts, as stacked updates.

Today's PEFT saves LoRA's A as [expert, rank, in] and B as [out, rank, expert], each as a matrix.
Two other layouts have the same keys, and a file may be in both:

- Some releases of PEFT swapped in and out, so each expert's product is transposed. Shapes show that
  unless the weight is square. Then the file's other expert weight does, or else `peft_version`.
- Until September 2026, Unsloth trained B as [out, expert, rank]. It now saves such a B with those
  three axes. Once they are flattened, only the `lora_B_layout` in its config shows their order.

Tinker has keys of its own: a pair for each of the three projections, with the experts on a first
axis. A factor that all experts share has only one entry there.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...kernels.weights import StackedUpdate
from ..checkpoint.base import BaseCheckpoint, changed_rows
from ..errors import AdapterError
from ..sites import FusedParameter, Site
from .config import AdapterConfig
from .folder import CONFIG_FILE
from .keys import Saved
from .lowrank import read_pair, require_pair

_PEFTS_ORDER, _GROUPED = "rank_major", "grouped_by_expert"
_FIRST_UNSWAPPED = (0, 19, 1)  # The release of PEFT that stopped swapping in and out.
_ALL_SWAPPED = (0, 19, 0)  # The only release that also swapped those of a transposed parameter.
_TINKERS_NAMES = {"expert_gate": "w1", "expert_up": "w3", "expert_down": "w2"}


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
    whole_file = shown.pop() if len(shown) == 1 else _swapped_by(config.peft_version, base)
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


def take_stacks(
    modules: dict[str, Saved],
    packings: Mapping[str, Packing],
    config: AdapterConfig,
    base: BaseCheckpoint,
) -> dict[int, StackedUpdate]:
    """Remove the tensors that change all of a layer's experts from `modules`, and read them.

    The updates are returned by site number. Their pairs are views of the saved tensors.
    """
    stacks: dict[int, StackedUpdate] = {}

    def add(saved: Saved, site: Site, stack: StackedUpdate) -> None:
        if stacks.setdefault(site.number, stack) is not stack:
            raise AdapterError(f"{saved.any_key} adapts a weight that another tensor adapts too.")

    for name, packing in packings.items():
        saved = modules.pop(name)
        for site, stack in _read_fused_pair(saved, packing, config):
            add(saved, site, stack)
    for parameter in base.site_map.fused.values():
        for site in parameter.sites:
            name = f"{parameter.holder}.{_TINKERS_NAMES[site.spec.role]}"
            if name in modules:
                saved = modules.pop(name)
                add(saved, site, _read_tinkers_pair(saved, site, config))
        if parameter.name in modules:
            saved = modules.pop(parameter.name)
            for site, stack in _read_wholes(saved, parameter, base):
                add(saved, site, stack)
        if f"{parameter.name}_bias" in modules:
            for site, bias in _read_biases(modules.pop(f"{parameter.name}_bias"), parameter, base):
                unchanged = StackedUpdate(tuple(range(len(bias))))
                stacks[site.number] = replace(stacks.get(site.number, unchanged), bias=bias)
    return stacks


def _read_fused_pair(
    saved: Saved, packing: Packing, config: AdapterConfig
) -> Iterator[tuple[Site, StackedUpdate]]:
    """Yield each site of a fused expert parameter, with the saved LoRA pair's update of it."""
    experts, outputs, inputs = packing.parameter.shape
    a, b = saved.tensors["a"].unflatten(0, (experts, -1)), saved.tensors["b"].flatten(1)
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


def _read_tinkers_pair(saved: Saved, site: Site, config: AdapterConfig) -> StackedUpdate:
    """Read a pair whose A is [experts or 1, rank, in] and whose B is [experts or 1, out, rank]."""
    saved.allow_only("a", "b")
    saved.is_foreign = True
    a, b = require_pair(saved)
    assert a is not None and b is not None
    experts = len(site.modules)
    if a.ndim != 3 or b.ndim != 3 or {len(a), len(b)} not in ({experts}, {1, experts}):
        raise AdapterError(
            f"It was made for another base: {saved.keys['a']} has the shape {list(a.shape)} and "
            f"its partner {list(b.shape)}, and this base needs a pair for each of {experts} "
            "experts along their first axis."
        )
    first = replace(saved, tensors={"a": a[0], "b": b[0]})
    outputs, inputs = site.spec.shape
    scale = read_pair(first, config, saved.name, outputs, inputs).scale
    return StackedUpdate(tuple(range(experts)), a, b, scale)


def _read_wholes(
    saved: Saved, parameter: FusedParameter, base: BaseCheckpoint
) -> Iterator[tuple[Site, StackedUpdate]]:
    """Yield each site at which experts that were trained whole differ from the base's."""
    saved.allow_only("weight")
    experts, outputs, inputs = parameter.shape
    transposed = base.spec.fused_transposed
    trained = saved.expect(
        "weight", experts, *((inputs, outputs) if transposed else (outputs, inputs))
    )
    assert trained is not None
    for site, rows in parameter.rows():
        wholes = (trained.mT if transposed else trained)[:, rows]
        originals = (base.stored(base.site_map.modules[name], site.rows) for name in site.modules)
        if any(changed_rows(*pair).any() for pair in zip(wholes, originals, strict=True)):
            yield site, StackedUpdate(tuple(range(experts)), whole=wholes)


def _read_biases(
    saved: Saved, parameter: FusedParameter, base: BaseCheckpoint
) -> Iterator[tuple[Site, Tensor]]:
    """Yield each site with the difference of its trained biases from the base's, [experts, out]."""
    saved.allow_only("weight")
    trained = saved.expect("weight", *parameter.shape[:2])
    assert trained is not None
    for site, rows in parameter.rows():
        biases = [base.bias(base.site_map.modules[name]) for name in site.modules]
        originals = [bias[site.rows] for bias in biases if bias is not None]
        if not originals:
            raise AdapterError(f"{saved.any_key} matches nothing: this base has no such bias.")
        yield site, trained[:, rows].float() - torch.stack(originals)


def _parameters_by_module(base: BaseCheckpoint) -> dict[str, list[FusedParameter]]:
    """Map each module name under which PEFT saves fused LoRA to the parameters it may mean."""
    found: dict[str, list[FusedParameter]] = {}
    for parameter in base.site_map.fused.values():
        for nesting in ("", ".base_layer"):  # A second adapted parameter wraps the first.
            found.setdefault(parameter.holder + nesting, []).append(parameter)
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
    divides = b.shape[1] == experts if b.ndim == 3 else b.ndim == 2 and b.shape[1] % experts == 0
    if a.ndim != 2 or len(a) % experts or not divides:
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


def _swapped_by(peft_version: Any, base: BaseCheckpoint) -> bool | None:
    """Whether this version of PEFT saved experts' LoRA transposed, or None if that is unknown."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(\.dev)?", str(peft_version))
    if match is None:  # PEFT has written its version since 0.18.
        return False if base.spec.fused_transposed else None
    release = tuple(map(int, match.groups()[:3]))
    if match[4] and release <= _FIRST_UNSWAPPED:  # The order changed twice between releases.
        return None
    return release == _ALL_SWAPPED if base.spec.fused_transposed else release < _FIRST_UNSWAPPED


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
    if saved.tensors["b"].ndim == 3:
        return _GROUPED, None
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
