"""The tail of a model: its last layers, if they keep nothing and read only earlier layers' caches.

No later token depends on what such a layer computes for a token. So the tail runs with the head,
for only the tokens whose logits or final states are asked for. In Gemma 4 E2B, a prompt's other
tokens thus skip 20 of 35 layers.

- The forward pass has already written the keys and values of all the step's tokens. So any run of
  a chunk's tokens can be a chunk of its own in the tail.
- The tail copies its tokens' rows to buffers of its own, since a step may ask for logits again.
  It embeds nothing, so in its batch a token's id is its row in the forward pass.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import Cache, Step
from ..checkpoint.load import WeightLoader
from ..layers.attention import SelfAttention
from ..layers.block import AllReduce
from ..spec import DecoderSpec, LayerSpec
from .residual import ResidualStream


def tail_start(spec: DecoderSpec) -> int:
    """The index of the tail's first layer, or the number of layers if there is no tail."""
    start = len(spec.layers)
    while start and _only_reads(spec.layers[start - 1]):
        start -= 1
    return start


def _only_reads(layer: LayerSpec) -> bool:
    mixer = layer.mixer
    # A token that looks ahead needs the rest of its image in the same chunk.
    return isinstance(mixer, SelfAttention) and mixer.kv_layer is not None and not mixer.looks_ahead


class Tail:
    """One rank's part of the tail, with the final norm."""

    def __init__(self, loader: WeightLoader, residual: Tensor, all_reduce: AllReduce) -> None:
        """Load the layers. `loader` and `residual` are those of the forward pass."""
        spec, tokens = loader.base.spec, loader.ops.tail_tokens(loader.max_tokens)
        own = replace(loader, max_tokens=tokens, buffers={}, rotary_angles={})
        self._ops, self._norm = loader.ops, loader.norm("norm")
        self.most_tokens = tokens
        """The most tokens that one `run` takes."""
        self.stream = ResidualStream(own, range(tail_start(spec), len(spec.layers)), all_reduce)
        self._angles = list(own.rotary_angles.values())
        self._copies = [(residual, self.stream.values)]
        if spec.layer_inputs:
            self._copies.append((spec.layer_inputs.buffer(loader), spec.layer_inputs.buffer(own)))
        self._replay: Step | None = None

    def record(self, caches: Mapping[int, Cache], common_sites: list[int]) -> None:
        # The recording must not refer to the tail, or a cycle would keep a closed engine's weights.
        ops, stream, norm = self._ops, self.stream, self._norm
        copies, all_angles = self._copies, self._angles

        def forward(batch: Batch) -> None:
            for source, copy in copies:
                ops.take_rows(source, batch, copy)
            for angles in all_angles:
                angles.compute(ops, batch)
            for index in stream.layers:
                stream.run_layer(index, batch, caches[index])
            stream.read(norm, batch)

        self._replay = ops.record_tail(forward, common_sites)

    def run(self, batch: Batch, rows: list[int]) -> Batch:
        """Run the tail on some tokens of the last forward pass, and return the batch of those."""
        assert self._replay is not None
        if len(rows) == len(batch):
            batch = replace(batch, token_ids=np.array(rows, np.int32), drawn=None)
        else:
            batch = _only(batch, rows)
        self._replay(batch)
        return batch


def _only(batch: Batch, rows: list[int]) -> Batch:
    """The batch of the tokens at these ascending indices, with a chunk for each run of them."""
    tokens = np.array(rows)
    chunk_of = np.searchsorted(batch.chunks[:, 0], tokens, side="right") - 1
    continues = (np.diff(tokens) == 1) & (np.diff(chunk_of) == 0)
    starts = np.flatnonzero(np.append(True, ~continues))
    counts, positions = np.diff(starts, append=len(rows)), batch.positions[tokens]
    fields = [starts, counts, positions[starts], batch.chunks[chunk_of[starts], 3]]
    return Batch(
        [batch.slots[row] for row in rows],
        tokens.astype(np.int32),
        positions,
        batch.rotary_sets[tokens],
        np.stack(fields, 1).astype(np.int32),
    )
