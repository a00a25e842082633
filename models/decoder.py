"""The one decoder: an embedding, a run of blocks on a residual stream, and a head.

- A step calls only back-end ops on fixed buffers, so that a back end can record it once and replay
  it for any batch. Collectives and media go through `ops.call`, which runs afresh each time.
- A block's output waits in `delta`, and the next norm adds it to `residual` in the same op.
- Tensor ranks sum their terms once for each block. A pipeline stage sends `residual` to the next.
- The head is recorded by itself, because a step needs logits for only some of its tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..kernels.batch import Batch
from ..kernels.interface import AnyBackend, Cache, Head, Lookup, Norm, Step
from .caches import allocate_caches
from .checkpoint.base import BaseCheckpoint
from .checkpoint.load import Quantization, WeightLoader, pack_matrices
from .collectives import Collectives
from .kv_groups import KvGroups
from .layers.block import LoadedBlock
from .media.overlay import OverlayWriter
from .parallel import Shard
from .sites import SiteKey
from .spec import Sublayer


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
        spare_bytes: int = 0,
    ) -> None:
        """Load the shard's weights. `collectives` may be None if there is only one rank.

        `spare_bytes` is the host memory that loading may take, to work on several weights at once.
        """
        self.spec, self._ops, self._shard, self._collectives = base.spec, ops, shard, collectives
        self._hidden, self._residual, self._delta = (
            ops.buffer(max_tokens, self.spec.hidden_size) for _ in range(3)
        )
        self.kv_groups = KvGroups.of(self.spec)
        matrices = pack_matrices(base, ops, quantization, shard, spare_bytes)
        loader = WeightLoader(base, ops, matrices, shard, max_tokens)
        self._embedding, self._head = loader.tables()
        self._sublayers = [
            _load_sublayer(sublayer, loader.in_layer(index))
            for index, sublayer in shard.sublayers()
        ]
        self._norm = loader.norm("norm")
        self._common_sites = _outside_feed_forwards(base)
        self._logits: Head | None = None
        self._angles = list(loader.rotary_angles.values())
        embeddings = self._residual if self._embedding else None
        self._write_overlays = OverlayWriter(ops, embeddings, self._angles, self.spec.rotary_axes)

    def bind(self, pages: int, block_tables: Tensor, states: int = 0) -> Step:
        """Allocate KV pages and recurrent states, and return the forward pass that uses them.

        `block_tables` is [`kv_groups.tables`, ...]. The caller updates it in place.
        """
        by_layer = allocate_caches(
            self._ops, self.kv_groups, self._shard, block_tables, pages, states
        )
        caches = [
            by_layer[layer] if sublayer.block.state(self._shard.tensor_rank) else None
            for layer, sublayer in self._shard.sublayers()
        ]
        forward = self._ops.record(lambda batch: self._forward(batch, caches), self._common_sites)
        if self._head:
            self._logits = self._ops.record_head(self._hidden, self._head, self.spec.logit_soft_cap)
        return forward

    def logits(self, batch: Batch, rows: list[int]) -> Tensor:
        """Compute the next-token logits at some tokens of the last forward pass.

        `rows` holds those tokens' indices in the batch, in ascending order. The next call may
        overwrite the result.
        """
        assert self._logits is not None
        logits, shard = self._logits(batch, rows), self._shard
        if self._collectives is None or shard.sizes.tensor == 1:
            return logits
        # A back end may pad the logits, which only the last rank's open range of ids allows.
        return self._collectives.gather(logits[:, : len(shard.ids)].contiguous())

    def _forward(self, batch: Batch, caches: Sequence[Cache | None]) -> None:
        ops, x, residual, delta = self._ops, self._hidden, self._residual, self._delta
        if self._embedding:
            ops.embed(
                self._embedding, self.spec.embedding_scale, batch, residual, Lookup(self._shard.ids)
            )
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


def _outside_feed_forwards(base: BaseCheckpoint) -> list[int]:
    """The numbers of all sites but the feed-forwards', which PEFT leaves alone by default."""
    feed_forwards = {
        SiteKey(site.role, index)
        for index, layer in enumerate(base.spec.layers)
        for site in layer.feed_forward.sites()
    }
    return [site.number for key, site in base.site_map.sites.items() if key not in feed_forwards]


def _load_sublayer(sublayer: Sublayer, loader: WeightLoader) -> _LoadedSublayer:
    return _LoadedSublayer(
        input_norm=loader.norm(sublayer.input_norm),
        block=sublayer.block.load(loader),
        output_norm=loader.norm(sublayer.output_norm) if sublayer.output_norm else None,
    )
