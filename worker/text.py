"""Turns a stream of tokens into text that never has to be taken back."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"
_CONTEXT = 4
_LONGEST_WAIT = 64  # Tokens of undecodable bytes after which no character is coming.


class Detokenizer:
    """Decodes each token behind the ones before it, since a token's text depends on them."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []
        self._remember(list(prompt[-_CONTEXT:]))

    def _remember(self, context: list[int]) -> None:
        text = self._decode(context)
        self._context, self._known = ([], 0) if text.endswith(_UNFINISHED) else (context, len(text))

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if text.endswith(_UNFINISHED) and len(self._pending) < _LONGEST_WAIT:
            return ""
        if text:
            self._remember(self._pending)
        if text or (len(self._pending) == 1 and not self._decode([token, token])):
            self._pending = []  # A skipped special token is no context for the next.
        return text

    def rest(self) -> str:
        """The text of the tokens held back, with U+FFFD for a character that was cut off."""
        return self._decode(self._context + self._pending)[self._known :] if self._pending else ""


class StopFilter:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, text: str, *, armed: bool = True, last: bool = False) -> str:
        """Unless `armed`, a stop string that this text completes is ordinary text."""
        if not self._stops:
            return text
        old, text = len(self._held), self._held + text
        ends = [
            (start + len(stop), start)
            for stop in (self._stops if armed else ())
            if (start := text.find(stop, max(0, old + 1 - len(stop)))) >= 0
        ]
        if ends:
            self.stopped = True
            return text[: min(ends)[1]]
        cut = len(text) if last else min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]


def _start_of_partial(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) + 1 - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
