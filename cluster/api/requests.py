"""The bodies of completion and chat requests, and the jobs that they ask for."""

import secrets
from abc import abstractmethod
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ...models.errors import RequestError
from ...worker.job import Chat, Job, Prompt
from ...worker.request import AdapterRef
from .bodies import Body

MAX_N = 128
MAX_CHOICES = 1024
MAX_LOGPROBS = 20

# Fields of OpenAI's and vLLM's that would change the answer, each with the values that do not.
_UNSERVED: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "length_penalty": (1,),
    "prompt_logprobs": (),
} | dict.fromkeys(
    (
        *("tools", "functions", "audio", "suffix", "web_search_options", "reasoning_effort"),
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("use_beam_search", "truncate_prompt_tokens", "allowed_token_ids", "bad_words"),
        *("include_stop_str_in_output", "return_tokens_as_token_ids", "prompt_embeds"),
        *("logits_processors", "chat_template", "documents"),
    ),
    (False, "", [], {}),
)
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}


def _stop_strings(stop: Any) -> Any:
    return (
        [each for each in stop if each != ""] if isinstance(stop, list) else _stop_strings([stop])
    )


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Body):
    model: str
    n: int = Field(1, ge=1, le=MAX_N)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=1e6)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=4096
    )
    min_tokens: int = Field(0, ge=0)
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]], BeforeValidator(_stop_strings)
    ] = Field([], max_length=64)
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field("", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    best_of: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unserved(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in _UNSERVED.items():
            if fields.get(name) is not None and fields[name] not in harmless:
                raise RequestError(f"{name} is not supported.", name)
        return fields

    @model_validator(mode="after")
    def _refuse_best_of(self) -> Self:
        if self.best_of not in (None, self.n):
            raise RequestError("best_of is not supported, unless it equals n.", "best_of")
        return self

    @abstractmethod
    def job(self, adapter: AdapterRef | None) -> Job: ...

    def _job(self, adapter: AdapterRef | None, prompts: list[Prompt], **own: Any) -> Job:
        if len(prompts) * self.n > MAX_CHOICES:
            raise RequestError(f"The prompts times n must be at most {MAX_CHOICES}.", "n")
        return Job(
            prompts=tuple(prompts),
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            adapter=adapter,
            n=self.n,
            sampling=self.model_dump(include=_SAMPLING, exclude_none=True),
            min_tokens=self.min_tokens,
            stop=tuple(self.stop),
            stop_token_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            stream=self.stream,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
            **own,
        )


class CompletionRequest(GenerationRequest):
    prompt: Any
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True

    def job(self, adapter: AdapterRef | None) -> Job:
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens must be at least 1, unless echo is set.", "max_tokens")
        own = self.model_dump(include={"max_tokens", "logprobs", "echo", "add_special_tokens"})
        several = isinstance(self.prompt, list) and self.prompt and not _is_ids(self.prompt)
        return self._job(
            adapter, list(map(_prompt, self.prompt if several else [self.prompt])), **own
        )


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


def _prompt(value: Any) -> Prompt:
    if isinstance(value, str):
        return value
    if _is_ids(value):
        return tuple(value)
    raise RequestError("prompt must be a text, a list of token ids, or a list of either.", "prompt")


class Message(Body, extra="allow"):
    role: str = Field(min_length=1)
    content: str | list[Any] = ""
    """`parts.py` reads a list."""

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise RequestError("Only an assistant's message may have no content.", "messages")
        return self


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def job(self, adapter: AdapterRef | None) -> Job:
        if self.echo:
            raise RequestError("echo is supported only by /v1/completions.", "echo")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message needs add_generation_prompt to be false."
            raise RequestError(message, "continue_final_message")
        flags = self.model_dump(include={"add_generation_prompt", "continue_final_message"})
        messages = tuple(
            {**(m.model_extra or {}), "role": m.role, "content": m.content} for m in self.messages
        )
        return self._job(
            adapter,
            [Chat(messages, self.chat_template_kwargs | flags)],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            add_special_tokens=self.add_special_tokens,
        )
