"""The one table of a model's modules, for checkpoints and adapters alike.

A module is what files name. A site is what kernels number: one role in one layer. A fused module,
such as Phi-3's qkv_proj, holds several sites.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .spec import DecoderSpec

Kind = Literal["embedding", "head", "linear", "norm", "convolution"]


class Place(NamedTuple):
    role: str
    layer: int | None = None
    expert: int | None = None


@dataclass(frozen=True)
class Site:
    number: int
    module: str
    rows: slice | Tensor
    """The module's outputs that belong to this site."""


@dataclass(frozen=True)
class Module:
    name: str
    kind: Kind
    shape: tuple[int, ...]
    has_bias: bool
    sites: tuple[Site, ...]


class SiteMap:
    def __init__(self, spec: DecoderSpec) -> None:
        self._spec = spec
        self.sites: dict[Place, Site] = {}
        self.modules: dict[str, Module] = {}
        held: dict[str, list[tuple[Place, tuple[int, ...]]]] = {}
        for place, shape in _places(spec):
            name = spec.names[place.role].format(layer=place.layer, expert=place.expert)
            held.setdefault(name, []).append((place, shape))
        for name, members in held.items():
            self._add(name, members)

    def _add(self, name: str, members: list[tuple[Place, tuple[int, ...]]]) -> None:
        (first, shape), sizes = members[0], [shape[0] for _, shape in members]
        rows: list[slice | Tensor] = [
            slice(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))
        ]
        if first.role == "q" and self._spec.interleaved_qkv:
            groups = torch.arange(sum(sizes)).view(self._spec.kv_heads, -1)
            rows = [r.flatten() for r in groups.split([size // len(groups) for size in sizes], 1)]
        if len(members) == 1:
            rows = [slice(None)]
        for (place, _), own in zip(members, rows, strict=True):
            self.sites[place] = Site(len(self.sites), name, own)
        kind: Kind = "norm" if len(shape) == 1 else "linear"
        kind = (
            "embedding" if first.role == "embedding" else "head" if first.role == "head" else kind
        )
        sites = tuple(self.sites[place] for place, _ in members)
        has_bias = first.role in self._spec.biased
        self.modules[name] = Module(name, kind, (sum(sizes), *shape[1:]), has_bias, sites)

    @property
    def embedding(self) -> Module:
        return self.modules[self._spec.names["embedding"]]

    @property
    def head(self) -> Module:
        return self.modules[self._spec.names["head"]]

    def canonical(self, name: str) -> str:
        """A file's name for a module or tensor, in our naming."""
        for theirs, ours in self._spec.renames:
            if name.startswith(theirs):
                return ours + name.removeprefix(theirs)
        return name


def network_modules(network: nn.Module) -> Iterator[Module]:
    """Those of a tower. It runs in torch, so they have no sites."""
    kinds: dict[type, Kind] = {nn.Linear: "linear", nn.Embedding: "embedding"}
    for name, module in network.named_modules():
        if own := dict(module.named_parameters(recurse=False)):
            shape = tuple(own["weight"].shape)
            kind = kinds.get(type(module), "norm" if len(shape) == 1 else "convolution")
            yield Module(name, kind, shape, "bias" in own, ())


def _places(spec: DecoderSpec) -> Iterator[tuple[Place, tuple[int, ...]]]:
    """Every place with its weight's shape, in the order in which a step uses them."""
    hidden, head = spec.hidden_size, spec.head_size
    queries, keys = spec.heads * head, spec.kv_heads * head

    def mlp(prefix: str, size: int) -> dict[str, tuple[int, ...]]:
        into, out = (size, hidden), (hidden, size)
        return {f"{prefix}gate": into, f"{prefix}up": into, f"{prefix}down": out}

    yield Place("embedding"), (spec.vocab_size, hidden)
    for index, layer in enumerate(spec.layers):
        shapes: dict[str, tuple[int, ...]] = {
            "attention_norm": (hidden,),
            "q": (queries, hidden),
            "k": (keys, hidden),
            "v": (keys, hidden),
            "q_norm": (head,),
            "k_norm": (head,),
            "o": (hidden, queries),
            "attention_out_norm": (hidden,),
            "mlp_norm": (hidden,),
            "mlp_out_norm": (hidden,),
        }
        experts = spec.experts if layer.has_experts else None
        shapes |= {"router": (experts.count, hidden)} if experts else mlp("", spec.mlp_size)
        yield from ((Place(role, index), shapes[role]) for role in shapes if role in spec.names)
        if experts:
            for expert, (role, shape) in product(
                range(experts.count), mlp("expert_", experts.size).items()
            ):
                yield Place(role, index, expert), shape
    yield Place("norm"), (hidden,)
    yield Place("head"), (spec.vocab_size, hidden)
