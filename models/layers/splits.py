"""The ways in which tensor ranks divide one axis of a weight. This is plain arithmetic."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from ...kernels.interface import ALL_IDS
from ...kernels.weights import Index

_GRID = 32
"""The multiple at which an axis is cut among ranks.

Such a cut splits neither a kernel's block of inputs, nor a block of activations that are rounded to
int8 together.
"""


class TensorRank(NamedTuple):
    """A rank's position in its tensor parallel group: its number, and the group's size."""

    number: int = 0
    ranks: int = 1


def share(total: int, parts: int, index: int, unit: int = 1) -> range:
    """Divide range(total) into `parts` consecutive ranges, and return the one at `index`.

    The ranges are as even as possible, the longer ones first. They are cut at multiples of `unit`,
    unless `total` is too small for that.
    """
    if total < unit * parts:
        unit = 1
    size, extra = divmod(-(-total // unit), parts)
    start, stop = (unit * (i * size + min(i, extra)) for i in (index, index + 1))
    return range(start, min(stop, total))


@dataclass(frozen=True)
class Split:
    """A division of an axis of `count` items among tensor ranks. Each rank needs at least one."""

    count: int
    noun: ClassVar[str] = "channels"
    """The name of the items, for the error that is raised when there are more ranks than items."""

    def part(self, rank: TensorRank) -> range:
        """The indices along the axis that `rank` holds."""
        return share(self.count, rank.ranks, rank.number, _GRID)


@dataclass(frozen=True)
class Sections:
    """A division of an axis of consecutive sections, each with a size and a split of its own."""

    sizes: tuple[int, ...]
    splits: tuple[Split, ...]

    def part(self, rank: TensorRank) -> Index:
        """The indices along the axis that `rank` holds, which are its part of every section."""
        sections = zip(torch.arange(sum(self.sizes)).split(self.sizes), self.splits, strict=True)
        return torch.cat([indices[list(split.part(rank))] for indices, split in sections])


@dataclass(frozen=True)
class Channels(Split):
    """A split of the channels between two projections, as in an MLP.

    The channels may be assigned to ranks in any order.
    """

    read_by: str
    """The role of the projection that takes these channels as its inputs.

    Under act-order, the channels are assigned to ranks by that projection's quantization groups.
    """


@dataclass(frozen=True)
class Vocabulary(Split):
    """A split of the embedding's or head's rows. The last rank also gets rows that adapters add."""

    noun = "tokens"

    def part(self, rank: TensorRank) -> range:
        ids = super().part(rank)
        return range(ids.start, ALL_IDS.stop) if rank.number == rank.ranks - 1 else ids


@dataclass(frozen=True)
class QueryHeads(Split):
    """A split of attention's `count` query heads, which keeps each with the KV head that it reads.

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
    """A split that gives each rank the KV heads that its query heads read. Ranks may share one."""

    def part(self, rank: TensorRank) -> range:
        _, heads = self.heads(rank)
        return range(heads.start * self.head_size, heads.stop * self.head_size)
