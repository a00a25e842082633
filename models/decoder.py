"""The one decoder: an embedding, a run of blocks on a residual stream, and a head.

- A step calls only back-end ops on fixed buffers, so that a back end can record it once and replay
  it for any batch. Collectives and media go through `ops.call`, which runs afresh each time.
- A block's output waits in `delta`, and the next norm adds it to `residual` in the same op.
- Tensor ranks sum their terms once for each block. A pipeline stage sends `residual` to the next.
- The head is outside the recording, because a step needs logits for only some of its tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..kernels.batch import Batch
from ..kernels.interface import AnyBackend, Norm, PagedCache, Step
from .checkpoint.base import BaseCheckpoint
from .checkpoint.load import Quantization, WeightLoader
from .collectives import Collectives
from .kv_groups import KvGroups
from .layers.block import LoadedBlock
from .media.overlay import OverlayWriter
from .parallel import Shard
from .spec import Sublayer

_WARMED_LOGITS = 128
"""The most rows of logits for which the head's kernels are compiled ahead of the first request."""


@dataclass(frozen=True)
class _LoadedSublayer:
    """A block on this rank, with the norms around it."""

    input_norm: Norm
    block: LoadedBlock
    output_norm: Norm | None


class Decoder:
    """One rank's shard of a model, with its weights in a back end."""

    def __init__(
        self,
        base: BaseCheckpoint,
        ops: AnyBackend,
        quantization: Quantization,
        max_tokens: int,
        shard: Shard,
        collectives: Collectives | None,
    ) -> None:
        """Load the shard's weights. `collectives` may be None if there is only one rank."""
        self.spec, self._ops, self._shard, self._collectives = base.spec, ops, shard, collectives
        self._hidden, self._residual, self._delta = (
            ops.buffer(max_tokens, self.spec.hidden_size) for _ in range(3)
        )
        self.kv_groups = KvGroups.of(self.spec)
        loader = WeightLoader(base, ops, quantization, shard, max_tokens)
        self._embedding, self._head = loader.tables()
        self._sublayers = [
            _load_sublayer(sublayer, loader.in_layer(index))
            for index, sublayer in shard.sublayers()
        ]
        self._norm = loader.norm("norm")
        self._angles = list(loader.rotary_angles.values())
        embeddings = self._residual if self._embedding else None
        self._write_overlays = OverlayWriter(ops, embeddings, self._angles, self.spec.rotary_axes)

    def bind(self, pages: int, block_tables: Tensor) -> Step:
        """Allocate a KV cache, and return the forward pass that uses it.

        `block_tables` has a table for each of `kv_groups`. The caller updates them in place.
        """
        columns, group_of = self.kv_groups.columns(self._shard), self.kv_groups.of_layer
        tensors = {
            column: self._ops.new_cache(column.shape, pages) for column in set(columns.values())
        }
        by_layer = {
            layer: PagedCache(tensors[column], block_tables[group_of[layer]].view(-1))
            for layer, column in columns.items()
        }
        caches = [
            by_layer[layer] if sublayer.block.state(self._shard.tensor_rank) else None
            for layer, sublayer in self._shard.sublayers()
        ]
        self._warm_up_head()
        return self._ops.record(lambda batch: self._forward(batch, caches))

    def logits(self, batch: Batch, rows: list[int]) -> Tensor:
        """Compute the next-token logits at some tokens of the last forward pass.

        `rows` holds those tokens' indices in the batch, in ascending order.
        """
        assert self._head is not None
        if len(rows) == len(batch):
            x = self._hidden[: len(rows)]
        else:
            x = self._hidden[self._ops.upload(np.array(rows))]
        logits = self._ops.logits(x, self._head, batch.select(rows))
        if self._collectives and self._shard.sizes.tensor > 1:
            logits = self._collectives.gather(logits)
        if cap := self.spec.logit_soft_cap:
            return torch.where(logits == -torch.inf, logits, cap * (logits / cap).tanh_())
        return logits

    def _forward(self, batch: Batch, caches: Sequence[PagedCache | None]) -> None:
        ops, x, residual, delta = self._ops, self._hidden, self._residual, self._delta
        if self._embedding:
            ops.embed(self._embedding, self.spec.embedding_scale, batch, residual, self._shard.ids)
            self._all_reduce(residual, batch)
        else:
            self._communicate(Collectives.recv, residual, batch)
        for angles in self._angles:
            angles.compute(ops, batch)
        if self.spec.tower:
            ops.call(self._write_overlays, batch)

        for index, (sublayer, cache) in enumerate(zip(self._sublayers, caches, strict=True)):
            ops.normalize(residual, sublayer.input_norm, batch, x, add=delta if index else None)
            sublayer.block.run(ops, x, batch, cache, delta)
            self._all_reduce(delta, batch)
            if sublayer.output_norm:
                ops.normalize(delta, sublayer.output_norm, batch, delta)

        # A stage before the last needs this op only for the sum that it leaves in `residual`.
        ops.normalize(residual, self._norm, batch, x, add=delta)
        if not self._head:
            self._communicate(Collectives.send, residual, batch)

    def _all_reduce(self, x: Tensor, batch: Batch) -> None:
        if self._shard.sizes.tensor > 1:
            self._communicate(Collectives.all_reduce, x, batch)

    def _communicate(
        self, collective: Callable[[Collectives, Tensor], None], x: Tensor, batch: Batch
    ) -> None:
        """Run a collective on the batch's rows of `x`, afresh in each replay of the step."""
        collectives = self._collectives
        assert collectives is not None
        self._ops.call(lambda batch: collective(collectives, x[: len(batch)]), batch)

    def _warm_up_head(self) -> None:
        """Compile the head's kernels before the first request, since the head is not recorded."""
        ops, x, head = self._ops, self._hidden, self._head
        if head is None:
            return
        rows, vocab_size = min(len(x), _WARMED_LOGITS), self.spec.vocab_size

        def project(batch: Batch) -> None:
            for width in (vocab_size, vocab_size + 1):  # An adapter may add tokens.
                ops.project(x, [head], batch, ops.buffer(rows, width, exact=True))

        ops.warm_up(project, rows)


def _load_sublayer(sublayer: Sublayer, loader: WeightLoader) -> _LoadedSublayer:
    return _LoadedSublayer(
        input_norm=loader.norm(sublayer.input_norm),
        block=sublayer.block.load(loader),
        output_norm=loader.norm(sublayer.output_norm) if sublayer.output_norm else None,
    )
