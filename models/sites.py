"""The one table between the names in files and the numbers in kernels.

It serves checkpoints and adapters alike.

- A *module* is a weight as files name it, such as `model.layers.3.self_attn.q_proj`.
- A *site* is a weight as kernels number it: one role in one layer.
- Usually they are the same weight. But a fused module, such as Phi-3's `qkv_proj`, holds several
  sites, and a site of experts has one module for each expert.
- transformers 5 holds all experts' modules of a role or two in one 3-D *fused parameter*. Files in
  that form are read as if they named each expert's modules.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.weights import EVERY, Index
from .layers.block import Kind, SiteSpec
from .spec import DecoderSpec

HEADLESS_PREFIXES = ("layers.", "embed_tokens", "tok_embeddings", "norm")
"""How the decoder's modules begin in a model without a head, such as an embedder's."""


class SiteKey(NamedTuple):
    """The key of a site: its role and layer. The embedding, final norm and head have no layer."""

    role: str
    layer: int | None = None


@dataclass(frozen=True)
class Site:
    """One weight as kernels know it: a role in a layer, with its number and its place in files."""

    number: int
    layer: int | None
    spec: SiteSpec
    modules: tuple[str, ...]
    """The name of the module that holds the site, or of each expert's module."""
    rows: Index
    """The module's outputs that belong to this site."""


@dataclass(frozen=True)
class Module:
    """One weight, with its bias, as files name it."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    has_bias: bool
    sites: tuple[Site, ...] = ()
    """The sites that the module holds. A tower runs in torch, so its modules have none."""
    expert: int | None = None
    """The number of the expert that the module belongs to, or None if it is no expert's."""

    @property
    def weight_name(self) -> str:
        """The name of the module's dense weight in a checkpoint."""
        return self.name if self.kind == "parameter" else f"{self.name}.weight"


@dataclass(frozen=True)
class FusedParameter:
    """All experts' weights of some sites in one tensor."""

    name: str
    sites: tuple[Site, ...]
    """The sites that the parameter holds, in their order along its outputs."""

    @property
    def holder(self) -> str:
        """The name of the module that has the parameter, such as `model.layers.3.mlp.experts`."""
        return self.name.rpartition(".")[0]

    @property
    def attribute(self) -> str:
        """The last part of the parameter's name, such as `gate_up_proj`."""
        return self.name.rpartition(".")[2]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of experts, outputs and inputs."""
        first = self.sites[0]
        outputs = sum(site.spec.shape[0] for site in self.sites)
        return len(first.modules), outputs, first.spec.shape[1]

    def modules(self) -> Iterator[tuple[tuple[str, ...], slice]]:
        """Yield the names of each expert's module, with that module's run of the outputs."""
        sizes = Counter[tuple[str, ...]]()
        for site in self.sites:
            sizes[site.modules] += site.spec.shape[0]
        return zip(sizes, _runs(list(sizes.values())), strict=True)

    def rows(self) -> Iterator[tuple[Site, Index]]:
        """Yield each site with the parameter's outputs that belong to it."""
        runs = dict(self.modules())
        for site in self.sites:
            yield site, within(runs[site.modules], site.rows, self.shape[1])


class SiteMap:
    """The sites, modules and fused parameters of a decoder."""

    def __init__(self, spec: DecoderSpec) -> None:
        self._spec = spec
        self.sites: dict[SiteKey, Site] = {}
        """Every site, in the order of their numbers."""
        self.modules: dict[str, Module] = {}
        sharing = defaultdict[tuple[str, int | None], list[SiteSpec]](list)
        for layer, site in spec.sites():
            sharing[spec.names[site.role], layer].append(site)
        for (template, layer), site_specs in sharing.items():
            self._add(template, layer, site_specs)

        fused = defaultdict[str, list[Site]](list)
        for (role, layer), numbered in self.sites.items():
            if role in spec.fused_names:
                fused[spec.fused_names[role].format(layer=layer)].append(numbered)
        self.fused = {name: FusedParameter(name, tuple(sites)) for name, sites in fused.items()}

    @cached_property
    def parts(self) -> dict[str, Module]:
        """The modules that only adapters name, each of which is one site of a fused module."""
        parts = {}
        for (role, layer), site in self.sites.items():
            template, spec = self._spec.part_names.get(role), site.spec
            if template is None:
                continue
            alone = (replace(site, rows=EVERY),)
            for expert in range(spec.experts) if spec.experts else [None]:
                name = template.format(layer=layer, expert=expert)
                parts[name] = Module(name, spec.kind, spec.shape, spec.has_bias, alone, expert)
        return parts

    def _add(self, template: str, layer: int | None, specs: list[SiteSpec]) -> None:
        """Add the sites that share a module, and that module or one for each expert."""
        first, sizes = specs[0], [spec.shape[0] for spec in specs]
        experts = range(first.experts) if first.experts else [None]
        names = tuple(template.format(layer=layer, expert=expert) for expert in experts)
        for spec, rows in zip(specs, _rows(sizes, first.interleave), strict=True):
            key = SiteKey(spec.role, layer)
            assert key not in self.sites, f"layer {layer} declares the role {spec.role} twice"
            self.sites[key] = Site(len(self.sites), layer, spec, names, rows)
        sites = tuple(self.sites[SiteKey(spec.role, layer)] for spec in specs)
        shape = (sum(sizes), *first.shape[1:])
        for name, expert in zip(names, experts, strict=True):
            self.modules[name] = Module(name, first.kind, shape, first.has_bias, sites, expert)

    @property
    def embedding(self) -> Module:
        return self.modules[self._spec.names["embedding"]]

    @property
    def layer_embedding(self) -> Module | None:
        """The table of the layers' own inputs, if the model has one."""
        site = self.sites.get(SiteKey("layer_embedding"))
        return self.modules[site.modules[0]] if site else None

    @property
    def final_norm(self) -> Module:
        return self.modules[self._spec.names["norm"]]

    @property
    def head(self) -> Module:
        return self.modules[self._spec.names["head"]]

    def canonical(self, name: str) -> str:
        """Translate a file's name for a module or tensor into the name that this map uses."""
        for theirs, ours in self._spec.inner_renames:
            name = name.replace(theirs, ours)
        for theirs, ours in self._spec.renames:
            if name.startswith(theirs):
                return ours + name.removeprefix(theirs)
        return f"model.{name}" if name.startswith(HEADLESS_PREFIXES) else name

    def spellings(self, name: str) -> list[str]:
        """Every name that files give this module, starting with `name` itself."""
        canonical = self.canonical(name)
        others = (
            theirs + canonical.removeprefix(ours)
            for theirs, ours in self._spec.renames
            if canonical.startswith(ours)
        )
        alike = (other for other in others if self.canonical(other) == canonical)
        return list(dict.fromkeys((name, canonical, *alike)))


def tower_modules(network: nn.Module) -> Iterator[Module]:
    """The modules of a tower's torch network. Any other saved tensor is a `parameter`."""
    kinds: dict[type, Kind] = {nn.Linear: "linear", nn.Embedding: "embedding"}
    tensors = network.state_dict()
    for key, tensor in tensors.items():
        name, _, attribute = key.rpartition(".")
        shape = tuple(tensor.shape)
        if attribute == "weight":
            other: Kind = "norm" if len(shape) == 1 else "convolution"
            kind = kinds.get(type(network.get_submodule(name)), other)
            yield Module(name, kind, shape, f"{name}.bias" in tensors)
        elif attribute != "bias":
            yield Module(key, "parameter", shape, has_bias=False)


def within(outer: Index, inner: Index, count: int) -> Index:
    """The one index that selects `items[outer][inner]` of `count` items."""
    if isinstance(outer, slice) and isinstance(inner, slice):
        held = range(count)[outer][inner]
        return slice(held.start, held.stop, None if held.step == 1 else held.step)
    return torch.arange(count)[outer][inner]


def _rows(sizes: list[int], interleave: int) -> Sequence[slice | Tensor]:
    """The outputs of each site in a module that holds sites of these sizes."""
    if len(sizes) == 1:
        return [EVERY]  # An adapter's embedding or head may have more rows than the base's.
    if interleave == 1:
        return _runs(sizes)
    if set(sizes) == {interleave}:
        return [slice(first, None, len(sizes)) for first in range(len(sizes))]
    cycles = torch.arange(sum(sizes)).view(interleave, -1)
    return [rows.flatten() for rows in cycles.split([size // interleave for size in sizes], 1)]


def _runs(sizes: list[int]) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
