"""How large an adapter's files may be, before anything is known about their tensors."""

import math
from collections.abc import Mapping

from ...models.adapter.folder import WEIGHT_FILES
from ...models.checkpoint.base import BaseCheckpoint
from ...models.errors import AdapterTooLarge
from ...worker.scheduler.slots import Capacity
from ...worker.sizes import GIB, size

MAX_TEXT_BYTES = GIB // 8  # The largest tokenizers take a quarter of it.


def file_limit(base: BaseCheckpoint, capacity: Capacity) -> int:
    """A file may hold each table three times over, in twice the width that is served."""
    parameters = sum(math.prod(module.shape) for module in base.layout.modules.values())
    return 6 * min(capacity.bytes, 2 * parameters) + GIB // 4


def require_within(sizes: Mapping[str, int], limit: int) -> None:
    if (total := sum(sizes.values())) > limit:
        raise AdapterTooLarge(f"Its files take {size(total)}, and the limit is {size(limit)}.")
    for name, own in sizes.items():
        if name not in WEIGHT_FILES and own > MAX_TEXT_BYTES:
            raise AdapterTooLarge(
                f"{name} takes {size(own)}, and the limit is {size(MAX_TEXT_BYTES)}."
            )
