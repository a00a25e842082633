"""Grouped-query self-attention with rotary positions, over a paged KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import AnyBackend, Attention, Cache, Norm, PagedCache, Part
from .block import Block, Linear, Loader, SiteSpec
from .rope import Rope
from .splits import KvHeads, QueryHeads, TensorRank
from .state import PagedKv, SharedKv, State


@dataclass(frozen=True)
class SelfAttention(Block):
    """A self-attention block: o(softmax(scale * q(x) @ k(x).T) @ v(x)), with RoPE on q and k."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    window: int | None = None
    """The sliding window in tokens. None, or a size below 1, means full attention."""
    soft_cap: float | None = None
    qk_norm: bool = False
    """Whether each head's query and key are normalized before they are rotated."""
    qkv_bias: bool = False
    o_bias: bool = False
    interleaved_qkv: bool = False
    """Whether the fused QKV weight is interleaved by KV head, as in InternLM2.

    Its rows then repeat [the group's query heads, key, value] for each KV head.
    """
    output_gate: bool = False
    """Whether the output is multiplied by a sigmoid gate, as in Qwen3.5.

    The role `q_gate` shares q's module, in which each head's gate follows its query.
    """
    sinks: bool = False
    """Whether each head's softmax has one more, learned score with no value, as in gpt-oss."""
    value_norm: bool = False
    """Whether each head's value is normalized, with no weight."""
    values_from_keys: bool = False
    """Whether there is no `v`, and the values are k's outputs under the value norm."""
    kv_layer: int | None = None
    """The earlier layer whose keys and values this one reads. It then has no `k` and `v`."""
    looks_ahead: bool = False
    """Whether the tokens of an image see each other both ways."""

    @property
    def _kv_roles(self) -> tuple[str, ...]:
        if self.kv_layer is not None:
            return ()
        return ("k",) if self.values_from_keys else ("k", "v")

    def sites(self) -> Iterator[SiteSpec]:
        by_query = QueryHeads(self.heads, self.kv_heads, self.head_size)
        by_key = KvHeads(self.heads, self.kv_heads, self.head_size)
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        interleave = self.kv_heads if self.interleaved_qkv else 1
        linear = partial(SiteSpec, kind="linear", has_bias=self.qkv_bias, interleave=interleave)
        for_queries = partial(linear, shape=(queries, self.hidden_size), split_outputs=by_query)
        if self.output_gate:
            yield for_queries("q", interleave=self.heads)
            yield for_queries("q_gate", interleave=self.heads)
        else:
            yield for_queries("q")
        for role in self._kv_roles:
            yield linear(role, shape=(keys, self.hidden_size), split_outputs=by_key)
        if self.qk_norm:
            yield SiteSpec("q_norm", "norm", (self.head_size,))
        if self.qk_norm and self._kv_roles:
            yield SiteSpec("k_norm", "norm", (self.head_size,))
        if self.sinks:
            by_head = QueryHeads(self.heads, self.kv_heads, 1)
            yield SiteSpec("sinks", "parameter", (self.heads,), split_outputs=by_head)
        shape = self.hidden_size, queries
        yield SiteSpec("o", "linear", shape, self.o_bias, split_inputs=by_query)

    def _shape(self, rank: TensorRank) -> Attention:
        heads, kv_heads = QueryHeads(self.heads, self.kv_heads, self.head_size).heads(rank)
        sizes = len(heads), len(kv_heads), self.head_size
        window = self.window if self.window and self.window > 0 else None
        return Attention(*sizes, self.scale, window, self.soft_cap, self.looks_ahead)

    def state(self, rank: TensorRank) -> State:
        return PagedKv(self._shape(rank)) if self.kv_layer is None else SharedKv(self.kv_layer)

    def workspace_width(self) -> int:
        return (5 if self.output_gate else 4) * self.heads * self.head_size

    def load(self, loader: Loader) -> "_LoadedAttention":
        shape = self._shape(loader.rank)
        queries = shape.query_width
        has_keys = self.kv_layer is None
        keys = shape.kv_heads * shape.head_size if has_keys else 0
        gate_roles = ("q_gate",) if self.output_gate else ()
        projected = loader.buffer("qkv", queries + 2 * keys + queries * len(gate_roles))
        q, k, v, gates = projected.tensor_split([queries, queries + keys, queries + 2 * keys], 1)

        norms = []
        if self.values_from_keys and has_keys:  # This comes first, since k's own norm is in place.
            norms.append(_HeadNorm(k, loader.weightless_norm(self.head_size), v))
        if self.qk_norm:
            norms.append(_HeadNorm(q, loader.norm("q_norm"), q))
        if self.qk_norm and has_keys:
            norms.append(_HeadNorm(k, loader.norm("k_norm"), k))
        if self.value_norm and "v" in self._kv_roles:
            norms.append(_HeadNorm(v, loader.weightless_norm(self.head_size), v))
        return _LoadedAttention(
            shape=shape,
            inputs=loader.linear("q", *self._kv_roles, *gate_roles),
            norms=tuple(norms),
            sinks=loader.replaceable("sinks") if self.sinks else None,
            o=loader.linear("o"),
            angles=loader.angles(self.rope),
            projected=projected[:, : queries + keys] if self.values_from_keys else projected,
            rotated=projected[:, : queries + keys],
            qkv=projected[:, : queries + 2 * keys],
            gates=gates if self.output_gate else None,
            attended=loader.buffer("attended", queries),
        )


class _HeadNorm(NamedTuple):
    """A norm of each head of the queries, the keys or the values."""

    x: Tensor
    norm: Norm
    out: Tensor


@dataclass(frozen=True)
class _LoadedAttention:
    """One rank's heads of a `SelfAttention`.

    `projected`, `rotated`, `qkv` and `gates` are columns of one buffer of [q, k, v, gates].
    """

    shape: Attention
    inputs: Linear
    norms: tuple[_HeadNorm, ...]
    sinks: Part[Tensor] | None
    o: Linear
    angles: Tensor
    projected: Tensor
    rotated: Tensor
    qkv: Tensor
    gates: Tensor | None
    attended: Tensor

    def run(
        self, ops: AnyBackend, x: Tensor, batch: Batch, cache: Cache | None, out: Tensor
    ) -> None:
        assert isinstance(cache, PagedCache)
        ops.project(x, self.inputs, batch, self.projected)
        for heads, norm, normalized in self.norms:
            ops.normalize(heads, norm, batch, normalized)
        ops.rotate(self.rotated, self.angles, self.shape.head_size, batch)
        ops.attend(self.qkv, self.shape, cache, batch, self.attended, self.sinks)
        if self.gates is not None:
            ops.gate(self.attended, self.gates, "sigmoid", batch)
        ops.project(self.attended, self.o, batch, out)
