"""A mixture of experts: a router, and gated MLPs of which each token passes through a few."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import (
    AnyBackend,
    Cache,
    ClampedSwiglu,
    ExpertActivation,
    Experts,
    Routing,
)
from .block import Block, Linear, LoadedBlock, Loader, SiteSpec
from .mlp import Mlp
from .splits import Channels


@dataclass(frozen=True)
class MixtureOfExperts(Block):
    """The feed-forward that sums each token's chosen experts, weighted by the router's softmax.

    Every tensor rank holds the whole router, and some channels of every expert.
    """

    intermediate_size: int
    """The intermediate size of one expert's MLP."""
    activation: ExpertActivation
    count: int
    routing: Routing
    bias: bool = False
    """Whether the router and the experts' projections have biases."""
    interleaved: bool = False
    """Whether an expert's gate and up projection alternate along the outputs of one module."""
    scaled: bool = False
    """Whether each expert's share is multiplied by a learned factor, as in Gemma 4."""
    shared_size: int = 0
    """The intermediate size of the shared expert, or 0 if there is none.

    Every token passes through that expert, whose share is the sigmoid of a score of its own.
    """

    @property
    def _shared(self) -> Mlp | None:
        if not self.shared_size:
            return None
        assert not isinstance(self.activation, ClampedSwiglu)
        return Mlp(self.hidden_size, self.shared_size, self.activation, prefix="shared_")

    def sites(self) -> Iterator[SiteSpec]:
        # A router is tiny, and a small error in it picks another expert.
        router = partial(
            SiteSpec, kind="linear", has_bias=self.bias, quantizable=False, in_router=True
        )
        if self._shared:
            yield from self._shared.sites()
        yield router("router", shape=(self.count, self.hidden_size))
        if self._shared:
            yield router("shared_router", shape=(1, self.hidden_size))
        if self.scaled:
            yield SiteSpec("expert_scales", "parameter", (self.count,), in_router=True)
        channels = Channels(self.intermediate_size, read_by="expert_down")
        shape = self.intermediate_size, self.hidden_size
        stacked = partial(SiteSpec, kind="linear", has_bias=self.bias, experts=self.count)
        interleave = self.intermediate_size if self.interleaved else 1
        for role in ("expert_gate", "expert_up"):
            yield stacked(role, shape=shape, split_outputs=channels, interleave=interleave)
        fed_by = None if isinstance(self.activation, ClampedSwiglu) else "expert_up"
        yield stacked("expert_down", shape=shape[::-1], split_inputs=channels, fed_by=fed_by)

    def workspace_width(self) -> int:
        routed = self.routing.chosen * (2 * self.hidden_size + 4 * self.intermediate_size)
        shared = self._shared.workspace_width() + self.hidden_size if self._shared else 0
        return self.count + routed + shared

    def load(self, loader: Loader) -> "LoadedMixture":
        gate, up, down = map(loader.stacked, ("expert_gate", "expert_up", "expert_down"))
        scales = loader.replaceable("expert_scales") if self.scaled else None
        experts = Experts(gate, up, down, self.activation, self.routing, scales)
        if not self._shared:
            return LoadedMixture(
                loader.linear("router"), experts, loader.buffer("scores", self.count)
            )
        return LoadedMixture(
            router=loader.linear("router", "shared_router"),
            experts=experts,
            scores=loader.buffer("scores", self.count + 1),
            shared=self._shared.load(loader),
            shared_output=loader.buffer("shared_output", self.hidden_size),
        )


@dataclass(frozen=True)
class LoadedMixture:
    """One rank's channels of a `MixtureOfExperts`."""

    router: Linear
    experts: Experts[Any]
    scores: Tensor
    shared: LoadedBlock | None = None
    shared_output: Tensor | None = None

    def run(
        self, ops: AnyBackend, x: Tensor, batch: Batch, cache: Cache | None, out: Tensor
    ) -> None:
        self.mix(ops, x, x, batch, out)

    def mix(
        self, ops: AnyBackend, x: Tensor, router_input: Tensor, batch: Batch, out: Tensor
    ) -> None:
        """Run the experts on x, as chosen by the router's scores of `router_input`."""
        if self.shared and self.shared_output is not None:
            self.shared.run(ops, x, batch, None, self.shared_output)
        ops.project(router_input, self.router, batch, self.scores)
        ops.mix_experts(x, self.scores, self.experts, batch, out, self.shared_output)
