"""Turns gains on the outputs or the inputs of linear layers into updates.

An update has a gain only on its outputs. So a gain on a layer's inputs goes to the first of these
that is exact. None of them divides, so a gain may be zero.

1. The outputs of the projection that are factors of those inputs: an MLP's up, for its down.
2. The weight of the norm that only this module reads: before the head, or before a fused module.
3. The layer's own matrix, which the adapter then holds whole.
"""

from dataclasses import replace

from torch import Tensor

from ...kernels.weights import Update
from ..checkpoint.base import BaseCheckpoint
from ..errors import AdapterError
from ..sites import Module, Site, SiteKey
from .keys import Saved
from .lowrank import whole_update

Updates = dict[tuple[int, int | None], Update]
"""Updates by the number of their site, and of their expert if the site has experts."""


def has_gain(saved: Saved) -> bool:
    return not saved.tensors.keys().isdisjoint(("output_gain", "input_gain"))


def add_gains(updates: Updates, modules: dict[str, Saved], base: BaseCheckpoint) -> None:
    """Apply the gains of `modules`, which go by their canonical names, on top of `updates`.

    A gain on the head's outputs is left to `tables.py`. Gains of one cost nothing.
    """
    on_outputs: list[tuple[Site, int | None, Tensor]] = []
    for name, saved in modules.items():
        module = base.site_map.modules.get(name)
        if module is None or not has_gain(saved):
            continue
        if module.kind not in ("linear", "head"):
            raise AdapterError(f"{saved.any_key} has no meaning for this kind of module.")
        if module.kind == "linear":
            saved.allow_only("output_gain", "input_gain")
            gain = if_trained(saved.expect("output_gain", module.shape[0]))
            if gain is not None:
                on_outputs += [(site, module.expert, gain[site.rows]) for site in module.sites]

        gain = if_trained(saved.expect("input_gain", module.shape[1]))
        if gain is None:
            continue
        first = module.sites[0]
        if first.spec.fed_by:
            feeder = base.site_map.sites[SiteKey(first.spec.fed_by, first.layer)]
            on_outputs.append((feeder, module.expert, gain))
        elif norm := _own_norm(module, base):
            _scale_norm(updates, norm, gain, base)
        else:
            whole = base.weight(module).float() * gain
            for site in module.sites:
                updates[site.number, module.expert] = whole_update(whole, module, site, base)

    for site, expert, gain in on_outputs:
        _scale_outputs(updates, site, expert, gain, base)


def if_trained(gain: Tensor | None) -> Tensor | None:
    """The gain in float32, or None if it is absent or all ones."""
    return None if gain is None or (gain == 1).all() else gain.float()


def _own_norm(module: Module, base: BaseCheckpoint) -> Site | None:
    """The norm whose output is the input of this module and of no other, if there is one."""
    site_map, layer = base.site_map, module.sites[0].layer
    if module.kind == "head":
        return site_map.final_norm.sites[0]
    if layer is None:
        return None
    roles = {site.spec.role for site in module.sites}
    for sublayer in base.spec.layers[layer].sublayers():
        for norm, block, _ in sublayer.branches:
            readers = {s.role for s in block.sites() if s.kind == "linear" and not s.split_inputs}
            if norm and readers == roles:
                return site_map.sites[SiteKey(norm, layer)]
    return None


def _scale_norm(updates: Updates, norm: Site, gain: Tensor, base: BaseCheckpoint) -> None:
    weight = updates.get((norm.number, None), Update()).gain
    if weight is None:
        stored = base.weight(base.site_map.modules[norm.modules[0]])
        weight = stored.float() + base.spec.offset_of(norm.spec)
    updates[norm.number, None] = Update(gain=weight * gain)


def _scale_outputs(
    updates: Updates, site: Site, expert: int | None, gain: Tensor, base: BaseCheckpoint
) -> None:
    """Multiply a site's outputs by `gain`. An update's own gain leaves the biases alone."""
    update = updates.get((site.number, expert), Update())
    bias = None if update.bias is None else update.bias * gain
    original = base.bias(base.site_map.modules[site.modules[expert or 0]])
    if original is not None:
        change = original[site.rows] * (gain - 1)
        bias = change if bias is None else bias + change
    total = gain if update.gain is None else update.gain * gain
    updates[site.number, expert] = replace(update, gain=total, bias=bias)
