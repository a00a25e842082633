"""The reply headers that name the adapter and the replica, and carry registration warnings."""

import string
from collections.abc import Sequence
from urllib.parse import quote

from ...models.limits import LIMITS
from ...worker.engine.request import AdapterRef

_UNESCAPED = string.punctuation.replace("%", "") + " "


def reply_headers(
    adapter: AdapterRef | None, replica: str | None, warnings: Sequence[str]
) -> dict[str, str]:
    """The `x-lorafleet-` headers of a reply. One that would be empty is left out."""
    warning = quote(" ".join(warnings), _UNESCAPED)
    known = {
        "adapter": f"{adapter.name}@{adapter.version}" if adapter else None,
        "replica": replica,
        "warning": warning[: LIMITS.gateway.warning_header_bytes].strip(),
    }
    return {f"x-lorafleet-{name}": value for name, value in known.items() if value}
