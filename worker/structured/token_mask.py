"""Which tokens may come next in an answer that has a grammar, allowed tokens or bad words."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...models.errors import RequestError
from ...models.text.tokenizer import Tokenizer

MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256

Bits = NDArray[np.uint8]
"""One for each token, from the lowest bit of the first byte on."""


class Fit(NamedTuple):
    bits: bytes
    """The tokens that a grammar allows next, without the end tokens."""
    satisfied: bool


class Unfollowable(Exception):
    """A matcher has given up."""


Matcher = Callable[[list[int]], Fit]
"""One answer's place in its grammar. Each call moves it on by those tokens."""


@dataclass(frozen=True, eq=False)
class Constraints:
    """A job's answers share them."""

    permitted: Bits
    bad_endings: Mapping[int, Mapping[tuple[int, ...], list[int]]]
    """The tokens that would complete a bad word, by how many come before them, and by which."""
    param: str
    """The request's field that an error names."""
    new_matcher: Callable[[], Matcher] | None = None


def word_rules(
    allowed: Collection[int] | None, bad_words: Sequence[str], tokenizer: Tokenizer, vocab_size: int
) -> Constraints:
    if len(bad_words) > MAX_BAD_WORDS or not all(
        word.strip() and len(word) <= MAX_BAD_WORD_CHARACTERS for word in bad_words
    ):
        raise RequestError(
            f"bad_words may have {MAX_BAD_WORDS} words, none blank or longer than "
            f"{MAX_BAD_WORD_CHARACTERS} characters.",
            "bad_words",
        )
    permitted = np.full(vocab_size, allowed is None)
    permitted[list(allowed or ())] = True
    endings: defaultdict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
    for text in (space + word.lstrip() for word in bad_words for space in ("", " ")):
        if (ids := tokenizer.encode(text, False)) and ids[-1] < vocab_size:
            if before := tuple(ids[:-1]):
                endings[len(before)].setdefault(before, []).append(ids[-1])
            else:
                permitted[ids[-1]] = False
    param = "bad_words" if allowed is None else "allowed_token_ids"
    if not permitted.any():
        raise RequestError(f"{param} leaves no token to choose.", param)
    return Constraints(np.packbits(permitted, bitorder="little"), endings, param)


class TokenMask:
    """One answer's place in its rules. The answer's tokens so far are all that it depends on."""

    def __init__(
        self, rules: Constraints, end_ids: Collection[int], generated: Sequence[int]
    ) -> None:
        self._rules, self._ends, self._generated = rules, end_ids, list(generated)
        self._matcher = rules.new_matcher() if rules.new_matcher else None
        self._matched = 0
        self._next: Bits | None = None
        self.complete = False
        """The grammar is satisfied, and not even an end token may follow."""
        self.error: RequestError | None = None

    def allowed(self, banned: Collection[int]) -> Bits:
        """Never empty: when no token may come, any can be drawn, and `take` will turn it down."""
        if self._next is None:
            self._next = self._work_out(banned)
        return self._next

    def _work_out(self, banned: Collection[int]) -> Bits:
        rules, satisfied = self._rules, False
        bits = rules.permitted.copy()
        if self._matcher:
            try:
                fitting, satisfied = self._matcher(self._generated[self._matched :])
            except Unfollowable as cause:
                return self._fail(f"its grammar cannot be followed ({cause})")
            self._matched, bits = len(self._generated), np.frombuffer(fitting, np.uint8)
            bits = bits[: len(rules.permitted)].copy()
            if satisfied:
                np.bitwise_or.at(bits, *_places(self._ends, len(bits)))
            bits &= rules.permitted
        banned = list(banned)
        for length, endings in rules.bad_endings.items():
            banned += endings.get(tuple(self._generated[-length:]), ())
        if banned:
            places, values = _places(banned, len(bits))
            np.bitwise_and.at(bits, places, ~values)
        if bits.any():
            return bits
        if not satisfied:
            return self._fail("its constraints together allow no next token")
        self.complete = True
        return rules.permitted

    def take(self, token: int) -> bool:
        """Whether the token that was drawn belongs to the answer."""
        if self.complete or self.error:
            return False
        self._generated.append(token)
        self._next = None
        return True

    def _fail(self, cause: str) -> Bits:
        message = f"The answer cannot go on after {len(self._generated)} tokens: {cause}."
        self.error = RequestError(message, self._rules.param)
        return self._rules.permitted


class Complete(Enum):
    """The mask of an answer whose grammar is satisfied, when not even an end token may follow."""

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
    """The masks of an engine's running sequences. Only the engine's thread may call it."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called, from any thread, when a mask that `fetch` left out has arrived."""
        self._wake = wake
        self._masks: dict[int, TokenMask] = {}

    def fetch(self, queries: Sequence[MaskQuery]) -> dict[int, Mask]:
        """The masks by request id. A late one is left out, and its query must come again."""
        masks: dict[int, Mask] = {}
        for query in queries:
            if query.request_id not in self._masks:
                self._masks[query.request_id] = TokenMask(query.constraints, query.end_ids, ())
            mask = self._masks[query.request_id]
            for token in query.tokens[query.answer_start + len(mask._generated) :]:
                mask.take(token)
            bits = mask.allowed(query.banned)
            masks[query.request_id] = mask.error or (COMPLETE if mask.complete else bits)
        return masks

    def release(self, request_id: int) -> None:
        """Forget a sequence that has ended or was preempted. An unknown id is ignored."""
        self._masks.pop(request_id, None)

    def close(self) -> None:
        self._masks.clear()


def _places(tokens: Collection[int], size: int) -> tuple[NDArray[np.int64], Bits]:
    """Each token's byte and bit. A stop token may be any number."""
    ids = np.array([token for token in tokens if 0 <= token < 8 * size], np.int64)
    return ids >> 3, (1 << (ids & 7)).astype(np.uint8)
