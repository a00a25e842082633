"""Reads `--keys-file`.

No message quotes the file, since a key may stand in the wrong place.

Operators keep remarks in the file, so unknown fields are ignored. But one that was meant as a right
or a limit must stop the start, or a key would silently be allowed more or less than was meant.
"""

import json
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StringConstraints,
    ValidationError,
)

from ....models.checkpoint.textfiles import read_text
from ...errors import StartError, first_fault
from ...names import name_fault
from ...settings import Key

_REQUIRED = {"key", "tenant"}
_REMARK = ("_", "$", "#", "//", "x-")
"""The prefixes that mark a field of the keys file as a comment, which is always ignored."""
_WAY_OUT = 'Correct it or, if it is a remark, start its name with "_".'
_ORDINARY = {"user", "changed", "changed_at", "changed_by", "changelog"}
"""Field names that resemble a real field, but are accepted as comments and not taken for typos."""
_LIMITING = {
    *("max", "limit", "limits", "quota", "rate", "concurrency", "concurrent", "deny"),
    *("expires", "expiry", "expiration", "disabled", "enabled", "active", "revoked"),
}
"""Words that suggest that an unknown field was meant to restrict a key.

Such a field stops the start, since the restriction would not be enforced.
"""


def _listed(value: Any) -> Any:
    """Turn a single string into a list of one, and null into an empty list."""
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _prefix(text: str) -> str:
    if text != "*" and name_fault(text.removesuffix("*"), ""):
        raise ValueError('a prefix is the start of an adapter\'s name, or "*" for all names')
    return text.removesuffix("*")


def _refuse_control_characters(text: str) -> str:
    if re.search(r"[\0-\x1f\x7f-\x9f]", text):
        raise ValueError("it holds a line break or another control character")
    return text


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


Text = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1),
    AfterValidator(_refuse_control_characters),
]
Prefixes = Annotated[list[Annotated[Text, AfterValidator(_prefix)]], BeforeValidator(_listed)]


class Entry(BaseModel, frozen=True, hide_input_in_errors=True):
    """One key, its tenant and its rights. docs/security.md describes the fields."""

    key: Key = Field(repr=False)
    tenant: Text
    use: Prefixes = []
    change: Prefixes = []
    sources: Annotated[list[Text], BeforeValidator(_listed)] = []
    max_concurrent_requests: Annotated[int | None, BeforeValidator(_refuse_boolean)] = Field(
        None, ge=1
    )


def read_keys_file(path: Path | None) -> list[Entry]:
    if path is None:
        return []
    try:
        found = json.loads(
            read_text(path.expanduser(), ValueError), object_pairs_hook=_refuse_repeated_fields
        )
    except (json.JSONDecodeError, RecursionError) as cause:
        raise StartError(f"--keys-file is not valid JSON: {cause}.") from None
    except ValueError as cause:
        raise StartError(f"--keys-file: {cause}") from None
    if not (isinstance(found, dict) and isinstance(found.get("keys"), list)):
        raise StartError('--keys-file must look like {"keys": [{"key": ..., "tenant": ...}]}.')
    if fault := _misleading(found.keys() - {"keys"}, Entry.model_fields.keys() - _REQUIRED):
        raise StartError(f'--keys-file: only entries take settings, and beside "keys" is {fault}')
    return [_entry(number, fields) for number, fields in enumerate(found["keys"], 1)]


def _refuse_repeated_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    for name in ("keys", *Entry.model_fields):
        if names.count(name) > 1:
            raise ValueError(f'"{name}" is given twice in one object.')
    return dict(pairs)


def _entry(number: int, fields: Any) -> Entry:
    place = f"--keys-file: entry {number}"
    if not isinstance(fields, dict):
        raise StartError(f"{place} must be a JSON object.")
    # If the entry has its `key` or `tenant`, a similar field such as `key_id` is no typo for it.
    at_risk = Entry.model_fields.keys() - (fields.keys() & _REQUIRED)
    if fault := _misleading(fields.keys() - Entry.model_fields.keys(), at_risk):
        raise StartError(f"{place} has {fault}")
    try:
        return Entry.model_validate(fields)
    except ValidationError as error:
        field, fault = first_fault(error)
        raise StartError(f"{place}, {field}: {fault.rstrip('.')}.") from None


def _misleading(unknown: Collection[str], known: Collection[str]) -> str | None:
    """Describe the first unknown field that may have been meant as a right or a limit."""
    for name in sorted(name for name in unknown if not name.startswith(_REMARK)):
        words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
        if meant := _resembled(words, known):
            return f'a field that looks like "{meant}". {_WAY_OUT}'
        if limiting := _LIMITING.intersection(words):
            return (
                f'a field with "{min(limiting)}" in its name, but the only limit is an entry\'s '
                f'"max_concurrent_requests". {_WAY_OUT}'
            )
    return None


def _resembled(words: list[str], known: Collection[str]) -> str | None:
    """The known field of which an unknown name, split into `words`, may be a misspelling."""
    joined = "_".join(words)
    if joined in _ORDINARY:
        return None
    for field in sorted(known):
        swapped = sorted(field) == sorted(joined)  # difflib misses swaps in short names.
        if swapped or field in words or get_close_matches(joined, [field], cutoff=0.75):
            return field
    return None
