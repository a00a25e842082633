"""The ways in which tensor ranks divide one axis of a weight. This is plain arithmetic."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ...kernels.interface import ALL_IDS

_GRID = 32
"""Cuts at multiples of this split no kernel's block, and no rounding of activations."""


class TensorRank(NamedTuple):
    """One of the ranks that share each weight of a pipeline stage."""

    number: int = 0
    ranks: int = 1


def share(total: int, parts: int, index: int, unit: int = 1) -> range:
    """One of `parts` consecutive runs of whole units, as even as can be, the longer ones first."""
    if total < unit * parts:
        unit = 1
    size, extra = divmod(-(-total // unit), parts)
    start, stop = (unit * (i * size + min(i, extra)) for i in (index, index + 1))
    return range(start, min(stop, total))


@dataclass(frozen=True)
class Split:
    """An axis of `count` items, of which each rank needs at least one."""

    count: int
    noun: ClassVar[str] = "channels"
    """What the items are, for the refusal of more ranks than items."""

    def part(self, rank: TensorRank) -> range:
        """The indices along the axis that `rank` holds."""
        return share(self.count, rank.ranks, rank.number, _GRID)


@dataclass(frozen=True)
class Channels(Split):
    """The channels between two projections, which may be dealt out in any order."""

    read_by: str
    """The role whose inputs they are. Under act-order they are dealt out by its groups."""


@dataclass(frozen=True)
class Vocabulary(Split):
    """The rows of the embedding or the head. The last rank also has those that an adapter adds."""

    noun = "tokens"

    def part(self, rank: TensorRank) -> range:
        ids = super().part(rank)
        return range(ids.start, ALL_IDS.stop) if rank.number == rank.ranks - 1 else ids


@dataclass(frozen=True)
class QueryHeads(Split):
    """Attention's `count` query heads, which go with the KV head that they read.

    A rank gets whole KV groups, or part of one group when ranks outnumber the KV heads.
    """

    kv_heads: int
    head_size: int
    noun = "attention heads"

    def heads(self, rank: TensorRank) -> tuple[range, range]:
        """The query heads and the KV heads that `rank` holds."""
        group = self.count // self.kv_heads
        if rank.ranks <= self.kv_heads:
            kv_heads = share(self.kv_heads, rank.ranks, rank.number)
            return range(kv_heads.start * group, kv_heads.stop * group), kv_heads
        holders = [share(rank.ranks, self.kv_heads, head) for head in range(self.kv_heads)]
        head = next(head for head, ranks in enumerate(holders) if rank.number in ranks)
        queries = share(group, len(holders[head]), rank.number - holders[head].start)
        first = head * group
        return range(first + queries.start, first + queries.stop), range(head, head + 1)

    def part(self, rank: TensorRank) -> range:
        heads, _ = self.heads(rank)
        return range(heads.start * self.head_size, heads.stop * self.head_size)


@dataclass(frozen=True)
class KvHeads(QueryHeads):
    """The KV heads that each rank's query heads read. Several ranks may hold the same one."""

    def part(self, rank: TensorRank) -> range:
        _, heads = self.heads(rank)
        return range(heads.start * self.head_size, heads.stop * self.head_size)
