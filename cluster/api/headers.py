"""The headers that say who answered a request, and what its adapter's registration found."""

import string
from collections.abc import Sequence
from urllib.parse import quote

from ...worker.engine.request import AdapterRef

MAX_WARNING_BYTES = 2000
"""Where `x-lorafleet-warning` is cut, since proxies refuse headers that take over 4 KiB in all."""
_UNESCAPED = string.punctuation.replace("%", "") + " "


def reply_headers(
    adapter: AdapterRef | None, replica: str | None, warnings: Sequence[str]
) -> dict[str, str]:
    """The `x-lorafleet-` headers of a reply. One that would be empty is left out."""
    known = {
        "adapter": f"{adapter.name}@{adapter.version}" if adapter else None,
        "replica": replica,
        "warning": quote(" ".join(warnings), _UNESCAPED)[:MAX_WARNING_BYTES].strip(),
    }
    return {f"x-lorafleet-{name}": value for name, value in known.items() if value}
