"""The registry's durable form, in the store: a snapshot, and the numbered changes since.

    registry/snapshots/<number>.gz   every name's record, as of that change
    registry/changes/<number>.gz     the whole records of the names that the change touched

Both hold one line for each name: the name, a tab and its record as JSON. gzip's checksum shows
damage. A change is created only if its number is free, so the store decides the order of changes,
whatever Redis has lost. Files are deleted only once a later snapshot covers them.

Every call blocks, and may raise OSError.
"""

import gzip
import re
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..store.store import Store

Records = Mapping[str, str]
"""Each name's record, as JSON."""

_SNAPSHOTS, _CHANGES = "registry/snapshots", "registry/changes"


class JournalDamaged(OSError):
    """A file of the journal is missing, or fails its checksum."""


class Extent(NamedTuple):
    """The numbers of the journal's newest snapshot and of its last change."""

    snapshot: int
    """The number of the last change that the newest snapshot includes."""
    last: int
    """The number of the last change, or the snapshot's number if no change follows the snapshot."""


class Journal:
    """Reads and writes the registry's files in a store."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def exists(self) -> bool:
        return bool(self._numbers(_SNAPSHOTS))

    def begin(self, records: Records) -> None:
        """Write the first snapshot, unless another gateway has."""
        self.store.create(_path(_SNAPSHOTS, 0), _encode(records))

    def append(self, number: int, records: Records) -> bool:
        """Write a change under `number`. Returns False if that number is already taken."""
        if not self.store.create(_path(_CHANGES, number), _encode(records)):
            return False
        if self._covered(number):  # Compaction may have deleted an earlier change with this number.
            raise OSError("a snapshot overtook the change")
        return True

    def after(self, number: int) -> list[Records] | None:
        """The changes after change `number`, or None if a snapshot has replaced some of them."""
        changes: list[Records] = []
        while (change := self._read(_CHANGES, number + len(changes) + 1)) is not None:
            changes.append(change)
        return None if self._covered(number + 1) else changes

    def extent(self) -> Extent:
        """Find the newest snapshot and the last change. Raises JournalDamaged if a file is gone."""
        changes, snapshots = self._numbers(_CHANGES), self._numbers(_SNAPSHOTS)
        if not snapshots:
            self.store.require_marker()
            raise JournalDamaged(f"it has lost {_SNAPSHOTS}/")
        snapshot = max(snapshots)
        last = max(snapshot, *changes, 0)
        # A listing may miss a change that is written meanwhile, and still show the next.
        for number in sorted(set(range(snapshot + 1, last)) - changes):
            self._require(_CHANGES, number)
        return Extent(snapshot, last)

    def load(self, until: int | None = None) -> tuple[int, list[Records]]:
        """Read the journal. Returns the last change's number, and the snapshot with later changes.

        With `until`, later changes are left out, unless the snapshot already has them.
        """
        while True:
            snapshot, last = self.extent()
            last = last if until is None else max(snapshot, min(last, until))
            try:
                with ThreadPoolExecutor(16, "journal-reader") as readers:
                    numbers = range(snapshot + 1, last + 1)
                    changes = readers.map(lambda number: self._require(_CHANGES, number), numbers)
                    return last, [self._require(_SNAPSHOTS, snapshot), *changes]
            except JournalDamaged:
                if not self._covered(snapshot + 1):  # Else another gateway has compacted.
                    raise

    def compact(self, until: int) -> None:
        """Replace the changes up to number `until` with a snapshot."""
        number, parts = self.load(until)
        self.write_snapshot(number, merged(parts))

    def discard(self) -> None:
        """Delete the whole journal."""
        for folder in (_SNAPSHOTS, _CHANGES):
            for number in self._numbers(folder):
                self.store.delete(_path(folder, number))

    def write_snapshot(self, number: int, records: Records) -> None:
        """Write `records` as the snapshot at change `number`, and delete the files it replaces."""
        self.store.replace(_path(_SNAPSHOTS, number), _encode(records))
        for folder, newest in ((_SNAPSHOTS, number - 1), (_CHANGES, number)):
            for old in self._numbers(folder):
                if old <= newest:
                    self.store.delete(_path(folder, old))

    def _covered(self, number: int) -> bool:
        """Whether a snapshot includes change `number`, whose own file may therefore be gone."""
        return any(snapshot >= number for snapshot in self._numbers(_SNAPSHOTS))

    def _numbers(self, folder: str) -> set[int]:
        matches = (re.fullmatch(r"(\d{12})\.gz", name) for name in self.store.listing(folder))
        return {int(match[1]) for match in matches if match}

    def _require(self, folder: str, number: int) -> Records:
        records = self._read(folder, number)
        if records is None:
            raise JournalDamaged(f"it has lost {_path(folder, number)}")
        return records

    def _read(self, folder: str, number: int) -> Records | None:
        path = _path(folder, number)
        data = self.store.read(path)
        if data is None:
            return None
        try:
            lines = zlib.decompress(data, wbits=31).decode().split("\n")
            return dict(line.split("\t", 1) for line in lines if line)
        except (zlib.error, ValueError) as cause:
            raise JournalDamaged(f"its {path} is damaged") from cause


def merged(parts: Iterable[Records]) -> Records:
    """Merge a snapshot and its later changes, keeping each name's newest record."""
    return {name: record for part in parts for name, record in part.items()}


def _path(folder: str, number: int) -> str:
    return f"{folder}/{number:012}.gz"


def _encode(records: Records) -> bytes:
    lines = "".join(f"{name}\t{record}\n" for name, record in records.items())
    return gzip.compress(lines.encode(), compresslevel=1)
