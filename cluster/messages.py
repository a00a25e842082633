"""What replicas send to the gateway."""

from dataclasses import dataclass
from typing import NamedTuple

from ..worker.job import Delta
from ..worker.status import EngineStatus


class Reply(NamedTuple):
    replica: str
    deltas: list[Delta]
    error: Exception | None = None
    """Sent as a value, since Ray would wrap a raised one."""


@dataclass(frozen=True)
class ReplicaStatus:
    id: str
    node: str
    pids: tuple[int, ...]
    engine: EngineStatus
    failed: bool
    """Its engine has stopped, and Serve is about to replace it."""
    log: tuple[str, ...]
    """Warnings since the last status."""
