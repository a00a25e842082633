"""Which replica gets a request. Plain functions over plain data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

SPILL_MARGIN = 16
"""Requests by which a holder must lead the idlest replica before a second copy is worth loading."""


@dataclass(frozen=True)
class Load:
    replica: str
    in_flight: int
    holds: Collection[str]
    """Digests in its slots or its host cache."""


def route(digest: str | None, loads: Sequence[Load]) -> str:
    """A replica that holds the adapter, unless it is clearly busier than the idlest."""

    def burden(load: Load) -> tuple[int, int]:
        return load.in_flight, len(load.holds)

    idlest = min(loads, key=burden)
    holder = min((load for load in loads if digest in load.holds), key=burden, default=idlest)
    clearly_busier = holder.in_flight > 1.25 * idlest.in_flight + SPILL_MARGIN
    return (idlest if clearly_busier else holder).replica
