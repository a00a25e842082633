"""One rank's part of the model, and the forward pass of a plan on it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import SCORED_TOKENS, AnyBackend
from ...kernels.weights import AdapterWeights
from ...models.adapter.sharding import shard_adapter
from ...models.checkpoint.base import BaseCheckpoint
from ...models.collectives import Collectives
from ...models.decoder.decoder import Decoder
from ...models.heap import return_freed_memory
from ...models.parallel import Shard
from ..engine.memory_plan import MemoryPlan
from ..scheduler.plan import Plan, ScoredRun
from ..settings import EngineSettings
from .input_batch import InputBatch

PackedAdapters = Callable[[str], Any]
"""A function from a loaded adapter's digest to its weights, as packed for the back end."""


class Rank:
    """One process's shard of the weights, its part of the KV cache, and its copy of the batch.

    Logits take a collective, and so do the final states of a model with a tail. So all ranks of the
    last pipeline stage must ask for the same ones in the same order. Only rank 0 gets the logits of
    the whole vocabulary.
    """

    def __init__(
        self,
        base: BaseCheckpoint,
        backend: AnyBackend,
        settings: EngineSettings,
        shard: Shard,
        collectives: Collectives | None,
        memory: MemoryPlan,
    ) -> None:
        self._base, self.backend, self._shard = base, backend, shard
        self._collectives = collectives
        torch.set_num_threads(settings.threads)
        spare = memory.host_bytes  # The host cache is still empty.
        self._decoder = Decoder(
            base, backend, settings.quantization, memory.step.tokens, shard, collectives, spare
        )
        torch.set_num_threads(backend.torch_threads(settings.threads))
        if memory.slot_bytes:
            backend.reserve_slots(memory.slot_bytes)
        strides = self._decoder.table_strides
        self.inputs = InputBatch(backend, memory.step.sequences, strides, memory.max_model_len)
        self._forward = self._decoder.bind(memory.pages, self.inputs.block_tables, memory.states)
        return_freed_memory()

    def pack(self, weights: AdapterWeights) -> Any:
        """Lay out this rank's part of an adapter for the back end. Any thread may call it."""
        packed = self.backend.pack_adapter(shard_adapter(weights, self._base, self._shard))
        return_freed_memory()
        return packed

    def forward(self, plan: Plan, packed: PackedAdapters, drawn: Tensor | None = None) -> Batch:
        """Apply the plan's slot and row changes, and run its chunks through this rank's layers.

        `drawn` has the tokens that the step before has sampled. Only rank 0 gives it.
        """
        for slot, digest in plan.installs:
            self.backend.install(slot, packed(digest) if digest else None)
        self.inputs.update(plan)
        batch = self.inputs.next_batch(plan, self._tokens_to_embed(plan, drawn))
        if len(batch):
            self._forward(batch)
        return batch

    def _tokens_to_embed(self, plan: Plan, drawn: Tensor | None) -> Tensor | None:
        """Bring the last step's tokens from rank 0's device to those that have the embedding."""
        if not plan.earlier_draws:
            return None
        if self._collectives:
            if drawn is None:
                drawn = torch.empty(plan.earlier_draws, 2, device=self.backend.device)
            self._collectives.send_to_first_stage(drawn)
        return drawn if self._shard.is_first else None

    def final_states(self, batch: Batch, indices: list[int]) -> Tensor:
        """Compute the final hidden states of one of `Plan.pooled_groups`."""
        return self._decoder.final_states(batch, indices)

    def draw_logits(self, plan: Plan, batch: Batch) -> Tensor:
        """Compute the logits at the last token of each chunk that samples a token."""
        return self._decoder.logits(batch, plan.last_tokens())

    def prompt_logits(self, run: ScoredRun, batch: Batch) -> Iterator[Tensor]:
        """Yield the logits that score the prompt tokens `run.targets`, a few tokens at a time."""
        end = run.first + len(run.targets)
        for first in range(run.first, end, SCORED_TOKENS):
            yield self._decoder.logits(batch, list(range(first, min(first + SCORED_TOKENS, end))))

    def follow(self, plan: Plan, packed: PackedAdapters) -> None:
        """Run a follower's part of a step: the forward pass, and its share of what follows."""
        batch = self.forward(plan, packed)
        if not self._shard.is_last:
            return
        for _, indices in plan.pooled_groups():
            self.final_states(batch, indices)
        if plan.drawing:
            self.draw_logits(plan, batch)
        for run in plan.scored:
            for _ in self.prompt_logits(run, batch):
                pass
