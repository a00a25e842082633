"""Reads the tool calls in a model's text, as that text arrives.

- A call that a grammar forces is known to be sound, so its arguments are passed on as they come.
- Any other call is held back until it is whole. If it is malformed, it stays text, as written.
- Arguments keep the model's own spelling, so no number is rounded.
- A marker inside one of a call's strings does not end the call.

transformers' `ResponseParser` keeps none of these promises, which is why it is not used.
"""

import json
import re
import secrets
import string
from collections.abc import Collection
from typing import NamedTuple

from .formats import CallFormat
from .scanner import WHITESPACE, Reading, Scanner, Sink
from .template import CALL_ID_LENGTH
from .tool_grammar import ToolUse

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = {"name", "type", "id", *_ARGUMENT_KEYS}
_BETWEEN_CALLS = WHITESPACE + ";"
_BETWEEN_MEMBERS = re.compile(r"[\s,:]*")


class CallDelta(NamedTuple):
    """A streamed piece of a tool call: its start, with name and id, or more of its arguments."""

    number: int
    """The index, from 0, of the call that this piece belongs to, among the answer's calls."""
    arguments: str
    """The next piece of the JSON text of the call's arguments."""
    name: str = ""
    id: str = ""


class _Call(NamedTuple):
    """A whole tool call, with its arguments as JSON text."""

    name: str
    arguments: str


class CallReader:
    """Finds the tool calls in one answer. Its `read` methods are parsers for a `Scanner`."""

    def __init__(self, form: CallFormat, tools: ToolUse) -> None:
        self.called = False
        """Whether the answer has at least one tool call, and no call was cut off."""
        self._form = form
        self._tools = tools
        self._started = 0
        self._new: list[CallDelta] = []

    def take(self) -> tuple[CallDelta, ...]:
        """Return the pieces of calls found since the last `take`, at most one for each call."""
        new = tuple(self._new)
        self._new.clear()
        return new

    def read_answer(self, scanner: Scanner, on_text: Sink) -> Reading[None]:
        """Read an answer to its end. All that is not a call goes to `on_text`."""
        if self._tools.forced:
            return self._read_forced(scanner, on_text)
        return self._read_free(scanner, on_text)

    def read_thinking(self, scanner: Scanner, on_thought: Sink, closer: str) -> Reading[None]:
        """Read the thinking up to its end marker, `closer`, and find any tool calls that end it.

        A model can forget to write the end marker before it calls a tool. So whole calls at the
        very end of unclosed thinking count as calls. All other text, including a call that the
        marker or more thinking follows, goes to `on_thought`.
        """
        held: list[str] = []
        calls: list[_Call] = []

        def release() -> None:
            on_thought("".join(held))
            held.clear()
            calls.clear()

        def hold_last_calls(thought: Scanner) -> Reading[None]:
            while (yield from thought.has_more()):
                call = None
                if (yield from thought.sees(*self._form.starts)):
                    call = yield from self._read_whole_call(thought, held)
                if call and held[-1].endswith(self._form.closer):
                    calls.append(call)
                    held.append((yield from thought.gap(_BETWEEN_CALLS)))
                else:
                    release()
                    yield from thought.until(on_thought, *self._form.starts)

        thought = Scanner(hold_last_calls)

        def think(text: str) -> None:
            thought.feed(text)

        closed = yield from scanner.until(think, closer)
        thought.feed("", last=True)
        if closed or not calls:
            release()
        for call in calls:
            self._add_whole(call)

    def _read_forced(self, scanner: Scanner, on_text: Sink) -> Reading[None]:
        """Read an answer that a grammar forced to be calls, spelled as in tool_grammar.py."""
        form = self._form
        key = f', "{form.arguments_key}": '
        while (yield from scanner.has_more()):
            head: list[str] = []
            has_arguments = yield from scanner.until(head.append, key)
            name = _name_in("".join(head), form) if has_arguments else None
            if not name:  # The answer was cut off before this call had a name.
                self.called = False
                on_text("".join(head))
                yield from scanner.until(on_text)
                return
            scanner.take(len(key))
            self._start(name)
            self.called = yield from scanner.json_object(self._add_arguments)
            yield from scanner.gap("} \n")
            closed = yield from scanner.skips(form.closer)
            # The answer was cut off in the middle of the closing marker.
            if not closed and form.closer.startswith(scanner.unread):
                scanner.take(len(form.closer))
            yield from scanner.gap()

    def _read_free(self, scanner: Scanner, on_text: Sink) -> Reading[None]:
        """Read text that may have calls in it. Whitespace that only separates calls is dropped."""
        form = self._form
        # Where a call needs no marker, any object that comes first may be one.
        first_starts = (form.opener,) if form.closer else (form.opener, "{")
        while True:
            gap = yield from scanner.gap(_BETWEEN_CALLS if self.called else WHITESPACE)
            if self.called and not (yield from scanner.has_more()):
                return
            if not (yield from scanner.sees(*first_starts)):
                on_text(gap)
                gap = ""
                if not (yield from scanner.until(on_text, *form.starts)):
                    return
            taken = [gap]
            call = yield from self._read_whole_call(scanner, taken)
            if call:
                self._add_whole(call)
            else:
                on_text("".join(taken))

    def _read_whole_call(self, scanner: Scanner, taken: list[str]) -> Reading[_Call | None]:
        """Read the next tool call whole, and return it, or None if it is malformed.

        All text that is read is appended to `taken`.
        """
        form = self._form
        marked = yield from scanner.skips(form.opener)
        if marked:
            taken.append(form.opener)
            taken.append((yield from scanner.gap()))
        start = len(taken)
        if not ((yield from scanner.sees("{")) and (yield from scanner.json_object(taken.append))):
            return None
        call = _as_call("".join(taken[start:]), None if marked else self._tools.schemas)
        if call and form.closer:
            taken.append((yield from scanner.gap()))
            if (yield from scanner.skips(form.closer)):
                taken.append(form.closer)
            elif (yield from scanner.has_more()):
                return None
        return call

    def _add_whole(self, call: _Call) -> None:
        self._start(call.name)
        self._add_arguments(call.arguments)
        self.called = True

    @property
    def _is_wanted(self) -> bool:
        """Whether the latest call is reported. If parallel calls are off, only the first is."""
        return self._tools.parallel or self._started == 1

    def _start(self, name: str) -> None:
        self._started += 1
        if self._is_wanted:
            self._new.append(CallDelta(self._started - 1, "", name, _new_call_id()))

    def _add_arguments(self, text: str) -> None:
        if not (text and self._is_wanted):
            return
        if self._new:
            self._new[-1] = self._new[-1]._replace(arguments=self._new[-1].arguments + text)
        else:
            self._new.append(CallDelta(self._started - 1, text))


def _new_call_id() -> str:
    """Make a random id for a tool call.

    The id is sent only once, so a request that fails over to another replica need not repeat it.
    """
    characters = string.ascii_letters + string.digits
    return "".join(secrets.choice(characters) for _ in range(CALL_ID_LENGTH))


def _name_in(head: str, form: CallFormat) -> str | None:
    """The tool's name in the part of a forced call that comes before its arguments."""
    try:
        return str(_DECODER.decode(head.strip().removeprefix(form.opener) + "}")["name"])
    except (ValueError, KeyError, RecursionError):
        return None


def _as_call(text: str, names: Collection[str] | None) -> _Call | None:
    """The call that a JSON object stands for, or None if it is not one.

    `names` are the tools' names, and are given if no marker came before the object. The object then
    counts as a call only if it has one of those names and arguments. Otherwise it is an ordinary
    answer in JSON.
    """
    try:
        members = _members(text)
        name = json.loads(members.get("name", "null"))
        given = [members[key] for key in _ARGUMENT_KEYS if key in members]
        arguments = given[0] if given and given[0] != "null" else "{}"
        # Some models write the arguments as a string of JSON, as OpenAI's API does.
        if arguments.startswith('"'):
            arguments = json.loads(arguments)
        sound = isinstance(_DECODER.decode(arguments), dict) and isinstance(name, str) and name
    except (ValueError, RecursionError):
        return None
    if not sound or len(given) > 1 or members.keys() - _CALL_KEYS:
        return None
    if names is not None and not (given and name in names):
        return None
    return _Call(name, arguments)


def _members(text: str) -> dict[str, str]:
    """A JSON object's values as they were written. Raises ValueError if it is invalid."""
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
