"""How large an adapter's files may be, before anything is known about their tensors."""

import math
from collections.abc import Mapping

from ...models.adapter.folder import MODULE_WEIGHT_FILES, WEIGHT_FILES
from ...models.checkpoint.base import BaseCheckpoint
from ...models.errors import AdapterTooLarge
from ...models.limits import LIMITS
from ...worker.scheduler.slots import Capacity
from ...worker.sizes import size


def file_limit(base: BaseCheckpoint, capacity: Capacity) -> int:
    """The most bytes that an adapter's files may take together.

    The limit is a multiple of the size in memory, because a file may hold each embedding or head
    three times, and in a dtype twice as wide as the served one.
    """
    parameters = sum(math.prod(module.shape) for module in base.site_map.modules.values())
    weight_bytes = min(capacity.bytes, 2 * parameters)
    return LIMITS.adapter.files_factor * weight_bytes + LIMITS.adapter.files_extra_bytes


def require_within(sizes: Mapping[str, int], limit: int) -> None:
    """Raise AdapterTooLarge unless files of these sizes, by name, are within the limits."""
    total = sum(sizes.values())
    if total > limit:
        raise AdapterTooLarge(f"Its files take {size(total)}, and the limit is {size(limit)}.")
    longest = LIMITS.adapter.text_file_bytes
    for name, length in sizes.items():
        if not name.endswith((*WEIGHT_FILES, *MODULE_WEIGHT_FILES)) and length > longest:
            raise AdapterTooLarge(f"{name} takes {size(length)}, and the limit is {size(longest)}.")
