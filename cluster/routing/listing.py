"""The names under which replicas hold adapters. A replica itself knows content, and one name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from redis import RedisError

from ...worker.engine.status import HeldAdapter
from ..registry.registry import Registry
from ..replicas.messages import ReplicaStatus
from .view import FleetView, VersionName


async def list_adapters(
    statuses: Sequence[ReplicaStatus], view: FleetView, registry: Registry
) -> dict[str, list[HeldAdapter]]:
    """By replica, a row for each version that has been asked for or is steered, and still exists.

    A deleted one stays while its requests run, or until its memory is freed.
    """
    labels = defaultdict[str, set[VersionName]](set)
    everything = [each for status in statuses for each in status.engine.adapters]
    for held in everything:
        labels[held.digest] |= {(held.name, held.version), *view.labels.get(held.digest, ())}
    with suppress(RedisError):  # Then a name that has just been deleted may still show.
        steered = await registry.steered()
        live = await registry.existing([label for own in labels.values() for label in own])
        referenced = set(await registry.referenced(list(labels)))
        for held in everything:
            # Content that no version has is about to be freed, and keeps its last name until then.
            labels[held.digest] &= live
            if held.digest not in referenced:
                labels[held.digest].add((held.name, held.version))
        for version in steered:
            labels[version.content.digest].add((version.name, version.number))
    return {status.id: _rows(status, labels) for status in statuses}


def _rows(status: ReplicaStatus, labels: Mapping[str, set[VersionName]]) -> list[HeldAdapter]:
    open_ = defaultdict[str, set[VersionName]](set)
    for ref in filter(None, status.requests):
        open_[ref.digest].add((ref.name, ref.version))
    rows = []
    for held in status.engine.adapters:
        for name, version in sorted(labels[held.digest] | open_[held.digest]):
            in_use = held.in_use and (name, version) in open_[held.digest]
            rows.append(replace(held, name=name, version=version, in_use=in_use))
    return rows
