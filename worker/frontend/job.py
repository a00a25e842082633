"""A caller's whole request, as it reaches a replica or `LLM`'s engine.

A job has prompts, and `n` answers to each. One answer is a choice, and runs in the engine as one
request. A job is built once, from an HTTP body or from `LLM`'s arguments, and holds only what the
caller asked for. Whatever depends on the adapter's tokenizer is worked out in preprocess.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..chat.messages import Chat
from ..engine.request import AdapterRef
from ..options import GenerationOptions
from ..structured.grammar import Grammar

TokenIds = tuple[int, ...]
Prompt = str | TokenIds | Chat


class Progress(NamedTuple):
    """The tokens that the caller already has of one choice, from a replica that was then lost."""

    prompt_ids: TokenIds
    tokens: TokenIds
    finished: bool


@dataclass(frozen=True)
class Job:
    """One request to generate. It is plain data that knows no protocol, and can be pickled."""

    prompts: tuple[Prompt, ...]
    """Texts and lists of token ids, or else a single chat."""
    options: GenerationOptions = field(default_factory=GenerationOptions)
    adapter: AdapterRef | None = None
    """The adapter that answers, or None for the base."""
    n: int = 1
    """The number of answers to each prompt."""
    media: tuple[bytes, ...] = field(default=(), repr=False)
    """The files of a chat's media parts, in order."""
    grammar: Grammar | None = None
    """The structured output that the caller asked for."""
    add_special_tokens: bool = True
    """Whether the tokenizer adds special tokens, such as BOS, to a text prompt.

    A chat needs none, since its template has written them.
    """
    echo: bool = False
    """Whether each answer starts with its prompt."""
    stream: bool = False
    """Whether the caller reads tokens as they come. If not, they are sent in larger batches."""
    split_answer: bool = True
    """Whether a chat's thinking and tool calls are split from its text, or left as written."""
    tenant: str = ""
    """The tenant whose share of the queue the job takes."""
    progress: Mapping[int, Progress] = field(default_factory=dict)
    """Each begun choice's progress by its index, when the job has moved from another replica."""

    @property
    def chat(self) -> Chat | None:
        first = self.prompts[0]
        return first if isinstance(first, Chat) else None

    @property
    def prompt_field(self) -> str:
        """The field of the request that an error about a prompt names."""
        return "messages" if self.chat else "prompt"
