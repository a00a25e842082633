"""What the registry knows about adapters."""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from ...kernels.weights import Footprint


class Origin(NamedTuple):
    source: str
    commit: str | None = None


class Content(BaseModel, frozen=True):
    """The stored record of a version."""

    digest: str
    place: str
    """Its folder in the store."""
    bytes: int
    own_bytes: tuple[int, int]
    """In memory: with a 16-bit --dtype, and with float32."""
    tables: tuple[tuple[str, tuple[int, int]], ...]
    """The digest and the bytes of each whole table."""
    vocab_size: int
    features: tuple[str, ...]
    warnings: tuple[str, ...]
    source: str
    commit: str | None = None
    """Of a source on the hub."""
    created: int

    def footprint(self, exact: bool) -> Footprint:
        return Footprint(self.own_bytes[exact], {key: both[exact] for key, both in self.tables})


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    content: Content
    pinned: bool = False
    min_replicas: int = 0
    """Like `pinned`, it belongs to the name, and applies to whichever version is active."""


@dataclass(frozen=True)
class History:
    active: Version
    versions: tuple[Version, ...]
    staged: frozenset[int]
    """The numbers of those that have never been active."""
    load_error: str | None


@dataclass(frozen=True)
class Change:
    """What publishing or steering did."""

    version: Version
    """The one that was published, or else the active one."""
    active: Version
    replaced: str | None
    """The digest that was active before, if it no longer is."""
    created: bool
    dropped: tuple[int, ...]
    """Versions past the number that are kept."""
