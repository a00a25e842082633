"""A snapshot of an engine, for routing, `/v1/cluster` and metrics."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class HeldAdapter:
    digest: str
    name: str
    version: int
    tier: Literal["device", "host"]
    in_use: bool


@dataclass(frozen=True)
class EngineStatus:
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
    """Of the host cache. The next status can be asked for only what has changed since."""
    complete: bool
    """Whether `adapters` has all. If not, it has those in slots and those that have changed."""
    adapters: tuple[HeldAdapter, ...]
    dropped: tuple[str, ...]
    cached_adapters: int = 0
    """In the host cache, which also holds those that are in slots."""
    slot_bytes_used: int = 0
    slot_bytes: int = 0
