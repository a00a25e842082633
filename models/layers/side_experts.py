"""Experts that run beside an MLP, as in Gemma 4, where the router has a norm of its own."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import AnyBackend, Cache, Norm
from .block import Block, Loader, SiteSpec
from .experts import LoadedMixture, MixtureOfExperts


@dataclass(frozen=True)
class SideExperts(Block):
    """A mixture whose experts read experts_norm(x), and whose router router_norm(x) / sqrt(hidden).

    It takes the hidden states before any norm.
    """

    mixture: MixtureOfExperts

    def sites(self) -> Iterator[SiteSpec]:
        shape, factor = (self.hidden_size,), self.hidden_size**-0.5
        yield SiteSpec("router_norm", "parameter", shape, in_router=True, factor=factor)
        yield SiteSpec("experts_norm", "norm", shape)
        yield from self.mixture.sites()

    def workspace_width(self) -> int:
        return 3 * self.hidden_size + self.mixture.workspace_width()

    def load(self, loader: Loader) -> "_LoadedSideExperts":
        return _LoadedSideExperts(
            router_norm=loader.norm("router_norm"),
            experts_norm=loader.norm("experts_norm"),
            mixture=self.mixture.load(loader),
            router_input=loader.buffer("router_input", self.hidden_size),
            experts_input=loader.buffer("experts_input", self.hidden_size),
        )


@dataclass(frozen=True)
class _LoadedSideExperts:
    """One rank's channels of `SideExperts`."""

    router_norm: Norm
    experts_norm: Norm
    mixture: LoadedMixture
    router_input: Tensor
    experts_input: Tensor

    def run(
        self, ops: AnyBackend, x: Tensor, batch: Batch, cache: Cache | None, out: Tensor
    ) -> None:
        ops.normalize(x, self.router_norm, batch, self.router_input)
        ops.normalize(x, self.experts_norm, batch, self.experts_input)
        self.mixture.mix(ops, self.experts_input, self.router_input, batch, out)
