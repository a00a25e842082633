"""Adapter names, and the `name@3` form that picks a version."""

import re

from ..models.limits import LIMITS
from .errors import NotFound

EVERY_NAME = ("",)
"""The list of name prefixes that matches every name."""
_NAME = rf"[A-Za-z0-9._/:-]{{1,{LIMITS.adapter.name_characters}}}"
_VERSIONED = re.compile(rf"({_NAME})(?:@([0-9]{{1,12}}))?")


def name_fault(name: str, base_name: str) -> str | None:
    """A sentence that says why an adapter cannot have this name, or None if it can."""
    if not re.fullmatch(_NAME, name):
        return (
            f'"{shorten(name)}" is not a valid adapter name: use 1 to '
            f"{LIMITS.adapter.name_characters} ASCII letters, digits and the characters ._-/:"
        )
    if name == base_name:
        return f'"{name}" is the name of the base model.'
    return None


def parse_model(model: str) -> tuple[str, int | None] | None:
    """Split a request's `model` into an adapter name and a version number, which may be None.

    Returns None if `model` is not a valid `name` or `name@3`.
    """
    match = _VERSIONED.fullmatch(model)
    if match is None:
        return None
    name, version = match.groups()
    return name, int(version) if version else None


def unknown(model: str) -> NotFound:
    """The error for a `model` that does not exist."""
    return NotFound(f'The model "{shorten(model)}" does not exist.')


def shorten(text: str) -> str:
    """Truncate a caller's text, so that an error message can quote it."""
    return text if len(text) <= 220 else f"{text[:200]}..."
