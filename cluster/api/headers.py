"""The headers that say who answered a request, and what its adapter's registration found."""

import string
from collections.abc import Sequence
from urllib.parse import quote

_UNESCAPED = string.punctuation.replace("%", "") + " "
_MOST_WARNING_BYTES = 2000  # Proxies refuse a reply whose headers take more than 4 KiB.


def reply_headers(
    version: str | None, replica: str | None, warnings: Sequence[str]
) -> dict[str, str]:
    warning = quote(" ".join(warnings), _UNESCAPED)[:_MOST_WARNING_BYTES].strip()
    known = {"adapter": version, "replica": replica, "warning": warning}
    return {f"x-lorafleet-{name}": value for name, value in known.items() if value}
