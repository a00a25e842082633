"""Builds the Lark grammar that restricts a model to valid calls of the request's tools."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..structured.grammar import Grammar, lark_json
from .formats import BARE_START, CallFormat


@dataclass(frozen=True)
class ToolUse:
    """Which tools an answer may call, and how strictly a grammar enforces that."""

    schemas: Mapping[str, Mapping[str, Any]]
    """The JSON schema of each tool's arguments, by the tool's name."""
    forced: bool
    """Whether the answer must be a call."""
    guarded: bool
    """Whether a call that the model chooses to make must fit its tool's schema."""
    parallel: bool
    """Whether the answer may have several calls."""


def tool_grammar(
    use: ToolUse, form: CallFormat, special: Collection[str], answer: Grammar | None
) -> Grammar:
    """The grammar of an answer whose calls all fit their schemas.

    `special` are the markers that are special tokens, which a grammar names without quotes.
    `answer` is the grammar of the JSON that the model must give if it calls no tool. If `answer` is
    None, the model may give any text instead.
    """

    def marker(text: str) -> str:
        return text if text in special else _literal(text)

    rules = {"call": " | ".join(f"call_{number}" for number in range(len(use.schemas)))}
    for number, (name, schema) in enumerate(use.schemas.items()):
        head = f'{BARE_START}: {_literal(name)}, "{form.arguments_key}": '
        rules[f"call_{number}"] = f'{_literal(head)} arguments_{number} "}}"'
        rules[f"arguments_{number}"] = lark_json(schema)
    if form.closer:
        rules["rest"] = f'"\\n" call "\\n" {marker(form.closer)}'
        rules["marked"] = f"{marker(form.opener)} rest"
    else:
        rules["marked"] = f"{marker(form.opener)}? call" if form.opener in special else "call"
    more = r' ("\n" marked)*' if use.parallel and form.several else ""
    # From here on, `marked` is one call with its markers.
    if use.forced:
        rules["start"] = f"marked{more}"
    elif answer:
        rules |= {"start": f"marked{more} | answer", "answer": f"%json {answer.text}"}
    elif form.closer:  # Text is free until the opener, and only calls may follow that.
        rules |= {"start": f"PROSE? | lead rest{more}", "PROSE": _without(form.opener)}
        if form.opener in special:
            rules["lead"] = f"PROSE? {form.opener}"
        else:
            rules["lead[lazy]"] = f"/(?s:.*)/ {_literal(form.opener)}"
    else:  # A call needs no marker, so text must not look like the start of one.
        prose = rf"{_without(form.opener, BARE_START)} & ~/\s*\{{(?s:.*)/"
        rules |= {"start": "PROSE? | marked", "PROSE": prose}
    return Grammar.lark("\n".join(f"{name}: {body}" for name, body in rules.items()), "tools")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _without(*markers: str) -> str:
    """A Lark terminal that matches any text that has none of the markers."""
    return f"/(?s:.+)/ & ~/(?s:.*)({'|'.join(map(re.escape, markers))})(?s:.*)/"
