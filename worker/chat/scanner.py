"""Reads text that arrives in pieces, with the same result wherever it was cut.

A parser is written as a generator that calls the scanner's methods with `yield from`. Each method
yields whenever it needs more text, and `feed` resumes it. So the parser reads from top to bottom as
if it had the whole text, and needs no state machine.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
"""A step of a parser, which yields while it waits for text and then returns a `T`."""
Sink = Callable[[str], None]
"""A callback that receives the text that a parser passes on. The text may be empty."""

WHITESPACE = " \t\r\n"
_NOTABLE_IN_JSON = re.compile(r'[{}"\\<]')


class Scanner:
    """A buffer of streamed text, which drives a parser that is written as a generator."""

    def __init__(self, parser: Callable[["Scanner"], Reading[None]]) -> None:
        self.unread = ""
        self._ended = False
        self._reading = parser(self)

    def feed(self, text: str, last: bool = False) -> bool:
        """Add text, and let the parser read as far as it can. Returns whether it has finished."""
        self.unread += text
        self._ended = last
        return next(self._reading, True) is not None

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        return text

    def put_back(self, text: str) -> None:
        self.unread = text + self.unread

    def has_more(self) -> Reading[bool]:
        """Wait for more text or for the end of the stream, and return whether there is text."""
        while not (self.unread or self._ended):
            yield
        return bool(self.unread)

    def gap(self, characters: str = WHITESPACE) -> Reading[str]:
        """Consume and return the run of `characters` that comes next, which may be empty."""
        found = []
        while True:
            found.append(self.take(len(self.unread) - len(self.unread.lstrip(characters))))
            if self.unread or self._ended:
                return "".join(found)
            yield

    def sees(self, *markers: str) -> Reading[bool]:
        """Whether one of the markers comes next. No text is consumed."""
        while not self.unread.startswith(markers):
            if self._ended or not any(marker.startswith(self.unread) for marker in markers):
                return False
            yield
        return True

    def skips(self, marker: str) -> Reading[bool]:
        """Consume the marker if it comes next, and return whether it did."""
        found = yield from self.sees(marker)
        if found:
            self.take(len(marker))
        return found

    def until(self, sink: Sink, *markers: str) -> Reading[bool]:
        """Send the text before the first of `markers` to `sink`, and leave the marker unread.

        Returns False if the text ends before any marker.
        """
        first_characters = {marker[0] for marker in markers}
        while True:
            if first_characters.isdisjoint(self.unread):  # This is the case for nearly every token.
                sink(self.unread)
                self.unread = ""
            elif starts := [self.unread.find(m) for m in markers if m in self.unread]:
                sink(self.take(min(starts)))
                return True
            elif self._ended:
                sink(self.take(len(self.unread)))
            else:
                sink(self.take(min(start_of_partial(self.unread, m) for m in markers)))
            if self._ended:
                return False
            yield

    def json_object(self, sink: Sink) -> Reading[bool]:
        """Send the JSON object that comes next to `sink`, and return whether it was complete.

        A `<` outside a string, or the end of the text, cuts the object off. Only braces and strings
        are followed, so the object need not be valid.
        """
        depth, quoted, position = 0, False, 0
        while True:
            while found := _NOTABLE_IN_JSON.search(self.unread, position):
                character, position = found[0], found.end()
                if character == '"':
                    quoted = not quoted
                elif quoted:
                    if character == "\\":
                        position += 1
                elif character == "<":
                    sink(self.take(found.start()))
                    return False
                else:
                    if character == "{":
                        depth += 1
                    elif character == "}":
                        depth -= 1
                    if depth == 0:
                        sink(self.take(position))
                        return True
            position = max(0, position - len(self.unread))  # An escape may reach the next piece.
            sink(self.take(len(self.unread)))
            if self._ended:
                return False
            yield


def start_of_partial(text: str, marker: str) -> int:
    """The index at which an unfinished `marker` starts at the end of `text`.

    If `text` does not end in the start of the marker, this is the length of `text`.
    """
    start = text.find(marker[0], max(0, len(text) + 1 - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
