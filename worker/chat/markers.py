"""Markers: the fixed texts, such as `<tool_call>`, that give an answer its structure.

A marker may be plain text, an added token or a special token. A special token is never text, so a
model that spells its name with other tokens, as when it quotes a user, has written no marker. To
keep the two apart, the parser gets a *mark* for each such token: a lone surrogate, which no decoded
text can hold. The formats that it reads by have the same marks in place of those markers.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeVar, cast

from ...models.text.tokenizer import Tokenizer
from ..structured.grammar import split_at_markers

T = TypeVar("T")

MARKS = "\ud800-\udfff"
"""The characters that may be marks, as a range in a pattern's character class."""
_MARKER = rf"<[^<>\s]+>|\[/?[A-Z_]+\]|[{MARKS}]"
_PIECE = re.compile(rf"{_MARKER}|(?:(?!{_MARKER})\S)+")


@lru_cache(1024)
def pieces(text: str) -> tuple[str, ...]:
    """The markers and other words of a format's text. A model may put white space between them."""
    return tuple(_PIECE.findall(text))


class Marks:
    """The marks for the special tokens among one answer's markers."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self.special = special
        """The id of each marker that is a special token."""
        self._by_marker = {marker: chr(0xD800 + number) for number, marker in enumerate(special)}
        self.by_token = {special[marker]: mark for marker, mark in self._by_marker.items()}
        self._spellings = {ord(mark): marker for marker, mark in self._by_marker.items()}
        self._blanks = dict.fromkeys(self._spellings, "")

    def apply(self, value: T) -> T:
        """A text, or a format with all its texts, with marks in place of the special markers."""
        if not self.special:
            return value
        if isinstance(value, str):
            parts = split_at_markers(value, self.special)
            return cast(T, "".join(self._by_marker.get(part, part) for part in parts))
        if isinstance(value, tuple):
            return cast(T, getattr(value, "_make", tuple)(map(self.apply, value)))
        return value

    def spell(self, text: str) -> str:
        """The text with each mark spelled as its token's name."""
        return text if text.isascii() else text.translate(self._spellings)

    def hide(self, text: str) -> str:
        """The text without its marks."""
        return text.translate(self._blanks)


def marks_for(formats: Iterable[Any], tokenizer: Tokenizer) -> Marks:
    """The marks for those markers of the formats that are special tokens of this tokenizer."""
    ids = token_ids(_markers_in(tuple(formats)), tokenizer)
    return Marks({marker: ids[marker] for marker in ids if ids[marker] in tokenizer.special_ids})


def token_ids(markers: Iterable[str], tokenizer: Tokenizer) -> dict[str, int]:
    """The ids of those markers that are one token."""
    ids = {marker: tokenizer.vocabulary.core.token_to_id(marker) for marker in markers}
    return {marker: token for marker, token in ids.items() if token is not None}


@lru_cache(1024)
def _markers_in(value: Any) -> tuple[str, ...]:
    """The pieces of all the texts in a format, which is made of tuples."""
    if isinstance(value, tuple):
        return tuple(dict.fromkeys(marker for field in value for marker in _markers_in(field)))
    return pieces(value) if isinstance(value, str) else ()
