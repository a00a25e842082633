"""The sizes of batches for which CUDA graphs are captured, and the choice of a graph for a batch.

A batch is padded to the next *bucket* of rows. Each bucket has a few shapes, which differ in what
the adapters change and in the room for tiles. A batch replays the cheapest shape that covers it.
"""

from bisect import bisect_left
from dataclasses import replace

from .abi import power_of_two
from .attention.tiles import QueryTiles
from .device_batch import NO_CHANGES, Changes, Limits, Shape
from .linear.tiles import TokenTiles
from .recurrent.tiles import StateTiles

_ALL_SITES = -1
_MANY_PIECES = 8
USUAL_LORA_RANK = 256
"""The highest LoRA rank for which graphs are captured at the start."""


def lora_rank_room(needed: int) -> int:
    """The room for LoRA ranks in the graph that serves adapters of up to the `needed` rank."""
    return max(USUAL_LORA_RANK, power_of_two(needed))


def buckets(least: int, most: int, few: bool = False) -> list[int]:
    """Ascending numbers of rows, from `least` to `most`.

    A small batch is bound by reading the weights, so padding it is nearly free. From 512 rows on,
    padding costs arithmetic, and a bucket is at most an eighth larger than the one before. With
    `few`, it is at most half as large again.
    """
    sizes, rows = [], least
    while rows < most:
        sizes.append(rows)
        least_gap = min(rows, 16) if rows < 64 else 32 if rows < 256 else 64
        rows += max(least_gap, power_of_two(rows + 1) // (4 if few else 16))
    return [*sizes, most]


class GraphShapes:
    """The shapes of a recording's graphs, by kind of step and by bucket."""

    def __init__(
        self, limits: Limits, common_sites: int, pieces: int = 1, recurrent: bool = False
    ) -> None:
        """Plan the graphs for steps within `limits`. Only its `sequences` limit a decoding step.

        Batches whose adapters change only `common_sites`, a bit for each, get graphs of their own.
        Each shape takes `pieces` graphs. Tensor ranks need dozens, so they do with fewer shapes.
        Only the graphs of a `recurrent` step have room for `StateTiles`.
        """
        few = pieces > _MANY_PIECES
        self._limits, self._recurrent = limits, recurrent
        site_sets = [common_sites, _ALL_SITES] if common_sites and not few else [_ALL_SITES]
        self._changes = [NO_CHANGES, *(Changes(sites, USUAL_LORA_RANK) for sites in site_sets)]
        self._buckets = {
            True: buckets(1, limits.sequences, few),
            False: buckets(16, limits.tokens, few),
        }
        self._shapes = {
            (decoding, rows): self._cheapest_first(rows, decoding)
            for decoding, sizes in self._buckets.items()
            for rows in sizes
        }

    def _cheapest_first(self, rows: int, decoding: bool) -> list[Shape]:
        slots, sequences = self._limits.slots, self._limits.sequences
        states = StateTiles.for_graphs(rows, decoding, sequences if self._recurrent else 0)
        return [
            Shape(rows, changes, tokens, queries, states)
            for changes in self._changes
            for tokens in TokenTiles.for_graphs(rows, decoding, slots if changes.sites else 0)
            for queries in QueryTiles.for_graphs(rows, decoding, sequences)
        ]

    def largest_first(self) -> list[Shape]:
        """All planned shapes. In this order, later graphs reuse the first ones' scratch."""
        shapes = {shape: None for shapes in self._shapes.values() for shape in shapes}
        return sorted(shapes, key=lambda shape: -shape.rows)

    def covering(self, needed: Shape, decoding: bool) -> Shape:
        """The cheapest planned shape that covers `needed`, or else a shape that is not planned.

        Only whole matrices, an unusually high LoRA rank, or tokens that are not sorted by slot need
        the latter.
        """
        sizes = self._buckets[decoding]
        rows = sizes[min(bisect_left(sizes, needed.rows), len(sizes) - 1)]
        planned = self._shapes[decoding, rows]
        for shape in planned:
            if shape.covers(needed):
                return shape
        lora_rank = lora_rank_room(needed.changes.lora_rank)
        whole_sites = _ALL_SITES if needed.changes.whole_sites else 0
        roomier = replace(planned[-1], changes=Changes(_ALL_SITES, lora_rank, whole_sites))
        return roomier if roomier.covers(needed) else needed
