"""Reads `--keys-file`. No message quotes the file, since a key may stand in the wrong place."""

import json
import re
from collections.abc import Mapping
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

from ..models.textfiles import read_text
from .errors import StartError
from .names import name_fault
from .settings import Key


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else [] if value is None else value


def _prefix(text: str) -> str:
    if text != "*" and name_fault(text.removesuffix("*"), ""):
        raise ValueError('a prefix is the start of an adapter\'s name, or "*" for all names')
    return text.removesuffix("*")


def _plain(text: str) -> str:
    if re.search(r"[\0-\x1f\x7f-\x9f]", text):
        raise ValueError("it holds a line break or another control character")
    return text


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


Text = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1), AfterValidator(_plain)
]
Prefixes = Annotated[list[Annotated[Text, AfterValidator(_prefix)]], BeforeValidator(_listed)]


class Entry(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    key: Key = Field(repr=False)
    tenant: Text
    use: Prefixes = []
    change: Prefixes = []
    sources: Annotated[list[Text], BeforeValidator(_listed)] = []
    max_concurrent_requests: Annotated[int | None, BeforeValidator(_number)] = Field(None, ge=1)


def read_keys_file(path: Path | None) -> list[Entry]:
    if path is None:
        return []
    try:
        found = json.loads(read_text(path.expanduser(), ValueError), object_pairs_hook=_once_each)
    except (json.JSONDecodeError, RecursionError) as cause:
        raise StartError(f"--keys-file is not valid JSON: {cause}.") from None
    except ValueError as cause:
        raise StartError(f"--keys-file: {cause}") from None
    if not (isinstance(found, dict) and found.keys() == {"keys"} and type(found["keys"]) is list):
        raise StartError('--keys-file must look like {"keys": [{"key": ..., "tenant": ...}]}.')
    return [_entry(number, fields) for number, fields in enumerate(found["keys"], 1)]


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    for name in ("keys", *Entry.model_fields):
        if names.count(name) > 1:
            raise ValueError(f'"{name}" is given twice in one object.')
    return dict(pairs)


def _entry(number: int, fields: Any) -> Entry:
    try:
        return Entry.model_validate(fields)
    except ValidationError as error:
        # A misspelt field also makes one that is missing.
        fault = max(error.errors(), key=lambda each: each["type"] == "extra_forbidden")
        raise StartError(f"--keys-file: entry {number}{_explain(fault)}") from None


def _explain(fault: Mapping[str, Any]) -> str:
    if not fault["loc"]:
        return " must be a JSON object."
    if fault["type"] != "extra_forbidden":
        return f", {fault['loc'][0]}: {fault['msg'].removeprefix('Value error, ').rstrip('.')}."
    if meant := get_close_matches(fault["loc"][0].lower(), Entry.model_fields, 1):
        return f' has an unknown field; did you mean "{meant[0]}"?'
    return f" has an unknown field; the fields are {', '.join(Entry.model_fields)}."
