"""A blend as a source of an adapter: its parts are stored versions, each with a weight."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...models.adapter.registration.blend import Part, require_plain
from ...models.errors import AdapterError, AdapterTooLarge
from ...worker.sizes import size
from ..errors import StoreUnavailable, reason
from ..registry.records import Origin, Version
from ..store.store import Store, digest_files


class Weighted(NamedTuple):
    """A version that is part of a blend."""

    version: Version
    weight: float

    @property
    def name(self) -> str:
        return f"{self.version.name}@{self.version.number}"


def blend_origin(blend: Sequence[Weighted]) -> Origin:
    """The source that a blend's record shows, such as `blend: 0.7 a@3, 0.3 b@2`."""
    return Origin("blend: " + ", ".join(f"{part.weight} {part.name}" for part in blend))


def copy_parts(blend: Sequence[Weighted], store: Store, scratch: Path, limit: int) -> list[Part]:
    """Copy a blend's parts from the store into `scratch`, and verify them. This call blocks.

    They come in an order that neither their names nor the request's order affect, so that the same
    blend has the same digest.
    """
    for part in blend:
        require_plain(part.name, part.version.content.task, part.version.content.features)
    total = sum(part.version.content.bytes for part in blend)
    if total > limit:
        raise AdapterTooLarge(f"Its parts take {size(total)}, and the limit is {size(limit)}.")
    ordered = sorted(blend, key=lambda part: (part.version.content.digest, part.weight))
    return [_copy(part, store, scratch / f"part-{n}") for n, part in enumerate(ordered)]


def _copy(part: Weighted, store: Store, folder: Path) -> Part:
    content = part.version.content
    folder.mkdir()
    try:
        store.download(content.place, folder)
    except OSError as cause:
        message = f'"{part.name}" cannot be copied from the store: {reason(cause)}.'
        raise StoreUnavailable(message) from cause
    if digest_files(list(folder.iterdir())) != content.digest:
        raise AdapterError(f'Its part "{part.name}" is damaged in the store; register it again.')
    return Part(part.name, folder, part.weight)
