"""A caller's whole request, as it reaches a replica or `LLM`'s engine.

A job has prompts, and `n` answers to each. One answer is a choice, and runs in the engine as one
request. A job is built once, from an HTTP body or from `LLM`'s arguments, and holds only what the
caller asked for. Whatever depends on the adapter's tokenizer is worked out in preprocess.py.

A job with `pooling` generates nothing. It has one choice for each prompt, whose only delta holds
what a classifier or an embedder makes of that prompt.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...models.errors import RequestError
from ..chat.messages import Chat
from ..engine.request import AdapterRef
from ..options import GenerationOptions
from ..structured.grammar import Grammar

TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class TextPair:
    """A query and a document, which a reranker reads together as one prompt."""

    query: str
    document: str


Prompt = str | TokenIds | Chat | TextPair


@dataclass(frozen=True)
class Pooling:
    """The options of a job for a classifier or an embedder. Its `Task` decides the rest."""

    use_activation: bool = True
    """Whether logits become probabilities, and an embedder that normalizes does so."""
    dimensions: int | None = None
    """How many of an embedding's first numbers are kept."""
    prompt_name: str | None = None
    """Which of an embedder's saved prompts goes before each text. None takes its default."""
    queries: int | None = None
    """How many of the first prompts are queries, if an embedder scores. The rest are documents."""
    truncation_side: Literal["left", "right"] | None = None
    """Which end of a long prompt is cut off. None leaves that to the tokenizer."""
    max_tokens_per_query: int | None = None
    """How many of each query's first tokens are kept."""
    max_tokens_per_doc: int | None = None
    """How many of each document's first tokens are kept."""


class Progress(NamedTuple):
    """The tokens that the caller already has of one choice, from a replica that was then lost."""

    prompt_ids: TokenIds
    tokens: TokenIds
    finished: bool


@dataclass(frozen=True)
class Job:
    """One request to generate or to pool. It is plain data, which knows no protocol."""

    prompts: tuple[Prompt, ...]
    """Texts and lists of token ids, or else a single chat. Pooling takes any number of any kind."""
    options: GenerationOptions = field(default_factory=GenerationOptions)
    """The options for generation. Pooling reads only `truncate_prompt_tokens` and `cache_salt`."""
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
    pooling: Pooling | None = None
    """What is wanted in place of generated tokens, if the adapter classifies or embeds."""

    @property
    def chat(self) -> Chat | None:
        first = self.prompts[0]
        return first if isinstance(first, Chat) else None

    @property
    def prompt_field(self) -> str:
        """The field of the request that an error about a prompt names."""
        if self.chat:
            return "messages"
        if self.pooling is None:
            return "prompt"
        scores = self.pooling.queries is not None or isinstance(self.prompts[0], TextPair)
        return "documents" if scores else "input"

    @contextmanager
    def naming_prompt(self, index: int) -> Iterator[None]:
        """Name an input in front of any RequestError raised within, if there are several."""
        try:
            yield
        except RequestError as error:
            if len(self.prompts) == 1:
                raise
            raise RequestError(f"{self._input_name(index)}: {error}", error.param) from error

    def _input_name(self, index: int) -> str:
        queries = (self.pooling and self.pooling.queries) or 0
        if index < queries:
            return f"Query {index}"
        if self.prompt_field == "documents":
            return f"Document {index - queries}"
        return f"Input {index}"
