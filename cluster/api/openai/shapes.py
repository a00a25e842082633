"""The shapes of the replies of OpenAI's routes, and of vLLM's routes to a tokenizer."""

from typing import Literal, NotRequired

from pydantic import ConfigDict, with_config

from ....models.tasks.task import TaskName
from ..shapes import Shape

FinishReason = Literal["stop", "length", "tool_calls"]


class PromptDetails(Shape):
    """How many of the prompt's tokens were found in the prefix cache."""

    cached_tokens: int


class Usage(Shape):
    """The tokens of a request. A prompt counts once, however many answers it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class RankedToken(Shape):
    """A token at one position of a prompt. The likeliest has rank 1."""

    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]
"""The scores at each position of a prompt, by token id.

They cover the prompt's token and the likeliest ones, and the first position has None.
"""


class Generation(Shape):
    """The fields that every reply and every event of a stream has."""

    id: str
    created: int
    model: str
    usage: NotRequired[Usage | None]


class Choice(Shape):
    """The fields that a completion's choices and a chat's have in common."""

    index: int
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]


class CompletionLogprobs(Shape):
    """A completion's log-probabilities, in lists with one entry for each token."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice):
    """One continuation of one prompt or, in a stream, what is new of it."""

    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: NotRequired[PromptLogprobs]


class Completion(Generation):
    """The reply to a completion request, or one event of its stream."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Token(Shape):
    """A token that a chat's answer has, or could have had, at one position."""

    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(Token):
    """A token of a chat's answer, with the likeliest ones at its position."""

    top_logprobs: list[Token]


class ChatLogprobs(Shape):
    """A chat's log-probabilities. They cover its thinking and its calls too."""

    content: list[ChosenToken]


class CalledFunction(Shape):
    """A tool's name, and its arguments as the text of a JSON object."""

    name: NotRequired[str]
    arguments: str


class Call(Shape):
    """A tool call. In a stream it has an `index`, and its later pieces have only more arguments."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class Answer(Shape, total=False):
    """The assistant's message or, in a stream, what is new of it."""

    role: Literal["assistant"]
    content: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[Call]


class ChatChoice(Choice):
    """One whole answer to a chat."""

    message: Answer
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice):
    """What one token adds to one answer."""

    delta: Answer
    logprobs: ChatLogprobs | None


class ChatGeneration(Generation):
    """The fields about a chat's one prompt, which stand beside its choices."""

    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class ChatCompletion(ChatGeneration):
    """The reply to a chat request."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunk(ChatGeneration):
    """One event of a chat's stream."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class Card(Shape):
    """The base, or an adapter, whose `parent` is the base."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int
    task: TaskName


class Cards(Shape):
    """The base, and every adapter that the caller may use."""

    object: Literal["list"]
    data: list[Card]


class Tokens(Shape):
    """A text or a chat as token ids."""

    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(Shape):
    """Token ids as text, with special tokens spelled out."""

    prompt: str


@with_config(ConfigDict(extra="allow"))
class TokenizerInfo(Shape):
    """A tokenizer. Its special tokens and the plain values of tokenizer_config.json are added."""

    tokenizer_class: str
    chat_template: str | None
