"""The shapes of the replies about adapters and about the cluster."""

from typing import Literal, NotRequired

from ....models.tasks.task import TaskName
from ..shapes import Shape


class Version(Shape):
    """One version of an adapter, and what its registration found."""

    name: str
    version: int
    digest: str
    bytes: int
    task: TaskName
    features: list[str]
    warnings: list[str]
    source: str
    commit: str | None
    created: int
    note: str | None


class KeptVersion(Version):
    """A version in an adapter's history. It is `staged` if it has never been active."""

    staged: bool


class Adapter(Version):
    """An adapter's active version, and its placement settings."""

    pinned: bool
    min_replicas: int


class Registration(Adapter):
    """A version that has just been registered, and the old ones that were dropped for it."""

    dropped: list[int]


class AdapterHistory(Adapter):
    """An adapter with all of its versions."""

    versions: list[KeptVersion]
    rollback_version: int | None
    last_load_error: str | None


class Adapters(Shape):
    """One page of adapters. Pass `last_id` as `after` for the next."""

    object: Literal["list"]
    data: list[Adapter]
    has_more: bool
    last_id: str | None


class Deletion(Shape):
    """The adapter that was deleted or, with `version`, its one version."""

    name: str
    deleted: bool
    version: NotRequired[int]


class Occupancy(Shape):
    """How many slots or pages are in use."""

    used: int
    total: int


class HeldAdapter(Shape):
    """An adapter in one of a replica's slots (`device`), or only in its host cache."""

    name: str
    version: int
    tier: Literal["device", "host"]
    in_use: bool


class Replica(Shape):
    """One replica's load, what it holds, and its counts since it started."""

    id: str
    node: str
    pids: list[int]
    kernels: str
    running: int
    waiting: int
    slots: Occupancy
    pages: Occupancy
    steps: int
    preemptions: int
    loads: int
    evictions: int
    adapters: list[HeldAdapter]


class Cluster(Shape):
    """The replicas that answer."""

    replicas: list[Replica]


class Status(Shape):
    """The answer to a probe."""

    status: str
    warning: NotRequired[str]


class Release(Shape):
    """The release of lorafleet that the gateway runs."""

    version: str
