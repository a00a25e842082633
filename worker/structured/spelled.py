"""Writes the Lark rules for a call's arguments that a model does not spell as JSON.

llguidance enforces a schema only on JSON. So the structure and the strings are written out here,
and whatever is still JSON, such as a number, is left to its `%json`. This runs only in a sandbox.

- The rules only ever narrow: the arguments that are read from a text which they match fit the
  schema. A keyword that cannot be enforced is refused by name.
- Keys may come in any order, since some templates sort them and others do not.
- llguidance's lexer takes the longest match and never goes back. So free text is one terminal
  together with the plain text that ends it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from llguidance import regex_to_lark

from .branches import branches
from .grammar import PLAIN_KEY, Spelling, lark_json, lark_text, lark_without, split_at_markers
from .schemas import Node, nodes_in
from .string_formats import RAW_STRING_PATTERNS

_KEY_BITS = 64  # The bits in the parameter of an llguidance rule.
# Templates write these with Python's `str`, so models do too.
_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
_REGEX_PARTS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


class SpelledRules:
    """The rules and terminals that the `%spelled` parts of one grammar need."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count = 0

    def arguments(self, schema: Node, spelling: Spelling, special: Mapping[str, int]) -> str:
        """Add the rules for one tool's arguments, and return the expression that matches them."""
        writer = _Writer(self, schema, spelling, special)
        objects = [branch for branch in branches(schema, schema) if branch["type"] == "object"]
        expression = _either([writer.members(branch) for branch in objects])
        if expression is None:
            raise ValueError("no arguments fit it")
        return expression

    def new_name(self) -> str:
        self._count += 1
        return f"spelled_{self._count}"

    def define(self, body: str, terminal: bool = False, options: str = "") -> str:
        """The name of a rule or terminal with this body. It is added unless it exists."""
        key = f"{terminal} {options} {body}"
        if key not in self._names:
            name = self.new_name()
            self._names[key] = name.upper() if terminal else name
            self.lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]


class _Writer:
    """Writes the expressions for one schema. An expression is None if no value fits."""

    def __init__(
        self, rules: SpelledRules, root: Node, spelling: Spelling, special: Mapping[str, int]
    ) -> None:
        self._rules, self._root, self._spelling, self._special = rules, root, spelling, special
        self._named: dict[str, str | None] = {}
        """The rule for each schema of a quoted value. It is named first, as it may recur."""

    def members(self, branch: Node) -> str | None:
        """The keys and values of an object, without its brackets."""
        if unsupported := branch.keys() & {"enum", "minProperties", "maxProperties"}:
            raise ValueError(f"this model's calls cannot have {min(unsupported)} on an object")
        properties, others = branch.get("properties", {}), branch.get("additionalProperties", True)
        required = dict.fromkeys(branch.get("required", ()))
        if len(required) > _KEY_BITS:
            raise ValueError(f"this model's calls cannot have over {_KEY_BITS} required keys")
        keys = required | properties
        listed = {key: self._member(key, properties.get(key, others)) for key in keys}
        if any(listed[key] is None for key in required):
            return None
        members = [member for member in listed.values() if member]
        unlisted = self._unlisted(branch, list(listed))
        repeatable = members[_KEY_BITS:] + ([unlisted] if unlisted else [])

        # The rule's parameter has a bit for each key that has been written, the required first.
        rest, separator = self._rules.new_name(), self._text(self._spelling.separator)
        firsts = [] if required else ['""']
        nexts = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, member in enumerate(members[:_KEY_BITS]):
            firsts.append(f"{member} {rest}::{1 << bit:#x}")
            nexts.append(f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})")
        for member in repeatable:
            firsts.append(f"{member} {rest}::0x0")
            nexts.append(f"{separator} {member} {rest}::_")
        if not members:  # llguidance refuses a parameter that no rule looks at.
            return f"({unlisted} ({separator} {unlisted})*)?" if unlisted else '""'
        self._rules.lines.append(f"{rest}::_ : {' | '.join(nexts)}")
        return self._rules.define(" | ".join(firsts))

    def _member(self, key: str, schema: Any) -> str | None:
        value = self._value(schema)
        return value and self._rules.define(f"{self._text(self._key(key))} {value}")

    def _key(self, key: str) -> str:
        """A key with the text around it."""
        spelling = self._spelling
        if not re.fullmatch(PLAIN_KEY, key):
            unwritable = re.escape(spelling.quote) or '[<>"\n]|^$'
            if spelling.values == "json" or re.search(unwritable, key):
                raise ValueError(f"this model's calls cannot spell the key {json.dumps(key)}")
            if not re.fullmatch(rf"{PLAIN_KEY}( +{PLAIN_KEY})*", key):  # Words need no quotes.
                key = f"{spelling.quote}{key}{spelling.quote}"
        return f"{spelling.before_key}{key}{spelling.after_key}"

    def _unlisted(self, branch: Node, listed: list[str]) -> str | None:
        """A member whose key the schema does not list."""
        keys, schema = f"/{PLAIN_KEY}/", branch.get("additionalProperties", True)
        if patterns := branch.get("patternProperties"):
            if listed or len(patterns) > 1:
                raise ValueError("this model's calls can have patternProperties only alone")
            ((pattern, schema),) = patterns.items()
            keys += f" & {_search(pattern)}"
        if listed:
            keys += f" & ~({' | '.join(map(_literal, listed))})"
        value = self._value(schema)
        key = self._between(self._spelling.before_key, keys, self._spelling.after_key)
        return value and self._rules.define(f"{key} {value}")

    def _value(self, schema: Any) -> str | None:
        """A member's value, with the text after it."""
        if self._spelling.values == "quoted":
            return self._quoted(schema)
        options = branches(schema, self._root)
        if self._spelling.values == "json":
            return _either([self._json(branch) for branch in options])
        if all({"type": kind} in options for kind in ("string", "array", "object")):
            options = [{"type": "string"}]  # Whatever any text is read as, it fits.
        nests = any(branch["type"] in ("array", "object") for branch in options)
        return _either([self._as_text(branch, nests) for branch in options])

    def _as_text(self, branch: Node, nests: bool) -> str:
        """A value whose type is not marked. `nests` says that it could be an array or object."""
        after = self._spelling.after_value
        if branch["type"] == "string":
            return self._string(branch, after, [r"~/\s*[\[{](?s:.*)/"] if nests else [])
        if branch["type"] in ("boolean", "null"):
            return self._between("", _words(branch), after)
        return f"{self._json(branch)} {self._text(after)}"

    def _quoted(self, schema: Any) -> str | None:
        """A value whose strings stand between quote markers."""
        key = json.dumps(schema)
        if key not in self._named:
            name = self._named[key] = self._rules.new_name()
            body = _either([self._quoted_branch(b) for b in branches(schema, self._root)])
            if body is None:
                self._named[key] = None
            else:
                self._rules.lines.append(f"{name}: {body}")
        return self._named[key]

    def _quoted_branch(self, branch: Node) -> str | None:
        quote = self._spelling.quote
        match branch["type"]:
            case "string":
                return f"{self._text(quote)} {self._string(branch, quote, [])}"
            case "boolean" | "null":
                return f"({_words(branch)})"
            case "array" | "object" if "enum" in branch:
                return _either([self._quoted(_schema_of(value)) for value in branch["enum"]])
            case "array":
                items = self._items(branch)
                return items and f'"[" {items} "]"'
            case "object":
                members = self.members(branch)
                return members and f'"{{" {members} "}}"'
        return self._json(branch)

    def _items(self, branch: Node) -> str | None:
        """The items of an array of quoted values, without its brackets."""
        separator = self._text(self._spelling.separator)
        firsts = [self._quoted(item) for item in branch.get("prefixItems", ())]
        other = self._quoted(branch.get("items", True))
        least, most = branch.get("minItems", 0), branch.get("maxItems")
        firsts = firsts or [other]
        if None in firsts:
            firsts, other = firsts[: firsts.index(None)], None
        if other is None:
            most = len(firsts) if most is None else min(most, len(firsts))
        if most is not None and most < least:
            return None
        items = '""'
        if most is None or most > len(firsts):
            bounds = f"{max(0, least - len(firsts))},{'' if most is None else most - len(firsts)}"
            items = f"({separator} {other}){{{bounds}}}"
        for index, item in reversed(list(enumerate(firsts[:most]))):
            body = f"{separator if index else ''} {item} {items}"
            items = self._rules.define(body) + ("" if index < least else "?")
        return items

    def _string(self, branch: Node, after: str, rules: list[str]) -> str:
        """An unescaped string that also matches `rules`, with the text `after` it.

        The string must not hold the marker in `after`. llguidance runs out of memory when it has to
        intersect that rule with a long counted repetition, so each case avoids it in its own way.
        """
        marker = after.split()[0]
        least, most = branch.get("minLength", 0), branch.get("maxLength", "")
        patterns = [branch["pattern"]] if "pattern" in branch else []
        if "format" in branch:
            if branch["format"] not in RAW_STRING_PATTERNS:
                raise ValueError(f"Unknown format: {branch['format']}")
            patterns.append(RAW_STRING_PATTERNS[branch["format"]])
        if marker not in self._special and not (patterns or "enum" in branch):
            return self._up_to_first(marker, after, least, most, rules)

        rules = [f"/(?s:.{{{least},{most}}})/", *rules, *map(_search, patterns)]
        if "enum" in branch:
            rules.append(f"({' | '.join(map(_literal, branch['enum']))})")
        if marker not in self._special:
            needs_sign = "enum" in branch or any(marker[0] in pattern for pattern in patterns)
            rules.append(lark_without(marker) if needs_sign else f"/[^{re.escape(marker[0])}]*/")
        return self._between("", " & ".join(rules), after)

    def _up_to_first(
        self, marker: str, after: str, least: int, most: int | str, rules: list[str]
    ) -> str:
        """A string of `least` to `most` characters that ends at the first `marker` of `after`."""
        before, _, rest = after.partition(marker)
        end = f"{_literal(before)}? {_literal(marker)}" if before else _literal(marker)
        rules = [f"(/(?s:.{{0,{most}}})/ {end})", *rules]
        if least:
            rules.append(f"~(/(?s:.{{0,{least - 1}}})/ {end} /(?s:.*)/)")
        terminal = self._rules.define(" & ".join(rules), terminal=True)
        return f"{self._rules.define(terminal, options='[lazy]')} {self._text(rest)}"

    def _json(self, branch: Node) -> str:
        """A value in JSON. Its schema takes the whole document along, if it refers to that."""
        schema = json.loads(json.dumps(branch))
        if any("$ref" in node for node in nodes_in(schema)):
            schema["$defs"] = {"root": json.loads(json.dumps(self._root))}
            for node in nodes_in(schema):
                if str(node.get("$ref")).startswith("#"):
                    node["$ref"] = f"#/$defs/root{node['$ref'][1:]}"
        return self._rules.define(lark_json(schema))

    def _between(self, before: str, terminal: str, after: str) -> str:
        """The body of a terminal between two fixed texts, whose plain ends become part of it."""
        *leading, start = split_at_markers(before, self._special)
        end, *trailing = split_at_markers(after, self._special)
        joined = " ".join([self._text(start), f"({terminal})", self._text(end)])
        name = self._rules.define(joined, terminal=True)
        return " ".join([self._text("".join(leading)), name, self._text("".join(trailing))])

    def _text(self, text: str) -> str:
        return lark_text(text, self._special)


def _either(options: list[str | None]) -> str | None:
    possible = dict.fromkeys(option for option in options if option)
    return f"({' | '.join(possible)})" if possible else None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _words(branch: Node) -> str:
    """The alternatives that spell a boolean or a null."""
    values = branch.get("enum", [None] if branch["type"] == "null" else [True, False])
    return " | ".join(_literal(word) for value in values for word in _WORDS[value])


def _schema_of(value: Any) -> Node:
    """The schema that only `value` fits, with a rule for each of its parts."""
    if isinstance(value, list):
        items = list(map(_schema_of, value))
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        properties = {key: _schema_of(item) for key, item in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    return {"const": value}


def _search(pattern: str) -> str:
    """A Lark regex for the texts in which a schema's `pattern` is found.

    Lark's regexes match a whole text and have no anchors, so each alternative is padded instead.
    """
    padded = []
    for parts in _alternatives(pattern):
        start = "" if parts[:1] == ["^"] else "(?s:.*)"
        end = "" if parts[-1:] == ["$"] else "(?s:.*)"
        body = "".join(parts[0 if start else 1 : None if end else -1])
        padded.append(f"{start}(?:{body}){end}")
    return f"/{regex_to_lark('|'.join(padded), 'dw')}/"


def _alternatives(pattern: str) -> Iterator[list[str]]:
    """The alternatives at the top of a pattern, each as its characters, escapes and classes."""
    parts, depth = list[str](), 0
    for part in _REGEX_PARTS.findall(pattern):
        depth += {"(": 1, ")": -1}.get(part, 0)
        if part == "|" and not depth:
            yield parts
            parts = []
        else:
            parts.append(part)
    yield parts
