"""The gated MLP, which is the feed-forward of a dense layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Activation, AnyBackend, Cache
from .block import Block, Linear, Loader, SiteSpec
from .splits import Channels


@dataclass(frozen=True)
class Mlp(Block):
    """A gated MLP block: down(activation(gate(x)) * up(x))."""

    intermediate_size: int
    activation: Activation
    bias: bool = False
    prefix: str = ""
    """What the block's roles start with, where it is a part of another block."""

    @property
    def _roles(self) -> list[str]:
        return [self.prefix + role for role in ("gate", "up", "down")]

    @property
    def _channels(self) -> Channels:
        return Channels(self.intermediate_size, read_by=f"{self.prefix}down")

    def sites(self) -> Iterator[SiteSpec]:
        shape = self.intermediate_size, self.hidden_size
        gate, up, down = self._roles
        yield SiteSpec(gate, "linear", shape, self.bias, split_outputs=self._channels)
        yield SiteSpec(up, "linear", shape, self.bias, split_outputs=self._channels)
        yield SiteSpec(
            down, "linear", shape[::-1], self.bias, split_inputs=self._channels, fed_by=up
        )

    def workspace_width(self) -> int:
        return 3 * self.intermediate_size

    def load(self, loader: Loader) -> "_LoadedMlp":
        channels = len(self._channels.part(loader.rank))
        gate, up, down = self._roles
        return _LoadedMlp(
            gate_up=loader.linear(gate, up),
            down=loader.linear(down),
            activation=self.activation,
            expanded=loader.buffer("expanded", 2 * channels),
            activated=loader.buffer("activated", channels),
        )


@dataclass(frozen=True)
class _LoadedMlp:
    """One rank's channels of an `Mlp`."""

    gate_up: Linear
    down: Linear
    activation: Activation
    expanded: Tensor
    activated: Tensor

    def run(
        self, ops: AnyBackend, x: Tensor, batch: Batch, cache: Cache | None, out: Tensor
    ) -> None:
        ops.project(x, self.gate_up, batch, self.expanded)
        ops.activate(self.expanded, self.activation, batch, self.activated)
        ops.project(self.activated, self.down, batch, out)
