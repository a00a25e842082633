"""Flattens a JSON schema into *branches*, of which a value must fit at least one.

A branch is a schema with exactly one `type`, and without `$ref`, `allOf` or `anyOf` at its top. Its
`const` is written as an `enum`. The schemas of its properties and items stay as they are, so that a
recursive schema is flattened only as far as it is read. This runs only in a sandbox.
"""

from typing import Any

from .schemas import Node, target_of

TYPES = ("string", "number", "boolean", "null", "array", "object")

_UNSUPPORTED = {
    *("not", "if", "contains", "uniqueItems", "propertyNames", "$dynamicRef", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
_LOWER_BOUNDS = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
_UPPER_BOUNDS = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
_RULES = {
    *_LOWER_BOUNDS,
    *_UPPER_BOUNDS,
    *("enum", "multipleOf", "pattern", "format", "items", "prefixItems", "required"),
    *("properties", "additionalProperties", "patternProperties"),
}


def branches(schema: Any, root: Node) -> list[Node]:
    """The branches of a schema within the document `root`. There are none if no value fits it."""
    if isinstance(schema, bool):
        return [{"type": kind} for kind in TYPES] if schema else []
    if not isinstance(schema, dict):
        raise ValueError(f"a schema must be an object or a boolean, not {schema!r}")
    if unsupported := schema.keys() & _UNSUPPORTED:
        raise ValueError(f"Unimplemented keys: {sorted(unsupported)}".replace("'", '"'))

    parts = [branches(part, root) for part in schema.get("allOf", ())]
    if "$ref" in schema:
        parts.append(branches(_referred(schema["$ref"], root), root))
    if "const" in schema:
        parts.append(branches({"enum": [schema["const"]]}, root))
    for keyword in ("anyOf", "oneOf"):
        if keyword in schema:
            options = [branch for option in schema[keyword] for branch in branches(option, root)]
            if keyword == "oneOf":
                _require_distinct(options)
            parts.append(options)
    found = _own_branches(schema)
    for options in parts:
        found = [both for one in found for other in options if (both := _merge(one, other))]
    return found


def has_type(value: Any, kind: str) -> bool:
    """Whether a JSON value is of one of JSON Schema's types."""
    match value:
        case None:
            return kind == "null"
        case bool():
            return kind == "boolean"
        case int() | float():
            return kind == "number" or (kind == "integer" and value % 1 == 0)
        case str():
            return kind == "string"
    return kind == ("object" if isinstance(value, dict) else "array")


def _referred(reference: str, root: Node) -> Any:
    target = target_of(reference, root) if f"{reference}/".startswith("#/") else None
    if target is None:
        raise ValueError(f"the $ref {reference} leads to no part of the schema")
    return target


def _own_branches(schema: Node) -> list[Node]:
    """The branches of a schema's own rules, without those of the schemas that it combines."""
    rules = {keyword: rule for keyword, rule in schema.items() if keyword in _RULES}
    kinds = schema.get("type", TYPES)
    found = []
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        if kind not in (*TYPES, "integer"):
            raise ValueError(f"Invalid type: {kind}")
        branch = {"type": kind, **rules}
        if "enum" in rules:
            branch["enum"] = [value for value in rules["enum"] if has_type(value, kind)]
        if branch.get("enum") != []:
            found.append(branch)
    return found


def _require_distinct(options: list[Node]) -> None:
    """Refuse a oneOf that `narrow` has left, unless it lists constants that all differ."""
    values = [value for branch in options for value in branch.get("enum", (None, None))]
    if any(value in values[:index] for index, value in enumerate(values)):
        raise ValueError("oneOf constraints are not supported")


def _merge(one: Node, other: Node) -> Node | None:
    """The branch of the values that fit both branches, or None if there is no such value."""
    kinds = {one["type"], other["type"]}
    if len(kinds) > 1 and kinds != {"integer", "number"}:
        return None
    both = one | other | {"type": min(kinds)}  # "integer" comes before "number".
    for keyword in (one.keys() & other.keys()) - {"type", "properties"}:
        both[keyword] = _stricter(keyword, one[keyword], other[keyword])
    if "properties" in both:
        both["properties"] = {
            key: _all_of(_property(one, key), _property(other, key))
            for key in one.get("properties", {}) | other.get("properties", {})
        }
    if "enum" in both:
        both["enum"] = [value for value in both["enum"] if has_type(value, both["type"])]
    return None if both.get("enum") == [] else both


def _stricter(keyword: str, one: Any, other: Any) -> Any:
    """The value of a keyword that enforces two values of it at once."""
    if one == other:
        return one
    if keyword in _LOWER_BOUNDS:
        return max(one, other)
    if keyword in _UPPER_BOUNDS:
        return min(one, other)
    if keyword == "enum":
        return [value for value in one if value in other]
    if keyword == "required":
        return [*one, *other]
    if keyword in ("items", "additionalProperties"):
        return _all_of(one, other)
    raise ValueError(f"a value has two rules of the kind {keyword}; give it one")


def _property(branch: Node, key: str) -> Any:
    return branch.get("properties", {}).get(key, branch.get("additionalProperties", True))


def _all_of(one: Any, other: Any) -> Any:
    if one is True or one == other:
        return other
    return one if other is True else {"allOf": [one, other]}
