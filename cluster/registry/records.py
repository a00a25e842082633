"""What the registry knows about adapters."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from pydantic import BaseModel

from ...kernels.weights import Footprint


class Origin(NamedTuple):
    source: str
    commit: str | None = None


class Content(BaseModel, frozen=True):
    """One version's files, and what their registration found."""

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
    note: str | None = None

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


class Flag(BaseModel, frozen=True):
    """What `--adapter` last gave for a name."""

    source: str
    digest: str | None
    """None if format 1 noted the flag."""


class Record(BaseModel, frozen=True):
    """Everything durable about one name. A deleted name keeps only `last`."""

    name: str
    last: int = 0
    """The highest number that a version has ever had."""
    versions: dict[int, Content] = {}
    activations: tuple[int, ...] = ()
    """The way back: the active version is last, and a rollback goes to the one before it."""
    staged: tuple[int, ...] = ()
    """The versions that have never been active."""
    pinned: bool = False
    min_replicas: int = 0
    dropped: tuple[str, ...] = ()
    """The starts of the digests of versions that are gone, so that `--adapter` knows them."""
    flag: Flag | None = None

    @property
    def active(self) -> Version | None:
        return self.version(self.activations[-1]) if self.activations else None

    @property
    def rollback_target(self) -> int | None:
        return self.activations[-2] if len(self.activations) > 1 else None

    def version(self, number: int) -> Version | None:
        if (content := self.versions.get(number)) is None:
            return None
        return Version(self.name, number, content, self.pinned, self.min_replicas)

    def number_of(self, digest: str) -> int | None:
        return next((n for n, content in self.versions.items() if content.digest == digest), None)

    def but(self, **fields: object) -> Self:
        return self.model_copy(update=fields)

    def as_json(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


@dataclass(frozen=True)
class Change:
    """One name's record before and after a change."""

    before: Record
    after: Record

    @property
    def created(self) -> bool:
        return not self.before.versions

    @property
    def dropped(self) -> list[int]:
        return sorted(self.before.versions.keys() - self.after.versions.keys())

    @property
    def replaced(self) -> str | None:
        """The digest that was active before, if another one is now."""
        old, new = self.before.active, self.after.active
        if old and new and old.content.digest != new.content.digest:
            return old.content.digest
        return None
