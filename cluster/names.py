"""Adapter names, and the `name@3` form that picks a version."""

import re

from .errors import NotFound

EVERY_NAME = ("",)
"""As prefixes."""
_NAME = r"[A-Za-z0-9._/:-]{1,200}"
_VERSIONED = re.compile(rf"({_NAME})(?:@([0-9]{{1,12}}))?")


def name_fault(name: str, base_name: str) -> str | None:
    if not re.fullmatch(_NAME, name):
        return (
            f'"{shorten(name)}" is not a valid adapter name: use 1 to 200 ASCII letters, digits '
            "and the characters ._-/:"
        )
    if name == base_name:
        return f'"{name}" is the name of the base model.'
    return None


def parse_model(model: str) -> tuple[str, int | None] | None:
    """The adapter and version that a request's `model` names, if it can name any."""
    match = _VERSIONED.fullmatch(model)
    return (match[1], int(match[2]) if match[2] else None) if match else None


def unknown(model: str) -> NotFound:
    return NotFound(f'The model "{shorten(model)}" does not exist.')


def shorten(text: str) -> str:
    """A caller's text, at a length fit for a message."""
    return text if len(text) <= 220 else f"{text[:200]}..."
