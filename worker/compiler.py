"""Compiles a grammar for one adapter's own tokens."""

import asyncio
import json
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

import llguidance

from ..models.errors import RequestError
from ..models.tokenizer import Tokenizer, Vocabulary
from .grammar import Grammar, Thinking
from .trial import Definition, Refused, try_apart

MAX_GRAMMAR_CHARACTERS = 2**20
KEPT_ALPHABETS = 8
_KEPT_CHARACTERS = 2**22  # Of the grammars that have passed their trial.
_LONGEST_TOKEN = 1000  # Bytes. llguidance has a limit too.
_PROMPT_END = 16  # Tokens, which is enough to spell a thinking mark and the white space after it.


class _Spellings:
    """A tokenizer as llguidance takes one. Its end token is made up, and lies past the logits."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special: frozenset[int]) -> None:
        self.tokens, self.eos_token_id = [*tokens, b"<end>"], len(tokens)
        self.special_token_ids = [*special, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []  # It is needed only to force tokens.


class _Alphabet:
    """What each of a model's logits spells. A special token spells nothing, and must be named."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        added = tokenizer.vocabulary.core.get_added_tokens_decoder()
        self.added = {each.content: token for token, each in added.items() if token < size}
        marks = {token for token, each in added.items() if each.special} | tokenizer.end_ids
        tokens = list(map(tokenizer.token_bytes, range(size)))
        self.special = frozenset(
            token
            for token, text in enumerate(tokens)
            if token in marks or len(text) > _LONGEST_TOKEN or text == b"token_id:%d" % token
        )
        for token in self.special:
            tokens[token] = b"<[%d]>" % token
        self.trie = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Spellings(tokens, self.special))
        )

    def name(self, token: str) -> str:
        """By its number, since llguidance knows only special tokens by name."""
        if token in self.added:
            return f"<[{self.added[token]}]>"
        if not token.startswith("<["):
            raise Refused(f"this model has no token {token[:100]}")
        return token

    def after_thinking(self, thinking: Thinking, prompt_end: str) -> str:
        """The first rule of a grammar whose answer may follow a thinking section."""
        opening, closing = thinking
        if prompt_end.endswith(closing):
            return "@answer"
        opened = prompt_end.endswith(opening)
        before = after = ""
        body = ["/(?s:.*)/"]
        if opening in self.added and not opened:
            before = self.name(opening)
        elif not opened:
            body.insert(0, json.dumps(opening))
        if self.added.get(closing) in self.special:
            after = self.name(closing)
        else:
            body.append(json.dumps(closing))
        return (
            f"({before} thought {after} /\\n{{1,2}}/?){'' if opened else '?'} @answer\n"
            f"thought{'' if after else '[lazy]'}: {' '.join(body)}"
        )


class _Kept(NamedTuple):
    alphabet: _Alphabet
    last_use: int


class Compiler:
    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(2, "grammar-compiler")
        """For `compile`, so that plain requests never wait behind it."""
        self._triers = ThreadPoolExecutor(2, "grammar-trier")  # Nor known grammars behind new ones.
        self._tried: OrderedDict[tuple[str, str], Definition] = OrderedDict()
        self._tried_characters = 0
        self._alphabets = WeakKeyDictionary[Vocabulary, dict[tuple[int, frozenset[int]], _Kept]]()
        self._uses = count()
        self._tried_lock, self._alphabets_lock = threading.Lock(), threading.Lock()

    async def define(self, grammar: Grammar) -> Definition:
        """Only what this returns is safe to compile."""
        if len(grammar.text) > MAX_GRAMMAR_CHARACTERS:
            raise _refusal(grammar, f"it has more than {MAX_GRAMMAR_CHARACTERS} characters")
        key = grammar.kind, grammar.text
        try:
            return self._recall(key) or await asyncio.wrap_future(
                self._triers.submit(self._try, key)
            )
        except Refused as cause:
            raise _refusal(grammar, cause) from None

    def _recall(self, key: tuple[str, str]) -> Definition | None:
        with self._tried_lock:
            if key in self._tried:
                self._tried.move_to_end(key)
            return self._tried.get(key)

    def _try(self, key: tuple[str, str]) -> Definition:
        definition = self._recall(key) or try_apart(*key)  # One ahead in the queue may be the same.
        with self._tried_lock:
            self._tried_characters += 0 if key in self._tried else len(key[1])
            self._tried[key] = definition
            while self._tried_characters > _KEPT_CHARACTERS:
                self._tried_characters -= len(self._tried.popitem(last=False)[0][1])
        return definition

    def compile(
        self,
        grammar: Grammar,
        definition: Definition,
        tokenizer: Tokenizer,
        vocab_size: int,
        prompts: list[tuple[int, ...]],
    ) -> list[llguidance.LLMatcher]:
        """Blocks. Returns the matcher for each prompt's answers, which prompts may share."""
        alphabet = self._alphabet(tokenizer, vocab_size)

        def start(prompt: tuple[int, ...]) -> str:
            if not grammar.thinking:
                return "@answer"
            end = tokenizer.decode(prompt[-_PROMPT_END:], False).rstrip()
            return alphabet.after_thinking(grammar.thinking, end)

        starts = list(map(start, prompts))
        try:
            definition = definition.with_tokens(alphabet.name)
            matchers = {each: definition.compile(alphabet.trie, each) for each in set(starts)}
        except Refused as cause:
            raise _refusal(grammar, cause) from None
        return [matchers[each] for each in starts]

    def _alphabet(self, tokenizer: Tokenizer, size: int) -> _Alphabet:
        """It goes when its vocabulary does, or when it is the least recently used of too many."""
        key = size, tokenizer.end_ids
        with self._alphabets_lock:
            own = self._alphabets.setdefault(tokenizer.vocabulary, {})
            alphabet = own[key].alphabet if key in own else _Alphabet(tokenizer, size)
            own[key] = _Kept(alphabet, next(self._uses))
            held = [(each, key) for each in self._alphabets.values() for key in each]
            if len(held) > KEPT_ALPHABETS:
                oldest, key = min(held, key=lambda pair: pair[0][pair[1]].last_use)
                del oldest[key]
            return alphabet

    def close(self) -> None:
        for pool in (self._triers, self.threads):
            pool.shutdown(cancel_futures=True)
        self._alphabets.clear()


def _refusal(grammar: Grammar, cause: object) -> RequestError:
    noun = {"json": "schema", "regex": "regex", "choice": "choice", "lark": "grammar"}[grammar.kind]
    message = f"The {noun} in {grammar.param} cannot be enforced: {cause}"
    return RequestError(message.removesuffix(".") + ".", grammar.param)
