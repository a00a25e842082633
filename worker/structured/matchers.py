"""A job's grammar, compiled and followed in a process of its own: see matcher_process.py."""

import asyncio
import os
import socket
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

from ...models.errors import RequestError
from ...models.text.tokenizer import Tokenizer
from ..engine.request import GenerationError
from ..shares import Turns
from .grammar import Grammar
from .token_mask import Fit, Matcher, Unfollowable
from .vocabulary import GrammarVocabularies, GrammarVocabulary

MAX_GRAMMAR_CHARACTERS = 2**20
MAX_PROCESSES = 192
"""Further jobs wait, unless their tenant holds few: see shares.py."""
_ONE_ADAPTERS_PROCESSES = 160  # So that a flood leaves the same tenant's other adapters some.
_COMPILING = 8
_SILENT_SECONDS = 30.0  # The process bounds its own time. This is for one that is frozen.
_PROMPT_END = 16  # Tokens, which is enough to spell a thinking mark and the white space after it.
_TOO_COSTLY = "it is nested too deeply, or needs too much time or memory"
_NOUNS = {"json": "schema", "regex": "regex", "choice": "choice", "lark": "grammar"}


class Matchers:
    """The event loop compiles and closes it. In between, only the engine's thread uses it."""

    def __init__(self, grammar: Grammar, alphabet: GrammarVocabulary, held: ExitStack) -> None:
        self._grammar, self._alphabet, self.close = grammar, alphabet, held.close
        self._link, self._in_use = alphabet.fork(), threading.Lock()
        held.callback(_hang_up, self._link, self._in_use)
        self._starts: set[str] = set()
        self._keys, self._ended = count(), list[int]()
        self._failure: str | None = None

    def after(self, prompt: Sequence[int], tokenizer: Tokenizer) -> Callable[[], Matcher]:
        """What makes the matchers of that prompt's answers. This comes before `compile`."""
        start = "@answer"
        if thinking := self._grammar.thinking:
            end = tokenizer.decode(prompt[-_PROMPT_END:], False).rstrip()
            start = self._alphabet.after_thinking(thinking, end)
        self._starts.add(start)
        return partial(self._matcher, start)

    async def compile(self) -> None:
        try:
            await self._reply()
        except (EOFError, OSError) as cause:
            raise GenerationError("The process for the grammar did not start.") from cause
        try:
            self._link.send((self._grammar.kind, self._grammar.text, self._starts))
            failure = await self._reply()
        except (EOFError, OSError):
            failure = _TOO_COSTLY
        if failure:
            raise _refusal(self._grammar, failure)

    async def _reply(self) -> Any:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._link.fileno(), readable.set)
        try:
            await asyncio.wait_for(readable.wait(), _SILENT_SECONDS)
        finally:
            loop.remove_reader(self._link.fileno())
            os.set_blocking(self._link.fileno(), True)  # uvloop's readers switch that off.
        return self._link.recv()

    def _matcher(self, start: str) -> Matcher:
        key = next(self._keys)
        matcher = partial(self._advance, key, start)
        weakref.finalize(matcher, self._ended.append, key)
        return matcher

    def _advance(self, key: int, start: str, tokens: list[int]) -> Fit:
        if self._failure is None:
            ended = [self._ended.pop() for _ in range(len(self._ended))]
            reply = _TOO_COSTLY
            with self._in_use, suppress(EOFError, OSError):
                self._link.send((key, start, tokens, ended))
                if self._link.poll(_SILENT_SECONDS):
                    reply = self._link.recv()
            if not isinstance(reply, str):
                return Fit(*reply)
            self._failure = reply
        raise Unfollowable(self._failure)


def _hang_up(link: Connection, in_use: threading.Lock) -> None:
    """The engine may be waiting on it, which the shutdown ends at once."""
    with socket.socket(fileno=os.dup(link.fileno())) as copy:
        copy.shutdown(socket.SHUT_RDWR)
    with in_use:
        link.close()


def _refusal(grammar: Grammar, cause: str) -> RequestError:
    message = f"The {_NOUNS[grammar.kind]} in {grammar.param} cannot be enforced: {cause}"
    return RequestError(message.removesuffix(".") + ".", grammar.param)


class Grammars:
    """Gives jobs their processes, with tenants in turn. It lives on an event loop."""

    def __init__(self) -> None:
        self._alphabets, self._spelling = GrammarVocabularies(), Turns(1)
        self._processes = Turns(MAX_PROCESSES)
        self._shares = weakref.WeakValueDictionary[tuple[str, str], asyncio.Semaphore]()
        self.compiling = Turns(_COMPILING)

    async def open(
        self, grammar: Grammar, tenant: str, digest: str, tokenizer: Tokenizer, vocab_size: int
    ) -> Matchers:
        """The caller compiles it, and closes it."""
        if len(grammar.text) > MAX_GRAMMAR_CHARACTERS:
            raise _refusal(grammar, f"it has more than {MAX_GRAMMAR_CHARACTERS} characters")
        share = asyncio.Semaphore(_ONE_ADAPTERS_PROCESSES)
        share = self._shares.setdefault((tenant, digest), share)
        held = ExitStack()
        try:
            await share.acquire()
            held.callback(share.release)
            await self._processes.acquire(tenant)
            held.callback(self._processes.release, tenant)
            async with self._spelling.turn(tenant):
                alphabet = await self._alphabets.get(tokenizer, vocab_size)
            return Matchers(grammar, alphabet, held)
        except BaseException:
            held.close()
            raise

    def close(self) -> None:
        self._alphabets.close()
