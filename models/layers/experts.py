"""A mixture of experts: a router, and gated MLPs of which each token passes through a few."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Activation, AnyBackend, Cache, Experts, Routing
from .block import Block, Linear, Loader, SiteSpec
from .splits import Channels


@dataclass(frozen=True)
class MixtureOfExperts(Block):
    """The feed-forward that sums each token's chosen experts, weighted by the router's softmax.

    Every tensor rank holds the whole router, and some channels of every expert.
    """

    intermediate_size: int
    """The intermediate size of one expert's MLP."""
    activation: Activation
    count: int
    routing: Routing

    def sites(self) -> Iterator[SiteSpec]:
        # A router is tiny, and a small error in it picks another expert.
        yield SiteSpec("router", "linear", (self.count, self.hidden_size), quantizable=False)
        channels = Channels(self.intermediate_size, read_by="expert_down")
        shape = self.intermediate_size, self.hidden_size
        stacked = partial(SiteSpec, experts=self.count)
        yield stacked("expert_gate", "linear", shape, split_outputs=channels)
        yield stacked("expert_up", "linear", shape, split_outputs=channels)
        yield stacked("expert_down", "linear", shape[::-1], split_inputs=channels)

    def workspace_width(self) -> int:
        return self.routing.chosen * (2 * self.hidden_size + 4 * self.intermediate_size)

    def load(self, loader: Loader) -> "_LoadedMixture":
        router = loader.linear("router")
        gate, up, down = map(loader.stacked, ("expert_gate", "expert_up", "expert_down"))
        experts = Experts(gate, up, down, self.activation, self.routing)
        return _LoadedMixture(router, experts, loader.buffer("scores", self.count))


@dataclass(frozen=True)
class _LoadedMixture:
    """One rank's channels of a `MixtureOfExperts`."""

    router: Linear
    experts: Experts[Any]
    scores: Tensor

    def run(
        self, ops: AnyBackend, x: Tensor, batch: Batch, cache: Cache | None, out: Tensor
    ) -> None:
        ops.project(x, self.router, batch, self.scores)
        ops.mix_experts(x, self.scores, self.experts, batch, out)
