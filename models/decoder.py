"""The one decoder. It calls only back-end ops, so a back end can record its step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ..kernels.batch import Batch
from ..kernels.interface import AnyBackend, Attention, Norm, Step
from .checkpoint.base import BaseCheckpoint
from .checkpoint.load import Linear, Quantization, WeightLoader
from .collectives import Collectives
from .layers.mlp import Mixture, Mlp
from .layers.rope import Rope
from .parallel import Shard

Buffers = Callable[[str, int], Tensor]

_MOST_LOGITS = 128  # Rows of them in one call.


@dataclass(frozen=True)
class Layer:
    attention: Attention
    rope: Rope
    attention_norm: Norm
    qkv: Linear
    q_norm: Norm | None
    k_norm: Norm | None
    o: Linear
    attention_out_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Mixture
    mlp_out_norm: Norm | None


class Decoder:
    """One rank's shard of it. `peers` is None when that is the whole."""

    def __init__(
        self,
        base: BaseCheckpoint,
        ops: AnyBackend,
        quantization: Quantization,
        max_tokens: int,
        shard: Shard,
        peers: Collectives | None,
    ) -> None:
        self.spec, self._ops, self._shard, self._peers = base.spec, ops, shard, peers
        self._buffer: Buffers = cache(lambda name, width: ops.buffer(max_tokens, width))
        self._hidden = self._buffer("hidden", self.spec.hidden_size)
        weights = WeightLoader(base, ops, quantization, shard)
        self._embedding, self._head = weights.tables()
        self._layers = [_load_layer(shard, index, weights, self._buffer) for index in shard.layers]
        self._norm = weights.norm("norm")
        self._rotaries = {
            rope: (
                torch.tensor(rope.frequencies).to(ops.device),
                ops.buffer(max_tokens, 2 * len(rope.frequencies[0]), exact=True),
            )
            for rope in {layer.rope for layer in self._layers}
        }
        self._axes = torch.tensor(self.spec.rotary_axes, dtype=torch.long).to(ops.device)

    def bind(self, pages: int) -> Step:
        """Allocate a KV cache, and return the forward pass that uses it."""
        caches = [self._ops.new_cache(layer.attention, pages) for layer in self._layers]
        self._rehearse()
        return self._ops.record(lambda batch: self._forward(batch, caches))

    def _rehearse(self) -> None:
        """The head and the experts run outside the recording."""
        ops, x = self._ops, self._hidden
        rows, width = min(len(x), _MOST_LOGITS), self.spec.vocab_size

        def head(batch: Batch) -> None:
            if self._head:
                for own in (width, width + 1):  # An adapter may add tokens.
                    ops.project(x, [self._head], batch, ops.buffer(rows, own, exact=True))

        ops.rehearse(head, rows)
        for layer in self._layers:
            if isinstance(layer.mlp, Mixture):
                out = self._buffer("delta", x.shape[1])
                ops.rehearse(partial(layer.mlp.experts[0].run, ops, x, out=out), len(x))

    def _forward(self, batch: Batch, caches: Sequence[Tensor]) -> None:
        ops, x = self._ops, self._hidden
        residual, delta = (self._buffer(name, x.shape[1]) for name in ("residual", "delta"))
        if self._embedding:
            ops.embed(self._embedding, self.spec.embedding_scale, batch, residual, self._shard.ids)
            self._sum_over_ranks(residual, batch)
        else:
            self._communicate(Collectives.receive, residual, batch)
        for rope, (frequencies, angles) in self._rotaries.items():
            ops.angles(frequencies, rope.gain, batch, angles)
        if self.spec.tower:
            ops.call(partial(self._overlay, residual), batch)
        for index, (layer, kv_cache) in enumerate(zip(self._layers, caches, strict=True)):
            ops.normalize(residual, layer.attention_norm, batch, x, add=delta if index else None)
            self._attend(layer, kv_cache, x, batch, delta)
            self._sum_over_ranks(delta, batch)
            self._normalize(delta, layer.attention_out_norm, batch)
            ops.normalize(residual, layer.mlp_norm, batch, x, add=delta)
            layer.mlp.run(ops, x, batch, delta)
            self._sum_over_ranks(delta, batch)
            self._normalize(delta, layer.mlp_out_norm, batch)
        ops.normalize(residual, self._norm, batch, x, add=delta)
        if not self._head:  # An earlier stage needs that last op only for its sum.
            self._communicate(Collectives.send_on, residual, batch)

    def _overlay(self, residual: Tensor, batch: Batch) -> None:
        """Write the towers' embeddings, and M-RoPE's angles, over those of the tokens."""
        places = []
        for first, overlay in batch.overlays:
            for offset, rows in overlay.embeddings if self._embedding else ():
                residual[first + offset :][: len(rows)] = self._ops.upload(rows)
            if overlay.axes is not None:
                tokens = np.arange(first, first + len(overlay.axes))
                places.append(np.column_stack([overlay.axes, batch.rotary_sets[tokens], tokens]))
        if places:
            table = self._ops.upload(np.concatenate(places))
            for rope, (frequencies, angles) in self._rotaries.items():
                turns = table[:, self._axes] * frequencies[table[:, 3]]
                angles[table[:, 4]] = rope.gain * torch.cat([turns.cos(), turns.sin()], 1)

    def _attend(self, layer: Layer, kv_cache: Tensor, x: Tensor, batch: Batch, out: Tensor) -> None:
        ops, shape = self._ops, layer.attention
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        qkv, attended = self._buffer("qkv", queries + 2 * keys), self._buffer("attended", queries)
        ops.project(x, layer.qkv, batch, qkv)
        self._normalize(qkv[:, :queries], layer.q_norm, batch)
        self._normalize(qkv[:, queries : queries + keys], layer.k_norm, batch)
        ops.rotate(qkv[:, : queries + keys], self._rotaries[layer.rope][1], shape.head_size, batch)
        ops.attend(qkv, shape, kv_cache, batch, attended)
        ops.project(attended, layer.o, batch, out)

    def _normalize(self, x: Tensor, norm: Norm | None, batch: Batch) -> None:
        if norm:
            self._ops.normalize(x, norm, batch, x)

    def _sum_over_ranks(self, x: Tensor, batch: Batch) -> None:
        if self._shard.sizes.tensor > 1:
            self._communicate(Collectives.sum, x, batch)

    def _communicate(
        self, collective: Callable[[Collectives, Tensor], None], x: Tensor, batch: Batch
    ) -> None:
        peers = self._peers
        assert peers is not None
        self._ops.call(lambda batch: collective(peers, x[: len(batch)]), batch)

    def logits(self, batch: Batch, rows: list[int]) -> Tensor:
        """The logits after some tokens of the last forward pass. `rows` ascends."""
        assert self._head is not None
        every = len(rows) == len(batch)
        x = self._hidden[slice(len(rows)) if every else self._ops.upload(np.array(rows))]
        logits = self._ops.logits(x, self._head, batch.select(rows))
        if self._peers and self._shard.sizes.tensor > 1:
            logits = self._peers.gather_columns(logits)
        if cap := self.spec.logit_soft_cap:
            return torch.where(logits == -torch.inf, logits, cap * (logits / cap).tanh_())
        return logits


def _load_layer(shard: Shard, index: int, weights: WeightLoader, buffer: Buffers) -> Layer:
    def mlp(prefix: str, size: int, expert: int | None = None) -> Mlp:
        gate_up = weights.linear(index, f"{prefix}gate", f"{prefix}up", expert=expert)
        down = weights.linear(index, f"{prefix}down", expert=expert)
        size = len(shard.own(size))
        buffers = buffer("expanded", 2 * size), buffer("activated", size)
        return Mlp(gate_up, down, spec.activation, *buffers)

    def feed_forward() -> Mlp | Mixture:
        if not (layer.has_experts and (mixture := spec.experts)):
            return mlp("", spec.mlp_size)
        router = weights.linear(index, "router")
        experts = tuple(mlp("expert_", mixture.size, expert) for expert in range(mixture.count))
        return Mixture(mixture, router, experts, buffer("scores", mixture.count))

    spec, layer = shard.spec, shard.spec.layers[index]
    return Layer(
        attention=shard.attention(layer),
        rope=layer.rope,
        attention_norm=weights.norm("attention_norm", index),
        qkv=weights.linear(index, "q", "k", "v"),
        q_norm=weights.optional_norm("q_norm", index),
        k_norm=weights.optional_norm("k_norm", index),
        o=weights.linear(index, "o"),
        attention_out_norm=weights.optional_norm("attention_out_norm", index),
        mlp_norm=weights.norm("mlp_norm", index),
        mlp=feed_forward(),
        mlp_out_norm=weights.optional_norm("mlp_out_norm", index),
    )
