"""Splits a chat's answer into thinking, content and tool calls, as its text arrives."""

import json
import re
from collections.abc import Collection
from functools import partial
from typing import Literal, NamedTuple

from .formats import CallFormat, Dialect
from .scanner import Reading, Scanner
from .thinking import END_THINK, THINK

Kind = Literal["reasoning", "content", "name", "arguments"]

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = {"name", "type", "id", *_ARGUMENT_KEYS}
_BETWEEN_CALLS = " \t\r\n;"
_BETWEEN_MEMBERS = re.compile(r"[\s,:]*")


class Piece(NamedTuple):
    """A name starts a call, and the arguments after it are that call's."""

    kind: Kind
    text: str


class AnswerParser:
    def __init__(self, dialect: Dialect, names: Collection[str] = (), forced: bool = False) -> None:
        """`names` are the tools on offer. With `forced`, a grammar allows nothing but calls."""
        self.called = False
        """Whether there is a call, and none was cut off."""
        self._text, self._names, self._pieces = Scanner(), names, list[Piece]()
        self._content = partial(self._emit, "content")
        self._reasoning = partial(self._emit, "reasoning")
        self._reading = self._read(dialect, forced)

    def add(self, text: str, last: bool = False) -> list[Piece]:
        self._text.unread += text
        self._text.ended = last
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))

    def _read(self, dialect: Dialect, forced: bool) -> Reading[None]:
        if dialect.thinking != "never":
            yield from self._thinking(dialect)
        if dialect.calls is None:
            yield from self._text.until(self._content)
        elif forced:
            yield from self._forced_calls(dialect.calls)
        else:
            yield from self._free_calls(dialect.calls)

    def _thinking(self, dialect: Dialect) -> Reading[None]:
        text = self._text
        gap = yield from text.gap()
        if not (yield from text.skips(THINK)):
            text.unread = gap + text.unread
            if dialect.thinking != "begun":
                return
        if dialect.calls and not dialect.constrained:  # No grammar vouches for a call in there.
            yield from self._thinking_or_calls(dialect.calls)
        else:
            yield from text.until(self._reasoning, END_THINK)
        yield from text.skips(END_THINK)
        for _ in range(2 if dialect.constrained else 0):  # They are no part of what was asked for.
            yield from text.skips("\n")

    def _thinking_or_calls(self, form: CallFormat) -> Reading[None]:
        """Read thinking that may end in calls, since a model can forget to close it before them."""
        thought, held, calls = Scanner(), list[str](), list[Piece]()
        reading = self._last_calls(thought, form, held, calls)

        def think(text: str) -> None:
            thought.unread += text
            next(reading, None)

        closed = yield from self._text.until(think, END_THINK)
        thought.ended = True
        next(reading, None)
        if closed or not calls:
            self._reasoning("".join(held))
        else:
            self._pieces += calls
            self.called = True

    def _last_calls(
        self, thought: Scanner, form: CallFormat, held: list[str], calls: list[Piece]
    ) -> Reading[None]:
        """Pass on all but the whole calls that nothing follows. `held` gets their text."""
        while (yield from thought.has_more()):
            call = None
            if (yield from thought.sees(*form.starts)):
                call = yield from self._free_call(thought, form, held)
            if call and held[-1].endswith(form.closer):
                calls += call
                held.append((yield from thought.gap(_BETWEEN_CALLS)))
            else:
                self._reasoning("".join(held))
                held.clear()
                calls.clear()
                yield from thought.until(self._reasoning, *form.starts)

    def _forced_calls(self, form: CallFormat) -> Reading[None]:
        """The grammar vouches for each call, so its arguments can leave as they come."""
        text, key = self._text, f', "{form.arguments_key}": '
        while (yield from text.has_more()):
            head = list[str]()
            whole = yield from text.until(head.append, key)
            if not (whole and (name := _name_in("".join(head), form))):
                self.called = False
                self._content("".join(head))
                yield from text.until(self._content)
                return
            text.take(len(key))
            self._emit("name", name)
            self.called = yield from text.braces(partial(self._emit, "arguments"))
            yield from text.gap("} \n")
            if not (yield from text.skips(form.closer)) and form.closer.startswith(text.unread):
                text.take(len(form.closer))
            yield from text.gap()

    def _free_calls(self, form: CallFormat) -> Reading[None]:
        """Each call is held back until it is whole, since a malformed one must become content."""
        text, bare = self._text, not form.closer
        while True:
            gap = yield from text.gap(_BETWEEN_CALLS if self.called else " \t\r\n")
            if self.called and not (yield from text.has_more()):
                return
            if not (yield from text.sees(form.opener, "{" if bare else form.opener)):
                self._content(gap)
                gap = ""
                if not (yield from text.until(self._content, *form.starts)):
                    return
            taken = [gap]
            if call := (yield from self._free_call(text, form, taken)):
                self._pieces += call
                self.called = True
            else:
                self._content("".join(taken))

    def _free_call(
        self, text: Scanner, form: CallFormat, taken: list[str]
    ) -> Reading[list[Piece] | None]:
        """The call that comes next, if it is sound. All that is read goes to `taken`."""
        start = len(taken)
        if marked := (yield from text.skips(form.opener)):
            taken += form.opener, (yield from text.gap())
            start = len(taken)
        if not ((yield from text.sees("{")) and (yield from text.braces(taken.append))):
            return None
        call = _as_call("".join(taken[start:]), None if marked else self._names)
        if call and form.closer:
            taken.append((yield from text.gap()))
            if (yield from text.skips(form.closer)):
                taken.append(form.closer)
            elif (yield from text.has_more()):
                return None
        return call


def _name_in(head: str, form: CallFormat) -> str | None:
    """`head` is what comes before a call's arguments."""
    try:
        return str(_DECODER.decode(head.strip().removeprefix(form.opener) + "}")["name"])
    except (ValueError, KeyError, RecursionError):
        return None


def _as_call(text: str, names: Collection[str] | None) -> list[Piece] | None:
    """Without a marker, only a known name and arguments tell a call from an answer in JSON."""
    try:
        members = _members(text)
        name = json.loads(members.get("name", "null"))
        given = [members[key] for key in _ARGUMENT_KEYS if key in members]
        arguments = given[0] if given and given[0] != "null" else "{}"
        if arguments.startswith('"'):  # Some models write them as OpenAI's API does.
            arguments = json.loads(arguments)
        sound = isinstance(_DECODER.decode(arguments), dict) and isinstance(name, str) and name
    except (ValueError, RecursionError):
        return None
    if not sound or len(given) > 1 or members.keys() - _CALL_KEYS:
        return None
    if names is not None and not (given and name in names):
        return None
    return [Piece("name", name), Piece("arguments", arguments)]


def _members(text: str) -> dict[str, str]:
    """An object's values as they were written, so that no number is rounded."""
    _DECODER.decode(text)
    tokens, end = [], 1
    while (gap := _BETWEEN_MEMBERS.match(text, end)) and text[gap.end()] != "}":
        end = _DECODER.raw_decode(text, gap.end())[1]
        tokens.append(text[gap.end() : end])
    members = dict(zip(map(json.loads, tokens[::2]), tokens[1::2], strict=True))
    if 2 * len(members) < len(tokens):
        raise ValueError("A key is repeated.")
    return members


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON.")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)
