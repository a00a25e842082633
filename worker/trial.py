"""Tries a grammar in a process of its own, before a replica compiles it.

llguidance recurses on a chain of references until the stack overflows, and a thread cannot be
stopped. This file is also that process's script, so it imports nothing of ours.
"""

import json
import os
import re
import resource
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

CPU_SECONDS = 3
_WALL_SECONDS = 30
_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # Less than any thread of a replica has, so that it overflows here first.
_LONGEST_ERROR = 500

# A token's name, unless it lies in a string, a comment or a pattern.
_LARK_PARTS = re.compile(r'"(?:\\.|[^"\\])*"|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/|(<[^<>\s]+>)')


class Refused(ValueError):
    """The message completes "The grammar cannot be enforced: "."""


class Definition(NamedTuple):
    """A grammar as llguidance takes it."""

    language: str
    body: Any

    def with_tokens(self, spell: Callable[[str], str]) -> "Definition":
        """`spell` rewrites each token that a Lark grammar names."""
        if self.language != "lark_grammar":
            return self
        body = _LARK_PARTS.sub(lambda part: spell(part[1]) if part[1] else part[0], self.body)
        return self._replace(body=body)

    def compile(
        self, tokens: llguidance.LLTokenizer, start: str = "@answer"
    ) -> llguidance.LLMatcher:
        """`start` is the body of the first rule, in which `@answer` is this grammar."""
        # Forcing allows one spelling of fixed text, which an adapter may not have been trained on.
        outer = {"lark_grammar": f'%llguidance {{"no_forcing": true}}\nstart: {start}'}
        grammars = json.dumps({"grammars": [outer, {"name": "answer", self.language: self.body}]})
        limits = llguidance.LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
        matcher = llguidance.LLMatcher(tokens, grammars, log_level=0, limits=limits)
        warnings = [] if matcher.is_error() else matcher.get_grammar_warnings()
        if warnings:  # Each is about a part that would be ignored.
            raise Refused(_brief(warnings[0]))
        if not any(matcher.compute_bitmask()) or matcher.is_error():
            raise Refused(failure(matcher))
        return matcher


def failure(matcher: llguidance.LLMatcher) -> str:
    error = _brief(matcher.get_error())
    return "no text matches it" if error in ("", "NoExtensionBias") else error


def _brief(error: str) -> str:
    return error.partition("\n<non-verbose/>")[0].strip()[:_LONGEST_ERROR]


def try_apart(kind: str, text: str) -> Definition:
    """Blocks. Raises Refused for a grammar that is unsound, or too costly to compile."""
    packages = str(Path(llguidance.__file__).parents[1])
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-S", __file__],  # Without `site`, it starts sooner.
            env=os.environ | {"PYTHONPATH": packages},
            input=json.dumps([kind, text]).encode(),
            capture_output=True,
            timeout=_WALL_SECONDS,
        )
    except subprocess.TimeoutExpired as cause:
        raise Refused("it takes too long to compile") from cause
    if ended.returncode < 0:
        raise Refused("it is nested too deeply, or takes too long or too much memory to compile")
    if ended.returncode:
        raise RuntimeError(f"A grammar could not be tried: {ended.stderr.decode(errors='replace')}")
    verdict = json.loads(ended.stdout)
    if isinstance(verdict, str):
        raise Refused(verdict)
    return Definition(*verdict)


def _define(kind: str, text: str) -> Definition:
    text.encode()  # It may have a lone surrogate.
    if kind == "json":
        return Definition("json_schema", json.loads(text))
    if kind == "regex":
        pattern = llguidance.regex_to_lark(text, "dw")  # Those classes are ASCII, as in a schema.
        text = f"start: /{pattern}/" if pattern else 'start: ""'
    elif kind == "choice":
        if not (choices := json.loads(text)):
            raise Refused("it has no choices")
        words = " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)
        text = f"start: CHOICE\nCHOICE: {words}"
    return Definition("lark_grammar", any_to_lark(text))


def _judge(kind: str, text: str) -> Definition | str:
    try:
        definition = _define(kind, text)
        definition.with_tokens(lambda _: "<[0]>").compile(llguidance.LLTokenizer("byte"))
    except BaseException as error:  # As which a panic in Rust arrives.
        return _brief(str(error)) or type(error).__name__
    return definition


def _main() -> None:
    limits = {
        resource.RLIMIT_CPU: CPU_SECONDS,
        resource.RLIMIT_DATA: _MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        _, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard),) * 2)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        json.dump(thread.submit(_judge, *json.load(sys.stdin)).result(), sys.stdout)


if __name__ == "__main__":
    _main()
