"""How a model is cut among a replica's ranks. Plain arithmetic."""

from dataclasses import dataclass

from ..kernels.interface import ALL_IDS, Attention
from ..kernels.weights import EVERY
from .errors import ModelError
from .sites import Place
from .spec import DecoderSpec, LayerSpec

_UNIT = 32  # Cuts on this grid split no kernel's block, and no rounding of activations.


def share(total: int, parts: int, index: int, unit: int = 1) -> range:
    """One of `parts` consecutive runs of whole units, as even as can be, the longer ones first."""
    unit = unit if total >= unit * parts else 1
    size, extra = divmod(-(-total // unit), parts)
    start, stop = (unit * (i * size + min(i, extra)) for i in (index, index + 1))
    return range(start, min(stop, total))


@dataclass(frozen=True)
class Parallelism:
    tensor: int = 1
    pipeline: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    def shard(self, spec: DecoderSpec, rank: int) -> "Shard":
        """Rank 0 is in the last stage, where the logits are, since it is the one that samples."""
        mlps = [
            spec.experts.size if x.has_experts and spec.experts else spec.mlp_size
            for x in spec.layers
        ]
        if self.tensor > (most := min(spec.heads, spec.vocab_size, *mlps)):
            raise ModelError(
                f"--tensor-parallel-size is {self.tensor}, but each rank needs one of the model's "
                f"{spec.heads} attention heads; the sizes from 1 to {most} work."
            )
        if self.pipeline > len(spec.layers):
            raise ModelError(
                f"--pipeline-parallel-size is {self.pipeline}, but each stage needs one of the "
                f"model's layers; the sizes from 1 to {len(spec.layers)} work."
            )
        return Shard(spec, self, rank % self.tensor, self.pipeline - 1 - rank // self.tensor)

    def shards(self, spec: DecoderSpec) -> "list[Shard]":
        return [self.shard(spec, rank) for rank in range(self.ranks)]


@dataclass(frozen=True)
class Shard:
    """What one rank holds."""

    spec: DecoderSpec
    sizes: Parallelism
    tp_rank: int
    stage: int

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.sizes.pipeline - 1

    @property
    def layers(self) -> range:
        return share(len(self.spec.layers), self.sizes.pipeline, self.stage)

    @property
    def ids(self) -> range:
        """Its part of the vocabulary. The last rank also has whatever an adapter adds."""
        own = self.own(self.spec.vocab_size)
        return range(own.start, ALL_IDS.stop) if self.tp_rank == self.sizes.tensor - 1 else own

    def own(self, total: int) -> range:
        return share(total, self.sizes.tensor, self.tp_rank, _UNIT)

    def _heads(self) -> tuple[range, range]:
        """Query heads and KV heads: whole KV groups, or part of one when ranks outnumber them."""
        ranks, kv_heads = self.sizes.tensor, self.spec.kv_heads
        group = self.spec.heads // kv_heads
        if ranks <= kv_heads:
            own = share(kv_heads, ranks, self.tp_rank)
            return range(own.start * group, own.stop * group), own
        head = next(h for h in range(kv_heads) if self.tp_rank in share(ranks, kv_heads, h))
        peers = share(ranks, kv_heads, head)
        own = share(group, len(peers), self.tp_rank - peers.start)
        return range(head * group + own.start, head * group + own.stop), range(head, head + 1)

    def attention(self, layer: LayerSpec) -> Attention:
        spec, (heads, kv_heads) = self.spec, map(len, self._heads())
        cap = spec.attention_soft_cap
        return Attention(heads, kv_heads, spec.head_size, spec.attention_scale, layer.window, cap)

    def holds(self, place: Place) -> bool:
        if place.layer is not None:
            return place.layer in self.layers
        return self.is_first if place.role == "embedding" else self.is_last

    def cut(self, place: Place) -> tuple[slice, slice]:
        """The outputs and the inputs that it holds of a site's weight."""
        spec, role = self.spec, place.role.removeprefix("expert_")
        if self.sizes.tensor == 1:
            return EVERY, EVERY
        if role in ("embedding", "head"):
            own, unit = self.ids, 1
        elif role in ("q", "k", "v", "o"):
            own, unit = self._heads()[role in ("k", "v")], spec.head_size
        elif role in ("gate", "up", "down"):
            in_expert = place.expert is not None and spec.experts
            own, unit = self.own(in_expert.size if in_expert else spec.mlp_size), 1
        else:
            return EVERY, EVERY
        part = slice(own.start * unit, own.stop * unit)
        return (EVERY, part) if role in ("o", "down") else (part, EVERY)

    def adds_bias(self, place: Place) -> bool:
        """Where the ranks' products are summed, only one of them may."""
        return self.tp_rank == 0 or self.cut(place)[1] == EVERY
