"""The one decoder: an embedding, layers on a residual stream, and a head.

- A step calls only back-end ops on fixed buffers, so that a back end can record it once and replay
  it for any batch. Collectives go through `ops.call`, which runs afresh each time.
- A pipeline stage sends the residual stream to the next, with the layers' own inputs if there are
  any. So only the first stage needs the tokens.
- The head is recorded by itself, because a step needs logits for only some of its tokens. So is the
  tail, which is the layers whose work only the head needs. Pooling reads the head's input.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import AnyBackend, Cache, Head, Lookup, Step
from ..caches import allocate_caches
from ..checkpoint.base import BaseCheckpoint
from ..checkpoint.load import Quantization, WeightLoader, pack_matrices
from ..collectives import Collectives
from ..kv_groups import KvGroups
from ..media.overlay import Overlays
from ..parallel import Shard
from ..sites import SiteKey
from .residual import ResidualStream
from .tail import Tail, tail_start


@dataclass(frozen=True)
class _Link:
    """A rank's collectives, as ops of a step.

    Layers refer to this and not to the decoder, so that no cycle keeps a closed engine's weights.
    """

    ops: AnyBackend
    collectives: Collectives | None
    tensor_ranks: int

    def all_reduce(self, x: Tensor, batch: Batch) -> None:
        if self.tensor_ranks > 1:
            self.run(Collectives.all_reduce, x, batch)

    def run(
        self, collective: Callable[[Collectives, Tensor], None], x: Tensor, batch: Batch
    ) -> None:
        """Run a collective on the batch's rows of `x`, afresh in each replay of the step."""
        collectives = self.collectives
        assert collectives is not None
        self.ops.call(lambda batch: collective(collectives, x[: len(batch)]), batch)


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
        spare_bytes: int = 0,
    ) -> None:
        """Load the shard's weights. `collectives` may be None if there is only one rank.

        `spare_bytes` is the host memory that loading may take, to work on several weights at once.
        """
        self.spec, self._ops, self._shard, self._collectives = base.spec, ops, shard, collectives
        self._link = _Link(ops, collectives, shard.sizes.tensor)
        self.kv_groups = KvGroups.of(self.spec, shard.sizes.tensor)
        self.table_strides = self.kv_groups.layout(shard, ops.page_bytes).strides
        matrices = pack_matrices(base, ops, quantization, shard, spare_bytes)
        loader = WeightLoader(base, ops, matrices, shard, max_tokens)
        self._embedding, self._head = loader.tables()
        self._lookup = Lookup(shard.ids, self.spec.token_aliases)
        layers = range(shard.layers.start, min(shard.layers.stop, tail_start(self.spec)))
        self._stream = ResidualStream(loader, layers, self._link.all_reduce)
        residual, inputs = self._stream.values, self.spec.layer_inputs
        self._layer_inputs = inputs.load(loader) if inputs and shard.is_first else None
        self._between_stages = [residual, inputs.buffer(loader)] if inputs else [residual]
        self._tail = (
            Tail(loader, residual, self._link.all_reduce) if layers != shard.layers else None
        )
        self._norm = loader.norm("norm")
        self._common_sites = _outside_feed_forwards(base)
        self._logits: Head | None = None
        self._angles = list(loader.rotary_angles.values())
        tower = self.spec.tower
        self._overlays = Overlays(ops, tower, shard, self._angles, max_tokens) if tower else None

    def bind(self, pages: int, block_tables: Tensor, states: int = 0) -> Step:
        """Allocate KV pages and recurrent states, and return the forward pass that uses them.

        `block_tables` is [`kv_groups.tables`, ...]. The caller updates it in place, and multiplies
        each table's entries by its factor in `table_strides`.
        """
        ops = self._ops
        caches = allocate_caches(ops, self.kv_groups, self._shard, block_tables, pages, states)
        forward = ops.record(lambda batch: self._forward(batch, caches), self._common_sites)
        if self._tail:
            self._tail.record(caches, self._common_sites)
        if self._head:
            last = self._tail.stream if self._tail else self._stream
            self._logits = ops.record_head(last.normalized, self._head, self.spec.logit_soft_cap)
        if overlays := self._overlays:
            return lambda batch: forward(overlays.stage(batch))
        return forward

    def logits(self, batch: Batch, rows: list[int]) -> Tensor:
        """Compute the next-token logits at some tokens of the last forward pass.

        `rows` holds those tokens' indices in the batch, in ascending order. The next call may
        overwrite the result.
        """
        assert self._logits is not None
        if self._tail:
            batch, rows = self._tail.run(batch, rows), list(range(len(rows)))
        logits, shard = self._logits(batch, rows), self._shard
        if self._collectives is None or shard.sizes.tensor == 1:
            return logits
        # A back end may pad the logits, which only the last rank's open range of ids allows.
        return self._collectives.gather(logits[:, : len(shard.ids)].contiguous())

    def final_states(self, batch: Batch, rows: list[int]) -> Tensor:
        """Copy the normalized final states of some tokens of the last forward pass, as float32.

        `rows` is as for `logits`. The head does not run.
        """
        if self._tail is None:
            return self._stream.normalized.index_select(0, self._ops.upload(np.array(rows))).float()
        tail, pieces = self._tail, []
        for start in range(0, len(rows), tail.most_tokens):
            count = len(tail.run(batch, rows[start : start + tail.most_tokens]))
            pieces.append(tail.stream.normalized[:count].to(torch.float32, copy=True))
        return torch.cat(pieces)

    def _forward(self, batch: Batch, caches: Mapping[int, Cache]) -> None:
        ops, stream, residual = self._ops, self._stream, self._stream.values
        if self._embedding:
            ops.embed(self._embedding, self.spec.embedding_scale, batch, residual, self._lookup)
            self._link.all_reduce(residual, batch)
        else:
            for buffer in self._between_stages:
                self._link.run(Collectives.recv, buffer, batch)
        for angles in self._angles:
            angles.compute(ops, batch)
        if self._overlays:
            self._overlays.replace_inputs(residual, batch)
        if self._layer_inputs:
            self._layer_inputs.compute(ops, residual, batch, self._lookup, self._link.all_reduce)

        for index in stream.layers:
            stream.run_layer(index, batch, caches.get(index))
            if self._overlays:
                self._overlays.add_deep(index, residual, batch)

        stream.read(self._norm if self._head and not self._tail else None, batch)
        if not self._head:
            for buffer in self._between_stages:
                self._link.run(Collectives.send, buffer, batch)


def _outside_feed_forwards(base: BaseCheckpoint) -> list[int]:
    """The numbers of all sites but the feed-forwards', which PEFT leaves alone by default."""
    feed_forwards = {
        SiteKey(site.role, index)
        for index, layer in enumerate(base.spec.layers)
        for block in layer.blocks()[1:]
        for site in block.sites()
    }
    return [site.number for key, site in base.site_map.sites.items() if key not in feed_forwards]
