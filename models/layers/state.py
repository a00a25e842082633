"""What a block keeps of a sequence between steps.

A state is a small plain value that describes memory and holds none. The memory plan sizes it, and
`Decoder.bind` allocates it and hands it to the block's `run`.
"""

from dataclasses import dataclass

from ...kernels.interface import Attention


@dataclass(frozen=True)
class PagedKv:
    """The keys and values of a sequence's tokens, in pages of the KV cache."""

    attention: Attention
    """The attention shape on one rank, from which a back end computes the size of a page."""

    @property
    def window(self) -> int | None:
        """How many of the latest tokens a query sees, itself included. None means all."""
        return self.attention.window


@dataclass(frozen=True)
class SharedKv:
    """The keys and values of an earlier layer, which the block reads and never writes.

    That layer must be in the same pipeline stage, and have a `PagedKv` with the same window.
    """

    layer: int


@dataclass(frozen=True)
class Recurrent:
    """A fixed number of float32 values that sum up all of a sequence's tokens so far.

    Each token overwrites them, so they cannot be rewound to an earlier token.
    """

    size: int
    """The number of values on one rank."""


State = PagedKv | SharedKv | Recurrent
