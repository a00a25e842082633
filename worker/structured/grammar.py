"""The grammar that an answer must follow. It is plain data, independent of any tokenizer."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from ...models.errors import RequestError

Schema = Mapping[str, Any] | bool
"""A JSON schema."""

# Allow only one space or one indented line between two parts of JSON, so that a model cannot
# generate white space for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n\x20{0,16}|\n\t{1,8}"}
_EXACT = 2**53  # llguidance reads every number as a double, which rounds the integers past this.
# The direction in which each bound moves when its range gets narrower.
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


class Thinking(NamedTuple):
    """The markers around the thinking section that comes before the answer."""

    opening: str = "<think>"
    closing: str = "</think>"


@dataclass(frozen=True)
class Grammar:
    """A JSON schema, pattern, list of choices or grammar, as a request gives it."""

    kind: Literal["json", "regex", "choice", "lark"]
    text: str
    """A schema or a list of choices as JSON, a pattern, or a grammar in Lark or GBNF."""
    param: str = "response_format"
    """The request's field that an error names."""
    thinking: Thinking | None = None
    """The markers of a thinking section that may precede the answer, free of the grammar.

    The section is not allowed if the prompt ends by closing it.
    """

    @classmethod
    def json_schema(cls, schema: Schema, param: str = "response_format") -> Self:
        return cls("json", _with_options(schema, param), param)

    @classmethod
    def json_object(cls, param: str = "response_format") -> Self:
        return cls.json_schema({"type": "object"}, param)

    @classmethod
    def regex(cls, pattern: str, param: str = "structured_outputs") -> Self:
        return cls("regex", pattern, param)

    @classmethod
    def choice(cls, choices: Iterable[str], param: str = "structured_outputs") -> Self:
        return cls("choice", json.dumps(list(choices), ensure_ascii=False), param)

    @classmethod
    def lark(cls, text: str, param: str = "structured_outputs") -> Self:
        """A grammar in Lark, or in GBNF, which is told from Lark by its `::=`."""
        return cls("lark", text, param)


def lark_json(schema: Schema, param: str = "tools") -> str:
    """The body of a Lark rule that matches JSON of that schema, with bounded white space."""
    return f"%json {_with_options(schema, param)}"


def _with_options(schema: Schema, param: str) -> str:
    """The schema as JSON text, with our llguidance options in place of any that it has.

    The schema's own options could switch off the enforcement of keywords.
    """
    fields = {"allOf": [schema]} if isinstance(schema, bool) else schema
    unrounded = partial(_unrounded, param=param)
    fields = json.loads(json.dumps(dict(fields)), parse_float=_number, object_hook=unrounded)
    return json.dumps({**fields, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def _number(text: str) -> float:
    """A JSON number, as an int if it is whole: llguidance refuses 3.0 as a length."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < _EXACT else value


def _unrounded(fields: dict[str, Any], param: str) -> dict[str, Any]:
    """Tighten a schema object's integer bounds beyond 2**53 by more than their rounding error.

    llguidance rounds such integers. A `const` or `enum` that large cannot be tightened, and is
    refused.
    """
    for key in fields.keys() & _INWARD.keys():
        bound = fields[key]
        if type(bound) is int and abs(bound) > _EXACT:
            fields[key] += _INWARD[key] * (abs(bound) >> 50)
    if _has_huge_integer(fields.get("const")) or _has_huge_integer(fields.get("enum")):
        message = f"The schema in {param} cannot be enforced: a const or enum is beyond {_EXACT}."
        raise RequestError(message, param)
    return fields


def _has_huge_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT
