"""What the registry knows about adapters. `Record` and its parts are stored as JSON."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from pydantic import BaseModel

from ...kernels.weights import Footprint
from ...models.tasks.task import TaskName


class Origin(NamedTuple):
    """Where an adapter's files were copied from."""

    source: str
    commit: str | None = None


class Content(BaseModel, frozen=True):
    """The description of one version's files, and of what registration found in them."""

    digest: str
    place: str
    """The name of the version's folder in the store."""
    bytes: int
    """The total size of the version's files."""
    own_bytes: tuple[int, int]
    """The adapter's bytes in memory without whole tables: at a 16-bit --dtype, and at float32."""
    tables: tuple[tuple[str, tuple[int, int]], ...]
    """Each whole embedding or head: its digest, and its bytes at a 16-bit --dtype and at float32.
    """
    vocab_size: int
    task: TaskName = "generate"
    features: tuple[str, ...]
    warnings: tuple[str, ...]
    source: str
    commit: str | None = None
    """The commit that was read, if the source is on the hub."""
    created: int
    """The time of the version's registration, in Unix seconds."""
    note: str | None = None

    def footprint(self, float32: bool) -> Footprint:
        """The adapter's size in a replica's memory, with or without --dtype float32."""
        width = 1 if float32 else 0
        tables = {digest: sizes[width] for digest, sizes in self.tables}
        return Footprint(self.own_bytes[width], tables)


@dataclass(frozen=True)
class Version:
    """One numbered version of a name, as a request resolves it."""

    name: str
    number: int
    content: Content
    pinned: bool = False
    min_replicas: int = 0
    """The least number of replicas that should hold the adapter.

    Like `pinned`, this is a setting of the name, and applies to whichever version is active.
    """


class Flag(BaseModel, frozen=True):
    """The source and the digest that an `--adapter` flag last gave for a name."""

    source: str
    digest: str | None
    """The digest of the source's files. None if the flag was migrated from a format 1 registry."""


class Record(BaseModel, frozen=True):
    """The registry's record of one adapter name: its versions, history and settings.

    A deleted name keeps only `last`.
    """

    name: str
    last: int = 0
    """The highest number that a version has ever had."""
    versions: dict[int, Content] = {}
    activations: tuple[int, ...] = ()
    """The versions that have served, in order. The last is active, and rollbacks go backwards."""
    staged: tuple[int, ...] = ()
    """The versions that have never been active."""
    pinned: bool = False
    min_replicas: int = 0
    dropped: tuple[str, ...] = ()
    """The digest prefixes of removed versions, so that `--adapter` does not add them again."""
    flag: Flag | None = None

    @property
    def active(self) -> Version | None:
        return self.version(self.activations[-1]) if self.activations else None

    @property
    def rollback_target(self) -> int | None:
        """The version that a rollback without a number would activate."""
        return self.activations[-2] if len(self.activations) > 1 else None

    def version(self, number: int) -> Version | None:
        if number not in self.versions:
            return None
        return Version(self.name, number, self.versions[number], self.pinned, self.min_replicas)

    def number_of(self, digest: str) -> int | None:
        """The number of the kept version that has this content, if one does."""
        return next((n for n, content in self.versions.items() if content.digest == digest), None)

    def updated(self, **fields: object) -> Self:
        """A copy with these fields changed."""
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
        """The numbers of the versions that the change removed."""
        return sorted(self.before.versions.keys() - self.after.versions.keys())

    @property
    def replaced(self) -> str | None:
        """The digest that was active before, if another one is now."""
        old, new = self.before.active, self.after.active
        if old and new and old.content.digest != new.content.digest:
            return old.content.digest
        return None


def storable(text: str) -> str:
    """Replace lone surrogates, so that the text can be stored as UTF-8.

    A path, or a quote from a JSON file, may contain them.
    """
    return text.encode(errors="replace").decode()
