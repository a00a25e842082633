"""Turns every saved form of an adapter into one AdapterWeights.

Every tensor that could change an answer is used, or the adapter is refused. Replicas read stored
versions with this module, so a new refusal belongs in `admission.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ...kernels.weights import AdapterWeights, DType, Footprint, Update
from ..checkpoint.base import BaseCheckpoint
from ..errors import AdapterError
from ..media.tower import TowerChanges
from ..sites import Module
from .config import AdapterConfig, read_config
from .experts import Packing, read_packings, split_experts
from .files import read_tensors
from .keys import Saved, group_by_module
from .lowrank import read_pair, require_pair, select_outputs, with_bias, with_magnitude
from .tables import read_tables
from .tower import read_change


@dataclass(frozen=True)
class Adapter:
    weights: AdapterWeights
    tower: TowerChanges
    config: AdapterConfig
    modules: list[Saved]
    """What the file held."""
    packings: dict[str, Packing]
    """How its pairs over fused experts were read, by their modules' canonical names."""

    def footprint(self, dtype: DType) -> Footprint:
        own, tower = self.weights.footprint(dtype), sum(c.nbytes for c in self.tower.values())
        return replace(own, own_bytes=own.own_bytes + tower)


def read_adapter(folder: Path, base: BaseCheckpoint) -> Adapter:
    return build_adapter(read_config(folder), group_by_module(read_tensors(folder)), base)


def build_adapter(config: AdapterConfig, modules: list[Saved], base: BaseCheckpoint) -> Adapter:
    if config.target_parameters and base.spec.experts is None:
        raise AdapterError("It sets target_parameters, but this base has no experts.")
    by_name: dict[str, Saved] = {}
    for saved in modules:
        if (twin := by_name.setdefault(base.layout.canonical(saved.name), saved)) is not saved:
            raise AdapterError(f"{saved.any_key} and {twin.any_key} name one module in two ways.")
    embedding, head = (by_name.pop(m.name, None) for m in (base.layout.embedding, base.layout.head))
    tower = {
        name: change
        for name, module in base.tower.items()
        if name in by_name and (change := read_change(by_name.pop(name), module, config, base))
    }

    updates: dict[int, Update] = {}
    packings = read_packings(by_name, config, base)
    for name, saved in by_name.items():
        if name in packings:
            found = split_experts(saved, packings[name], config, base)
        else:
            found = _module_updates(name, saved, config, base)
        for site, update in found:
            if updates.setdefault(site, update) is not update:
                raise AdapterError(
                    f"{saved.any_key} adapts a weight that another tensor adapts too."
                )
    tables = read_tables(embedding, head, config, base)
    weights = AdapterWeights(
        updates | tables.updates, tables.vocab_size, tables.embedding, tables.head
    )
    return Adapter(weights, tower, config, modules, packings)


def _module_updates(
    name: str, saved: Saved, config: AdapterConfig, base: BaseCheckpoint
) -> Iterator[tuple[int, Update]]:
    module = base.layout.modules.get(name)
    if module is None:
        return _refuse_unless_idle(name, saved, base)
    read = _norm if module.kind == "norm" else _linear
    update = read(saved, module, config, base)
    if update.a is not None or update.gain is not None or update.bias is not None:
        for site in module.sites:
            yield site.number, select_outputs(update, site.rows)


def _refuse_unless_idle(name: str, saved: Saved, base: BaseCheckpoint) -> None:
    if not name.startswith(base.spec.unserved):
        raise AdapterError(f"{saved.any_key} matches no module: this base does not have {name}.")
    # Training on text leaves a tower's B at zero, so the pair changes nothing.
    _, b = require_pair(saved)
    if saved.tensors.keys() - {"a", "b", "b_bias", "magnitude"} or b is None or b.any():
        raise AdapterError(f"{saved.any_key} changes the vision tower, and only text is served.")


def _norm(saved: Saved, module: Module, config: AdapterConfig, base: BaseCheckpoint) -> Update:
    saved.allow_only("weight")
    weight = saved.expect("weight", *module.shape)
    assert weight is not None
    return Update(gain=weight.float() + base.spec.norm_offset)


def _linear(saved: Saved, module: Module, config: AdapterConfig, base: BaseCheckpoint) -> Update:
    saved.allow_only("a", "b", "b_bias", "magnitude", "weight", "bias")
    whole = saved.expect("weight", *module.shape)
    if whole is not None and not torch.equal(whole.float(), base.weight(module).float()):
        raise AdapterError(
            f"{saved.keys['weight']} replaces a whole linear layer. Of modules_to_save, only the "
            "embedding, the head and norms are served."
        )
    # PEFT adapts a router as a parameter, so its patterns see the parameter's name.
    as_parameter = any(f"{saved.name}.weight".endswith(p) for p in config.target_parameters)
    target = f"{saved.name}.weight" if as_parameter else saved.name
    update = read_pair(saved, config, target, *module.shape)
    update = with_magnitude(update, saved, lambda: base.weight(module))
    return with_bias(update, saved, module, base)
