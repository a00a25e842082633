"""Which tokens may come next in an answer that has a grammar, allowed tokens or bad words."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.errors import RequestError
from ...models.limits import LIMITS
from ...models.text.tokenizer import Tokenizer
from .matchers import Allowed, Matcher, Matchers
from .vocabulary import CheckedGrammar

Bits = NDArray[np.uint8]
"""A token mask, packed with one bit for each token, from the lowest bit of the first byte on."""


@dataclass(frozen=True, eq=False)
class Constraints:
    """The grammar, allowed tokens and bad words that limit the tokens of an answer.

    This is plain data, which a prompt's answers share.
    """

    permitted: Bits
    """The mask of the tokens that `allowed_token_ids` and one-token bad words permit."""
    bad_endings: Mapping[int, Mapping[tuple[int, ...], list[int]]]
    """The last tokens of the bad words that have several tokens.

    The outer key is the number of tokens before the last, and the inner key is those tokens.
    """
    param: str
    """The request's field that an error names."""
    grammar: CheckedGrammar | None = None


def word_constraints(
    allowed: Collection[int] | None, bad_words: Sequence[str], tokenizer: Tokenizer, vocab_size: int
) -> Constraints:
    """The constraints for a request's `allowed_token_ids` and `bad_words`."""
    most, longest = LIMITS.request.bad_words, LIMITS.request.bad_word_characters
    if len(bad_words) > most or not all(
        word.strip() and len(word) <= longest for word in bad_words
    ):
        raise RequestError(
            f"bad_words may have {most} words, none blank or longer than {longest} characters.",
            "bad_words",
        )
    permitted = np.full(vocab_size, allowed is None)
    permitted[list(allowed or ())] = True
    endings: defaultdict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
    # A word has other tokens after a space than at the start of a line.
    for text in (space + word.lstrip() for word in bad_words for space in ("", " ")):
        ids = tokenizer.encode(text, add_special_tokens=False)
        if not ids or ids[-1] >= vocab_size:
            continue
        *before, last = ids
        if before:
            endings[len(before)].setdefault(tuple(before), []).append(last)
        else:
            permitted[last] = False
    param = "bad_words" if allowed is None else "allowed_token_ids"
    if not permitted.any():
        raise RequestError(f"{param} leaves no token to choose.", param)
    return Constraints(np.packbits(permitted, bitorder="little"), endings, param)


class Complete(Enum):
    """The value given in place of a mask when a grammar is satisfied and no token may follow.

    Not even an end token may follow.
    """

    COMPLETE = "complete"


COMPLETE = Complete.COMPLETE

Mask = Bits | Complete | RequestError
"""The tokens that may come next (at least one), or the reason why the answer ends here."""


class MaskQuery(NamedTuple):
    """Asks which tokens may follow `tokens` in one sequence."""

    request_id: int
    constraints: Constraints
    end_ids: Collection[int]
    tokens: Sequence[int]
    """The sequence's prompt and answer so far. It is read only during `fetch`."""
    answer_start: int
    """The length of the prompt."""
    banned: Collection[int]
    """Tokens that the sampler rules out, such as the end tokens before `min_tokens`."""


class TokenMasks:
    """Computes the masks of allowed tokens for an engine's running sequences.

    Only the engine's thread may call its methods.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        """Start with no sequences.

        `wake` is called, from any thread, when a mask that `fetch` left out has arrived.
        """
        self._matchers = Matchers(wake)
        self._by_request: dict[int, Matcher] = {}

    def fetch(self, queries: Sequence[MaskQuery]) -> dict[int, Mask]:
        """Return the mask for each query, by request id.

        A mask that is not ready in time is left out, and the caller must repeat its query later.

        A sequence's tokens may only grow. To take some back, `release` the sequence first.
        """
        self._advance_matchers(queries)
        masks: dict[int, Mask] = {}
        for query in queries:
            if query.constraints.grammar is None:
                masks[query.request_id] = _combine(query, None)
                continue
            reply = self._by_request[query.request_id].reply
            if isinstance(reply, Allowed):
                masks[query.request_id] = _combine(query, reply)
            elif reply is not None:
                masks[query.request_id] = _error(query, f"its grammar cannot be followed ({reply})")
        return masks

    def release(self, request_id: int) -> None:
        """Forget a sequence that has ended or was preempted. An unknown id is ignored."""
        if matcher := self._by_request.pop(request_id, None):
            self._matchers.release(matcher)

    def close(self) -> None:
        self._matchers.close()

    def _advance_matchers(self, queries: Sequence[MaskQuery]) -> None:
        """Give the matchers their sequences' new tokens. A repeated query is not sent again."""
        due = []
        for query in queries:
            if query.constraints.grammar is None:
                continue
            matcher = self._by_request.get(query.request_id)
            if matcher is None:
                matcher = self._matchers.open(query.constraints.grammar)
                self._by_request[query.request_id] = matcher
            elif len(query.tokens) == query.answer_start + len(matcher.tokens):
                continue
            matcher.tokens.extend(query.tokens[query.answer_start + len(matcher.tokens) :])
            due.append(matcher)
        if due:
            self._matchers.advance(due)


def _combine(query: MaskQuery, allowed: Allowed | None) -> Mask:
    """The tokens that the grammar, if there is one, and all the other constraints allow."""
    permitted = query.constraints.permitted
    token_ids = range(8 * len(permitted))  # A stop token may be any number.
    if allowed is None:
        bits = permitted.copy()
    else:
        bits = np.frombuffer(allowed.bits, np.uint8, len(permitted)) & permitted
        if allowed.accepting:
            for token in query.end_ids:
                if token in token_ids:
                    bits[token // 8] |= permitted[token // 8] & (1 << token % 8)
    for token in (*query.banned, *_bad_word_endings(query)):
        if token in token_ids:
            bits[token // 8] &= 0xFF ^ (1 << token % 8)
    if bits.any():
        return bits
    if allowed and allowed.accepting:
        return COMPLETE
    return _error(query, "its constraints together allow no next token")


def _bad_word_endings(query: MaskQuery) -> Iterator[int]:
    """The tokens that would complete a bad word which the answer has begun."""
    for length, endings in query.constraints.bad_endings.items():
        if length <= len(query.tokens) - query.answer_start:
            yield from endings.get(tuple(query.tokens[-length:]), ())


def _error(query: MaskQuery, cause: str) -> RequestError:
    generated = len(query.tokens) - query.answer_start
    message = f"The answer cannot go on after {generated} tokens: {cause}."
    return RequestError(message, query.constraints.param)
