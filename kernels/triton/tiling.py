"""The sizes of the matrix kernels' tiles. Those for GPUs are chosen to spill no registers."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Tile(NamedTuple):
    """The tokens and outputs of one program of the base's product, and how it is launched."""

    rows: int
    outputs: int
    warps: int = 4
    stages: int = 2


@dataclass(frozen=True)
class Tiling:
    """All sizes of tiles, for one kind of device and one width of activations."""

    panel: int
    """The multiple to which a matrix's outputs are padded, which gives its height."""
    dense_block: int
    """The inputs that the base's product takes at a time from a dense weight."""
    packed_blocks: tuple[int, ...]
    """The inputs that the product may take at a time from a quantized weight, the most first."""
    products: tuple[tuple[int, Tile], ...]
    """The tiles of the base's product, each after the least number of tokens that takes it."""
    shrink_inputs: int
    """The inputs that `shrink` takes at a time."""
    expand_outputs: tuple[int, int]
    """The outputs of one program of `expand`: for short tiles of tokens, and for long ones."""
    prefill_queries: int
    """The queries of one program of attention, over a prompt."""
    key_values: int
    """Keys times their width, in one turn of attention. Prefill takes half as many."""
    stages: int
    """How deep a kernel may pipeline its loads, which takes shared memory."""

    def product(self, rows: int) -> Tile:
        """The tile of the base's product for so many tokens."""
        return [tile for least, tile in self.products if least <= max(rows, 1)][-1]


SIXTEEN_BITS = Tiling(
    panel=128,
    dense_block=64,
    packed_blocks=(128, 64, 32),
    products=((1, Tile(16, 64, stages=4)), (17, Tile(64, 64, stages=3)), (257, Tile(128, 128, 8))),
    shrink_inputs=128,
    expand_outputs=(256, 64),
    prefill_queries=64,
    key_values=8192,
    stages=4,
)

FLOAT32 = Tiling(
    panel=128,
    dense_block=32,
    packed_blocks=(32,),
    products=((1, Tile(16, 128, 8)),),
    shrink_inputs=32,
    expand_outputs=(64, 64),
    prefill_queries=16,
    key_values=1024,
    stages=2,
)
"""Small tiles, since exact products use no tensor cores and hold their operands in registers."""

INTERPRETED = Tiling(
    panel=512,
    dense_block=128,
    packed_blocks=(128, 64, 32),
    products=((1, Tile(16, 512)), (17, Tile(128, 512))),
    shrink_inputs=512,
    expand_outputs=(512, 512),
    prefill_queries=128,
    key_values=8192,
    stages=1,
)
"""Large tiles, since the interpreter pays for each op and hardly for its size."""


def gpu_tiling(itemsize: int, amd: bool = False) -> Tiling:
    tiling = FLOAT32 if itemsize == 4 else SIXTEEN_BITS
    return replace(tiling, stages=min(tiling.stages, 2)) if amd else tiling
