"""Which replica gets a request. Plain functions over plain data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter

SPILL_MARGIN = 16
"""Requests by which a holder must lead the idlest replica before a second copy is worth loading."""


@dataclass(slots=True)
class Load:
    replica: str
    in_flight: int
    holds: Collection[str]
    """Digests in its slots or its host cache, or on their way there."""
    held_bytes: int = 0


_burden = attrgetter("in_flight", "held_bytes")


def route(digest: str | None, loads: Sequence[Load]) -> str:
    """A replica that holds the adapter, unless it is clearly busier than the idlest."""
    idlest = min(loads, key=_burden)
    holder = min((load for load in loads if digest in load.holds), key=_burden, default=idlest)
    clearly_busier = holder.in_flight > 1.25 * idlest.in_flight + SPILL_MARGIN
    return (idlest if clearly_busier else holder).replica
