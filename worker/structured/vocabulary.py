"""What each of a model's logits spells, in a process that forks the matchers of grammars."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from ...models.isolated import start_isolated
from ...models.text.tokenizer import Tokenizer, Vocabulary
from .grammar import Thinking

KEPT_ALPHABETS = 8
_LONGEST_TOKEN = 1000  # Bytes. llguidance has a limit too.
_SCRIPT = Path(__file__).with_name("matcher_process.py")
_PATIENCE_SECONDS = 0.2  # A fork may still be busy with a job that has been given up.


class GrammarVocabulary:
    """A special token spells nothing, and a grammar must name it. End tokens are among them."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        added = tokenizer.vocabulary.core.get_added_tokens_decoder()
        self._added = {each.content: token for token, each in added.items() if token < size}
        marks = {token for token, each in added.items() if each.special} | tokenizer.end_ids
        tokens = list(map(tokenizer.token_bytes, range(size)))
        self._special = frozenset(
            token
            for token, text in enumerate(tokens)
            if token in marks or len(text) > _LONGEST_TOKEN or text == b"token_id:%d" % token
        )
        for token in self._special:
            tokens[token] = b"<[%d]>" % token

        self._door, theirs = socket.socketpair()
        with theirs:
            self._process = start_isolated(_SCRIPT, theirs.fileno(), subprocess.DEVNULL)
        self.close = weakref.finalize(self, _stop, self._process, self._door)
        with Connection(os.dup(self._door.fileno())) as link:
            link.send((tokens, list(self._special), self._added))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> Connection:
        """The line to a new process, which ends when that is closed."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._door, [b"!"], [theirs.fileno()])
            return Connection(ours.detach())

    def after_thinking(self, thinking: Thinking, prompt_end: str) -> str:
        """The first rule of a grammar whose answer may follow a thinking section."""
        opening, closing = thinking
        if prompt_end.endswith(closing):
            return "@answer"
        opened = prompt_end.endswith(opening)
        before, body, after = "", ["/(?s:.*)/"], ""
        if opening in self._added and not opened:
            before = f"<[{self._added[opening]}]>"
        elif not opened:
            body.insert(0, json.dumps(opening))
        if self._added.get(closing) in self._special:
            after = f"<[{self._added[closing]}]>"
        else:
            body.append(json.dumps(closing))
        return (
            f"({before} thought {after} /\\n{{1,2}}/?){'' if opened else '?'} @answer\n"
            f"thought{'' if after else '[lazy]'}: {' '.join(body)}"
        )


def _stop(process: subprocess.Popen[bytes], door: socket.socket) -> None:
    door.close()
    try:
        process.wait(_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class _Kept(NamedTuple):
    alphabet: GrammarVocabulary
    last_use: int


class GrammarVocabularies:
    """One goes with its vocabulary, or as the least recently used, once no job needs it."""

    def __init__(self) -> None:
        self._kept = weakref.WeakKeyDictionary[
            Vocabulary, dict[tuple[int, frozenset[int]], _Kept]
        ]()
        self._all = weakref.WeakSet[GrammarVocabulary]()
        self._uses = count()
        self._thread = ThreadPoolExecutor(1, "alphabet")

    async def get(self, tokenizer: Tokenizer, size: int) -> GrammarVocabulary:
        return await asyncio.wrap_future(self._thread.submit(self._get, tokenizer, size))

    def _get(self, tokenizer: Tokenizer, size: int) -> GrammarVocabulary:
        own, key = self._kept.setdefault(tokenizer.vocabulary, {}), (size, tokenizer.end_ids)
        sound = key in own and own[key].alphabet.alive
        alphabet = own[key].alphabet if sound else GrammarVocabulary(tokenizer, size)
        own[key] = _Kept(alphabet, next(self._uses))
        self._all.add(alphabet)
        held = [(each, key) for each in self._kept.values() for key in each]
        if len(held) > KEPT_ALPHABETS:
            oldest, key = min(held, key=lambda pair: pair[0][pair[1]].last_use)
            del oldest[key]
        return alphabet

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        for alphabet in list(self._all):
            alphabet.close()
