"""The tokenizers of recently used adapters.

A tokenizer stays cached after its adapter's weights are evicted, so that a request for that adapter
can join the queue without touching a file. Most tokenizers share the base's vocabulary and cost
next to nothing.
"""

import threading
from collections import Counter, OrderedDict

from ...models.text.tokenizer import Tokenizer, Tokenizers, Vocabulary
from ..engine.request import AdapterRef

_MAX_TOKENIZERS = 20_000
"""The most adapters whose tokenizers are kept."""
MAX_VOCABULARIES = 128
"""The most different vocabularies among the kept tokenizers.

The vocabulary is the large part of a tokenizer.
"""


class TokenizerCache:
    """A thread-safe LRU cache of adapters' tokenizers, by the adapter's digest."""

    def __init__(self, tokenizers: Tokenizers) -> None:
        self._tokenizers = tokenizers
        self._lock = threading.Lock()
        self._by_digest = OrderedDict[str, Tokenizer]()
        self._vocabularies = Counter[Vocabulary]()

    def get(self, digest: str) -> Tokenizer | None:
        with self._lock:
            if digest in self._by_digest:
                self._by_digest.move_to_end(digest)
            return self._by_digest.get(digest)

    def read(self, ref: AdapterRef) -> Tokenizer:
        """The adapter's tokenizer, read from its verified files unless it is here already."""
        if known := self.get(ref.digest):
            return known
        tokenizer = self._tokenizers.for_adapter(ref.folder)
        with self._lock:
            self._by_digest[ref.digest] = tokenizer
            self._vocabularies[tokenizer.vocabulary] += 1
            self._evict()
        return tokenizer

    def forget(self, digest: str) -> None:
        with self._lock:
            self._remove(digest)

    def _evict(self) -> None:
        if len(self._by_digest) > _MAX_TOKENIZERS:
            self._remove(next(iter(self._by_digest)))
        shared = self._tokenizers.base.vocabulary
        while len(self._vocabularies) > MAX_VOCABULARIES:
            held = self._by_digest.items()
            self._remove(next(digest for digest, kept in held if kept.vocabulary is not shared))

    def _remove(self, digest: str) -> None:
        if tokenizer := self._by_digest.pop(digest, None):
            self._vocabularies -= Counter([tokenizer.vocabulary])
