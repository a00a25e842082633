"""The script of the processes that run llguidance. Of our code it imports only schemas.py.

A grammar can overflow llguidance's stack, compile without end or grow slower with each token, and
a thread cannot be stopped. So one process holds an alphabet, and forks another for each job.
"""

import gc
import importlib
import json
import os
import re
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import llguidance
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

# Processor time. A job's masks may take a burst at once, and then so much each on average.
_COMPILE_SECONDS = 3.0
_BURST_SECONDS = 1.0
_MASK_SECONDS = 0.02
_REPLAYED_TOKEN_SECONDS = 0.0001
_MEMORY_BYTES = 2**30
_LONGEST_ERROR = 500

# A token's name or the start of a schema, unless it lies in a string, a comment or a pattern.
_LARK_PARTS = re.compile(
    r'"(?:\\.|[^"\\])*"|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/'
    r"|(?P<token><[^<>\s]+>)|(?P<schema>%json\s*(?=\{))"
)
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
# llguidance's own advice names options that would leave these keywords unenforced.
_WAYS_OUT = {
    "oneOf constraints": "a value may fit several branches of a oneOf; use anyOf",
    '["uniqueItems"]': (
        "Unimplemented: uniqueItems on more than a few enum values; use a list, not a set, and "
        "remove repeats afterwards"
    ),
}

Narrow = Callable[[Any], Any]


class _Alphabet:
    """A tokenizer as llguidance takes one. Its end token is made up, and lies past the logits."""

    bos_token_id = None

    def __init__(
        self, narrow: Narrow, tokens: list[bytes], special: list[int], added: dict[str, int]
    ) -> None:
        self._narrow = narrow
        self.tokens, self.eos_token_id = [*tokens, b"<end>"], len(tokens)
        self.special_token_ids, self._added = [*special, self.eos_token_id], added
        self._trie = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        return []  # It is needed only to force tokens.

    def compile(self, kind: str, text: str, start: str) -> LLMatcher:
        """`start` is the body of the first rule, in which `@answer` is the grammar."""
        text.encode()  # It may have a lone surrogate.
        if kind == "json":
            answer = {"json_schema": self._narrow(json.loads(text))}
        else:
            answer = {"lark_grammar": self._rewrite(_as_lark(kind, text))}
        # Forcing allows one spelling of fixed text, which an adapter may not have been trained on.
        outer = {"lark_grammar": f'%llguidance {{"no_forcing": true}}\nstart: {start}'}
        grammars = json.dumps({"grammars": [outer, {"name": "answer", **answer}]})
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._trie, grammars, log_level=0, limits=limits)
        if not matcher.is_error() and (warnings := matcher.get_grammar_warnings()):
            raise ValueError(warnings[0])  # Each is about a part that would be ignored.
        _fit(matcher)
        return matcher

    def _rewrite(self, lark: str) -> str:
        """The grammar with its tokens numbered, and its schemas narrowed."""
        pieces, at = [], 0
        while part := _LARK_PARTS.search(lark, at):
            pieces += [lark[at : part.start()], self._number(part[0]) if part["token"] else part[0]]
            at = part.end()
            if part["schema"]:
                schema, at = json.JSONDecoder().raw_decode(lark, at)
                pieces.append(json.dumps(self._narrow(schema), ensure_ascii=False))
        return "".join(pieces) + lark[at:]

    def _number(self, name: str) -> str:
        """llguidance knows only special tokens by name."""
        if name.startswith("<["):
            return name
        if name not in self._added:
            raise ValueError(f"this model has no token {name}")
        return f"<[{self._added[name]}]>"


def _as_lark(kind: str, text: str) -> str:
    if kind == "regex":
        pattern = llguidance.regex_to_lark(text, "dw")  # Those classes are ASCII, as in a schema.
        return f"start: /{pattern}/" if pattern else 'start: ""'
    if kind == "choice":
        if not (choices := json.loads(text)):
            raise ValueError("it has no choices")
        words = " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)
        return f"start: CHOICE\nCHOICE: {words}"
    return gbnf_to_lark(text) if _GBNF_RULE.search(text) else text


def _fit(matcher: LLMatcher) -> tuple[bytes, bool]:
    """A bit for each token that may come next, and whether the answer may end here."""
    bits = matcher.compute_bitmask()
    if error := matcher.get_error():
        raise ValueError("no text matches it" if error.startswith("NoExtension") else error)
    return bits, matcher.is_accepting()


def _follow(alphabet: _Alphabet, link: Connection) -> None:
    """One job. The timer's signal ends the process."""
    link.send(None)
    kind, text, starts = link.recv()
    signal.setitimer(signal.ITIMER_PROF, _COMPILE_SECONDS)
    fresh = {start: alphabet.compile(kind, text, start) for start in starts}
    link.send(None)
    matchers: dict[int, LLMatcher] = {}
    credit = _BURST_SECONDS
    while True:
        key, start, tokens, ended = link.recv()
        credit = min(credit + _MASK_SECONDS, _BURST_SECONDS) + len(tokens) * _REPLAYED_TOKEN_SECONDS
        deadline = time.process_time() + credit
        signal.setitimer(signal.ITIMER_PROF, credit)
        for each in ended:
            matchers.pop(each, None)
        if key not in matchers:
            matchers[key] = fresh[start].deep_copy()
        if tokens:
            matchers[key].consume_tokens(tokens)
        link.send(_fit(matchers[key]))
        credit = max(0.0, deadline - time.process_time())


def _serve(alphabet: _Alphabet, link: Connection) -> None:
    with suppress(OSError):  # When the machine is out of memory, this goes first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        _follow(alphabet, link)
    except BaseException as error:  # As which a panic in Rust arrives.
        cause = str(error).partition("<non-verbose/>")[0].strip() or type(error).__name__
        cause = next((way for sign, way in _WAYS_OUT.items() if sign in cause), cause)
        half = _LONGEST_ERROR // 2  # The middle of a long one only quotes the grammar.
        link.send(cause if len(cause) <= _LONGEST_ERROR else f"{cause[:half]} ... {cause[-half:]}")


def _import_narrow() -> Narrow:
    """A script has no package, and runs without the hooks through which ours may be installed."""
    sys.path.insert(0, str(Path(__file__).parents[2]))
    narrow: Narrow = importlib.import_module("worker.structured.schemas").narrow
    return narrow


def _main(door: socket.socket) -> None:
    for kind, limit in ((resource.RLIMIT_DATA, _MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # It is lower already.
            resource.setrlimit(kind, (limit, limit))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that the kernel reaps the forks.
    with Connection(os.dup(door.fileno())) as link:
        alphabet = _Alphabet(_import_narrow(), *link.recv())
    gc.freeze()  # Or each fork would copy the pages that a collection touches.
    while descriptors := socket.recv_fds(door, 1, 1)[1]:
        with Connection(descriptors[0]) as link, suppress(OSError):
            if not os.fork():
                try:
                    door.close()
                    _serve(alphabet, link)
                finally:
                    os._exit(0)
    with suppress(ChildProcessError):
        os.wait()  # It returns only when every fork has ended.


if __name__ == "__main__":
    _main(socket.socket(fileno=sys.stdin.fileno()))
