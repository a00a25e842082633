"""Turns a stream of tokens into text that never has to be taken back.

Each class holds back only what later tokens could still change: part of a character, a space that
may be cleaned up, or the start of a stop string. The pieces that a class returns join to exactly
what it would return for the whole input at once.
"""

from collections.abc import Callable, Mapping, Sequence

from ..chat.scanner import start_of_partial

_UNFINISHED = "\ufffd"
"""The replacement character, which a tokenizer gives for an incomplete UTF-8 sequence."""
_LONGEST_CONTEXT = 16
"""The most earlier tokens that are decoded with a new one."""
_LONGEST_WAIT = 64
"""The most tokens that are held back, since each new token decodes all of them again."""
_STRAY_SPACES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Detokenizer:
    """An incremental detokenizer.

    A token is decoded together with the tokens before it, since its text may depend on them. A
    plain token's does not, so after a whole character its text is only looked up.

    The tokenizers library's `DecodeStream` is no substitute. Under SentencePiece's byte fallback it
    raises for good after a cut-off character, it repeats a prompt that ends in U+FFFD, and a run of
    invalid bytes or of skipped tokens takes it quadratic time.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        plain_tokens: Mapping[int, str],
    ) -> None:
        """`plain_tokens` has the text of each plain token, and "" for any other."""
        self._decode = decode
        self._plain_tokens = plain_tokens
        self._held: list[int] = []
        self._set_context(list(prompt[-_LONGEST_CONTEXT:]))

    def _set_context(self, tokens: list[int]) -> None:
        """Keep the fewest last tokens that decode to text which ends in a whole character."""
        self._context, self._context_text = tokens, ""
        for count in range(1, min(len(tokens), _LONGEST_CONTEXT) + 1):
            self._context = tokens[-count:]
            self._context_text = self._decode(self._context)
            if _ends_whole(self._context_text):
                break
        self._is_whole = _ends_whole(self._context_text)
        """Whether the text so far ends in a whole character, and no token is held back."""
        self._last_plain: int | None = None
        """The last token, if it was looked up. It is then all the context that the next needs."""

    def add(self, token: int) -> str:
        """Add a token, and return the text that it completes, which may be empty."""
        if self._is_whole and (text := self._plain_tokens[token]):
            self._last_plain = token
            return text
        if self._last_plain is not None:
            self._set_context([self._last_plain])
        self._held.append(token)
        text = self.rest()
        if _ends_whole(text):
            self._set_context(self._context + self._held)
        elif not self._decode([token, token]):  # Twice, since a text's first space may be dropped.
            self._held.pop()  # The token has no text, like a skipped special token.
            return ""
        elif len(self._held) < _LONGEST_WAIT:
            self._is_whole = False
            return ""
        else:  # Only the last character can still be completed.
            self._is_whole = False
            self._context = self._held[-_LONGEST_CONTEXT:]
            self._context_text = self._decode(self._context).removesuffix(_UNFINISHED)
            text = text.removesuffix(_UNFINISHED)
        self._held = []
        return text

    def flush(self) -> str:
        """Return the text of the tokens held back, and forget them."""
        text, self._held = self.rest(), []
        return text

    def rest(self) -> str:
        """The text of the tokens held back, with U+FFFD for a character that was cut off."""
        if not self._held:
            return ""
        text = self._decode(self._context + self._held)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(self._held)  # With byte fallback, one bad byte spoils its whole run.


def _ends_whole(text: str) -> bool:
    return bool(text) and not text.endswith(_UNFINISHED)


class SpaceCleaner:
    """Removes spaces before punctuation, as transformers' `clean_up_tokenization` does."""

    def __init__(self) -> None:
        self._held = dict.fromkeys(_STRAY_SPACES, "")

    def add(self, text: str, last: bool) -> str:
        """Add text, and return the cleaned text that is final. With `last`, nothing is held back.

        The text passes through each replacement in turn, and each holds back its own partial match.
        """
        for stray, held in self._held.items():
            *done, rest = (held + text).split(stray)
            cut = len(rest) if last else start_of_partial(rest, stray)
            text = stray.strip().join([*done, rest[:cut]])
            self._held[stray] = rest[cut:]
        return text


class StopFilter:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, strings: Sequence[str], inclusive: bool = False) -> None:
        """Make a filter for the stop `strings`.

        With `inclusive`, the stop string that is found is passed on too.
        """
        self.strings = strings
        self.stopped: str | None = None
        """The stop string that was found."""
        self._inclusive = inclusive
        self._held = ""

    def add(self, text: str, *, armed: bool = True, last: bool = False) -> str:
        """Take in new text, and return what can be sent now.

        Stop strings count only if `armed`, and with `last` nothing is held back.
        """
        if not self.strings:
            return text
        seen, text = len(self._held), self._held + text
        found = []
        if armed:
            for stop in self.strings:
                start = text.find(stop, max(0, seen + 1 - len(stop)))  # It must end in new text.
                if start >= 0:
                    found.append((start + len(stop), start))
        if found:
            end, start = min(found)
            self.stopped = text[start:end]
            return text[: end if self._inclusive else start]
        cut = len(text) if last else min(start_of_partial(text, stop) for stop in self.strings)
        self._held = text[cut:]
        return text[:cut]
