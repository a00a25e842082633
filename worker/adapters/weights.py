"""An adapter's weights in host memory, and the reading of them on every rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...kernels.interface import AnyBackend
from ...kernels.weights import AdapterWeights, Footprint
from ...models.adapter.loader import read_adapter
from ...models.checkpoint.base import BaseCheckpoint
from ...models.errors import AdapterError
from ...models.media.tower import TowerChanges
from ...models.tasks.head import TaskHead
from ..engine.request import AdapterRef
from ..runner.leader import Followers
from ..scheduler.slots import Capacity


@dataclass(frozen=True)
class LoadedAdapter:
    """An adapter whose weights are ready for a slot on every rank."""

    ref: AdapterRef
    packed: Any
    """Rank 0's share of the weights, in its back end's layout."""
    footprint: Footprint
    release: Callable[[], None] = lambda: None
    """A callback that frees the other ranks' shares of the weights."""
    tower: TowerChanges = field(default_factory=dict)
    """What the adapter changes in the media tower."""
    task_head: TaskHead | None = None
    """The layers that follow pooling, in a classifier or an embedder."""
    why_text_only: str = ""
    """The reason why the adapter takes no media, if only its weights show that."""


@dataclass(frozen=True)
class WeightReader:
    """Reads and packs an adapter on rank 0, while the other ranks do the same."""

    base: BaseCheckpoint
    backend: AnyBackend
    capacity: Capacity
    pack: Callable[[AdapterWeights], Any]
    followers: Followers

    def read(self, ref: AdapterRef) -> LoadedAdapter:
        """Load an adapter's weights on every rank, and block until all ranks hold them.

        If this raises, no rank holds them.
        """
        with self.followers.loading(ref):
            adapter = read_adapter(ref.folder, self.base, ref.starts_file)
            # The token ids of the adapter's requests were checked against the vocabulary size that
            # was registered.
            if adapter.weights.vocab_size != ref.vocab_size:
                raise AdapterError("Its files have changed since it was registered.")
            footprint = adapter.footprint(self.backend.dtype)
            self.capacity.require_room(footprint)
            footprint = self._with_padding(adapter.weights, footprint)
            packed = self.pack(adapter.weights)
        release = partial(self.followers.drop, ref.digest)
        why_text_only = adapter.config.why_text_only(adapter)
        return LoadedAdapter(
            ref, packed, footprint, release, adapter.tower, adapter.task_head, why_text_only
        )

    def _with_padding(self, weights: AdapterWeights, footprint: Footprint) -> Footprint:
        """Add the back end's padding to a footprint that fits, up to all the room that there is.

        Registration does not know the padding, so padding must not refuse an adapter. One that
        takes all the room runs alone, and the slots' memory has a sixteenth to spare for it.
        """
        padded = self.backend.slot_footprint(weights, footprint)
        if self.capacity.holds([padded]):
            return padded
        tables = footprint.table_bytes
        return Footprint(self.capacity.bytes - sum(tables.values()), tables)
