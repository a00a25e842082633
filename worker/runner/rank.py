"""One rank's part of the model, and the forward pass of a plan on it."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...kernels.batch import Batch
from ...kernels.interface import AnyBackend
from ...kernels.weights import AdapterWeights
from ...models.adapter.sharding import shard_adapter
from ...models.checkpoint.base import BaseCheckpoint
from ...models.collectives import Collectives
from ...models.decoder import Decoder
from ...models.parallel import Shard
from ..scheduler.plan import Plan
from ..settings import EngineSettings

SCORED_ROWS = 32
"""A prompt's logits exist only this many rows at a time."""


class Rank:
    def __init__(
        self,
        base: BaseCheckpoint,
        backend: AnyBackend,
        settings: EngineSettings,
        shard: Shard,
        peers: Collectives | None,
        pages: int,
    ) -> None:
        self._base, self.backend, self._shard = base, backend, shard
        torch.set_num_threads(settings.threads)
        self._decoder = Decoder(
            base, backend, settings.quantization, settings.step.tokens, shard, peers
        )
        torch.set_num_threads(backend.torch_threads(settings.threads))
        self._forward = self._decoder.bind(pages)
        _return_freed_memory()

    def pack(self, weights: AdapterWeights) -> Any:
        packed = self.backend.pack_adapter(shard_adapter(weights, self._base, self._shard))
        _return_freed_memory()
        return packed

    def run(self, plan: Plan, packed: Callable[[str], Any]) -> Iterator[Tensor]:
        """Yield the logits of the tasks that draw, if any do, and then each task's for its targets.

        Every rank must run this to its end. Only rank 0 gets whole logits.
        """
        for slot, digest in plan.installs:
            self.backend.install(slot, packed(digest) if digest else None)
        if not plan.tasks:
            return
        batch = Batch.of([task.chunk for task in plan.tasks])
        self._forward(batch)
        if not self._shard.is_last:
            return
        bounds = list(accumulate((len(task.chunk.token_ids) for task in plan.tasks), initial=0))
        if rows := [end - 1 for task, end in zip(plan.tasks, bounds[1:], strict=True) if task.draw]:
            yield self._decoder.logits(batch, rows)
        for task, start in zip(plan.tasks, bounds, strict=False):
            for first in range(0, len(task.targets), SCORED_ROWS):
                last = min(first + SCORED_ROWS, len(task.targets))
                yield self._decoder.logits(batch, list(range(start + first, start + last)))


def _return_freed_memory() -> None:
    """glibc would keep what loading has freed, for each thread that has loaded."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
