"""Allocates memory for weights and the KV cache with mmap, in huge pages where possible.

The memory becomes resident when it is first touched, and returns to the system when its tensor is
dropped.
"""

import mmap
import threading
from contextlib import suppress

import torch
from torch import Tensor

ALIGNMENT = 64
_ARENA_BYTES = 2**26


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def allocate(size: int) -> Tensor:
    """Return `size` zero bytes."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel may be built without transparent huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)[:size]


class Arena:
    """An allocator that hands out consecutive pieces of large blocks of memory.

    Weights share blocks because one weight may not fill a huge page. A block is freed once no piece
    of it is in use. The arena itself also keeps its latest block alive.
    """

    def __init__(self, first_block: Tensor | None = None) -> None:
        self._free = torch.empty(0, dtype=torch.uint8) if first_block is None else first_block
        self._lock = threading.Lock()

    def take(self, size: int) -> Tensor:
        """Return `size` aligned zero bytes."""
        with self._lock:
            if size > len(self._free):
                self._free = allocate(max(size, _ARENA_BYTES))
            piece, self._free = self._free[:size], self._free[aligned(size) :]
        return piece
