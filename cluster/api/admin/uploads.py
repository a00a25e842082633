"""Reads the body of a registration, which is JSON with a source or a blend, or an archive."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Self

from fastapi import Request
from pydantic import Field, StrictFloat, model_validator
from starlette.requests import ClientDisconnect

from ....models.errors import RequestError
from ....models.limits import LIMITS
from ....worker.sizes import size
from ...adapters.archives import SNIFF_BYTES, is_archive, unpack
from ...adapters.catalog import Catalog
from ...adapters.sources import CopyFrom
from ...adapters.staging import Staging
from ...budget import Share
from ...errors import TooLarge
from ..bodies import parse_body
from ..middleware.auth import caller, tenant
from ..middleware.memory_limit import request_memory
from .changes import ChangeBody, verified_stream

UPLOAD_TYPES = ("application/zip", "application/x-tar")
"""The media types that the OpenAPI page offers for an archive."""
_WRITE_BYTES = 2**20
"""How much of an upload is gathered in memory before it is written."""


class Options(ChangeBody):
    """A registration's settings, which the query or a JSON body may give."""

    activate: bool | None = None
    note: str | None = Field(default=None, max_length=LIMITS.adapter.note_characters)

    def joined(self, other: "Options") -> "Options":
        """Merge the query's options with the body's. Raises RequestError if they disagree."""
        fields = self.model_dump(exclude_none=True)
        for name, value in other.model_dump(include={*Options.model_fields}).items():
            if value is not None and fields.setdefault(name, value) != value:
                raise RequestError(f"The query and the body disagree about {name}.", name)
        return Options(**fields)


class Source(Options):
    """The JSON body of a registration: where the adapter's files are, or what to blend."""

    source: str | None = Field(default=None, min_length=1)
    blend: dict[str, StrictFloat] | None = Field(
        default=None,
        min_length=1,
        max_length=LIMITS.adapter.blend_parts,
        description="The weight of each plain LoRA adapter, by `name` or `name@N`.",
    )

    @model_validator(mode="after")
    def _require_one(self) -> Self:
        if self.source is None and self.blend is None:
            raise RequestError("The body must set source or blend.", "source")
        if self.source is not None and self.blend is not None:
            raise RequestError("Set either source or blend.", "blend")
        return self


@asynccontextmanager
async def receiving(request: Request, catalog: Catalog) -> AsyncIterator[tuple[CopyFrom, Options]]:
    """Read a registration's body, and yield a function that copies the files, and the options.

    An archive is recognized by its first bytes, since curl labels every body as a form by default.
    The content type counts too, so that a damaged archive is not reported as bad JSON. The archive
    stays on disk until the block ends.
    """
    staging = catalog.staging
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith("multipart/"):
        raise RequestError("Send the zip or tar as the body itself, as `curl -T FILE` does.")
    try:
        start, pieces = await _peek(verified_stream(request), SNIFF_BYTES)
        if not (is_archive(start) or "zip" in content_type or "tar" in content_type):
            body = await parse_body(pieces, Source)
            if body.source is not None:
                yield caller(request).sources.fetch(body.source), body
            elif body.blend is not None:
                weights = {caller(request).require_use(k): v for k, v in body.blend.items()}
                async with catalog.blending(weights) as fetch:
                    yield fetch, body
            return
        _require_within(int(request.headers.get("content-length", 0)), staging.limit)
        memory = request_memory(request)
        memory.keeps_body = False  # The upload goes to disk, through a buffer.
        memory.share.take(2 * _WRITE_BYTES)
        with staging.uploads.share(tenant(request.scope)) as disk:
            async with staging.scratch() as folder:
                await _save(pieces, folder / "upload", staging, disk)
                yield partial(unpack, folder / "upload"), Options()
    except ClientDisconnect as cause:
        raise RequestError("The upload was cut off.") from cause


async def _peek(pieces: AsyncIterator[bytes], count: int) -> tuple[bytes, AsyncIterator[bytes]]:
    """Read a stream's first `count` bytes or more. Returns them, and the stream from its start."""
    start = b""
    async for piece in pieces:
        start += piece
        if len(start) >= count:
            break

    async def whole() -> AsyncIterator[bytes]:
        yield start
        async for piece in pieces:
            yield piece

    return start, whole()


async def _save(pieces: AsyncIterator[bytes], path: Path, staging: Staging, disk: Share) -> None:
    """Write an upload to a file, within the limit on its size and its share of the disk."""

    def append(data: bytearray) -> None:
        with path.open("ab") as file:
            file.write(data)

    pending = bytearray()
    async for piece in pieces:
        _require_within(disk.held + len(piece), staging.limit)
        disk.take(len(piece))
        pending += piece
        if len(pending) >= _WRITE_BYTES:
            await staging.on_thread(append, pending)
            pending = bytearray()
    await staging.on_thread(append, pending)


def _require_within(count: int, limit: int) -> None:
    if count > limit:
        raise TooLarge(f"The upload is larger than the limit of {size(limit)}.")
