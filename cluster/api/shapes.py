"""What all JSON replies have in common: the base of their types, and their encoder."""

import json
from typing import Any

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12.

_SLICE = 256
"""How many items of a list `to_json_in_slices` gives the encoder at once."""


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


def to_json_in_slices(value: Any, key: str = "") -> str:
    """Encode a large reply as `to_json` does, but in slices, so that other threads can run.

    Python's encoder holds the GIL until it returns, so one large call would stall every stream,
    even from another thread. `key` is the key of `value` in its parent object.
    """
    if isinstance(value, dict):
        members = (f"{to_json(name)}:{to_json_in_slices(value[name], name)}" for name in value)
        return "{" + ",".join(members) + "}"
    if not isinstance(value, list):
        return to_json(value)
    if key == "choices":  # Each of them can hold long lists of its own.
        return f"[{','.join(map(to_json_in_slices, value))}]"
    slices = (value[start : start + _SLICE] for start in range(0, len(value), _SLICE))
    return f"[{','.join(to_json(items)[1:-1] for items in slices)}]"
