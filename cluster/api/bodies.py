"""Reads a JSON body of bounded size, in any Unicode encoding and whatever its content type."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from itertools import chain
from typing import Any, ClassVar, TypeVar, get_args

from fastapi import Request
from pydantic import BaseModel, ValidationError, ValidationInfo, field_validator, model_validator
from starlette.requests import ClientDisconnect

from ...models.errors import RequestError
from ...models.limits import LIMITS
from ...models.spec import MediaKind
from ..errors import TooLarge
from ..names import shorten

_SMALL_BODY_BYTES = 2**16
"""The size from which a body is parsed on a thread, and not on the event loop."""


class Body(BaseModel, allow_inf_nan=False):
    """A JSON body, or an object in one. Nulls count as left out, and unknown fields are ignored."""

    unserved: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """The fields that are not implemented, each with the harmless values that it may have.

    Any other value gets the request refused.
    """

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unserved(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(given.keys() & cls.unserved.keys()):
            if name not in cls.model_fields and given[name] not in cls.unserved[name]:
                raise RequestError(f"{name} is not supported.", name)
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if type(value) is bool:
            kind = cls.model_fields[str(info.field_name)].annotation
            if bool not in (kind, *get_args(kind)):
                raise ValueError("it cannot be true or false")
        return value


B = TypeVar("B", bound=Body)


def body_limit(media: MediaKind | None) -> int:
    """The size limit in bytes for a body that may hold a chat.

    The limit is larger if the base takes `media`.
    """
    return LIMITS.media.body_bytes if media else LIMITS.request.body_bytes


async def read_body(request: Request, kind: type[B], limit: int | None = None) -> B:
    """Read a request's JSON body, and validate it as `kind`. Raises RequestError or TooLarge."""
    return await parse_body(request.stream(), kind, limit)


async def parse_body(pieces: AsyncIterator[bytes], kind: type[B], limit: int | None = None) -> B:
    """Read a JSON body from a stream of bytes, and validate it as `kind`.

    Raises TooLarge past `limit` bytes, which defaults to the limit for a body without media.
    """
    if limit is None:
        limit = LIMITS.request.body_bytes
    data = bytearray()
    try:
        async for piece in pieces:
            data += piece
            if len(data) > limit:
                raise TooLarge(f"The body is larger than {limit // 2**20} MiB.")
    except ClientDisconnect as cause:
        raise RequestError("The body was cut off.") from cause
    if len(data) < _SMALL_BODY_BYTES:
        return _validated(data, kind)
    return await asyncio.to_thread(_validated, data, kind)


def parse_json(text: str | bytearray, subject: str, param: str | None = None) -> dict[str, Any]:
    """Parse a JSON object, within the limits on commas, brackets and depth in `LIMITS.request`.

    Errors call the text `subject`, and name `param` as the field at fault.
    """

    def count(mark: str) -> int:
        return text.count(mark) if isinstance(text, str) else text.count(mark.encode())

    commas, brackets = LIMITS.request.body_commas, LIMITS.request.body_brackets
    if count(",") > commas or count("[") + count("{") > brackets:
        raise TooLarge(
            f"{subject} has more than {commas:,} commas or {brackets:,} opening brackets."
        )
    try:
        fields = json.loads(text)  # It takes bytes in UTF-8, UTF-16 and UTF-32.
    except RecursionError:
        raise _too_deep(subject, param) from None
    except ValueError as cause:
        raise RequestError(f"{subject} is not valid JSON: {cause}.", param) from cause
    if not isinstance(fields, dict):
        raise RequestError(f"{subject} must be a JSON object.", param)
    level: list[Any] = [fields]
    for _ in range(LIMITS.request.json_depth):
        inside = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
        level = [value for value in inside if type(value) in (dict, list)]
        if not level:
            return fields
    raise _too_deep(subject, param)


def _too_deep(subject: str, param: str | None) -> RequestError:
    return RequestError(
        f"{subject} is nested more than {LIMITS.request.json_depth} levels deep.", param
    )


def _validated(data: bytearray, kind: type[B]) -> B:
    """Parse and validate a body. If several fields are wrong, the error reports only the first."""
    try:
        return kind.model_validate(parse_json(data, "The body"))
    except ValidationError as cause:
        # A union has an error for each of its types. The deepest is from the type that was meant.
        faults = cause.errors(include_url=False, include_input=False)
        field = faults[0]["loc"][:1]
        fault = max((f for f in faults if f["loc"][:1] == field), key=lambda f: len(f["loc"]))
        param = shorten(str(field[0])) if field else None
        raised = fault.get("ctx", {}).get("error")  # By one of our validators.
        if isinstance(raised, RequestError):
            raise RequestError(str(raised), param or raised.param) from None
        place = shorten(".".join(map(str, fault["loc"])))
        raise RequestError(f"{place}: {raised or fault['msg']}.", param) from cause
