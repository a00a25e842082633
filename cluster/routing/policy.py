"""Which replica gets a request. Plain functions over plain data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

SPILL_MARGIN = 16
"""Requests by which a holder must lead the idlest replica before another copy is worth loading.

The adapter's own requests count twice, so a busy adapter is copied before its quiet neighbours.
"""


@dataclass(slots=True, weakref_slot=True)
class Load:
    replica: str
    in_flight: int = 0
    """This gateway's open choices."""
    holds: set[str] = field(default_factory=set)
    """Digests in its slots or its host cache, or on their way there."""
    held_bytes: int = 0
    by_digest: Counter[str] = field(default_factory=Counter)
    """The adapters' shares of `in_flight`."""


_burden = attrgetter("in_flight", "held_bytes")


def route(digest: str | None, loads: Sequence[Load]) -> str:
    """A replica that holds the adapter, unless it is clearly busier than the idlest."""
    idlest = min(loads, key=_burden)
    if digest is None:
        return idlest.replica
    holder = min((load for load in loads if digest in load.holds), key=_burden, default=idlest)
    lead = holder.in_flight + holder.by_digest[digest] - 1.25 * idlest.in_flight
    return (idlest if lead > SPILL_MARGIN else holder).replica
