"""What replicas and gateways send each other."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...worker.engine.memory_plan import MemoryPlan
from ...worker.engine.request import AdapterRef
from ...worker.engine.stats import Event, Waits
from ...worker.engine.status import EngineStatus
from ...worker.frontend.delta import Delta
from ..settings import Settings


class Reply(NamedTuple):
    replica: str
    deltas: list[Delta]
    error: Exception | None = None
    """Sent as a value, since Ray would wrap a raised one."""
    waits: Waits | None = None
    """Only a replica's first reply has them."""


class Answer(NamedTuple):
    """To a question about an adapter's tokenizer."""

    replica: str
    value: dict[str, Any] | Exception


class Profile(NamedTuple):
    """What never changes in a replica."""

    settings: Settings
    fleet: str
    kernels: str
    memory: MemoryPlan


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
    requests: Mapping[AdapterRef | None, int]
    """Open choices, from every gateway."""
    steering: str = ""
    """The key of the one that it follows."""
    fleet: str = ""
    """The id in the store that it reads, which stands for its base too."""
    events: Mapping[Event, int] = field(default_factory=dict)
    """Since the last status, whichever gateway asked for that."""
    memory: MemoryPlan | None = None


class Steering(NamedTuple):
    """Digests that a replica must not evict, once it holds them. It is the same for all."""

    pinned: frozenset[str]
    kept: frozenset[str]
    key: str

    @staticmethod
    def of(pinned: Collection[str], kept: Collection[str]) -> "Steering":
        key = (
            hashlib.sha256(f"{sorted(pinned)} {sorted(kept)}".encode()).hexdigest() if kept else ""
        )
        return Steering(frozenset(pinned), frozenset(kept), key)


class Orders(NamedTuple):
    preloads: tuple[AdapterRef, ...]
    drops: tuple[str, ...]
    steering: Steering | None
