"""Rewrites what pydantic puts in a JSON schema into keywords that llguidance enforces.

A rewrite only ever narrows: every answer that fits the new schema fits the caller's. What cannot be
rewritten stays as it is, and llguidance refuses it by name. This runs in a sandbox,
whose limits bound a schema that is deep, circular or explosive.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any
from urllib.parse import unquote

from ...models.limits import LIMITS
from .string_formats import FREE_TEXT, format_pattern

Node = dict[str, Any]

_NAMED_CHILDREN = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "type"}
_KEY_KEYWORDS = {"properties", "required"}  # The keywords that name an object's keys.
# The start of the pattern that pydantic 2.12 writes for a Decimal's text. llguidance has no
# look-ahead.
_DECIMAL_PATTERN = "^(?!^[-+.]*$)"


def narrow(root: Any) -> Any:
    """Rewrite a parsed schema in place into keywords that llguidance enforces, and return it."""
    nodes = list(nodes_in(root))
    # Renaming a oneOf would break a reference that leads through it.
    renamable = not any("/oneOf/" in str(node.get("$ref")) for node in nodes)
    # Where several schemas describe one object, none of them knows all of its keys.
    closable = not any(map(_combines, nodes))
    for node in nodes:
        if renamable:
            _tagged_union(node, root)
        _string_format(node)
        _decimal(node)
        if closable and "patternProperties" in node and not node.keys() & _KEY_KEYWORDS:
            node.setdefault("additionalProperties", False)
        _typed_keys(node, root)
        _unique_items(node, root)
        # llguidance refuses a recursive `$ref` beside `discriminator` or `deprecated`, and a
        # `default` may be infinite.
        for key in ("discriminator", "deprecated", "default"):
            node.pop(key, None)
    return root


def nodes_in(schema: Any) -> Iterator[Node]:
    """A schema and those within it, but not the data of `const`, `default` and the like."""
    if isinstance(schema, list):
        for item in schema:
            yield from nodes_in(item)
    elif isinstance(schema, dict):
        yield schema
        for key in _NAMED_CHILDREN:
            if isinstance(schema.get(key), dict):
                yield from nodes_in(list(schema[key].values()))
        for key in (*_CHILDREN, "oneOf"):
            yield from nodes_in(schema.get(key))


def target_of(reference: str, root: Any) -> Any:
    """What a `$ref` into the document `root` points at, or None if there is nothing."""
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list) and re.fullmatch("[0-9]{1,9}", key):
            root = root[int(key)] if int(key) < len(root) else None
        else:
            root = root.get(key) if isinstance(root, dict) else None
    return root


def _resolve(schema: Any, root: Node) -> Node:
    """Follow a bare `$ref` to the schema that it leads to.

    The result is empty if the target is not an object in this document.
    """
    seen = set()
    while isinstance(schema, dict) and _is_reference(schema) and schema["$ref"] not in seen:
        seen.add(schema["$ref"])
        schema = target_of(schema["$ref"], root)
    return schema if isinstance(schema, dict) else {}


def _is_reference(schema: Node) -> bool:
    """Whether the schema is a `$ref` into this document, and adds no rule to it."""
    reference = schema.get("$ref")
    local = isinstance(reference, str) and f"{reference}/".startswith("#/")
    return local and schema.keys() <= {"$ref", "$defs", "x-guidance", *_ANNOTATIONS}


def _constants(schema: Any, root: Node) -> list[Any] | None:
    """The distinct values that a schema allows, if it lists them and none is a list or object."""
    node = _resolve(schema, root)
    values = [node["const"]] if "const" in node else node.get("enum")
    if not isinstance(values, list) or any(isinstance(value, dict | list) for value in values):
        return None
    return list(dict.fromkeys(values))


def _tagged_union(node: Node, root: Node) -> None:
    """Turn a oneOf into an anyOf, if no value can fit two of its branches.

    The *tag*, the property that tells the branches apart, is made required for that. pydantic
    leaves a tag with a default optional, although it cannot read the union without the tag.
    """
    if not isinstance(node.get("oneOf"), list) or "anyOf" in node:
        return
    branches = [_leaves(branch, root) for branch in node["oneOf"]]
    objects = [leaf for leaves in branches for leaf in leaves if leaf.get("type") == "object"]
    for tag in _possible_tags(node, objects):
        if _are_disjoint(branches, tag, root):
            for leaf in objects:
                required = leaf.get("required", [])
                if _tag_values(leaf, tag, root) and tag not in required:
                    leaf["required"] = [*required, tag]
            fields = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
            node.clear()  # The order of the keywords decides that of the properties.
            node.update(fields)
            return


def _leaves(schema: Any, root: Node) -> list[Node]:
    """The alternatives of a schema that is itself a union, or else that schema."""
    node = _resolve(schema, root)
    branches = node.get("oneOf", node.get("anyOf"))
    if isinstance(branches, list):
        return [leaf for branch in branches for leaf in _leaves(branch, root)]
    return [node]


def _possible_tags(node: Node, objects: list[Node]) -> Iterator[str | None]:
    """Yield the properties that might tell a union's branches apart.

    The union's discriminator comes first, then None, which stands for telling them apart by type
    alone, and then each property of the first object.
    """
    if isinstance(node.get("discriminator"), dict):
        yield str(node["discriminator"].get("propertyName"))
    yield None
    if objects and isinstance(objects[0].get("properties"), dict):
        yield from objects[0]["properties"]


def _tag_values(leaf: Node, tag: str | None, root: Node) -> list[Any] | None:
    """The values that an object's schema lists for its property `tag`."""
    properties = leaf.get("properties")
    return _constants(properties.get(tag), root) if isinstance(properties, dict) else None


def _are_disjoint(branches: list[list[Node]], tag: str | None, root: Node) -> bool:
    """Whether no value fits two branches, because their types or their values of `tag` differ."""
    taken: set[Any] = set()
    for leaves in branches:
        claimed: set[Any] = set()
        for leaf in leaves:
            kind = leaf.get("type")
            if not isinstance(kind, str):
                return False
            if kind != "object" or tag is None:
                claimed.add(("type", "number" if kind == "integer" else kind))
            elif values := _tag_values(leaf, tag, root):
                claimed.update(values)
            else:
                return False
        if not taken.isdisjoint(claimed):
            return False
        taken |= claimed
    return True


def _string_format(node: Node) -> None:
    """Replace a `format` that llguidance lacks, or reads too loosely, with a pattern."""
    name = node.get("format")
    if not isinstance(name, str):
        return
    if name in FREE_TEXT:
        del node["format"]
    elif name == "multi-host-uri":
        node["format"] = "uri"
    elif pattern := format_pattern(name):
        del node["format"]
        if "pattern" in node:
            node["allOf"] = [*node.get("allOf", []), {"pattern": pattern}]
        else:
            node["pattern"] = pattern


def _decimal(node: Node) -> None:
    """Remove the string alternative from the schema of a pydantic Decimal, and keep the number.

    The string's pattern has a look-ahead, which llguidance lacks.
    """
    match node.get("anyOf"):
        case [{"type": "number"} as number, {"pattern": str(pattern)}, *others]:
            if pattern.startswith(_DECIMAL_PATTERN):
                node["anyOf"] = [number, *others]


def _combines(node: Node) -> bool:
    """Whether the node applies more than one schema to an object."""
    schemas = len(node.keys() & {"$ref", "anyOf", "oneOf"})
    if node.keys() & {*_KEY_KEYWORDS, "patternProperties"}:
        schemas += 1
    if isinstance(node.get("allOf"), list):
        schemas += len(node["allOf"])
    return schemas > 1


def _typed_keys(node: Node, root: Node) -> None:
    """Replace `propertyNames` with the keys that it lists, or with a pattern for them."""
    if "propertyNames" not in node or node.keys() & {*_KEY_KEYWORDS, "patternProperties"}:
        return
    keys, value = _resolve(node["propertyNames"], root), node.get("additionalProperties", {})
    rules = {key: rule for key, rule in keys.items() if key not in _ANNOTATIONS}
    if len(rules) == 1 and (names := _constants(keys, root)):
        # JSON spells an IntEnum's key as text.
        spelled = (name if isinstance(name, str) else json.dumps(name) for name in names)
        node["properties"] = dict.fromkeys(spelled, value)
    elif keys and (pattern := _key_pattern(rules)):
        node["patternProperties"] = {pattern: value}
    else:
        return
    del node["propertyNames"]
    node["additionalProperties"] = False


def _key_pattern(rules: Node) -> Any:
    """The pattern for the keys that the rules of `propertyNames` allow, if there is one."""
    if rules.keys() == {"pattern"}:
        return rules["pattern"]
    if rules.keys() == {"format"}:
        return "^.*$" if rules["format"] in FREE_TEXT else format_pattern(str(rules["format"]))
    if rules.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None


def _unique_items(node: Node, root: Node) -> None:
    """Replace `uniqueItems` over a few constants with an enum of all the arrays that it allows.

    Any other `uniqueItems` that matters is left for llguidance to refuse.
    """
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if not node.get("uniqueItems") or node.keys() & {"enum", "prefixItems"}:
        return
    values, most = _constants(node.get("items"), root), node.get("maxItems", math.inf)
    if values is None or not isinstance(most, int | float):
        return
    lengths = range(int(min(len(values), most)) + 1)
    if all(math.perm(len(values), length) <= LIMITS.grammar.set_orderings for length in lengths):
        node["enum"] = [list(order) for length in lengths for order in permutations(values, length)]
        del node["uniqueItems"]
