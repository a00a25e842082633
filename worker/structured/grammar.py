"""The grammar that an answer must follow. It is plain data, independent of any tokenizer."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from ...models.errors import RequestError

Schema = Mapping[str, Any] | bool
"""A JSON schema."""

PLAIN_KEY = r"""[^\x00-\x1f\s"'<>{}\[\]():,=]+"""
"""The pattern of a key that every `Spelling` can write as it is."""

# Allow only one space or one indented line between two parts of JSON, so that a model cannot
# generate white space for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n\x20{0,16}|\n\t{1,8}"}
_EXACT = 2**53  # llguidance reads every number as a double, which rounds the integers past this.
# The direction in which each bound moves when its range gets narrower.
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


class Spelling(NamedTuple):
    """How a model writes a call's arguments, if not as JSON: a list of keys with their values."""

    values: Literal["text", "quoted", "json"]
    """How a value is written.

    With "text", a string is written as it is and any other value as JSON, so only the schema tells
    them apart. With "quoted", a string stands unescaped between two `quote`s, and an object within
    the arguments is spelled as they are, in braces. With "json", every value is JSON.
    """
    before_key: str = ""
    after_key: str = ""
    after_value: str = ""
    separator: str = ""
    quote: str = ""


@dataclass(frozen=True)
class Grammar:
    """A JSON schema, pattern, list of choices or grammar, as a request gives it."""

    kind: Literal["json", "regex", "choice", "lark"]
    text: str
    """A schema or a list of choices as JSON, a pattern, or a grammar in Lark or GBNF."""
    param: str = "response_format"
    """The request's field that an error names."""
    frame: str = ""
    """A Lark grammar for all that the model writes, such as thinking, if that is more than this.

    It refers to this grammar as `@answer`.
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


def lark_spelled(schema: Schema, spelling: Spelling, special: Mapping[str, int]) -> str:
    """The body of a Lark rule that matches arguments of that schema in a model's own spelling.

    `%spelled` is no part of Lark. The compiler writes its rules, as that work needs a sandbox.
    `special` has the ids of the markers that are special tokens.
    """
    request = [json.loads(_with_options(schema, "tools")), spelling, special]
    return f"%spelled {json.dumps(request, ensure_ascii=False)}"


def lark_text(text: str, special: Mapping[str, int]) -> str:
    """The Lark expression for a fixed text. `special` has the ids of the special tokens in it."""
    return " ".join(
        f"<[{special[part]}]>" if part in special else json.dumps(part, ensure_ascii=False)
        for part in split_at_markers(text, special)
        if part
    )


def split_at_markers(text: str, markers: Iterable[str]) -> list[str]:
    """Split a text into plain parts and markers in turn. It starts and ends with a plain part."""
    either = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    return re.split(f"({either})", text) if either else [text]


def lark_without(*texts: str) -> str:
    """The body of a Lark terminal that matches any text that holds none of `texts`."""
    if not texts:
        return "/(?s:.*)/"
    either = " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
    return f"/(?s:.*)/ & ~(/(?s:.*)/ ({either}) /(?s:.*)/)"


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
