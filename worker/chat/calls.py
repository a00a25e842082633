"""Reads the tool calls in a model's text, as that text arrives.

- A call that a grammar forces is known to be sound, so its arguments are passed on as they come.
- Any other call is held back until it is whole. If it is malformed, it stays text, as written.
- Arguments keep the model's own spelling, so no number is rounded.
- A marker inside one of a call's strings does not end the call.

transformers' `ResponseParser` keeps none of these promises, and strips the white space around a
value in Qwen's XML, which is why it is not used.
"""

import json
import re
import secrets
import string
from collections.abc import Callable
from typing import NamedTuple

from .arguments import ArgumentReader, parse_json
from .formats import CALL_ID_LENGTH, ID, NAME, CallFormat
from .markers import Marks, pieces
from .messages import PLAIN_NAME, ToolUse
from .scanner import WHITESPACE, Reading, Scanner, Sink

OnCall = Callable[[str], Sink]
"""A callback that receives a call's name, and returns the sink for the JSON of its arguments."""

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = {"name", "type", "id", *_ARGUMENT_KEYS}
_BETWEEN_CALLS = WHITESPACE + ";"
_DECODER = json.JSONDecoder()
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

    def __init__(self, form: CallFormat, tools: ToolUse, marks: Marks) -> None:
        self.called = False
        """Whether the answer has at least one tool call, and no call was cut off."""
        self._form = form
        self._tools = tools
        self._marks = marks
        self._is_named = False
        """Whether the call that is being read has got as far as its name."""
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

    def read_message(
        self, scanner: Scanner, on_text: Sink, tool: str, remark: str
    ) -> Reading[None]:
        """Read a message to `tool`. If it is no call, it goes to `on_text` after `remark`."""
        if self._tools.forced:
            yield from self._read_forced(scanner, on_text, tool)
            return
        scanner.record()
        calls = yield from self._read_whole(scanner, self._form.opener, tool)
        yield from scanner.gap()
        written = scanner.recorded()
        if calls and not (yield from scanner.has_more()):
            self._add_whole(calls)
        else:
            on_text(remark + written)
            yield from scanner.until(on_text)

    def read_thinking(self, scanner: Scanner, on_thought: Sink, closer: str) -> Reading[None]:
        """Read the thinking up to its end marker, `closer`, and find any tool calls that end it.

        A model can forget to write the end marker before it calls a tool. So whole calls at the
        very end of unclosed thinking count as calls. All other text, including a call that the
        marker or more thinking follows, goes to `on_thought`.
        """
        held: list[str] = []
        calls: list[_Call] = []

        def release() -> None:
            on_thought(self._marks.spell("".join(held)))
            held.clear()
            calls.clear()

        def hold_last_calls(thought: Scanner) -> Reading[None]:
            while (yield from thought.has_more()):
                found: list[_Call] = []
                if (yield from thought.sees(*self._form.starts)):
                    thought.record()
                    found = yield from self._read_unforced(thought)
                    held.append(thought.recorded())
                if found and held[-1].endswith(self._form.last_marker):
                    calls.extend(found)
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
        self._add_whole(calls)

    def _read_forced(self, scanner: Scanner, on_text: Sink, tool: str = "") -> Reading[None]:
        """Read an answer that a grammar forced to be calls. It is sound, but may be cut off."""

        def on_call(name: str) -> Sink:
            scanner.recorded()
            self._start(name)
            return self._add_arguments

        form = self._form
        while (yield from scanner.has_more()):
            scanner.record()
            self.called = self._is_named = False
            is_bare = form.may_be_bare and not (yield from scanner.sees(pieces(form.opener)[0]))
            if not (yield from scanner.expects(form.bare_opener if is_bare else form.opener)):
                break
            while (yield from self._read_call(scanner, on_call, tool)):
                self.called = True
                yield from scanner.gap()
                scanner.record()
                has_tail = yield from self._read_tail(scanner)
                if not (has_tail and (yield from self._read_separator(scanner))):
                    break
                scanner.record()
                self.called = self._is_named = False
            if not (self.called and (yield from scanner.expects(form.closer))):
                break
            yield from scanner.gap()
        if not self._is_named:  # The answer was cut off before this call had a name.
            on_text(self._marks.spell(scanner.recorded()))
            yield from scanner.until(on_text)
        scanner.recorded()
        yield from scanner.until(lambda rest: None)

    def _read_free(self, scanner: Scanner, on_text: Sink) -> Reading[None]:
        """Read text that may have calls in it. Whitespace that only separates calls is dropped."""

        def as_written(text: str) -> None:
            on_text(self._marks.spell(text))

        form = self._form
        first_starts = form.starts
        if (
            form.may_be_bare and form.is_object
        ):  # Any object or list that comes first may be a call.
            first_starts += (form.bare_opener or "{",)
        while True:
            gap = yield from scanner.gap(_BETWEEN_CALLS if self.called else WHITESPACE)
            if self.called and not (yield from scanner.has_more()):
                return
            if not (yield from scanner.sees(*first_starts)):
                on_text(gap)
                gap = ""
                if not (yield from scanner.until(on_text, *form.starts)):
                    return
            scanner.record()
            calls = yield from self._read_unforced(scanner)
            written = scanner.recorded()
            if calls:
                self._add_whole(calls)
                continue
            as_written(gap + written)
            if form.last_marker:
                yield from scanner.until(as_written, form.last_marker, *form.starts)
                if (yield from scanner.skips(form.last_marker)):
                    as_written(form.last_marker)

    def _read_unforced(self, scanner: Scanner) -> Reading[list[_Call]]:
        """Read the block that starts next, with any of the format's openers or none."""
        form = self._form
        for opener in filter(None, (form.opener, *form.other_openers)):
            if (yield from scanner.sees(pieces(opener)[0])):
                return (yield from self._read_whole(scanner, opener))
        return (yield from self._read_whole(scanner, form.bare_opener))

    def _read_whole(self, scanner: Scanner, opener: str, tool: str = "") -> Reading[list[_Call]]:
        """Read a block, and return its calls, or none if any of them is malformed."""
        form, calls = self._form, []
        # Any other opener needs no marker at the block's end.
        closer = form.closer if opener == form.opener else "".join(pieces(form.closer)[:1])
        if not (yield from scanner.expects(opener.removesuffix("["))):
            return []
        if opener.endswith("[") and not (yield from scanner.expects("[")):
            closer = closer.removeprefix("]")  # The model has left out the list around its call.
        is_bare = form.may_be_bare and opener == form.bare_opener
        while True:
            if form.is_object:
                call = yield from self._read_object(scanner, is_bare)
            else:
                call = yield from self._read_named(scanner, tool)
            if call is None or (is_bare and call.name not in self._tools.schemas):
                return []
            calls.append(call)
            if not (yield from self._read_separator(scanner)):
                break
        is_closed = yield from scanner.expects(closer)  # The answer's end may stand in for it.
        return calls if is_closed or not (yield from scanner.has_more()) else []

    def _read_separator(self, scanner: Scanner) -> Reading[bool]:
        """Read the text between two calls of a block, and return whether another call follows."""
        form = self._form
        if form.separator and pieces(form.separator):
            return (yield from scanner.expects(form.separator))
        if form.is_object or not form.head_start:
            return False
        yield from scanner.gap()  # A call that starts with a fixed word needs no separator.
        return (yield from scanner.sees(form.head_start))

    def _read_object(self, scanner: Scanner, is_bare: bool) -> Reading[_Call | None]:
        """Read a call that is one JSON object, whose keys may come in any order."""
        text: list[str] = []
        yield from scanner.gap()
        if not ((yield from scanner.sees("{")) and (yield from scanner.json_object(text.append))):
            return None
        return _as_call(self._marks.spell("".join(text)), is_bare)

    def _read_named(self, scanner: Scanner, tool: str) -> Reading[_Call | None]:
        """Read a whole call whose name stands before its arguments."""
        name, text = tool, list[str]()

        def on_call(found: str) -> Sink:
            nonlocal name
            name = found
            return text.append

        if not (yield from self._read_call(scanner, on_call, tool)):
            return None
        if not (yield from self._read_tail(scanner)):
            return None
        arguments = self._marks.spell("".join(text))
        return _Call(name, arguments) if _is_object(arguments) else None

    def _read_call(self, scanner: Scanner, on_call: OnCall, tool: str) -> Reading[bool]:
        """Read a call's head and arguments, and return whether both were whole.

        `tool` is the name, if a message's header has given it.
        """
        form = self._form
        ends = tuple(text for part in (form.tails[0], form.closer) for text in pieces(part)[:1])
        name = (yield from self._read_head(scanner, ends)) if form.heads[0] else tool
        if not name:
            return False
        self._is_named = True
        sink = on_call(name)
        if form.spelling:
            reader = ArgumentReader(scanner, sink, form.spelling, self._marks)
            return (yield from reader.read(self._tools.parameters.get(name, {}), ends))
        yield from scanner.gap()
        return (yield from scanner.sees("{")) and (yield from scanner.json_object(sink))

    def _read_head(self, scanner: Scanner, ends: tuple[str, ...]) -> Reading[str | None]:
        """Read a call's head, and return the name in it, or None if it is malformed."""
        form = self._form
        before = form.heads[0].partition(NAME)[0]
        afters = [head.partition(NAME)[2] for head in form.heads]
        lasts = [piece for after in afters for piece in pieces(after)[-1:]]
        if not (yield from scanner.expects(before)):
            return None
        stops = list(lasts)
        if not form.is_object:  # A head that is malformed must not swallow the next call.
            stops += [*form.starts, *ends]
        if not lasts and form.spelling:  # Nothing ends the name but what follows it.
            stops.append(pieces(form.spelling.before_key)[0])
        written: list[str] = []
        if not (yield from scanner.until(written.append, *stops)):
            return None
        for last in lasts:
            if (yield from scanner.skips(last)):
                written.append(last)
                break
        return _name_in("".join(written), afters, form.is_object)

    def _read_tail(self, scanner: Scanner) -> Reading[bool]:
        """Read the text after a call's arguments, and return whether it came."""
        usual, *others = self._form.tails
        if others:  # They have more before the same end, and only a grammar asks for this.
            yield from scanner.until(lambda text: None, usual)
        return (yield from scanner.expects(usual))

    def _add_whole(self, calls: list[_Call]) -> None:
        for call in calls:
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
        text = self._marks.spell(text)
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


def _name_in(text: str, afters: list[str], is_json: bool) -> str | None:
    """The tool's name in a text that is the name and then one of `afters`, or else None."""
    name = r'(?:[^"\\]|\\.)+' if is_json else PLAIN_NAME
    for after in afters:
        rest = r"\s*".join(map(re.escape, pieces(after))).replace(ID, r"[\w-]*")
        if found := re.fullmatch(rf"({name})\s*{rest}", text if is_json else text.strip()):
            try:
                return str(parse_json(f'"{found[1]}"')) if is_json else found[1]
            except ValueError:
                return None
    return None


def _is_object(text: str) -> bool:
    try:
        return isinstance(parse_json(text), dict)
    except ValueError:
        return False


def _as_call(text: str, is_bare: bool) -> _Call | None:
    """The call that a JSON object stands for, or None if it is not one.

    `is_bare` says that no marker came before the object. It then counts as a call only if it has
    arguments. Otherwise it is an ordinary answer in JSON.
    """
    try:
        members = _members(text)
        name = json.loads(members.get("name", "null"))
        given = [members[key] for key in _ARGUMENT_KEYS if key in members]
        arguments = given[0] if given and given[0] != "null" else "{}"
        # Some models write the arguments as a string of JSON, as OpenAI's API does.
        if arguments.startswith('"'):
            arguments = json.loads(arguments)
        sound = _is_object(arguments) and isinstance(name, str) and name
    except (ValueError, RecursionError):
        return None
    if not sound or len(given) > 1 or members.keys() - _CALL_KEYS:
        return None
    if is_bare and not given:
        return None
    return _Call(name, arguments)


def _members(text: str) -> dict[str, str]:
    """A JSON object's values as they were written. Raises ValueError if it is invalid."""
    parse_json(text)
    tokens, end = [], 1
    while (gap := _BETWEEN_MEMBERS.match(text, end)) and text[gap.end()] != "}":
        end = _DECODER.raw_decode(text, gap.end())[1]
        tokens.append(text[gap.end() : end])
    members = dict(zip(map(json.loads, tokens[::2]), tokens[1::2], strict=True))
    if 2 * len(members) < len(tokens):
        raise ValueError("A key is repeated.")
    return members
