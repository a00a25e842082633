"""Reads text that arrives in pieces, with the same result wherever it was cut.

Each method is a generator that yields when it needs more text, so that a parser which calls them
reads from top to bottom.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_NOTABLE_IN_JSON = re.compile(r'[{}"\\<]')


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        return text

    def has_more(self) -> Reading[bool]:
        while not (self.unread or self.ended):
            yield
        return bool(self.unread)

    def gap(self, characters: str = " \t\r\n") -> Reading[str]:
        """Take all of those characters that come next."""
        found = []
        while not self.unread.lstrip(characters) and not self.ended:
            found.append(self.take(len(self.unread)))
            yield
        return "".join(found) + self.take(len(self.unread) - len(self.unread.lstrip(characters)))

    def sees(self, *markers: str) -> Reading[bool]:
        """Whether one of them comes next. It takes nothing."""
        while not self.unread.startswith(markers):
            if self.ended or not any(each.startswith(self.unread) for each in markers):
                return False
            yield
        return True

    def skips(self, marker: str) -> Reading[bool]:
        if found := (yield from self.sees(marker)):
            self.take(len(marker))
        return found

    def until(self, sink: Sink, *markers: str) -> Reading[bool]:
        """Pass on the text before the first marker. Returns False if none comes."""
        while True:
            starts = [start for each in markers if (start := self.unread.find(each)) >= 0]
            if starts or self.ended:
                sink(self.take(min(starts, default=len(self.unread))))
                return bool(starts)
            sink(self.take(min(map(self._start_of_partial, markers), default=len(self.unread))))
            yield

    def _start_of_partial(self, marker: str) -> int:
        text = self.unread
        start = text.find(marker[0], max(0, len(text) + 1 - len(marker)))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        return len(text) if start < 0 else start

    def braces(self, sink: Sink) -> Reading[bool]:
        """Pass on the JSON object that comes next. Returns False if a tag or the end cuts it."""
        depth, quoted, position = 0, False, 0
        while True:
            while found := _NOTABLE_IN_JSON.search(self.unread, position):
                character, position = found[0], found.end()
                if character == '"':
                    quoted = not quoted
                elif quoted:
                    position += character == "\\"
                elif character == "<":
                    sink(self.take(found.start()))
                    return False
                elif (depth := depth + (character == "{") - (character == "}")) == 0:
                    sink(self.take(position))
                    return True
            position = max(0, position - len(self.unread))  # An escape may reach the next piece.
            sink(self.take(len(self.unread)))
            if self.ended:
                return False
            yield
