"""A vocabulary as a grammar sees it, in a form that can be sent to a child process."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Self

from ...models.limits import LIMITS
from ...models.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class GrammarVocabulary:
    """The bytes of each token that a model has a logit for, as `compiler.Compiler` reads them.

    llguidance could read tokenizer.json itself. But it would take every added token of the form
    `<name>` for a special one, and it refuses some decoders, and models with fewer logits than
    tokens.
    """

    digest: str
    data: bytes = field(repr=False)
    """The vocabulary as a JSON object with two fields.

    `tokens` lists each token's bytes as Latin-1, with null for a token that is never text, such as
    a special token or an end token. `added` maps the added tokens' names to their ids.
    """

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int) -> Self:
        """The vocabulary of a model with `size` logits. A large one takes about a second."""
        vocabulary = tokenizer.vocabulary
        tokens: list[str | None] = [None] * size
        for token in set(range(size)) - tokenizer.special_ids - tokenizer.end_ids:
            spelling = vocabulary.spell(token)
            if 0 < len(spelling) <= LIMITS.grammar.token_bytes:
                tokens[token] = spelling.decode("latin-1")
        entries = vocabulary.core.get_added_tokens_decoder()
        added = {entries[token].content: token for token in sorted(entries) if token < size}
        data = json.dumps({"tokens": tokens, "added": added}).encode()
        return cls(hashlib.sha256(data).hexdigest(), data)


@dataclass(frozen=True)
class CheckedGrammar:
    """A grammar that has compiled within the limits, with all that an engine needs to follow it."""

    key: str
    """A hash of the grammar, its vocabulary and its tenant.

    Sequences with one key share one compilation.
    """
    tenant: str
    vocabulary: GrammarVocabulary
    source: str = field(repr=False)
    """The grammar in llguidance's own format."""
    heavy: bool
    """Whether the grammar takes long to compile."""
