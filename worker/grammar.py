"""The form that an answer must take. It is plain data, and knows no tokenizer."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

Schema = Mapping[str, Any] | bool

# One space or one indented line between two parts of JSON, so that a model cannot idle in them.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n\x20{0,16}|\n\t{1,8}"}


class Thinking(NamedTuple):
    """The marks around a section that comes before the answer."""

    opening: str = "<think>"
    closing: str = "</think>"


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json", "regex", "choice", "lark"]
    text: str
    """A schema or a list of choices as JSON, a pattern, or a grammar in Lark or GBNF."""
    param: str = "response_format"
    """The request's field that an error names."""
    thinking: Thinking | None = None
    """Leaves that section free, unless the prompt ends by closing it."""

    @classmethod
    def json_schema(cls, schema: Schema, param: str = "response_format") -> Self:
        return cls("json", _with_options(schema), param)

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
        """Or GBNF, which is told from Lark by its lack of a `start` rule."""
        return cls("lark", text, param)


def lark_json(schema: Schema) -> str:
    """The body of a Lark rule that matches JSON of that schema, with bounded white space."""
    return f"%json {_with_options(schema)}"


def _with_options(schema: Schema) -> str:
    """A schema's own options are dropped, since some of them switch its keywords off."""
    fields = {"allOf": [schema]} if isinstance(schema, bool) else schema
    fields = json.loads(json.dumps(dict(fields)), parse_float=_number)
    return json.dumps({**fields, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def _number(text: str) -> float:
    """To JSON Schema 3.0 is an integer, but llguidance refuses it as a length."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value
