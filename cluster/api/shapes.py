"""What all JSON replies have in common: the base of their types, and their encoder."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import numpy as np
import pydantic_core
from pydantic import ConfigDict, GetPydanticSchema, with_config
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12.

from ...kernels.batch import Floats

_SLICE = 256
"""How many items of a list `to_json_in_slices` gives the encoder at once."""
_ARRAY_SLICE = 2**13
"""How many of an array's numbers it gives the encoder at once."""

Vector = Annotated[Floats, GetPydanticSchema(lambda _, schema: schema(list[float]))]
"""An array of finite numbers in a reply, which only `to_json_in_slices` can encode."""
Matrix = Annotated[Floats, GetPydanticSchema(lambda _, schema: schema(list[list[float]]))]
"""An array of such rows."""


@with_config(ConfigDict(extra="forbid"))
class Shape(TypedDict):
    """The base of every reply's type.

    A reply is a plain dictionary at run time. mypy checks the code that builds it against its
    shape, and the OpenAPI page is made from the same shape.
    """


to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
"""Encodes a value as compact JSON.

The output is escaped to ASCII, since a text may hold a lone surrogate.
"""


def to_json_in_slices(value: Any) -> bytes:
    """Encode a reply that is large or holds arrays, in slices so that other threads can run.

    An encoder holds the GIL until it returns, so one large call would stall every stream, even from
    another thread. For a reply without arrays, the text is that of `to_json`.
    """
    return b"".join(_slices(value))  # A long join of bytes frees the GIL.


def _slices(value: Any, key: str = "") -> Iterator[bytes]:
    """The pieces of a value's JSON. `key` is the value's key in its parent object."""
    if isinstance(value, dict):
        yield b"{"
        for index, name in enumerate(value):
            yield f"{',' if index else ''}{to_json(name)}:".encode()
            yield from _slices(value[name], name)
        yield b"}"
    elif isinstance(value, list | np.ndarray):
        yield b"["
        for index, pieces in enumerate(_item_slices(value, key)):
            if index:
                yield b","
            yield from pieces
        yield b"]"
    else:
        yield to_json(value).encode()


def _item_slices(items: list[Any] | Floats, key: str) -> Iterator[Iterable[bytes]]:
    """The pieces of JSON for each run of a list's or an array's items, without commas between."""
    if isinstance(items, np.ndarray):
        rows = max(1, _ARRAY_SLICE // math.prod(items.shape[1:]))
        for start in range(0, len(items), rows):
            # pydantic writes numbers many times as fast as Python's encoder does.
            yield [pydantic_core.to_json(items[start : start + rows].tolist())[1:-1]]
    elif key in ("choices", "data"):  # Each of them can hold long lists or arrays of its own.
        yield from map(_slices, items)
    else:
        for start in range(0, len(items), _SLICE):
            yield [to_json(items[start : start + _SLICE])[1:-1].encode()]
