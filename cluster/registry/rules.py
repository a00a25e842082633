"""What each change does to a name's record, as plain functions that return the next record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ...kernels.weights import Footprint
from ...worker.scheduler.slots import Capacity
from ...worker.sizes import size
from ..errors import Conflict, NoRoomToPin
from ..names import unknown
from .records import Content, Flag, Record, Version

Mode = Literal["activate", "stage", "create", "once"]
"""What publishing content does to a name that exists.

    activate  switches to the content
    stage     adds it as a version, and leaves the active one
    create    does nothing
    once      switches to it, unless the name has ever had it
"""

_DIGEST_START = 16
"""The length of the digest prefix that a record keeps for each dropped version."""
_MOST_DROPPED = 1000
"""The most dropped versions that a name remembers."""


@dataclass(frozen=True)
class Patch:
    """The settings of one PATCH, which apply together or not at all."""

    version: int | None = None
    rollback: bool = False
    """Whether to roll back: to `version` if that is given, and else to the previous active one.

    Later rollbacks do not return to the version that was rolled back from.
    """
    pinned: bool | None = None
    min_replicas: int | None = None


def has_had(record: Record, digest: str) -> bool:
    """Whether the name has this content now, or had it in a version that has been dropped."""
    if record.flag and record.flag.digest == digest:
        return True
    return record.number_of(digest) is not None or digest[:_DIGEST_START] in record.dropped


def refuses(record: Record, digest: str, mode: Mode) -> bool:
    """Whether publishing this content in this mode leaves the record as it is."""
    if mode == "once":
        return has_had(record, digest)
    return mode == "create" and bool(record.versions)


def publish(record: Record, content: Content, mode: Mode, keep: int) -> Record:
    """Add `content` as the next version, or reuse the version that has the same digest.

    Versions beyond `keep` are dropped: first those that never served, and then the oldest. The
    published version, the active one and the rollback target always stay.
    """
    if refuses(record, content.digest, mode):
        return record
    number = record.number_of(content.digest)
    if number is None:
        number = record.last + 1
        record = record.updated(last=number, staged=(*record.staged, number))
    else:
        known = record.versions[number]
        note = known.note if content.note is None else content.note
        content = known.model_copy(update={"note": note, "warnings": content.warnings})
    record = record.updated(versions=record.versions | {number: content})
    if mode != "stage" or not record.activations:
        record = _activate(record, number)
    spared = {number, *record.activations[-2:]}
    others = record.versions.keys() - spared
    first_to_go = [*sorted(others & set(record.staged)), *sorted(others - set(record.staged))]
    return _without(record, first_to_go[: max(0, len(record.versions) - keep)])


def patch(record: Record, settings: Patch) -> Record:
    """Activate or roll back a version, and set the name's placement."""
    _require(record, settings.version)
    if settings.rollback:
        record = _roll_back(record, settings.version)
    elif settings.version is not None:
        record = _activate(record, settings.version)
    if settings.pinned is not None:
        record = record.updated(pinned=settings.pinned)
    if settings.min_replicas is not None:
        record = record.updated(min_replicas=settings.min_replicas)
    return record


def delete(record: Record, number: int | None) -> Record:
    """Delete one version, or with None the whole name."""
    _require(record, number)
    if number is None:
        return Record(name=record.name, last=record.last)
    if number == record.activations[-1]:
        raise Conflict(
            f'"{record.name}@{number}" is active; activate another version first, or delete '
            f'"{record.name}" with all its versions.'
        )
    return _without(record, [number])


def withdraw(record: Record, number: int, flag: Flag | None) -> Record:
    """Take back a version that `--adapter` has added, and restore the `flag` from before it.

    Unlike a deleted version it is not remembered, so a later start registers it again.
    """
    if number not in record.versions:
        return record
    rest = _without(record, [number])
    if not rest.activations:
        return delete(record, None)
    return rest.updated(dropped=record.dropped, flag=flag)


def _require(record: Record, number: int | None) -> None:
    """Raise NotFound unless the name exists and, if `number` is given, has that version."""
    if not record.versions or (number is not None and number not in record.versions):
        raise unknown(record.name if number is None else f"{record.name}@{number}")


def _activate(record: Record, number: int) -> Record:
    return record.updated(
        activations=(*(other for other in record.activations if other != number), number),
        staged=tuple(other for other in record.staged if other != number),
    )


def _roll_back(record: Record, number: int | None) -> Record:
    """Roll back to version `number`, or by default to the one that was active before.

    Later rollbacks skip the version that was rolled back from, and any that this rollback jumped
    over.
    """
    way_back, active = record.activations, record.activations[-1]
    target = number or record.rollback_target
    if target is None:
        raise Conflict(
            f'Adapter "{record.name}" keeps no version that served before {active} and has not '
            "been rolled back from; name the version to activate."
        )
    if target in way_back:
        way_back = way_back[: way_back.index(target)]
    elif target < active:
        way_back = way_back[:-1]
    return _activate(record.updated(activations=way_back), target)


def _without(record: Record, numbers: Sequence[int]) -> Record:
    """Drop versions, and remember their digests for `has_had`."""
    if not numbers:
        return record
    gone = [record.versions[number].digest[:_DIGEST_START] for number in numbers]
    return record.updated(
        versions={n: content for n, content in record.versions.items() if n not in numbers},
        activations=tuple(n for n in record.activations if n not in numbers),
        staged=tuple(n for n in record.staged if n not in numbers),
        dropped=(*record.dropped, *gone)[-_MOST_DROPPED:],
    )


def require_room_to_pin(
    old: Version | None, new: Version, others: Sequence[Version], room: Capacity, float32: bool
) -> None:
    """Raise NoRoomToPin if a change would leave a replica no room for unpinned adapters.

    The pinned adapters must fit the memory, and leave one slot and one --max-heads place free. The
    change replaces a name's active version `old` by `new`, and `others` are other names' active
    versions. Names with the same digest count once, and so does a shared table. Pins that already
    exceed a limit, as after a restart with fewer slots, are refused only if they grow.
    """
    limits = (
        (room.slots - 1, f"no unpinned slot: --max-loras is {room.slots}"),
        (room.heads - 1, f"no unpinned place for whole tables: --max-heads is {room.heads}"),
        (room.bytes, f"no memory for adapters, which have {size(room.bytes)}; {room.remedy}"),
    )
    before, after = _pinned_use([*others, old], float32), _pinned_use([*others, new], float32)
    for (limit, lacking), had, wants in zip(limits, before, after, strict=True):
        if wants > had and wants > limit:
            raise NoRoomToPin(f'The pin of "{new.name}" would leave {lacking}.')


def _pinned_use(versions: Sequence[Version | None], float32: bool) -> tuple[int, int, int]:
    """The slots, the places for whole tables and the bytes that the pinned versions take."""
    footprints = {
        version.content.digest: version.content.footprint(float32)
        for version in versions
        if version and version.pinned
    }.values()
    with_tables = [footprint for footprint in footprints if footprint.table_bytes]
    return len(footprints), len(with_tables), Footprint.total(footprints)
