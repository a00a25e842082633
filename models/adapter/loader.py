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
from ..checkpoint.base import BaseCheckpoint, changed_rows
from ..errors import AdapterError
from ..layers.delta_net import by_tap
from ..media.tower import TowerChanges
from ..sites import Module, Site
from ..tasks.head import TaskHead
from ..tasks.task import TaskName
from .config import AdapterConfig
from .experts import Packing, read_packings, take_stacks
from .files import read_tensors
from .folder import STARTS_FILE
from .gains import Updates, add_gains, has_gain
from .keys import Saved
from .lowrank import (
    merged,
    read_pair,
    require_pair,
    select_outputs,
    whole_update,
    with_bias,
    with_magnitude,
)
from .methods.method import Method
from .methods.pissa import subtract_starts
from .methods.table import read_config
from .spelling import respell
from .starts.file import starts_in
from .starts.start import FindStart, Start, zero_pair
from .tables import read_tables, table_names
from .tasks.reading import read_task_head, task_name
from .tasks.score import is_score_key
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
    task_head: TaskHead | None
    """The layers between a classifier's or an embedder's pooled hidden states and its results."""
    gain_sites: set[int]
    """The sites whose updates stand only for gains on the outputs or inputs of linear layers."""

    def footprint(self, dtype: DType) -> Footprint:
        """The memory that the adapter takes once it is loaded."""
        decoder = self.weights.footprint(dtype)
        tower_bytes = sum(change.nbytes for change in self.tower.values())
        head_bytes = self.task_head.nbytes if self.task_head else 0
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
    find_start: FindStart = zero_pair,
) -> Adapter:
    """Build an `Adapter` from a folder's config and tensors, already read. Raises AdapterError.

    Without `find_start`, one that needs starting pairs has the right size and the wrong values.
    """
    if config.target_parameters and not base.site_map.fused:
        raise AdapterError("It sets target_parameters, but this base has no experts.")
    task = task_name(folder, base.spec, tensors)
    task_head = read_task_head(folder, task, tensors, base.spec)
    generates = task == "generate"
    rest = {key: tensor for key, tensor in tensors.items() if generates or not is_score_key(key)}
    forms = config.forms(rest, base)
    has_score = len(rest) < len(tensors)
    if not (forms.modules or has_score) and forms.virtual_embeddings is None:
        raise AdapterError("Its weights file holds no tensors, so it would answer as the base.")
    modules = respell(forms.modules, config, base)
    unread = _by_canonical_name(modules, base, generates)
    starts = subtract_starts(unread, config, base, find_start)

    saved_tables = {name: unread.pop(name) for name in table_names(base) if name in unread}
    tower = {}
    for name, module in base.tower.items():
        if name in unread:
            change = read_change(unread.pop(name), module, config, base)
            if change:
                tower[name] = change
    packings = read_packings(unread, config, base)
    stacks = take_stacks(unread, packings, config, base)
    in_layers = _read_layers(unread, config, base)
    trained_sites = {site for site, _ in in_layers}
    add_gains(in_layers, unread | saved_tables, base)
    gain_sites = {site for site, _ in in_layers} - trained_sites
    updates, expert_updates = _by_site(in_layers, stacks, base)
    tables = read_tables(saved_tables, forms.virtual_embeddings, config, base, generates)
    weights = AdapterWeights(
        updates | tables.updates,
        tables.vocab_size,
        tables.embedding,
        tables.head,
        expert_updates,
        tables.layer_embedding,
    )
    return Adapter(
        weights=weights,
        tower=tower,
        config=config,
        modules=modules,
        packings=packings,
        mean_rows=tables.mean_rows,
        starts=starts,
        task=task,
        task_head=task_head,
        gain_sites=gain_sites,
    )


def _by_canonical_name(
    modules: list[Saved], base: BaseCheckpoint, generates: bool
) -> dict[str, Saved]:
    """The modules on which an answer depends. Only generation uses the vocabulary's head."""
    site_map = base.site_map
    by_name: dict[str, Saved] = {}
    for saved in modules:
        name = site_map.canonical(saved.name)
        if name.startswith(base.spec.unused) or (name == site_map.head.name and not generates):
            continue
        twin = by_name.setdefault(name, saved)
        if twin is not saved:
            raise AdapterError(f"{saved.any_key} and {twin.any_key} name one module in two ways.")
    return by_name


def _read_layers(modules: dict[str, Saved], config: AdapterConfig, base: BaseCheckpoint) -> Updates:
    """Turn the saved tensors of the decoder's layers into updates, all but their gains."""
    updates: Updates = {}
    for name, saved in modules.items():
        if name in base.site_map.modules and has_gain(saved):
            continue
        module = base.site_map.modules.get(name) or base.site_map.parts.get(name)
        if module is None:
            _refuse_unless_idle(name, saved, base)
            continue
        for site, update in _module_updates(saved, module, config, base):
            if updates.setdefault((site.number, module.expert), update) is not update:
                raise AdapterError(
                    f"{saved.any_key} adapts a weight that another tensor adapts too."
                )
    return updates


def _by_site(
    updates: Updates, stacks: dict[int, StackedUpdate], base: BaseCheckpoint
) -> tuple[dict[int, Update], dict[int, tuple[StackedUpdate, ...]]]:
    """The updates of ordinary sites, and the stacked updates of experts, each by site number.

    `stacks` are those that the file holds for all of a layer's experts at once.
    """
    ordinary, by_expert = {}, defaultdict[int, dict[int, Update]](dict)
    for (number, expert), update in updates.items():
        if expert is None:
            ordinary[number] = update
        elif number in stacks:
            name = list(base.site_map.sites.values())[number].modules[expert]
            raise AdapterError(
                f"Its change to {name} adapts a weight that another tensor adapts too."
            )
        else:
            by_expert[number][expert] = update
    separate = {number: stack_updates(experts) for number, experts in by_expert.items()}
    return ordinary, separate | {number: (stack,) for number, stack in stacks.items()}


def _module_updates(
    saved: Saved, module: Module, config: AdapterConfig, base: BaseCheckpoint
) -> Iterator[tuple[Site, Update]]:
    """The update of each site in the module that its tensors change."""
    if not all(site.spec.adaptable for site in module.sites):
        _require_unchanged(saved, module, base)
        return
    if module.name in base.site_map.parts:
        saved.allow_only("a", "b")
    update = _READERS[module.kind](saved, module, config, base)
    for site in module.sites:
        part = select_outputs(update, site.rows)
        if update.whole is not None:
            part = replace(whole_update(update.whole, module, site, base), bias=part.bias)
        if any(values is not None for values in (part.a, part.gain, part.bias, part.whole)):
            yield site, part


def _require_unchanged(saved: Saved, module: Module, base: BaseCheckpoint) -> None:
    """Refuse a change to a weight that is not adaptable. A block's copy may hold it as it was."""
    copy = saved.tensors["weight"] if saved.tensors.keys() == {"weight"} else None
    if copy is None or not torch.equal(copy.float(), base.weight(module).float()):
        raise AdapterError(f"{saved.any_key} changes a weight that is served only as the base's.")


def _refuse_unless_idle(name: str, saved: Saved, base: BaseCheckpoint) -> None:
    """Refuse tensors for a module that is not served, unless they can change no answer."""
    if name.startswith(base.spec.unserved):
        # Training on text leaves a tower's B at zero and its gains at one, which changes nothing.
        _, b = require_pair(saved)
        is_pair = saved.tensors.keys() <= {"a", "b", "b_bias", "magnitude"}
        if is_pair and b is not None and not b.any():
            return
        if has_gain(saved) and all((gain == 1).all() for gain in saved.tensors.values()):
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
    return Update(gain=module.sites[0].spec.values_of(values))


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
    if whole is not None and not changed_rows(whole, base.stored(module)).any():
        whole = None
    update = read_pair(saved, config, config.target_name(saved.name), *module.shape)
    update = with_magnitude(update, saved, lambda: base.weight(module) if whole is None else whole)
    if whole is not None:
        update = Update(bias=update.bias, whole=merged(whole, update))
    return with_bias(update, saved, module, base)


_READERS = {
    "linear": _read_linear,
    "norm": _read_norm,
    "convolution": _read_convolution,
    "parameter": _read_parameter,
}
"""The function that reads an adapter's tensors for each kind of weight in a layer."""
