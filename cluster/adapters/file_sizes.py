"""How large an adapter's files may be, before anything is known about their tensors."""

import math
from collections.abc import Mapping

from ...models.adapter.folder import WEIGHT_FILES
from ...models.checkpoint.base import BaseCheckpoint
from ...models.errors import AdapterTooLarge
from ...worker.scheduler.slots import Capacity
from ...worker.sizes import GIB, size

MAX_TEXT_BYTES = GIB // 8
"""Most bytes in any file but the weights. The largest tokenizers take a quarter of it."""


def file_limit(base: BaseCheckpoint, capacity: Capacity) -> int:
    """The most bytes that an adapter's files may take together.

    A file may hold each table three times over, in twice the width that is served.
    """
    parameters = sum(math.prod(module.shape) for module in base.site_map.modules.values())
    return 6 * min(capacity.bytes, 2 * parameters) + GIB // 4


def require_within(sizes: Mapping[str, int], limit: int) -> None:
    """Raise AdapterTooLarge unless files of these sizes, by name, are within the limits."""
    total = sum(sizes.values())
    if total > limit:
        raise AdapterTooLarge(f"Its files take {size(total)}, and the limit is {size(limit)}.")
    for name, length in sizes.items():
        if name not in WEIGHT_FILES and length > MAX_TEXT_BYTES:
            raise AdapterTooLarge(
                f"{name} takes {size(length)}, and the limit is {size(MAX_TEXT_BYTES)}."
            )
