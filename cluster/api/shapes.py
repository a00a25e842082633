"""The shapes of replies, for the OpenAPI page. The routes write plain dictionaries, for speed."""

from typing import Literal

from pydantic import BaseModel


class Shape(BaseModel, extra="forbid"):
    """Closed, so that the tests notice a field that the page lacks."""


class Fault(Shape):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Shape):
    error: Fault


class PromptDetails(Shape):
    cached_tokens: int


class Usage(Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class RankedToken(Shape):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]


class Choice(Shape):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: str | int | None
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []


class Generation(Shape):
    id: str
    created: int
    model: str
    usage: Usage | None = None


class CompletionLogprobs(Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: PromptLogprobs = []


class Completion(Generation):
    """A stream's events have this shape too."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Token(Shape):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(Token):
    top_logprobs: list[Token]


class ChatLogprobs(Shape):
    content: list[ChosenToken]


class CalledFunction(Shape):
    name: str = ""
    arguments: str


class Call(Shape):
    """In a stream, a call's later pieces have only its `index` and more arguments."""

    index: int = 0
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Answer(Shape):
    role: Literal["assistant"] = "assistant"
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] = []


class ChatChoice(Choice):
    message: Answer
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice):
    delta: Answer
    logprobs: ChatLogprobs | None


class ChatGeneration(Generation):
    prompt_token_ids: list[int] = []
    prompt_logprobs: PromptLogprobs = []


class ChatCompletion(ChatGeneration):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunk(ChatGeneration):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class Card(Shape):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int


class Cards(Shape):
    object: Literal["list"]
    data: list[Card]


class Tokens(Shape):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(Shape):
    prompt: str


class TokenizerInfo(Shape, extra="allow"):
    """With the special tokens, and the plain values of tokenizer_config.json."""

    tokenizer_class: str
    chat_template: str | None


class Version(Shape):
    name: str
    version: int
    digest: str
    bytes: int
    features: list[str]
    warnings: list[str]
    source: str
    commit: str | None
    created: int
    note: str | None


class KeptVersion(Version):
    staged: bool


class Adapter(Version):
    pinned: bool
    min_replicas: int


class Registration(Adapter):
    dropped: list[int]


class AdapterHistory(Adapter):
    versions: list[KeptVersion]
    rollback_version: int | None
    last_load_error: str | None


class Adapters(Shape):
    object: Literal["list"]
    data: list[Adapter]
    has_more: bool
    last_id: str | None


class Deletion(Shape):
    name: str
    deleted: bool
    version: int | None = None


class Occupancy(Shape):
    used: int
    total: int


class HeldAdapter(Shape):
    name: str
    version: int
    tier: Literal["device", "host"]
    in_use: bool


class Replica(Shape):
    id: str
    node: str
    pids: list[int]
    kernels: str
    running: int
    waiting: int
    slots: Occupancy
    pages: Occupancy
    steps: int
    preemptions: int
    loads: int
    evictions: int
    adapters: list[HeldAdapter]


class Cluster(Shape):
    replicas: list[Replica]


class Status(Shape):
    status: str
    warning: str | None = None


class Release(Shape):
    version: str
