"""Cuts a long input down to a maximum length, exactly as transformers' tokenizers do.

A tokenizer can truncate by itself, but that is a setting of the whole object, which many adapters
and threads share. So these functions work on the tokens of an input that was not cut.
"""

from collections.abc import Sequence
from typing import Literal

from ....models.errors import RequestError
from ..job import TokenIds

Side = Literal["left", "right"]


def truncate(
    ids: Sequence[int], text_numbers: Sequence[int | None], length: int, side: Side
) -> TokenIds:
    """Cut an input to at most `length` tokens, and keep its added special tokens.

    `text_numbers` says where each token comes from: 0 for the text, 1 for the second text of a
    pair, and None for a special token that the tokenizer has added.
    """
    if len(ids) <= length:
        return tuple(ids)
    room = length - text_numbers.count(None)
    if room < 1:
        message = f"A length of {length} leaves no room beside the tokenizer's special tokens."
        raise RequestError(message, "truncate_prompt_tokens")
    counts = text_numbers.count(0), text_numbers.count(1)
    kept, cuts = _longest_first(*counts, room), []
    for number in (0, 1):
        if excess := counts[number] - kept[number]:
            start = text_numbers.index(number) + (kept[number] if side == "right" else 0)
            cuts.append((start, start + excess))
    rest = list(ids)
    for start, end in sorted(cuts, reverse=True):
        del rest[start:end]
    return tuple(rest)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps. The longer gives way until both are equally long."""
    shorter = min(first, second, room // 2)
    if first > second:
        return room - shorter, shorter
    return shorter, room - shorter


def common_ending(first: Sequence[int], second: Sequence[int]) -> TokenIds:
    """The tokens with which a template closes a chat, from two renderings of other texts.

    Renderings that never differ do not show the texts, and give no ending.
    """
    for count, (one, other) in enumerate(zip(reversed(first), reversed(second), strict=False)):
        if one != other:
            return tuple(first[len(first) - count :])
    return ()
