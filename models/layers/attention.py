"""Grouped-query self-attention with rotary positions, over a paged KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import AnyBackend, Attention, Cache, Norm, PagedCache
from .block import Block, Linear, Loader, SiteSpec
from .rope import Rope
from .splits import KvHeads, QueryHeads, TensorRank
from .state import PagedKv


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

    def sites(self) -> Iterator[SiteSpec]:
        by_query = QueryHeads(self.heads, self.kv_heads, self.head_size)
        by_key = KvHeads(self.heads, self.kv_heads, self.head_size)
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        for role, outputs, split in (
            ("q", queries, by_query),
            ("k", keys, by_key),
            ("v", keys, by_key),
        ):
            yield SiteSpec(
                role,
                "linear",
                (outputs, self.hidden_size),
                self.qkv_bias,
                split_outputs=split,
                interleave=self.kv_heads if self.interleaved_qkv else 1,
            )
        if self.qk_norm:
            yield SiteSpec("q_norm", "norm", (self.head_size,))
            yield SiteSpec("k_norm", "norm", (self.head_size,))
        shape = self.hidden_size, queries
        yield SiteSpec("o", "linear", shape, self.o_bias, split_inputs=by_query)

    def state(self, rank: TensorRank) -> PagedKv:
        heads, kv_heads = QueryHeads(self.heads, self.kv_heads, self.head_size).heads(rank)
        shape = len(heads), len(kv_heads), self.head_size
        window = self.window if self.window and self.window > 0 else None
        return PagedKv(Attention(*shape, self.scale, window, self.soft_cap))

    def workspace_width(self) -> int:
        return 4 * self.heads * self.head_size

    def load(self, loader: Loader) -> "_LoadedAttention":
        shape = self.state(loader.rank).attention
        return _LoadedAttention(
            shape=shape,
            qkv=loader.linear("q", "k", "v"),
            qk_norms=(loader.norm("q_norm"), loader.norm("k_norm")) if self.qk_norm else None,
            o=loader.linear("o"),
            angles=loader.angles(self.rope),
            projected=loader.buffer("qkv", (shape.heads + 2 * shape.kv_heads) * shape.head_size),
            attended=loader.buffer("attended", shape.heads * shape.head_size),
        )


@dataclass(frozen=True)
class _LoadedAttention:
    """One rank's heads of a `SelfAttention`."""

    shape: Attention
    qkv: Linear
    qk_norms: tuple[Norm, Norm] | None
    o: Linear
    angles: Tensor
    projected: Tensor
    attended: Tensor

    def run(
        self, ops: AnyBackend, x: Tensor, batch: Batch, cache: Cache | None, out: Tensor
    ) -> None:
        assert isinstance(cache, PagedCache)
        shape, qkv = self.shape, self.projected
        keys_start = shape.heads * shape.head_size
        keys_end = keys_start + shape.kv_heads * shape.head_size
        ops.project(x, self.qkv, batch, qkv)
        if self.qk_norms:
            queries, keys = qkv[:, :keys_start], qkv[:, keys_start:keys_end]
            ops.normalize(queries, self.qk_norms[0], batch, queries)
            ops.normalize(keys, self.qk_norms[1], batch, keys)
        ops.rotate(qkv[:, :keys_end], self.angles, shape.head_size, batch)
        ops.attend(qkv, shape, cache, batch, self.attended)
        ops.project(self.attended, self.o, batch, out)
