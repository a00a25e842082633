"""What a block keeps of a sequence between steps.

A state is a small plain value that describes memory and holds none. The memory plan sizes it, and
`Decoder.bind` allocates it and hands it to the block's `run`. Another kind, such as a recurrent
state or a reference to another layer's cache, is one more class in `State`, and one more case in
those two places, in `KvGroups` and in the scheduler's `KvCache`.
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


State = PagedKv
"""The type of a block's state. `PagedKv` is the only kind so far."""
