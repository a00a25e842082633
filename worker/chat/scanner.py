"""Reads text that arrives in pieces, with the same result wherever it was cut.

A parser is written as a generator that calls the scanner's methods with `yield from`. Each method
yields whenever it needs more text, and `feed` resumes it. So the parser reads from top to bottom as
if it had the whole text, and needs no state machine.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from .markers import MARKS, pieces

T = TypeVar("T")
Reading = Generator[None, None, T]
"""A step of a parser, which yields while it waits for text and then returns a `T`."""
Sink = Callable[[str], None]
"""A callback that receives the text that a parser passes on. The text may be empty."""

WHITESPACE = " \t\r\n"
_NOTABLE_IN_JSON = re.compile(rf'[{{}}"\\<{MARKS}]')


class Scanner:
    """A buffer of streamed text, which drives a parser that is written as a generator."""

    def __init__(self, parser: Callable[["Scanner"], Reading[None]]) -> None:
        self.unread = ""
        self._ended = False
        self._recorded: list[str] | None = None
        self._reading = parser(self)

    def feed(self, text: str, last: bool = False) -> bool:
        """Add text, and let the parser read as far as it can. Returns whether it has finished."""
        self.unread += text
        self._ended = last
        return next(self._reading, True) is not None

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        if self._recorded is not None and text:
            self._recorded.append(text)
        return text

    def put_back(self, text: str) -> None:
        """Make the text that was last consumed unread again."""
        self.unread = text + self.unread
        excess = len(text)
        while excess and self._recorded:
            last = self._recorded.pop()
            if len(last) > excess:
                self._recorded.append(last[:-excess])
            excess = max(0, excess - len(last))

    def record(self) -> None:
        """Keep the text that is consumed from now on, in place of any that was kept."""
        self._recorded = []

    def recorded(self) -> str:
        """Stop keeping consumed text, and return what was kept."""
        kept, self._recorded = self._recorded, None
        return "".join(kept or ())

    def ends_within(self, *markers: str) -> bool:
        """Whether the stream has ended with no more than the start of one of the markers unread."""
        return self._ended and any(marker.startswith(self.unread) for marker in markers)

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

    def run(self, ending: re.Pattern[str]) -> Reading[str]:
        """Consume and return the text before the first character that `ending` matches."""
        found = []
        while True:
            end = ending.search(self.unread)
            found.append(self.take(end.start() if end else len(self.unread)))
            if end or self._ended:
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

    def expects(self, text: str) -> Reading[bool]:
        """Consume a format's text, with any white space before each of its pieces.

        Returns False at the first piece that does not come.
        """
        for piece in pieces(text):
            yield from self.gap()
            if not (yield from self.skips(piece)):
                return False
        return True

    def until(self, sink: Sink, *markers: str) -> Reading[bool]:
        """Send the text before the first of `markers` to `sink`, and leave the marker unread.

        Returns False if the text ends before any marker.
        """
        first_characters = {marker[0] for marker in markers}
        while True:
            if first_characters.isdisjoint(self.unread):  # This is the case for nearly every token.
                if self._recorded is not None:
                    self._recorded.append(self.unread)
                sink(self.unread)
                self.unread = ""
            else:
                starts = [self.unread.find(m) for m in markers if m in self.unread]
                partial = len(self.unread)
                if not self._ended:
                    partial = min(start_of_partial(self.unread, m) for m in markers)
                sink(self.take(min([partial, *starts])))
                if starts and min(starts) <= partial:
                    return True
            if self._ended:
                return False
            yield

    def json_object(self, sink: Sink) -> Reading[bool]:
        """Send the JSON object that comes next to `sink`, and return whether it was complete.

        A `<` or a mark outside a string, or the end of the text, cuts the object off. Only braces
        and strings are followed, so the object need not be valid: `json` parses it afterwards. A
        parser of partial JSON would start again for each token.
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
                elif character not in "{}\\":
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
