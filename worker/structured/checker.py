"""Tries each request's grammar in a sandbox, so that a bad one is refused before generation."""

import asyncio
import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Generic, TypeVar

from ...models.errors import RequestError
from ...models.limits import LIMITS
from ...models.sandbox import Frame, Sandbox, SandboxEnded, SandboxPool
from ...models.text.tokenizer import Tokenizer
from ..engine.request import GenerationError, Request, digest_of
from . import trial_process
from .grammar import Grammar
from .trial_process import TOO_COSTLY, select_vocabulary
from .vocabulary import CheckedGrammar, GrammarVocabulary

_KEPT_VOCABULARIES = 8
_KEPT_GRAMMARS = 32
_HEAVY_SECONDS = 0.05
_NOUNS = {"json": "schema", "regex": "regex", "choice": "choice", "lark": "grammar"}

T = TypeVar("T")


@dataclass(frozen=True)
class _Trial:
    """A grammar to check, with all else that the result depends on."""

    grammar: Grammar
    tokenizer: Tokenizer
    vocab_size: int
    tenant: str

    @cached_property
    def vocabulary_key(self) -> str:
        end_ids = sorted(self.tokenizer.end_ids)
        return _hash(self.tokenizer.vocabulary.digest, self.vocab_size, end_ids)

    @cached_property
    def key(self) -> str:
        """The cache key of the check's result.

        It includes the tenant, so that timing does not reveal another tenant's grammars.
        """
        grammar = self.grammar
        return _hash(self.tenant, self.vocabulary_key, grammar.kind, grammar.text, grammar.frame)


class GrammarChecker:
    """Checks grammars in a pool of trial processes, and remembers the last few that passed."""

    def __init__(self) -> None:
        self._pool = SandboxPool(trial_process.__name__, "grammar")
        self._vocabularies = _Recent[GrammarVocabulary](_KEPT_VOCABULARIES)
        self._passed = _Recent[CheckedGrammar](_KEPT_GRAMMARS)

    async def bind(
        self, grammar: Grammar, requests: Sequence[Request], tokenizer: Tokenizer, vocab_size: int
    ) -> list[Request]:
        """Check a grammar, and return a job's requests with it added to their constraints.

        Raises RequestError if the grammar cannot be enforced.
        """
        if len(grammar.text) + len(grammar.frame) > LIMITS.grammar.source_characters:
            raise _refusal(
                grammar, f"it has more than {LIMITS.grammar.source_characters} characters"
            )
        first = requests[0]  # A job's requests have one tenant and one adapter.
        trial = _Trial(grammar, tokenizer, vocab_size, first.tenant)
        checked = await self._pass(trial, digest_of(first.adapter))
        bound = []
        for request in requests:
            assert request.constraints is not None
            constraints = replace(request.constraints, grammar=checked, param=grammar.param)
            bound.append(replace(request, constraints=constraints))
        return bound

    def close(self) -> None:
        self._pool.close()

    async def _pass(self, trial: _Trial, adapter: str) -> CheckedGrammar:
        """Compile a grammar in a trial process, unless it has passed before.

        Tenants take turns, and so do each tenant's adapters.
        """
        if checked := self._passed.get(trial.key):
            return checked
        try:
            check = self._pool.submit(trial.tenant, adapter, partial(self._check, trial))
            return await asyncio.wrap_future(check)
        except (OSError, SandboxEnded) as cause:
            raise GenerationError("The process for the grammar did not start.") from cause

    def _check(self, trial: _Trial, sandbox: Sandbox) -> CheckedGrammar:
        if checked := self._passed.get(trial.key):  # An equal request was ahead in the queue.
            return checked
        vocabulary = self._vocabularies.get(trial.vocabulary_key)
        if vocabulary is None:
            vocabulary = GrammarVocabulary.of(trial.tokenizer, trial.vocab_size)
            self._vocabularies.put(trial.vocabulary_key, vocabulary)
        select_vocabulary(sandbox, vocabulary.digest, vocabulary.data)
        grammar = trial.grammar
        try:
            reply = sandbox.call(Frame(["check", grammar.kind, grammar.text, grammar.frame])).fields
        except SandboxEnded:
            raise _refusal(grammar, TOO_COSTLY) from None
        if "error" in reply:
            raise _refusal(grammar, reply["error"])
        heavy = sandbox.seconds > _HEAVY_SECONDS
        checked = CheckedGrammar(trial.key, trial.tenant, vocabulary, reply["source"], heavy)
        self._passed.put(trial.key, checked)
        return checked


class _Recent(Generic[T]):
    """A cache of the most recently used values, which threads may share."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[str, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> T | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: str, value: T) -> None:
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._size:
                self._values.popitem(last=False)


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _refusal(grammar: Grammar, cause: str) -> RequestError:
    message = f"The {_NOUNS[grammar.kind]} in {grammar.param} cannot be enforced: {cause}"
    return RequestError(message.removesuffix(".") + ".", grammar.param)
