"""Turns every saved form of an adapter into one AdapterWeights.

Every tensor that could change an answer is used, or the adapter is refused. Replicas read stored
versions with this module, so a new refusal belongs in `registration/`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ...kernels.weights import (
    AdapterWeights,
    DType,
    Footprint,
    StackedUpdate,
    Update,
    stack_updates,
)
from ..checkpoint.base import BaseCheckpoint
from ..errors import AdapterError
from ..layers.delta_net import by_tap
from ..media.tower import TowerChanges
from ..sites import Module, Site
from ..tasks.head import Head
from ..tasks.reading import read_head, task_name
from ..tasks.score import is_score_key
from ..tasks.task import TaskName
from .config import AdapterConfig
from .experts import Packing, read_packings, take_stacks
from .files import read_tensors
from .folder import STARTS_FILE
from .keys import Saved
from .lowrank import read_pair, require_pair, select_outputs, with_bias, with_magnitude
from .methods.method import Method
from .methods.pissa import FindStart, Start, stand_in, starts_in, subtract_starts
from .methods.table import read_config
from .spelling import respell
from .tables import read_tables, table_names
from .tower import read_change


@dataclass(frozen=True)
class Adapter:
    """An adapter that has been read, before a back end packs it."""

    weights: AdapterWeights
    """The adapter's changes to the decoder."""
    tower: TowerChanges
    config: Method
    modules: list[Saved]
    """The file's tensors, by module."""
    packings: dict[str, Packing]
    """The layout in which each LoRA pair on fused experts was read, by canonical module name."""
    mean_rows: int
    """How many added tokens have no saved row in the layers' embedding, and take the mean row."""
    starts: list[Start]
    """The starting pairs that were subtracted, under PiSSA or OLoRA."""
    task: TaskName
    head: Head | None
    """The layers between a classifier's or an embedder's pooled hidden states and its results."""

    def footprint(self, dtype: DType) -> Footprint:
        """The memory that the adapter takes once it is loaded."""
        decoder = self.weights.footprint(dtype)
        tower_bytes = sum(change.nbytes for change in self.tower.values())
        head_bytes = self.head.nbytes if self.head else 0
        return replace(decoder, own_bytes=decoder.own_bytes + tower_bytes + head_bytes)


def read_adapter(folder: Path, base: BaseCheckpoint, starts_file: Path | None = None) -> Adapter:
    """Read the adapter in `folder`. Raises AdapterError.

    If it needs starting pairs, they are in `starts_file`, or by default in the folder.
    """
    find_start = starts_in(starts_file or folder / STARTS_FILE)
    return build_adapter(folder, read_config(folder), read_tensors(folder), base, find_start)


def build_adapter(
    folder: Path,
    config: Method,
    tensors: Mapping[str, Tensor],
    base: BaseCheckpoint,
    find_start: FindStart = stand_in,
) -> Adapter:
    """Build an `Adapter` from a folder's config and tensors, already read. Raises AdapterError.

    Without `find_start`, one that needs starting pairs has the right size and the wrong values.
    """
    site_map = base.site_map
    if config.target_parameters and not site_map.fused:
        raise AdapterError("It sets target_parameters, but this base has no experts.")
    task = task_name(folder, base.spec, tensors)
    head = read_head(folder, task, tensors, base.spec)
    generates = task == "generate"
    rest = {key: tensor for key, tensor in tensors.items() if generates or not is_score_key(key)}
    forms = config.forms(rest, base)
    has_score = len(rest) < len(tensors)
    if not (forms.modules or has_score) and forms.virtual_embeddings is None:
        raise AdapterError("Its weights file holds no tensors, so it would answer as the base.")
    modules = respell(forms.modules, config, base)
    unread: dict[str, Saved] = {}
    for saved in modules:
        name = site_map.canonical(saved.name)
        if name.startswith(base.spec.unused) or (name == site_map.head.name and not generates):
            continue
        twin = unread.setdefault(name, saved)
        if twin is not saved:
            raise AdapterError(f"{saved.any_key} and {twin.any_key} name one module in two ways.")
    starts = subtract_starts(unread, config, base, find_start)

    saved_tables = {name: unread.pop(name) for name in table_names(base) if name in unread}
    tower = {}
    for name, module in base.tower.items():
        if name in unread:
            change = read_change(unread.pop(name), module, config, base)
            if change:
                tower[name] = change
    packings = read_packings(unread, config, base)
    updates, expert_updates = _read_layers(unread, packings, config, base)
    tables = read_tables(saved_tables, forms.virtual_embeddings, config, base, generates)
    weights = AdapterWeights(
        updates | tables.updates,
        tables.vocab_size,
        tables.embedding,
        tables.head,
        expert_updates,
        tables.layer_embedding,
    )
    return Adapter(weights, tower, config, modules, packings, tables.mean_rows, starts, task, head)


def _read_layers(
    modules: dict[str, Saved],
    packings: Mapping[str, Packing],
    config: AdapterConfig,
    base: BaseCheckpoint,
) -> tuple[dict[int, Update], dict[int, tuple[StackedUpdate, ...]]]:
    """Turn the saved tensors of the decoder's layers into updates.

    Returns the updates of ordinary sites and the stacked updates of experts, each by site number.
    """
    stacks = take_stacks(modules, packings, config, base)
    updates: dict[int, Update] = {}
    by_expert = defaultdict[int, dict[int, Update]](dict)
    for name, saved in modules.items():
        module = base.site_map.modules.get(name) or base.site_map.parts.get(name)
        if module is None:
            _refuse_unless_idle(name, saved, base)
            continue
        for site, update in _module_updates(saved, module, config, base):
            held, index = updates, site.number
            if module.expert is not None:
                held, index = by_expert[site.number], module.expert
            if site.number in stacks or held.setdefault(index, update) is not update:
                raise AdapterError(
                    f"{saved.any_key} adapts a weight that another tensor adapts too."
                )

    separate = {number: stack_updates(experts) for number, experts in by_expert.items()}
    return updates, separate | {number: (stack,) for number, stack in stacks.items()}


def _module_updates(
    saved: Saved, module: Module, config: AdapterConfig, base: BaseCheckpoint
) -> Iterator[tuple[Site, Update]]:
    """The update of each site in the module, or nothing if its tensors change nothing."""
    for site in module.sites:
        _require_adaptable(saved, site)
    if module.name in base.site_map.parts:
        saved.allow_only("a", "b")
    update = _READERS[module.kind](saved, module, config, base)
    if update.a is not None or update.gain is not None or update.bias is not None:
        for site in module.sites:
            yield site, select_outputs(update, site.rows)


def _require_adaptable(saved: Saved, site: Site) -> None:
    spec = site.spec
    is_fixed = spec.kind not in _READERS or (spec.kind == "parameter" and not spec.replaceable)
    if is_fixed or not spec.adaptable:
        raise AdapterError(f"{saved.any_key} changes a weight that is served only as the base's.")


def _refuse_unless_idle(name: str, saved: Saved, base: BaseCheckpoint) -> None:
    """Refuse tensors for a module that is not served, unless they can change no answer."""
    if name.startswith(base.spec.unserved):
        # Training on text leaves a tower's B at zero, so the pair changes nothing.
        _, b = require_pair(saved)
        is_pair = saved.tensors.keys() <= {"a", "b", "b_bias", "magnitude"}
        if is_pair and b is not None and not b.any():
            return
        if not base.spec.tower:
            raise AdapterError(
                f"{saved.any_key} changes the vision tower, and only text is served."
            )
    raise AdapterError(f"{saved.any_key} matches no module: this base does not have {name}.")


def _read_norm(saved: Saved, module: Module, config: AdapterConfig, base: BaseCheckpoint) -> Update:
    saved.allow_only("weight")
    weight = saved.expect("weight", *module.shape)
    assert weight is not None
    return Update(gain=weight.float() + base.spec.offset_of(module.sites[0].spec))


def _read_parameter(
    saved: Saved, module: Module, config: AdapterConfig, base: BaseCheckpoint
) -> Update:
    saved.allow_only("weight")
    values = saved.expect("weight", *module.shape)
    assert values is not None
    return Update(gain=values.float() * module.sites[0].spec.factor)


def _read_convolution(
    saved: Saved, module: Module, config: AdapterConfig, base: BaseCheckpoint
) -> Update:
    if "a" in saved.tensors:
        raise AdapterError(
            f"{saved.any_key} is LoRA on a convolution whose weight transformers reads directly, "
            "so the pair took no part in training. Remove it, or train the convolution whole with "
            "modules_to_save."
        )
    saved.allow_only("weight")
    weight = saved.expect("weight", *module.shape)
    assert weight is not None
    return Update(gain=by_tap(weight))


def _read_linear(
    saved: Saved, module: Module, config: AdapterConfig, base: BaseCheckpoint
) -> Update:
    saved.allow_only("a", "b", "b_bias", "magnitude", "weight", "bias")
    whole = saved.expect("weight", *module.shape)
    if whole is not None and not torch.equal(whole.float(), base.weight(module).float()):
        if not module.sites[0].spec.replaceable or saved.tensors.keys() - {"weight", "bias"}:
            raise AdapterError(
                f"{saved.keys['weight']} replaces a whole linear layer. Of modules_to_save, only "
                "the embedding, the head, norms, convolutions and routers are served."
            )
        # The difference from the base's weight is the A of a pair whose B is the identity.
        difference = whole.float() - base.weight(module).float()
        return with_bias(Update(difference, torch.eye(len(whole))), saved, module, base)
    update = read_pair(saved, config, config.target_name(saved.name), *module.shape)
    update = with_magnitude(update, saved, lambda: base.weight(module))
    return with_bias(update, saved, module, base)


_READERS = {
    "linear": _read_linear,
    "norm": _read_norm,
    "convolution": _read_convolution,
    "parameter": _read_parameter,
}
"""The function that reads an adapter's tensors for each kind of weight in a layer."""
