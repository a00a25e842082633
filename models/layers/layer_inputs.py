"""Per-layer inputs, as in Gemma 4: a few values for each token and layer, and their way in.

The first pipeline stage computes all layers' inputs, side by side in one buffer, and each stage
sends that buffer on. A layer's `InputGate` then uses up its own columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Activation, AnyBackend, Cache, Lookup, Norm, Part
from .block import AllReduce, Block, Linear, Loader, SiteSpec
from .splits import Vocabulary


@dataclass(frozen=True)
class LayerInputs:
    """The source of all layers' inputs, which mixes a second embedding with the first.

    inputs = (sqrt(size) * table[token] + norm(projection(embedded) / sqrt(hidden))) / sqrt(2).
    """

    hidden_size: int
    layers: int
    size: int
    """The number of values in one layer's input."""
    table_rows: int
    vocab_size: int
    """The model's vocabulary, by which ranks divide the table. That may have further rows."""

    @property
    def width(self) -> int:
        return self.layers * self.size

    def sites(self) -> Iterator[SiteSpec]:
        shape, tokens = (self.table_rows, self.width), Vocabulary(self.vocab_size)
        yield SiteSpec("layer_embedding", "embedding", shape, split_outputs=tokens)
        yield SiteSpec("layer_inputs", "linear", (self.width, self.hidden_size))
        yield SiteSpec("layer_inputs_norm", "norm", (self.size,))

    def buffer(self, loader: Loader) -> Tensor:
        """The buffer that holds all layers' inputs during a step, [tokens, layers * size]."""
        return loader.buffer("layer_inputs", self.width)

    def load(self, loader: Loader) -> "LoadedLayerInputs":
        (table,), norm = loader.linear("layer_embedding"), loader.norm("layer_inputs_norm")
        return LoadedLayerInputs(
            table=table,
            table_scale=self.size**0.5,
            projection=loader.linear("layer_inputs"),
            # A factor before a norm only changes how much its epsilon weighs.
            norm=replace(norm, epsilon=norm.epsilon * self.hidden_size),
            looked_up=loader.buffer("looked_up", self.width),
            out=self.buffer(loader),
        )


@dataclass(frozen=True)
class LoadedLayerInputs:
    """One rank's rows of the table of `LayerInputs`, and the whole projection."""

    table: Part[Any]
    table_scale: float
    projection: Linear
    norm: Norm
    looked_up: Tensor
    out: Tensor

    def compute(
        self,
        ops: AnyBackend,
        embedded: Tensor,
        batch: Batch,
        lookup: Lookup,
        all_reduce: AllReduce,
    ) -> None:
        """Fill `out` from the tokens, and from their embeddings once media have replaced some."""
        in_second_embedding = replace(lookup, which=1)
        ops.embed(self.table, self.table_scale, batch, self.looked_up, in_second_embedding)
        all_reduce(self.looked_up, batch)
        ops.project(embedded, self.projection, batch, self.out)
        ops.normalize(self.out, self.norm, batch, self.out)
        ops.add(self.out, self.looked_up, 2**-0.5, batch)


@dataclass(frozen=True)
class InputGate(Block):
    """The block that brings in a layer's own input: projection(activation(gate(x)) * input).

    Every tensor rank holds all of it, since it costs less than an all-reduce would.
    """

    inputs: LayerInputs
    layer: int
    activation: Activation

    def sites(self) -> Iterator[SiteSpec]:
        shape = self.inputs.size, self.hidden_size
        yield SiteSpec("input_gate", "linear", shape)
        yield SiteSpec("input_projection", "linear", shape[::-1])

    def workspace_width(self) -> int:
        return 3 * self.inputs.width  # The looked-up rows, the inputs, and the tail's copy.

    def load(self, loader: Loader) -> "_LoadedInputGate":
        size = self.inputs.size
        return _LoadedInputGate(
            gate=loader.linear("input_gate"),
            projection=loader.linear("input_projection"),
            activation=self.activation,
            gates=loader.buffer("input_gates", size),
            own_input=self.inputs.buffer(loader).narrow(1, self.layer * size, size),
        )


@dataclass(frozen=True)
class _LoadedInputGate:
    """An `InputGate` on one rank."""

    gate: Linear
    projection: Linear
    activation: Activation
    gates: Tensor
    own_input: Tensor

    def run(
        self, ops: AnyBackend, x: Tensor, batch: Batch, cache: Cache | None, out: Tensor
    ) -> None:
        ops.project(x, self.gate, batch, self.gates)
        ops.gate(self.own_input, self.gates, self.activation, batch)
        ops.project(self.own_input, self.projection, batch, out)
