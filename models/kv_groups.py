"""Divides a model's attention layers into groups that share the KV cache's memory.

A layer with a sliding window needs only a sequence's last pages, and a layer without one needs them
all. To let both draw on one pool, the layers are dealt into groups of about equal bytes, each with
one window, one shape and its own block table. A page holds 16 tokens of one group. Gemma 3, with
five sliding layers to each full one, so has six groups, and a model whose layers are alike has one.

In memory, the cache is a few tensors, called *columns*, and a page has the same bytes in each. The
n-th layers of all groups share a column. They never collide in it, because a page belongs to one
group at a time.

Where layers differ in size, k layers of a group lie side by side in one page of a column. To such a
layer the column is k times as many pages of its own size, of which it uses every k-th. So the
group's block table holds page numbers times k, its *stride*, and no kernel knows of any of this.

A layer that reads another's pages is in no group. Recurrent layers have one more block table.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..kernels.interface import Attention
from .layers.splits import TensorRank
from .layers.state import PagedKv, Recurrent
from .parallel import Shard
from .spec import DecoderSpec

_MOST_PADDING = 0.1
"""The most that a sequence's pages may grow, as a share, by groups with too few layers.

Smaller groups waste less, but each group costs the scheduler time.
"""


class Place(NamedTuple):
    """Where a layer's keys and values lie in the KV cache."""

    column: int
    offset: int
    """The bytes before the layer's part of a page in that column."""


@dataclass(frozen=True)
class PageLayout:
    """How one rank stores a page."""

    columns: int
    column_bytes: int
    """The size of a page in one column."""
    places: Mapping[int, Place]
    """The place of each of the rank's layers that has pages."""
    strides: tuple[int, ...]
    """For each block table, the factor by which its entries are multiplied."""

    @property
    def page_bytes(self) -> int:
        return self.columns * self.column_bytes


class _Alike(NamedTuple):
    """Layers with one window and one shape."""

    window: int | None
    width: int
    """The size of a token's keys in one of the layers, on one rank."""
    layers: list[int]

    def groups(self, group_width: int) -> int:
        """How many groups the layers need, if a group's widths add up to at most `group_width`."""
        return -(-len(self.layers) // (group_width // self.width))


@dataclass(frozen=True)
class KvGroups:
    """The division of a model's attention layers into KV cache groups, the same on every rank."""

    windows: tuple[int | None, ...]
    """Each group's sliding window, or None."""
    of_layer: Mapping[int, int]
    """The group of each layer that has pages."""
    recurrent: bool
    """Whether any layer has a recurrent state. The block table of those layers is the last."""

    @property
    def tables(self) -> int:
        """The number of block tables that a sequence has."""
        return len(self.windows) + self.recurrent

    @staticmethod
    def of(spec: DecoderSpec, tensor_ranks: int = 1) -> "KvGroups":
        kinds = _alike(spec, tensor_ranks)
        group_width = _group_width(kinds, spec.max_length)
        windows: list[int | None] = []
        of_layer = {}
        for kind in kinds:
            groups = kind.groups(group_width)
            # Layers are assigned round-robin, so that each pipeline stage has about as many of each
            # group.
            for turn, layer in enumerate(kind.layers):
                of_layer[layer] = len(windows) + turn % groups
            windows += [kind.window] * groups
        states = (layer.mixer.state(TensorRank(0, 1)) for layer in spec.layers)
        recurrent = any(isinstance(state, Recurrent) for state in states)
        return KvGroups(tuple(windows), of_layer, recurrent)

    def layout(self, shard: Shard, page_bytes: Callable[[Attention], int]) -> PageLayout:
        """Lay out the pages of one rank. `page_bytes` gives the size of one layer's page."""
        sizes = {
            layer: page_bytes(state.attention)
            for layer, state in shard.states().items()
            if isinstance(state, PagedKv)
        }
        column_bytes = math.lcm(*sizes.values())
        filled, places, strides = Counter[int](), {}, [1] * self.tables
        for layer, size in sizes.items():
            group = self.of_layer[layer]
            places[layer] = Place(*divmod(filled[group], column_bytes))
            filled[group] += size
            strides[group] = column_bytes // size
        columns = -(-max(filled.values(), default=0) // column_bytes)
        return PageLayout(columns, column_bytes, places, tuple(strides))


def _alike(spec: DecoderSpec, tensor_ranks: int) -> list[_Alike]:
    """Sort the layers that have pages by their window and their shape."""
    layers = defaultdict[tuple[int | None, int, tuple[int, ...]], list[int]](list)
    for index, layer in enumerate(spec.layers):
        whole, part = (layer.mixer.state(TensorRank(0, ranks)) for ranks in (1, tensor_ranks))
        if isinstance(whole, PagedKv) and isinstance(part, PagedKv):
            shape = whole.attention.heads, whole.attention.kv_heads, whole.attention.head_size
            width = part.attention.kv_heads * part.attention.head_size
            layers[whole.window, width, shape].append(index)
    return [_Alike(window, width, indices) for (window, width, _), indices in layers.items()]


def _group_width(kinds: list[_Alike], max_length: int) -> int:
    """The largest group, as its layers' total width, whose waste is within `_MOST_PADDING`.

    That must hold for the shortest sequence, and for the longest, in which windows hardly count.
    """
    least = math.lcm(*(kind.width for kind in kinds))

    def cost(width: int, length: int) -> int:
        return sum(
            width * kind.groups(width) * min(kind.window or length, length) for kind in kinds
        )

    def wastes_little(width: int) -> bool:
        return all(cost(width, n) <= (1 + _MOST_PADDING) * cost(least, n) for n in (1, max_length))

    most = max((kind.width * len(kind.layers) for kind in kinds), default=least)
    return max(filter(wastes_little, range(least, most + least, least)))
