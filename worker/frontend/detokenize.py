"""Turns a stream of tokens into text that never has to be taken back."""

from collections.abc import Callable, Sequence

from ..chat.thinking import END_THINK, THINK, ThinkingStart

_UNFINISHED = "\ufffd"
_LONGEST_CONTEXT = 16  # Tokens, as is the next.
_LONGEST_WAIT = 64  # Each token decodes all that are held back again, so their number is bounded.
_STRAY_SPACES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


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


class SpaceCleaner:
    """transformers' `clean_up_tokenization` for a stream: each replacement in turn."""

    def __init__(self) -> None:
        self._held = dict.fromkeys(_STRAY_SPACES, "")

    def add(self, text: str, last: bool) -> str:
        for stray, held in self._held.items():
            *done, rest = (held + text).split(stray)
            cut = len(rest) if last else _start_of_partial(rest, stray)
            text, self._held[stray] = stray.strip().join([*done, rest[:cut]]), rest[cut:]
        return text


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


class AnswerStopFilter(StopFilter):
    """A stop filter that lets the thinking pass, which it tells as the gateway's parser does.

    Line breaks part the thinking from the answer. If they hold a stop string they are left out, or
    else a stop at the first line's end would leave no answer at all.
    """

    def __init__(self, stops: Sequence[str], inclusive: bool, thinking: ThinkingStart) -> None:
        super().__init__(stops, inclusive)
        self._place = {"maybe": "start", "begun": "thinking", "never": "answer"}[thinking]
        self._undecided = ""

    def add(self, text: str, *, armed: bool = True, last: bool = False) -> str:
        if not self._stops:
            return text
        thought, text, self._undecided = "", self._undecided + text, ""
        if self._place == "start":
            start = text.lstrip(" \t\r\n")
            if start.startswith(THINK):
                self._place = "thinking"
            elif last or not THINK.startswith(start):
                self._place = "answer"
        if self._place == "thinking":
            if END_THINK in text:
                cut, self._place = text.index(END_THINK) + len(END_THINK), "gap"
            else:
                cut = len(text) if last else _start_of_partial(text, END_THINK)
            thought, text = text[:cut], text[cut:]
        if self._place == "gap" and ((answer := text.lstrip("\n")) or last):
            gap, self._place = text.removesuffix(answer), "answer"
            if any(stop in gap for stop in self._stops):
                text = answer
        if self._place != "answer":
            self._undecided = text
            return thought
        return thought + super().add(text, armed=armed, last=last)


def _start_of_partial(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) + 1 - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
