"""The residual stream, and the layers that update it.

- A sublayer's output waits in `delta`, and the next norm adds it to the stream in the same op. So
  `values` is up to date only after `read`.
- Tensor ranks sum their terms once for each block that they divide, before any norm of its output.
"""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Cache, Norm
from ..checkpoint.load import WeightLoader
from ..layers.block import AllReduce, LoadedBlock
from ..spec import Branch, LayerSpec


@dataclass(frozen=True)
class _Branch:
    """A block on this rank, with the norms around it."""

    input_norm: Norm | None
    block: LoadedBlock
    output_norm: Norm | None
    has_cache: bool
    is_divided: bool
    """Whether each tensor rank computes only a term of the output."""


@dataclass(frozen=True)
class _Sublayer:
    branches: list[_Branch]
    output_norm: Norm | None


@dataclass(frozen=True)
class _Layer:
    sublayers: list[_Sublayer]
    scale: float


class ResidualStream:
    """The hidden states of a step's tokens, and some layers on this rank that update them."""

    def __init__(self, loader: WeightLoader, layers: range, all_reduce: AllReduce) -> None:
        spec, self._ops, self._all_reduce = loader.base.spec, loader.ops, all_reduce
        self.layers = layers
        self._layers = {i: _load_layer(spec.layers[i], loader.in_layer(i)) for i in layers}
        self.values, self.normalized, self._delta = (
            loader.ops.buffer(loader.max_tokens, spec.hidden_size) for _ in range(3)
        )
        # Only a layer with two branches needs this buffer.
        has_two = any(spec.layers[index].side_feed_forward for index in layers)
        self._term = loader.ops.buffer(loader.max_tokens if has_two else 0, spec.hidden_size)
        self._delta_waits = False

    def run_layer(self, index: int, batch: Batch, cache: Cache | None) -> None:
        layer, delta = self._layers[index], self._delta
        for sublayer in layer.sublayers:
            first, *others = sublayer.branches
            self._run_branch(first, batch, cache, delta)
            for branch in others:
                self._run_branch(branch, batch, cache, self._term)
                self._ops.add(delta, self._term, 1.0, batch)
            if sublayer.output_norm:
                self._ops.normalize(delta, sublayer.output_norm, batch, delta)
            self._delta_waits = True
        if layer.scale != 1:
            self._ops.add(self.values, delta, layer.scale, batch)
            self._delta_waits = False

    def read(self, norm: Norm | None, batch: Batch) -> Tensor:
        """Bring `values` up to date, and return it, or with a norm its `normalized` copy."""
        delta, self._delta_waits = self._delta if self._delta_waits else None, False
        if norm:
            self._ops.normalize(self.values, norm, batch, self.normalized, add=delta)
            return self.normalized
        if delta is not None:
            self._ops.add(self.values, delta, 1.0, batch)
        return self.values

    def _run_branch(self, branch: _Branch, batch: Batch, cache: Cache | None, out: Tensor) -> None:
        x = self.read(branch.input_norm, batch)
        branch.block.run(self._ops, x, batch, cache if branch.has_cache else None, out)
        if branch.is_divided:
            self._all_reduce(out, batch)
        if branch.output_norm:
            self._ops.normalize(out, branch.output_norm, batch, out)


def _load_layer(layer: LayerSpec, loader: WeightLoader) -> _Layer:
    def norm(role: str | None) -> Norm | None:
        return loader.norm(role) if role else None

    def load(branch: Branch) -> _Branch:
        return _Branch(
            input_norm=norm(branch.input_norm),
            block=branch.block.load(loader),
            output_norm=norm(branch.output_norm),
            has_cache=branch.block.state(loader.rank) is not None,
            is_divided=any(site.split_inputs for site in branch.block.sites()),
        )

    sublayers = [
        _Sublayer([load(branch) for branch in sublayer.branches], norm(sublayer.output_norm))
        for sublayer in layer.sublayers()
    ]
    return _Layer(sublayers, loader.scalar("layer_scale") if layer.scaled else 1.0)
