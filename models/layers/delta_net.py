"""The gated delta net: a mixer with a recurrent state in place of a KV cache, as in Qwen3.5."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import (
    Activation,
    AnyBackend,
    Cache,
    Convolution,
    DeltaRule,
    Norm,
    StateCache,
)
from .block import Block, Linear, Loader, SiteSpec
from .splits import KvHeads, QueryHeads, Sections, TensorRank
from .state import Recurrent


@dataclass(frozen=True)
class GatedDeltaNet(Block):
    """A gated delta net: out(norm(delta_rule(convolve(q, k, v), b, a)) * silu(z)).

    Value heads share key heads as attention's query heads share KV heads, and ranks cut them alike.
    A state holds the delta rule's matrices, and then the convolution's last inputs.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution_width: int
    activation: Activation
    """The activation after the convolution."""
    interleaved: bool = False
    """Whether fused projections repeat their roles for each key head, as in Qwen3-Next."""

    def _by_value_head(self, size: int) -> QueryHeads:
        return QueryHeads(self.value_heads, self.key_heads, size)

    def _channels(self, key_heads: int, value_heads: int) -> int:
        """How many queries, keys and values these heads have together."""
        return 2 * key_heads * self.key_size + value_heads * self.value_size

    def sites(self) -> Iterator[SiteSpec]:
        keys, values = self.key_heads * self.key_size, self.value_heads * self.value_size
        by_key = KvHeads(self.value_heads, self.key_heads, self.key_size)
        by_value, by_head = self._by_value_head(self.value_size), self._by_value_head(1)
        interleave = self.key_heads if self.interleaved else 1
        linear = partial(SiteSpec, kind="linear", interleave=interleave)
        for role in ("delta_q", "delta_k"):
            yield linear(role, shape=(keys, self.hidden_size), split_outputs=by_key)
        for role in ("delta_v", "delta_z"):
            yield linear(role, shape=(values, self.hidden_size), split_outputs=by_value)
        # These are tiny, and an error in a decay grows with every token that it spans.
        for role in ("delta_b", "delta_a"):
            shape = self.value_heads, self.hidden_size
            yield linear(role, shape=shape, split_outputs=by_head, quantizable=False)
        yield SiteSpec(
            "delta_convolution",
            "convolution",
            (self._channels(self.key_heads, self.value_heads), 1, self.convolution_width),
            split_outputs=Sections((keys, keys, values), (by_key, by_key, by_value)),
        )
        vector = partial(
            SiteSpec, kind="parameter", shape=(self.value_heads,), split_outputs=by_head
        )
        yield vector("delta_log_rates", is_logarithm=True)
        yield vector("delta_step_bias")
        yield SiteSpec("delta_norm", "norm", (self.value_size,), takes_offset=False)
        yield SiteSpec("delta_out", "linear", (self.hidden_size, values), split_inputs=by_value)

    def state(self, rank: TensorRank) -> Recurrent:
        value_heads, key_heads = map(len, self._by_value_head(1).heads(rank))
        inputs = (self.convolution_width - 1) * self._channels(key_heads, value_heads)
        return Recurrent(value_heads * self.key_size * self.value_size + inputs)

    def workspace_width(self) -> int:
        # A GPU's chunked form keeps about as much again as the buffers hold.
        values = self.value_heads * self.value_size
        return 4 * (self._channels(self.key_heads, self.value_heads) + values)

    def load(self, loader: Loader) -> "_LoadedDeltaNet":
        value_heads, key_heads = map(len, self._by_value_head(1).heads(loader.rank))
        channels, values = self._channels(key_heads, value_heads), value_heads * self.value_size
        taps = loader.replaceable("delta_convolution")
        return _LoadedDeltaNet(
            qkvz=loader.linear("delta_q", "delta_k", "delta_v", "delta_z"),
            ba=loader.linear("delta_b", "delta_a"),
            convolution=Convolution(by_tap(taps.weight), taps.site, self.activation),
            rule=DeltaRule(
                key_heads,
                value_heads,
                self.key_size,
                self.value_size,
                rates=loader.replaceable("delta_log_rates"),
                step_bias=loader.replaceable("delta_step_bias"),
            ),
            norm=loader.norm("delta_norm"),
            out=loader.linear("delta_out"),
            projected=loader.buffer("qkvz", channels + values),
            steps=loader.buffer("ba", 2 * value_heads),
            convolved=loader.buffer("convolved", channels),
            recalled=loader.buffer("attended", values),
        )


def by_tap(weight: Tensor) -> Tensor:
    """Turn a depthwise convolution's saved weight, [channels, 1, width], into `Convolution`'s."""
    return weight[:, 0].T.float().contiguous()


@dataclass(frozen=True)
class _LoadedDeltaNet:
    """One rank's heads of a `GatedDeltaNet`."""

    qkvz: Linear
    ba: Linear
    convolution: Convolution
    rule: DeltaRule
    norm: Norm
    out: Linear
    projected: Tensor
    steps: Tensor
    convolved: Tensor
    recalled: Tensor

    def run(
        self, ops: AnyBackend, x: Tensor, batch: Batch, cache: Cache | None, out: Tensor
    ) -> None:
        assert isinstance(cache, StateCache)
        rule, (width, channels) = self.rule, self.convolution.weight.shape
        boundary = rule.value_heads * rule.key_size * rule.value_size
        matrices = cache.columns(0, boundary)
        inputs = cache.columns(boundary, boundary + (width - 1) * channels)
        qkv, z = self.projected[:, :channels], self.projected[:, channels:]

        ops.project(x, self.qkvz, batch, self.projected)
        ops.project(x, self.ba, batch, self.steps)
        ops.convolve(qkv, self.convolution, inputs, batch, self.convolved)
        ops.delta_rule(self.convolved, self.steps, rule, matrices, batch, self.recalled)
        ops.normalize(self.recalled, self.norm, batch, self.recalled)
        ops.gate(self.recalled, z, "silu", batch)
        ops.project(self.recalled, self.out, batch, out)
