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
from ..errors import TooLarge
from ..names import shorten

MAX_BODY_BYTES = 16 * 2**20
MAX_MEDIA_BODY_BYTES = 64 * 2**20
MAX_DEPTH = 64  # Far below what would overflow the stack on the way to a replica.
# Python's JSON parser keeps every other thread waiting, for a time that these two bound.
MAX_COMMAS = 2**22
MAX_BRACKETS = 2**19
_QUICK_BYTES = 2**16


class Body(BaseModel, allow_inf_nan=False):
    """A null is the same as leaving the field out. Unknown fields are ignored."""

    unserved: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Known fields that would change the answer, each with the values that do not."""

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, fields: Any) -> Any:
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
        kind = cls.model_fields[str(info.field_name)].annotation if type(value) is bool else bool
        if bool not in (kind, *get_args(kind)):
            raise ValueError("it cannot be true or false")
        return value


B = TypeVar("B", bound=Body)


async def read_body(request: Request, kind: type[B], limit: int = MAX_BODY_BYTES) -> B:
    return await parse_body(request.stream(), kind, limit)


async def parse_body(pieces: AsyncIterator[bytes], kind: type[B], limit: int = MAX_BODY_BYTES) -> B:
    data = bytearray()
    try:
        async for piece in pieces:
            data += piece
            if len(data) > limit:
                raise TooLarge(f"The body is larger than {limit // 2**20} MiB.")
    except ClientDisconnect as cause:
        raise RequestError("The body was cut off.") from cause
    if len(data) < _QUICK_BYTES:
        return _validated(data, kind)
    return await asyncio.to_thread(_validated, data, kind)


def parse_json(text: str | bytearray, subject: str, param: str | None = None) -> dict[str, Any]:
    """`subject` starts the sentence of an error."""
    try:
        if not isinstance(text, str):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        if text.count(",") > MAX_COMMAS or text.count("[") + text.count("{") > MAX_BRACKETS:
            raise TooLarge(
                f"{subject} has more than {MAX_COMMAS:,} commas or {MAX_BRACKETS:,} opening "
                "brackets."
            )
        fields = json.loads(text)
    except TooLarge:
        raise
    except RecursionError:
        raise _too_deep(subject, param) from None
    except ValueError as cause:
        raise RequestError(f"{subject} is not valid JSON: {cause}.", param) from cause
    if not isinstance(fields, dict):
        raise RequestError(f"{subject} must be a JSON object.", param)
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inside = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
        if not (level := [value for value in inside if type(value) in (dict, list)]):
            return fields
    raise _too_deep(subject, param)


def _too_deep(subject: str, param: str | None) -> RequestError:
    return RequestError(f"{subject} is nested more than {MAX_DEPTH} levels deep.", param)


def _validated(data: bytearray, kind: type[B]) -> B:
    try:
        return kind.model_validate(parse_json(data, "The body"))
    except ValidationError as cause:
        # Of a union's faults, the deepest is from the form that the caller meant.
        faults = cause.errors(include_url=False, include_input=False)
        field = faults[0]["loc"][:1]
        fault = max((f for f in faults if f["loc"][:1] == field), key=lambda f: len(f["loc"]))
        param = shorten(str(field[0])) if field else None
        if isinstance(own := fault.get("ctx", {}).get("error"), RequestError):
            raise RequestError(str(own), param or own.param) from None
        place = shorten(".".join(map(str, fault["loc"])))
        raise RequestError(f"{place}: {own or fault['msg']}.", param) from cause
