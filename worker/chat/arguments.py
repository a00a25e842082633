"""Reads a call's arguments that a model does not spell as JSON, and passes them on as JSON text.

A string is passed on as it arrives wherever its type is known, and a number keeps its spelling.

`json` and `ast` parse every value that is JSON or Python. What lies around the values is neither:
Qwen's XML escapes nothing, so no XML parser takes it, and Gemma's quotes are markers.
"""

import ast
import json
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..structured.branches import TYPES, has_type
from ..structured.grammar import Spelling
from ..structured.schemas import Node, target_of
from .markers import MARKS, Marks, pieces
from .scanner import WHITESPACE, Reading, Scanner, Sink

_DEEPEST = 64
"""The most levels of arrays and objects in arguments whose strings are quoted."""
_MOST_SCHEMAS = 256
"""The most schemas that are searched for an argument's types, which is done on the event loop."""
_MOST_CONSTANTS = 1024
"""The longest `enum` whose values are compared with an argument, for the same reason."""
_LONGEST_PYTHON = 32768
"""The longest list or dict that is read as Python, as `ast` takes 250 bytes for a character."""
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# Python keeps the backslash of an unknown escape, but warns of it.
_ESCAPE = re.compile(r"""\\([\\'"abfnrtvxuU0-7])?""")
_AFTER_WORD = re.compile(r"[^\w.+-]")
# Gemma's template quotes no key, whatever it holds, so this is wider than what a grammar allows.
_AFTER_KEY = re.compile(rf'[\n"<>{{}}\[\]:,={MARKS}]')
_BOUNDS: dict[str, Callable[[float, float], bool]] = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not step or value % step == 0,
}


def parse_json(text: str) -> Any:
    """Parse strict JSON, without NaN and Infinity. Raises ValueError if the text is not that."""

    def refuse(name: str) -> None:
        raise ValueError(f"{name} is not JSON.")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError as cause:
        raise ValueError("It nests too deeply.") from cause


class ArgumentReader:
    """Reads the arguments of one call. Each `Reading` returns whether its text was sound."""

    def __init__(self, scanner: Scanner, sink: Sink, spelling: Spelling, marks: Marks) -> None:
        self._scanner, self._sink, self._spelling, self._marks = scanner, sink, spelling, marks

    def read(self, schema: Mapping[str, Any], ends: tuple[str, ...]) -> Reading[bool]:
        """Read up to one of `ends`, which stays unread. `schema` gives unmarked types."""
        if self._spelling.values == "text":
            return self._read_texts(schema, ends)
        return self._read_members(self._spelling.after_key, ends, 0)

    def _read_texts(self, schema: Mapping[str, Any], ends: tuple[str, ...]) -> Reading[bool]:
        """Read keys and values that each stand between markers of their own."""
        scanner, spelling = self._scanner, self._spelling
        self._sink("{")
        comma = ""
        while True:
            yield from scanner.gap()
            if (yield from scanner.sees(*ends)):
                self._sink("}")
                return True
            key: list[str] = []
            if not (yield from scanner.expects(spelling.before_key)):
                return False
            yield from scanner.until(key.append, pieces(spelling.after_key)[0], "\n", *ends)
            if not (any(key) and (yield from scanner.expects(spelling.after_key))):
                return False
            if spelling.after_key.endswith("\n"):
                yield from scanner.skips("\n")
            name = self._marks.spell("".join(key))
            self._sink(f"{comma}{_dumps(name)}: ")
            comma = ", "
            if not (yield from self._read_typed(_options(schema, name), ends)):
                return False

    def _read_typed(self, options: list[Node], ends: tuple[str, ...]) -> Reading[bool]:
        """Read a value that could be a string or JSON, as the one that `options` allow."""
        if all(option["type"] == "string" for option in options):
            self._sink('"')
            is_whole = yield from self._read_text(self._add_to_string, ends)
            self._sink('"' if is_whole else "")
            return is_whole
        text: list[str] = []
        is_whole = yield from self._read_text(text.append, ends)
        written = self._marks.spell("".join(text))
        self._sink(_typed(written, options) if is_whole else written)
        return is_whole

    def _read_text(self, sink: Sink, ends: tuple[str, ...]) -> Reading[bool]:
        """Read a value and its closing marker, which counts only before a key or one of `ends`."""
        scanner, spelling = self._scanner, self._spelling
        marker = pieces(spelling.after_value)[0]
        closer = spelling.after_value.rstrip()
        while (yield from scanner.until(sink, closer, marker)):
            seen = scanner.take(len(closer if scanner.unread.startswith(closer) else marker))
            seen += yield from scanner.gap()
            is_last = yield from scanner.sees(pieces(spelling.before_key)[0], *ends)
            if is_last or scanner.ends_within(pieces(spelling.before_key)[0], *ends):
                return True
            if seen.endswith("\n"):  # It may be the start of the next closer.
                seen = seen[:-1]
                scanner.put_back("\n")
            sink(seen)
        return False

    def _read_members(self, assign: str, ends: tuple[str, ...], depth: int) -> Reading[bool]:
        """Read an object's keys and literal values, with commas between them."""
        scanner = self._scanner
        self._sink("{")
        yield from scanner.gap()
        more = not (yield from scanner.sees(*ends))
        while more:
            is_sound = (yield from self._read_key()) and (yield from scanner.expects(assign))
            if not is_sound:
                return False
            self._sink(": ")
            if not (yield from self._read_literal(depth)):
                return False
            more = yield from self._read_comma()
        if not (yield from scanner.sees(*ends)):
            return False
        self._sink("}")
        return True

    def _read_comma(self) -> Reading[bool]:
        """Read a comma if one comes next, and return whether it did."""
        found = yield from self._scanner.expects(",")
        self._sink(", " if found else "")
        return found

    def _read_key(self) -> Reading[bool]:
        yield from self._scanner.gap()
        if (yield from self._scanner.sees(*self._quotes)):
            return (yield from self._read_string())
        key = (yield from self._scanner.run(_AFTER_KEY)).rstrip(WHITESPACE)
        self._sink(_dumps(key) if key else "")
        return bool(key)

    def _read_literal(self, depth: int) -> Reading[bool]:
        """Read a value whose spelling shows its type."""
        scanner = self._scanner
        yield from scanner.gap()
        if depth > _DEEPEST:
            return False
        if (yield from scanner.sees(*self._quotes)):
            return (yield from self._read_string())
        if (yield from scanner.skips("{")):
            is_sound = yield from self._read_members(":", ("}",), depth + 1)
            return is_sound and (yield from scanner.skips("}"))
        if (yield from scanner.skips("[")):
            return (yield from self._read_items(depth + 1))
        word = _scalar((yield from scanner.run(_AFTER_WORD)))
        self._sink(word or "")
        return word is not None

    def _read_items(self, depth: int) -> Reading[bool]:
        self._sink("[")
        yield from self._scanner.gap()
        more = not (yield from self._scanner.sees("]"))
        while more:
            if not (yield from self._read_literal(depth)):
                return False
            more = yield from self._read_comma()
        is_closed = yield from self._scanner.skips("]")
        self._sink("]" if is_closed else "")
        return is_closed

    @property
    def _quotes(self) -> tuple[str, ...]:
        return tuple(filter(None, (self._spelling.quote, '"', "'")))

    def _read_string(self) -> Reading[bool]:
        """Read a string between the format's quote markers, or as JSON or Python writes one."""
        scanner, marker = self._scanner, self._spelling.quote
        if marker and (yield from scanner.skips(marker)):
            self._sink('"')
            is_whole = yield from scanner.until(self._add_to_string, marker)
            self._sink('"' if is_whole else "")
            return (yield from scanner.skips(marker))
        quote = scanner.take(1)
        text = [quote]
        while (yield from scanner.until(text.append, quote, "\\")):
            text.append(scanner.take(1))
            if text[-1] == quote:
                value = _as_json(self._marks.spell("".join(text)).replace("\n", "\\n"))
                self._sink(value or "")
                return value is not None
            yield from scanner.has_more()
            text.append(scanner.take(1))
        return False

    def _add_to_string(self, text: str) -> None:
        self._sink(_dumps(self._marks.spell(text))[1:-1])


def _dumps(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _scalar(word: str) -> str | None:
    """The JSON of a number, a boolean or a null, or None if the word is none of them."""
    return word if _NUMBER.fullmatch(word) else _WORDS.get(word.lower())


def _as_json(text: str) -> str | None:
    """The JSON of a string, array or object that is written in JSON or Python, or else None."""
    try:
        parse_json(text)
        return text
    except ValueError:
        if len(text) > _LONGEST_PYTHON and text.startswith(("[", "{")):
            return None
    try:
        known = _ESCAPE.sub(lambda escape: escape[0] if escape[1] else "\\\\", text)
        return json.dumps(ast.literal_eval(known), allow_nan=False)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def _typed(text: str, options: list[Node]) -> str:
    """The JSON of an argument's text: a string, unless the text is another value that it takes.

    A value of the wrong type is kept as it is, if the argument takes no string either.
    """
    word = text.strip()
    written = _as_json(word) if word.startswith(("[", "{")) else _scalar(word)
    if written is not None and any(option["type"] == "string" for option in options):
        try:
            value = parse_json(written)
            if not any(_takes(option, value) for option in options):
                written = None
        except (ValueError, OverflowError):  # The number is too large for Python.
            written = None
    return written or _dumps(text)


def _takes(option: Node, value: Any) -> bool:
    """Whether a value has the type of an option, and is among its constants and in its bounds."""
    if not has_type(value, option["type"]) or value not in option.get("enum", [value]):
        return False
    bounds = [key for key in _BOUNDS if has_type(option.get(key), "number")]
    return not has_type(value, "number") or all(_BOUNDS[key](value, option[key]) for key in bounds)


def _options(parameters: Mapping[str, Any], key: str) -> list[Node]:
    """The schemas that an argument may fit, each with one type. An unlisted one has none."""
    schemas = []
    for node in _reachable([parameters], parameters):
        properties, patterned = node.get("properties"), node.get("patternProperties")
        if isinstance(properties, dict) and key in properties:
            schemas.append(properties[key])
        elif isinstance(patterned, dict):
            schemas += patterned.values()
        elif isinstance(node.get("additionalProperties"), dict):
            schemas.append(node["additionalProperties"])
    nodes = _reachable(schemas, parameters)
    options = [option for node in nodes for option in _by_type(node)]
    if schemas and not options:
        return [{"type": kind} for kind in TYPES]
    return options + [{"type": "null"} for node in nodes if node.get("nullable") is True]


def _reachable(schemas: list[Any], root: Mapping[str, Any]) -> list[Node]:
    """The schemas and those that they combine or refer to. Nobody has checked their form."""
    found = schemas[:_MOST_SCHEMAS]
    for node in found:  # The list grows meanwhile.
        if isinstance(node, dict):
            if isinstance(node.get("$ref"), str):
                found.append(target_of(node["$ref"], root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                found += node[keyword] if isinstance(node.get(keyword), list) else []
            del found[_MOST_SCHEMAS:]
    return list({id(node): node for node in found if isinstance(node, dict)}.values())


def _by_type(node: Node) -> list[Node]:
    """A copy of a schema for each type that it names, or that its constants have."""
    values = [node["const"]] if "const" in node else node.get("enum")
    rules = {key: node[key] for key in _BOUNDS if key in node}
    named = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    kinds = [kind for kind in (*TYPES, "integer") if kind in named]
    if not isinstance(values, list) or len(values) > _MOST_CONSTANTS:
        return [{"type": kind, **rules} for kind in kinds]
    constants = {kind: [v for v in values if has_type(v, kind)] for kind in kinds or TYPES}
    return [{"type": kind, "enum": enum, **rules} for kind, enum in constants.items() if enum]
