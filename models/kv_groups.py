"""Divides a model's attention layers into groups that share the KV cache's memory.

A layer with a sliding window needs only a sequence's last pages, and a layer without one needs them
all. To let both draw on one pool, the layers are dealt into groups of about equal size, each with
one window and its own block table. A page holds 16 tokens of one group.

In memory, the n-th layers of all groups share one tensor, which is called a *column*. They never
collide in it, because a page belongs to one group at a time. Gemma 3, with five sliding layers to
each full one, so has six groups, and a model whose layers are all alike has one.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..kernels.interface import Attention
from .layers.state import PagedKv, Recurrent
from .parallel import Parallelism, Shard
from .spec import DecoderSpec

_MOST_PADDING = 0.1
"""The largest share of the KV cache that may be wasted on groups with too few layers.

Smaller groups waste less, but each group costs the scheduler time.
"""


class Column(NamedTuple):
    """A tensor of the KV cache, which one layer of each group uses."""

    shape: Attention
    """The attention shape, which sets a page's size. Layers of other shapes use other columns."""
    number: int


@dataclass(frozen=True)
class KvGroups:
    """The division of a model's attention layers into KV cache groups, the same on every rank."""

    windows: tuple[int | None, ...]
    """Each group's sliding window, or None."""
    of_layer: Mapping[int, int]
    """The group of each layer that has pages."""
    recurrent: bool
    """Whether any layer has a recurrent state. Those layers share one more table, the last."""

    @property
    def tables(self) -> int:
        """The number of block tables that a sequence has."""
        return len(self.windows) + self.recurrent

    @staticmethod
    def of(spec: DecoderSpec) -> "KvGroups":
        states = Parallelism().shard(spec, 0).states()
        layer_windows = {
            layer: state.window for layer, state in states.items() if isinstance(state, PagedKv)
        }
        counts = Counter(layer_windows.values())
        size = _group_size(list(counts.values()))
        windows: list[int | None] = []
        of_layer = {}
        for window, count in counts.items():
            groups = -(-count // size)
            layers = [layer for layer in layer_windows if layer_windows[layer] == window]
            # Layers are assigned round-robin, so that each pipeline stage has about as many of each
            # group.
            for turn, layer in enumerate(layers):
                of_layer[layer] = len(windows) + turn % groups
            windows += [window] * groups
        recurrent = any(isinstance(state, Recurrent) for state in states.values())
        return KvGroups(tuple(windows), of_layer, recurrent)

    def columns(self, shard: Shard) -> dict[int, Column]:
        """The column of each layer that has pages on one rank."""
        taken = Counter[tuple[int, Attention]]()
        columns = {}
        for layer, state in shard.states().items():
            if not isinstance(state, PagedKv):
                continue
            shape, group = replace(state.attention, window=None), self.of_layer[layer]
            columns[layer] = Column(shape, taken[group, shape])
            taken[group, shape] += 1
        return columns


def _group_size(counts: list[int]) -> int:
    """The most layers in a group for which the waste stays within `_MOST_PADDING`.

    `counts` says how many layers have each window.
    """
    for size in range(max(counts), 1, -1):
        padding = sum(-count % size for count in counts)
        if padding <= _MOST_PADDING * sum(counts):
            return size
    return 1
