"""Turns a stream of tokens into text that never has to be taken back."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"
_LONGEST_CONTEXT = 16  # Tokens, as is the next.
_LONGEST_WAIT = 64  # Each token decodes all that are held back again, so their number is bounded.


class Detokenizer:
    """Decodes each token behind the ones before it, since a token's text depends on them."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []
        self._context, self._known = self._tail(list(prompt[-_LONGEST_CONTEXT:]))

    def _tail(self, tokens: list[int]) -> tuple[list[int], str]:
        """The fewest last tokens that end in a whole character, with their text."""
        tail, text = tokens, ""
        for count in range(1, min(len(tokens), _LONGEST_CONTEXT) + 1):
            tail = tokens[-count:]
            if _ends_whole(text := self._decode(tail)):
                break
        return tail, text

    def add(self, token: int) -> str:
        self._pending.append(token)
        if _ends_whole(text := self.rest()):
            self._context, self._known = self._tail(self._context + self._pending)
        elif not self._decode([token, token]):
            self._pending.pop()  # A skipped special token is no context for the next.
            return ""
        elif len(self._pending) < _LONGEST_WAIT:
            return ""
        else:  # Only the last character can still be completed.
            self._context = self._pending[-_LONGEST_CONTEXT:]
            self._known = self._decode(self._context).removesuffix(_UNFINISHED)
            text = text.removesuffix(_UNFINISHED)
        self._pending = []
        return text

    def rest(self) -> str:
        """The text of the tokens held back, with U+FFFD for a character that was cut off."""
        text = self._decode(self._context + self._pending)
        if text.startswith(self._known):
            return text[len(self._known) :]
        return self._decode(self._pending)  # With byte fallback, one bad byte spoils its whole run.


def _ends_whole(text: str) -> bool:
    return bool(text) and not text.endswith(_UNFINISHED)


class StopFilter:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str], inclusive: bool = False) -> None:
        """With `inclusive`, the stop string is passed on too."""
        self._stops, self._inclusive = stops, inclusive
        self._held = ""
        self.stopped: str | None = None
        """The stop string that was found."""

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
            end, start = min(ends)
            self.stopped = text[start:end]
            return text[: end if self._inclusive else start]
        cut = len(text) if last else min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]


def _start_of_partial(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) + 1 - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
