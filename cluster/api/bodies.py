"""Reads a JSON body of bounded size, in any Unicode encoding and whatever its content type."""

import json
from collections.abc import AsyncIterator
from itertools import chain
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError, ValidationInfo, field_validator, model_validator
from starlette.requests import ClientDisconnect

from ...models.errors import RequestError
from ..errors import TooLarge
from ..names import shorten

MAX_BODY_BYTES = 16 * 2**20
MAX_MEDIA_BODY_BYTES = 64 * 2**20
MAX_DEPTH = 64  # Far below what would overflow the stack on the way to a replica.


class Body(BaseModel, allow_inf_nan=False):
    """A null is the same as leaving the field out. Unknown fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation if type(value) is bool else bool
        if kind not in (bool, bool | None):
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
        fields = json.loads(data)
    except TooLarge:
        raise
    except (ValueError, RecursionError, ClientDisconnect) as cause:
        raise RequestError(f"The body is not valid JSON: {cause}.") from cause
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    _refuse_deep(fields)
    try:
        return kind.model_validate(fields)
    except ValidationError as cause:
        fault = cause.errors()[0]
        if isinstance(own := fault.get("ctx", {}).get("error"), RequestError):
            raise own from None
        place = shorten(".".join(map(str, fault["loc"])))
        raise RequestError(f"{place}: {fault['msg']}.", place.partition(".")[0]) from cause


def _refuse_deep(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inside = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
        if not (level := [value for value in inside if type(value) in (dict, list)]):
            return
    raise RequestError(f"The body is nested more than {MAX_DEPTH} levels deep.")
