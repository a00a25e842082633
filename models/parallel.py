"""How a model is cut among a replica's ranks: layers by pipeline stage, weights by tensor rank.

A layer that reads another's KV cache must be in that layer's stage. So the last stage starts no
later than the first shared cache, and the other stages divide the layers before it.

Each site says how its own axes are split (`layers/splits.py`). This module applies that to a rank.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ..kernels.weights import EVERY, Index
from .errors import ModelError
from .layers.splits import Sections, Split, TensorRank, Vocabulary, share
from .layers.state import State
from .sites import Site
from .spec import DecoderSpec


@dataclass(frozen=True)
class Parallelism:
    """The tensor parallel and pipeline parallel sizes of a replica."""

    tensor: int = 1
    pipeline: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    def shard(self, spec: DecoderSpec, rank: int) -> "Shard":
        """Return the shard that `rank` holds. Raises ModelError if there are too many ranks.

        Rank 0 samples, so it is in the last stage, where the logits are.
        """
        coarsest = min(_splits(spec), key=lambda split: split.count)
        if self.tensor > coarsest.count:
            raise ModelError(
                f"--tensor-parallel-size is {self.tensor}, but each rank needs one of the model's "
                f"{coarsest.count} {coarsest.noun}; the sizes from 1 to {coarsest.count} work."
            )
        # Two stages always work, since the first may hold the embeddings alone.
        if self.pipeline > (most := max(len(spec.layers), 2)):
            raise ModelError(
                f"--pipeline-parallel-size is {self.pipeline}, but each stage needs one of the "
                f"model's layers; the sizes from 1 to {most} work."
            )
        shared = spec.first_shared_cache
        if shared is not None and self.pipeline > (most := max(shared + 1, 2)):
            raise ModelError(
                f"--pipeline-parallel-size is {self.pipeline}, but the layers from {shared} on "
                f"share KV caches, and must be in one stage; the sizes from 1 to {most} work."
            )
        return Shard(spec, self, rank % self.tensor, self.pipeline - 1 - rank // self.tensor)

    def shards(self, spec: DecoderSpec) -> "list[Shard]":
        return [self.shard(spec, rank) for rank in range(self.ranks)]


@dataclass(frozen=True)
class Shard:
    """The part of a model that one rank holds."""

    spec: DecoderSpec
    sizes: Parallelism
    tp_rank: int
    """The rank's number among the tensor ranks of its stage."""
    stage: int

    @property
    def is_first(self) -> bool:
        """Whether the shard is in the first pipeline stage, which has the embedding."""
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        """Whether the shard is in the last pipeline stage, which has the head."""
        return self.stage == self.sizes.pipeline - 1

    @property
    def tensor_rank(self) -> TensorRank:
        return TensorRank(self.tp_rank, self.sizes.tensor)

    @property
    def layers(self) -> range:
        count, stages = len(self.spec.layers), self.sizes.pipeline
        last_start = min(share(count, stages, stages - 1).start, count - 1)
        if self.spec.first_shared_cache is not None:
            last_start = min(last_start, self.spec.first_shared_cache)
        if self.is_last:
            return range(last_start, count)
        return share(last_start, stages - 1, self.stage)

    @property
    def ids(self) -> range:
        """The token ids whose rows of the embedding or head this shard holds.

        The last tensor rank's range is open-ended, for tokens that adapters add.
        """
        return Vocabulary(self.spec.vocab_size).part(self.tensor_rank)

    def states(self) -> dict[int, State]:
        """The state of each of the shard's layers whose mixer keeps one, by the layer's index."""
        states = {
            index: self.spec.layers[index].mixer.state(self.tensor_rank) for index in self.layers
        }
        return {index: state for index, state in states.items() if state}

    def holds(self, site: Site) -> bool:
        if site.layer is not None:
            return site.layer in self.layers
        return self.is_last if site.spec.role in ("norm", "head") else self.is_first

    def cut(self, site: Site) -> tuple[Index, Index]:
        """The indices of a site's outputs and inputs that this shard holds."""
        return self._part(site.spec.split_outputs), self._part(site.spec.split_inputs)

    def adds_bias(self, site: Site) -> bool:
        """Whether this shard adds the site's bias.

        Where the ranks' outputs are summed, only one rank may add it.
        """
        return self.tp_rank == 0 or site.spec.split_inputs is None

    def _part(self, split: Split | Sections | None) -> Index:
        if split is None or self.sizes.tensor == 1:
            return EVERY
        part = split.part(self.tensor_rank)
        return slice(part.start, part.stop) if isinstance(part, range) else part


def _splits(spec: DecoderSpec) -> Iterator[Split]:
    for _, site in spec.sites():
        for split in filter(None, (site.split_outputs, site.split_inputs)):
            yield from split.splits if isinstance(split, Sections) else [split]
