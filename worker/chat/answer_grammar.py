"""Builds the Lark grammar of a chat's answer: its thinking, its calls, and its structured output.

What the grammar takes for a call is exactly what the parser does, so no call goes unchecked.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ...models.errors import RequestError
from ..structured.grammar import (
    Grammar,
    lark_json,
    lark_spelled,
    lark_text,
    lark_without,
    split_at_markers,
)
from .formats import CALL_ID_LENGTH, ID, NAME, CallFormat
from .markers import pieces
from .messages import PLAIN_NAME, ToolUse
from .thinking import ThinkingFormat, ThinkingStart

_LINE_BREAKS = r"/\n{1,2}/?"


class AnswerGrammar:
    """Writes the rules for one answer."""

    def __init__(
        self, thinking: ThinkingFormat | None, special: Mapping[str, int], tokens: Mapping[str, int]
    ) -> None:
        """`special` has the ids of the markers that are special tokens.

        `tokens` has the id of the thinking's opening if that is one token, special or not.
        """
        self._thinking, self._special, self._tokens = thinking, special, tokens
        self._channels = thinking.channels if thinking else None
        self._rules: dict[str, str] = {}

    def build(
        self,
        start: ThinkingStart,
        may_think: bool,
        tools: ToolUse | None,
        calls: CallFormat | None,
        answer: Grammar | None,
    ) -> Grammar:
        """The grammar of an answer whose calls fit their schemas, and whose text fits `answer`.

        `may_think` says whether the model may open a thinking section that the prompt has not.
        """
        options = []
        if tools and calls:
            self._add_calls(tools, calls)
            # A message that the prompt has begun as text must end before a call can come.
            is_within = self._thinking and self._channels and start == "never"
            options.append(f"{self._closing if is_within else ''} calls")
        if answer and not (tools and tools.forced):
            options.append(f"{self._answer_header(start)} @answer")
        elif tools and calls and not tools.forced:
            options += self._with_text(calls, start)
        self._rules["start"] = f"{self._thought(start, may_think)} ({' | '.join(options)})"
        rules = "\n".join(f"{name}: {body}" for name, body in self._rules.items())
        if not answer or (tools and tools.forced):
            return Grammar.lark(rules, "tools")
        return replace(answer, frame=rules, param="tools" if tools else answer.param)

    def _thought(self, start: ThinkingStart, may_think: bool) -> str:
        """The thinking before the answer, which is free of the answer's grammar."""
        if not self._thinking or start == "never" or (start == "maybe" and not may_think):
            return ""
        opening = "" if start == "begun" else self._thinking.opening
        section = self._section("thought", opening) + ("" if self._channels else _LINE_BREAKS)
        return section if start == "begun" else f"({section})?"

    def _section(self, name: str, opening: str) -> str:
        """Any text between an opening and the thinking's closing.

        It is one terminal with the plain text beside it, as llguidance's lexer cannot go back.
        """
        assert self._thinking
        tokens = {**self._special, **self._tokens}
        *leading, first = split_at_markers(opening, tokens)
        last, *trailing = split_at_markers(self._thinking.closing, self._special)
        # With channels, the text must not hold the header of another message.
        free = self._without([self._channels.message] if self._channels else [])
        self._rules[name.upper()] = f"{self._text(first)} ({free}) {self._text(last)}"
        self._rules[f"{name}[lazy]" if last else name] = name.upper()
        return f"{lark_text(''.join(leading), tokens)} {name} {self._text(''.join(trailing))} "

    @property
    def _closing(self) -> str:
        assert self._thinking
        return self._text(self._thinking.closing)

    def _answer_header(self, start: ThinkingStart) -> str:
        if not self._channels or start == "never":
            return ""
        return self._any_of(self._channels.answers)

    def _add_calls(self, tools: ToolUse, form: CallFormat) -> None:
        """Add the rule `calls`, and `after_marker` for what follows their first marker."""
        names = []
        for number, (name, schema) in enumerate(tools.schemas.items()):
            names.append(f"call_{number}")
            arguments = f"arguments_{number}"
            self._rules[names[-1]] = f"{self._head(name, form)} {arguments}"
            self._rules[arguments] = (
                lark_spelled(schema, form.spelling, self._special)
                if form.spelling
                else lark_json(schema)
            )
        self._rules["call"] = f"({' | '.join(names)}) {self._any_of(form.tails)}"
        several = tools.parallel and form.separator is not None
        more_calls = f"({self._text(form.separator or '')} call)*" if several else ""
        self._rules["listed"] = f"call {more_calls} {self._text(form.closer)}"
        if self._channels or not form.opener:  # With channels, each head has the opener in it.
            marker, rest = "", ""
        else:
            marker, rest = self._text(pieces(form.opener)[0]), self._text(form.bare_opener)
            if form.bare_opener == "[":  # Mistral's first tokenizer has a space there.
                rest = f'" "? {rest}'
        more_blocks = ""
        if tools.parallel and form.between is not None:
            between = _LINE_BREAKS if form.between == "\n" else self._text(form.between)
            more_blocks = f"({between} {marker} {rest} listed)*"
        self._rules["after_marker"] = f"{rest} listed {more_blocks}"
        optional = "?" if form.may_be_bare else ""
        self._rules["calls"] = f"{marker}{optional} after_marker"

    def _head(self, name: str, form: CallFormat) -> str:
        """All that stands before the arguments of one tool's call."""
        if not (form.is_object or re.fullmatch(PLAIN_NAME, name)):
            raise RequestError(
                "This model's calls cannot spell a tool's name that has spaces, quotes or "
                "brackets. Use letters, digits, underscores, dashes and dots.",
                "tools",
            )
        heads = form.heads
        if self._channels:
            heads = tuple(f"{header}{form.opener}{heads[0]}" for header in self._channels.calls)
        written = json.dumps(name, ensure_ascii=False)[1:-1] if form.is_object else name
        return self._any_of(heads, written)

    def _with_text(self, form: CallFormat, start: ThinkingStart) -> list[str]:
        """The answers that are free text, alone or before calls."""
        if self._channels:
            self._rules["TEXT"] = self._without([self._channels.message])
            options = [f"{self._answer_header(start)} TEXT"]
            if self._channels.preamble and start != "never":
                options.append(f"{self._section('preamble', self._channels.preamble)} calls")
            return options
        marker = pieces(form.opener)[0]
        self._rules["TEXT"] = self._without(form.starts)
        if form.may_be_bare:  # The text must not look like the start of a call.
            self._rules["TEXT"] += r" & ~/\s*\{(?s:.*)/"
        if marker in self._special:
            self._rules["lead"] = f"TEXT {self._text(marker)}"
        else:
            self._rules["lead[lazy]"] = f"TEXT {self._text(marker)}"
        return ["TEXT", "lead after_marker"]

    def _without(self, markers: Iterable[str]) -> str:
        """A terminal's body for text without the markers. No text holds a special token."""
        return lark_without(*(marker for marker in markers if marker not in self._special))

    def _any_of(self, texts: Iterable[str], name: str = "") -> str:
        """An expression for any of a format's texts, with a tool's name and any id filled in."""
        some_id = f" /[A-Za-z0-9]{{{CALL_ID_LENGTH}}}/ "
        options = (
            some_id.join(self._text(part.replace(NAME, name)) for part in text.split(ID)) or '""'
            for text in texts
        )
        return f"({' | '.join(options)})"

    def _text(self, text: str) -> str:
        return lark_text(text, self._special)
