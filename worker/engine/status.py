"""A snapshot of an engine, for routing, `/v1/cluster` and metrics."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class HeldAdapter:
    """An adapter that an engine has in memory, under the name that it was last asked for by."""

    digest: str
    name: str
    version: int
    tier: Literal["device", "host"]
    in_use: bool
    """Whether a running sequence uses the adapter."""


@dataclass(frozen=True)
class EngineStatus:
    """An engine's load and memory now, and its counts since it started."""

    kernels: str
    rank_pids: tuple[int, ...]
    running: int
    waiting: int
    slots_used: int
    slots_total: int
    pages_used: int
    pages_total: int
    host_bytes_used: int
    host_bytes: int
    adapter_loads: int
    adapter_evictions: int
    preemptions: int
    steps: int
    revision: int
    """The number of changes to the host cache so far.

    A caller passes it back as `since`, to get only what has changed after this status.
    """
    complete: bool
    """Whether `adapters` lists every adapter in the host cache.

    If not, it lists only the adapters that are in slots or have changed.
    """
    adapters: tuple[HeldAdapter, ...]
    dropped: tuple[str, ...]
    """The digests of the adapters that have left the host cache since the given revision."""
    cached_adapters: int = 0
    """How many adapters are in the host cache, which also holds those that are in slots."""
    slot_bytes_used: int = 0
    slot_bytes: int = 0
    states_used: int = 0
    """The recurrent states that running sequences hold."""
    states_total: int = 0
