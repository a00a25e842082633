"""The Lark grammar that holds a model to calls of the tools on offer."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..structured.grammar import Grammar, lark_json
from .formats import BARE_START, CallFormat


@dataclass(frozen=True)
class ToolUse:
    schemas: Mapping[str, Mapping[str, Any]]
    """The arguments of each tool that may be called, by its name."""
    forced: bool
    """The answer must be a call."""
    guarded: bool
    """If the answer has a call, it must fit its schema."""
    parallel: bool


def tool_grammar(
    use: ToolUse, form: CallFormat, special: Collection[str], answer: Grammar | None
) -> Grammar:
    """`special` are the markers that are special tokens. `answer` is the JSON to give otherwise."""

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
    if use.forced:
        rules["start"] = f"marked{more}"
    elif answer:
        rules |= {"start": f"marked{more} | answer", "answer": f"%json {answer.text}"}
    elif form.closer:
        rules |= {"start": f"PROSE? | lead rest{more}", "PROSE": _without(form.opener)}
        if form.opener in special:
            rules["lead"] = f"PROSE? {form.opener}"
        else:
            rules["lead[lazy]"] = f"/(?s:.*)/ {_literal(form.opener)}"
    else:
        prose = rf"{_without(form.opener, BARE_START)} & ~/\s*\{{(?s:.*)/"
        rules |= {"start": "PROSE? | marked", "PROSE": prose}
    return Grammar.lark("\n".join(f"{name}: {body}" for name, body in rules.items()), "tools")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _without(*markers: str) -> str:
    return f"/(?s:.+)/ & ~/(?s:.*)({'|'.join(map(re.escape, markers))})(?s:.*)/"
