"""The description of an adapter's task: all that the front end must know without its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..spec import TowerSpec
from .pooled import PooledRange, Reduction

TaskName = Literal["generate", "classify", "token_classify", "embed"]
Activation = Literal["softmax", "sigmoid", "none"]
PoolingMode = Literal["first", "last"] | Reduction
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]

TASK_TYPES: Mapping[str, TaskName] = {
    "CAUSAL_LM": "generate",
    "SEQ_CLS": "classify",
    "TOKEN_CLS": "token_classify",
    "FEATURE_EXTRACTION": "embed",
}
"""The task for each `task_type` of PEFT's that is served."""


@dataclass(frozen=True)
class TextRules:
    """How sentence-transformers turns a text into tokens. The defaults leave a text as it is."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    """The texts that may go before an input, by name."""
    default_prompt_name: str | None = None
    max_length: int | None = None
    """The number of tokens to which a longer input is cut."""
    query_length: int | None = None
    """What replaces `max_length` for a query."""
    document_length: int | None = None
    """What replaces `max_length` for a document."""
    truncation_side: Literal["left", "right"] = "right"
    """The end from which tokens are cut."""
    lower_case: bool = False
    message_format: Literal["flat", "structured"] | None = None
    """The form of a message's content, if a text goes through the chat template as a user's turn.

    A flat content is a string, and a structured one is a list of parts.
    """
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `apply_chat_template`, such as `add_generation_prompt`."""
    restores_suffix: bool = True
    """Whether a chat that was cut gets the template's closing tokens back, over its last ones."""


@dataclass(frozen=True)
class Task:
    """What an adapter computes from a prompt. It is plain data, so it can be pickled."""

    name: TaskName = "generate"
    width: int = 0
    """The number of values in a row of the head's output: the classes, or an embedding's size."""
    pooling: PoolingMode = "last"
    text: TextRules = field(default_factory=TextRules)
    virtual_tokens: int = 0
    """How many learned embeddings go before every prompt, as in prompt tuning."""
    invocation: tuple[int, ...] = ()
    """The tokens from whose last occurrence in a prompt the adapter acts, as in activated LoRA."""

    # Of classifiers.
    labels: tuple[str, ...] = ()
    """The name of each class."""
    activation: Activation = "none"
    """The function that turns a row of logits into probabilities."""
    pad_token_id: int | None = None
    """The token that last-token pooling passes over at a prompt's end."""

    # Of embedders.
    include_prompt: bool = True
    """Whether the tokens of a text from `TextRules.prompts` are pooled."""
    normalizes: bool = False
    """Whether an embedding is scaled to length 1. The head leaves that last step to its caller."""
    truncate_dim: int | None = None
    """How many of an embedding's values are kept by default. The cut comes after the scaling."""
    similarity: Similarity = "cosine"
    """How a query's embedding and a document's give a score. A distance is negated."""

    def pooled(self, ids: Sequence[int], prefix_length: int = 0) -> PooledRange:
        """The positions whose states the head takes, for an input that is not empty.

        `prefix_length` counts the first tokens, which are those of one of `TextRules.prompts`. It
        must leave at least one token. Virtual tokens take the first positions. An embedder pools
        them and counts the prompt from them, as sentence-transformers does.
        """
        first = self.virtual_tokens
        start = 0 if self.name == "embed" else first
        if not self.include_prompt:
            start += prefix_length
        if self.pooling == "first":
            return PooledRange(start, start + 1)
        if self.pooling != "last":
            return PooledRange(start, first + len(ids), self.pooling)
        # As in transformers, an input of nothing but padding gives its first token.
        last = len(ids) - 1
        while last and ids[last] == self.pad_token_id:
            last -= 1
        return PooledRange(first + last, first + last + 1)

    def why_text_only(self, tower: TowerSpec | None) -> str:
        """The reason why virtual tokens keep the adapter from taking the tower's media, if any."""
        if not (self.virtual_tokens and tower):
            return ""
        if tower.kind == "audio":
            cause = "PEFT never gives it the audio"
        elif tower.bidirectional_tokens:
            cause = "PEFT loses track of which of an image's tokens see each other"
        else:
            return ""
        return f"An adapter with virtual tokens takes only text on this base, since {cause}."


def last_invocation(prompt: Sequence[int], invocation: Sequence[int]) -> int | None:
    """The position at which the prompt's last invocation starts, or None if it has none."""
    first, length = invocation[0], len(invocation)
    for start in range(len(prompt) - length, -1, -1):
        if prompt[start] == first and tuple(prompt[start : start + length]) == tuple(invocation):
            return start
    return None
