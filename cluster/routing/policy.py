"""The routing policy: a pure function that picks the replica for a request."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

_SPILL_FACTOR = 1.25
"""The factor in the threshold past which a request leaves the replicas that hold its adapter.

The threshold is this factor times the idlest replica's load, plus SPILL_MARGIN.
"""
SPILL_MARGIN = 16
"""The extra load that a replica with the adapter may have before requests go to one without.

Below this margin, loading another copy is not worth its cost. The adapter's own requests count
twice in the load, so a busy adapter is copied before quiet ones on the same replica.
"""


@dataclass(slots=True, weakref_slot=True)
class ReplicaLoad:
    """How busy a replica is and what it holds, as far as routing needs to know."""

    replica: str
    in_flight: int = 0
    """The open choices that this gateway has on the replica."""
    holds: set[str] = field(default_factory=set)
    """The digests of the adapters in the replica's slots or host cache, or being loaded there."""
    held_bytes: int = 0
    """The size of the adapters in `holds`."""
    by_digest: Counter[str] = field(default_factory=Counter)
    """Each adapter's share of `in_flight`."""


_busyness = attrgetter("in_flight", "held_bytes")


def route(digest: str | None, loads: Sequence[ReplicaLoad]) -> str:
    """Pick the idlest replica that holds the adapter, unless another is clearly idler.

    A `digest` of None is the base, which every replica holds.
    """
    idlest = min(loads, key=_busyness)
    if digest is None:
        return idlest.replica
    holder = min((load for load in loads if digest in load.holds), key=_busyness, default=idlest)
    lead = holder.in_flight + holder.by_digest[digest] - _SPILL_FACTOR * idlest.in_flight
    return idlest.replica if lead > SPILL_MARGIN else holder.replica
