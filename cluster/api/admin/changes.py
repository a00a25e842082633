"""Reads requests that change adapters, and refuses any unknown field or query parameter."""

import base64
import hashlib
import re
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from fastapi import Request
from pydantic import model_validator

from ....models.errors import RequestError
from ...names import shorten
from ..bodies import Body, parse_body

_ALGORITHMS = {"sha-256": "sha256", "sha-512": "sha512"}


class ChangeBody(Body, extra="forbid"):
    """A body in which an unknown field is an error, even if its value is null."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            for name in fields:
                if name not in cls.model_fields:
                    raise _unknown("body field", name, *cls.model_fields)
        return fields


B = TypeVar("B", bound=ChangeBody)


def _unknown(kind: str, name: str, *known: str) -> RequestError:
    takes = ", ".join(known) or "none"
    message = f'The {kind} "{shorten(name)}" is unknown; this route takes {takes}.'
    return RequestError(message, shorten(name))


def require_known_query(request: Request, *known: str) -> None:
    """Refuse a query with a parameter that is not in `known`, or with two values for one."""
    for name in request.query_params:
        if name not in known:
            raise _unknown("query parameter", name, *known)
        if len(set(request.query_params.getlist(name))) > 1:
            raise RequestError(f'The query gives "{name}" several values.', name)


async def read_change(request: Request, kind: type[B]) -> B:
    """Read and validate the JSON body of a change, and refuse any query parameter.

    An empty body counts as `{}`.
    """
    require_known_query(request)

    async def pieces() -> AsyncIterator[bytes]:
        empty = True
        async for piece in verified_stream(request):
            empty = empty and not piece
            yield piece
        if empty:
            yield b"{}"

    return await parse_body(pieces(), kind)


async def verified_stream(request: Request) -> AsyncIterator[bytes]:
    """Yield the body's pieces. At their end, raise if they do not match its Content-Digest."""
    claims = [(hashlib.new(name), claimed) for name, claimed in _claimed_digests(request)]
    async for piece in request.stream():
        for digest, _ in claims:
            digest.update(piece)
        yield piece
    for digest, claimed in claims:
        if base64.b64encode(digest.digest()).decode().rstrip("=") != claimed:
            raise RequestError(
                "The body does not match its Content-Digest; send it again.", "Content-Digest"
            )


def _claimed_digests(request: Request) -> list[tuple[str, str]]:
    """The digests in `Content-Digest` (RFC 9530), each as hashlib's name and unpadded base64."""
    headers = request.headers.getlist("content-digest")
    if not headers:
        return []
    claims: list[tuple[str, str]] = []
    for member in ",".join(headers).split(","):
        match = re.fullmatch(r"\s*([\w-]+)=:([A-Za-z0-9+/]*)=*:(;.*)?\s*", member)
        if match is None:
            claims.clear()
            break
        if name := _ALGORITHMS.get(match[1].lower()):
            claims.append((name, match[2]))
    if not claims:
        raise RequestError(
            "Content-Digest must look like sha-256=:BASE64: or sha-512=:BASE64:.", "Content-Digest"
        )
    return claims
