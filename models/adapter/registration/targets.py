"""Checks that an adapter's config targets every module that its file adapts.

PEFT builds its layers from the config, and drops whatever else the file holds. Such tensors were
active in training, but are not once PEFT loads the file. So it is neither safe to apply them nor to
drop them, and the adapter is refused.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from ...checkpoint.base import BaseCheckpoint
from ...checkpoint.textfiles import validate
from ...errors import AdapterError
from ...sites import FusedParameter
from ..config import Pattern
from ..folder import CONFIG_FILE
from ..gains import has_gain
from ..keys import Saved, without_wrappers
from ..loader import Adapter
from ..methods.pissa import subtracting_init

_DEFAULT_TARGETS = ["q_proj", "v_proj"]
_ALL_LINEAR = "all-linear"
_LAYER_NUMBER = re.compile(r"(?<=layers\.)\d+(?=\.)")


class _Names:
    """The modules that a config field matches, by a list of name suffixes or by one regex."""

    def __init__(self, field: str | list[str]) -> None:
        self._pattern = Pattern(field) if isinstance(field, str) else None
        self.listed = set() if isinstance(field, str) else set(map(without_wrappers, field))

    def __contains__(self, name: str) -> bool:
        if self._pattern:
            return bool(self._pattern.fullmatch(name))
        return not self.listed.isdisjoint(_suffixes(name))


class Targets(BaseModel):
    """The config's fields that choose which modules PEFT adapts. Only registration reads them."""

    target_modules: str | list[str] | None = None
    target_parameters: list[str] = []
    exclude_modules: str | list[str] = []
    modules_to_save: list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []

    def leaves_out(self, module: str, is_linear: bool) -> str | None:
        """The name of the config field that keeps PEFT from adapting the module, or None."""
        if module in self._excluded:
            return "exclude_modules"
        if any(name in self._copied for name in _with_parents(module)):
            return "modules_to_save"
        if str(self.target_modules).lower() == _ALL_LINEAR:
            return None if is_linear else "target_modules"
        if module not in self._modules:
            return "target_modules"
        # layers_to_transform does not apply to a regex, or to a module's full name.
        if isinstance(self.target_modules, str) or module in self._modules.listed:
            return None
        return None if self._in_chosen_layer(module) else "layers_to_transform"

    def spelling_of(self, spellings: list[str]) -> str:
        """The first of a module's names that target_modules matches, or else the first of all.

        A config may name modules as transformers holds them, and its file in another way.
        """
        return next((name for name in spellings if name in self._modules), spellings[0])

    def names_parameter(self, parameter: str) -> bool:
        """Whether target_parameters lists the parameter of this full name."""
        return parameter in self._parameters

    def _in_chosen_layer(self, module: str) -> bool:
        chosen = self.layers_to_transform
        if chosen == []:
            return True
        matches = (pattern.fullmatch(module) for pattern in self._layer_patterns)
        match = next(filter(None, matches), None)
        layers = [chosen] if isinstance(chosen, int) else chosen
        return match is not None and match["layer"] in map(str, layers)

    @cached_property
    def _layer_patterns(self) -> list[Pattern]:
        names = self.layers_pattern or r"[^.]*"
        if isinstance(names, str):
            names = [names]
        template = r"(?:.*?\.)??(?:{})\.(?P<layer>\d+)\..*"
        return [Pattern(name, template) for name in names]

    @cached_property
    def _modules(self) -> _Names:
        return _Names(_DEFAULT_TARGETS if self.target_modules is None else self.target_modules)

    @cached_property
    def _parameters(self) -> _Names:
        return _Names(self.target_parameters)

    @cached_property
    def _excluded(self) -> _Names:
        return _Names(self.exclude_modules)

    @cached_property
    def _copied(self) -> _Names:
        return _Names(self.modules_to_save)


def refuse_disagreement(fields: dict[str, Any], adapter: Adapter, base: BaseCheckpoint) -> None:
    """Refuse an adapter whose config and weights file disagree.

    The file may have a trained pair that the config does not target, modules_to_save may name a
    weight that the file lacks, or alpha_pattern may use another prefix than the file.
    """
    targets = validate(Targets, fields, CONFIG_FILE, AdapterError)
    _refuse_dropped_pairs(targets, adapter, base)
    _refuse_missing_copies(targets, adapter, base)
    if adapter.config.starts_at_random:
        _refuse_missing_layers(targets, adapter, base)
    _refuse_stray_alphas(adapter, base)
    _refuse_rewritten_tied_table(targets, adapter, base)


def _refuse_dropped_pairs(targets: Targets, adapter: Adapter, base: BaseCheckpoint) -> None:
    for saved in adapter.modules:
        field = _dropped_by(saved, targets, adapter, base)
        if not field or not _is_trained(saved):
            continue
        cause = f"{field} in its {CONFIG_FILE} leaves that module out"
        if field == "target_modules" and targets.target_modules is None:
            cause = f"its {CONFIG_FILE} has no target_modules"
        if field == "modules_to_save":
            cause = (
                f"modules_to_save in its {CONFIG_FILE} covers that module, which then takes none"
            )
        noun = "copy" if saved.copied_in else "gain" if has_gain(saved) else "pair"
        raise AdapterError(
            f"PEFT would drop its trained {noun} for {saved.name}, because {cause}. Use the config "
            f"that was saved with these weights, correct {field}, or remove those tensors."
        )


def _dropped_by(
    saved: Saved, targets: Targets, adapter: Adapter, base: BaseCheckpoint
) -> str | None:
    """The name of the config field that makes PEFT drop the module's tensors, or None."""
    name = base.site_map.canonical(saved.name)
    if not _is_targeted(saved) or saved.is_foreign or name.startswith(base.spec.unused):
        return None
    packing = adapter.packings.get(name)
    if packing:
        return _fused_dropped_by(saved.name, packing.parameter, targets)
    if any(map(targets.names_parameter, _as_parameters(saved.name, base))):
        return None
    names = [saved.copied_in or saved.name]
    tables = [base.site_map.embedding.name, base.site_map.head.name]
    if name in tables and base.tied and adapter.config.ensure_weight_tying:
        names += tables  # Naming one adapts both.
    module = base.site_map.modules.get(name) or base.tower.get(name)
    is_linear = module is None or module.kind == "linear"
    spelled = (targets.spelling_of(base.site_map.spellings(name)) for name in names)
    fields = [targets.leaves_out(spelling, is_linear) for spelling in spelled]
    return fields[0] if all(fields) else None


def _fused_dropped_by(module: str, parameter: FusedParameter, targets: Targets) -> str | None:
    """The name of the config field that makes PEFT drop LoRA on fused experts, or None."""
    holder = module.removesuffix(".base_layer")
    if targets.names_parameter(f"{holder}.{parameter.attribute}"):
        return None
    # PEFT also takes the names that the experts' modules had before transformers fused them.
    for site in parameter.sites:
        old_name = site.modules[0].rpartition(".")[2]
        if not targets.leaves_out(f"{holder}.{old_name}", is_linear=True):
            return None
    return "target_parameters"


def _as_parameters(saved_name: str, base: BaseCheckpoint) -> Iterator[str]:
    """The names under which target_parameters can reach a router, or one expert's module."""
    yield f"{saved_name}.weight"
    module = base.site_map.modules.get(base.site_map.canonical(saved_name))
    fused = base.spec.fused_names.get(module.sites[0].spec.role) if module else None
    if fused:
        holder, _expert, _name = saved_name.rsplit(".", 2)
        yield f"{holder}.{fused.rpartition('.')[2]}"


def _refuse_missing_copies(targets: Targets, adapter: Adapter, base: BaseCheckpoint) -> None:
    """Refuse an entry of modules_to_save that names modules of the base and none in the file."""

    def entries_for(names: Iterable[str]) -> set[str]:
        """All modules_to_save entries that would match one of these modules, or a parent of one."""
        spellings = (other for name in names for other in base.site_map.spellings(name))
        full = {outer for name in spellings for outer in _with_parents(name)}
        return {suffix for name in full for suffix in _suffixes(name)}

    if not targets.modules_to_save:
        return
    wholes = (saved.name for saved in adapter.modules if "weight" in saved.tensors)
    held = entries_for(map(base.site_map.canonical, wholes))
    modules = [*base.site_map.modules.values(), *base.tower.values()]
    if adapter.task != "generate":
        modules = [module for module in modules if module.kind != "head"]
    # transformers fuses the experts, so an entry such as `down_proj` finds no module among them.
    holders = [parameter.holder for parameter in base.site_map.fused.values()]
    existing = entries_for([*holders, *(m.name for m in modules if m.expert is None)])
    for entry in targets.modules_to_save:
        if entry in existing and entry not in held:
            raise AdapterError(f"Its modules_to_save name {entry}, but its weight is missing.")


def _refuse_missing_layers(targets: Targets, adapter: Adapter, base: BaseCheckpoint) -> None:
    """Refuse a file that has a target's tensors in some layers, and lacks them in another."""
    site_map, pruned = base.site_map, " ".join(adapter.config.rank_pattern)
    held = {site_map.canonical(saved.name) for saved in adapter.modules if _is_targeted(saved)}
    for template in {_LAYER_NUMBER.sub("#", name) for name in held}:
        for layer in range(len(base.spec.layers)):
            name = template.replace("#", str(layer))
            if name in held or name not in site_map.modules:
                continue
            spellings = site_map.spellings(name)
            if any(f"{spelling}." in pruned for spelling in spellings):
                continue
            if not targets.leaves_out(targets.spelling_of(spellings), is_linear=True):
                raise AdapterError(
                    f"Its {CONFIG_FILE} targets {name}, but its file has no tensors for that, and "
                    "PEFT would start them from random values. Use the config that was saved "
                    "with these weights."
                )


def _refuse_stray_alphas(adapter: Adapter, base: BaseCheckpoint) -> None:
    """Refuse a key of alpha_pattern that matches pairs only under a prefix that the file lacks.

    Either the pairs were renamed after training, or the key never applied. Nothing tells which.
    """
    config = adapter.config
    names = [saved.name for saved in adapter.modules if "a" in saved.tensors]
    for key in config.alpha_pattern:
        if any(config.matches(key, name) for name in names):
            continue
        for name in names:
            if any(config.matches(key, other) for other in base.site_map.spellings(name)[1:]):
                raise AdapterError(
                    f'The key "{key}" of its alpha_pattern matches {name} only under another '
                    "prefix, so its scale would be a guess. If the key applied in training, write "
                    "it with the prefix of the weights. If not, remove it."
                )


def _refuse_rewritten_tied_table(targets: Targets, adapter: Adapter, base: BaseCheckpoint) -> None:
    """Refuse PiSSA or OLoRA that targets a tied head, and has no tensors for it.

    On any other such target, PEFT's starting pair cancels out. Here the embedding lacks it.
    """
    init, head = subtracting_init(adapter.config), base.site_map.head.name
    if not (init and base.tied) or targets.leaves_out(head, is_linear=False):
        return
    if all(base.site_map.canonical(saved.name) != head for saved in adapter.modules):
        raise AdapterError(
            f'Its target_modules name the head, so "{init}" rewrote the table that the head shares '
            "with the embedding, but its file holds nothing for the head. Use the config that was "
            "saved with these weights."
        )


def _is_targeted(saved: Saved) -> bool:
    """Whether the module has tensors that PEFT loads only into one of the method's targets."""
    return "a" in saved.tensors or has_gain(saved) or saved.copied_in is not None


def _is_trained(saved: Saved) -> bool:
    """Whether a targeted module's tensors change any output, which untrained ones do not."""
    tensors = saved.tensors
    if "a" not in tensors:  # A copy counts as trained.
        return not all((values == 1).all() for values in tensors.values()) or not has_gain(saved)
    if "magnitude" in tensors or ("b_bias" in tensors and tensors["b_bias"].any()):
        return True
    return bool(tensors["a"].any() and tensors["b"].any())


def _suffixes(name: str) -> list[str]:
    """The name, and each tail of it that starts after a dot."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _with_parents(name: str) -> list[str]:
    """The module's name, and that of each module which contains it."""
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]
