"""The bodies of completion and chat requests, and the jobs that they ask for."""

import secrets
from abc import abstractmethod
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from ....models.errors import RequestError
from ....worker.engine.request import AdapterRef
from ....worker.frontend.job import Job, Prompt
from ....worker.frontend.sampling_fields import SamplingFields
from ..bodies import Body
from .chats import ChatFields
from .constraints import Constrained
from .parts import part_text
from .tools import ToolChoice, tool_use

MAX_N = 128
MAX_CHOICES = 1024
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_BIASES = 4096
MAX_IDS = 2**19  # More than any vocabulary has.


def _stop_strings(stop: Any) -> Any:
    return (
        [each for each in stop if each != ""] if isinstance(stop, list) else _stop_strings([stop])
    )


def _few_biases(biases: Any) -> Any:
    """pydantic would count them only after it has described every fault."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"it may have at most {MAX_BIASES} entries")
    return biases


def _prompts(value: Any) -> tuple[Prompt, ...]:
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    if several and len(value) > MAX_CHOICES:
        raise RequestError(f"A request may have at most {MAX_CHOICES} prompts.")
    return tuple(map(_prompt, value if several else [value]))


def _prompt(value: Any) -> Prompt:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        if all(type(each) is int for each in value):
            return tuple(value)
        if all(type(each) is int or (type(each) is float and each.is_integer()) for each in value):
            return tuple(map(int, value))
    raise RequestError("prompt must be a text, a list of token ids, or a list of either.")


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Constrained, SamplingFields):
    unserved = {
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "reasoning_effort": ("none", ""),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "length_penalty": (1,),
        "thinking_token_budget": (-1,),
        "truncation_side": ("left",),
        "web_search_options": (False,),
    } | dict.fromkeys(
        (
            *("tools", "functions", "documents", "audio", "suffix", "moderation", "priority"),
            *("use_beam_search", "prompt_embeds", "logits_processors", "logprob_token_ids"),
            *("chat_template", "return_prompt_text", "mm_processor_kwargs", "media_io_kwargs"),
            *("structural_tag", "guided_whitespace_pattern", "repetition_detection"),
            *("kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
        ),
        (False, "", [], {}),
    )

    model: str = Field(description="The base's name, an adapter's name, or `name@3`.")
    n: int = Field(1, ge=1, le=MAX_N)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="As in vLLM, -1 is none.")
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]] | None, BeforeValidator(_few_biases)
    ] = None
    allowed_token_ids: list[int] | None = Field(None, max_length=MAX_IDS, fail_fast=True)
    bad_words: list[Annotated[str, Field(min_length=1)]] = Field([], fail_fast=True)
    min_tokens: int = Field(0, ge=0)
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_stop_strings, json_schema_input_type=str | list[str]),
    ] = []
    stop_token_ids: list[int] = Field([], max_length=1024)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    skip_special_tokens: bool = True
    cache_salt: str = Field("", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str = Field("", max_length=256, description="The reply's id ends with it.")
    best_of: int | None = Field(None, description="It must equal `n`.")

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.best_of not in (None, self.n):
            raise RequestError("best_of is not supported, unless it equals n.", "best_of")
        if self.prompt_logprobs and self.stream:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        if self.truncate_prompt_tokens == 0:
            message = "truncate_prompt_tokens must be at least 1, or -1."
            raise RequestError(message, "truncate_prompt_tokens")
        return self

    @abstractmethod
    def job(self, adapter: AdapterRef | None) -> Job: ...

    def _job(self, adapter: AdapterRef | None, prompts: tuple[Prompt, ...], **own: Any) -> Job:
        if len(prompts) * self.n > MAX_CHOICES:
            raise RequestError(f"The prompts times n must be at most {MAX_CHOICES}.", "n")
        allowed = self.allowed_token_ids
        return Job(
            prompts=prompts,
            seed=secrets.randbits(63) if self.seed in (None, -1) else self.seed,
            adapter=adapter,
            n=self.n,
            sampling=self.sampling("logit_bias"),
            min_tokens=self.min_tokens,
            stop=tuple(self.stop),
            stop_token_ids=frozenset(self.stop_token_ids),
            include_stop_str_in_output=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            allowed_token_ids=None if allowed is None else frozenset(allowed),
            bad_words=tuple(self.bad_words),
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            prompt_logprobs=self.prompt_logprobs,
            stream=self.stream,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
            **own,
        )


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        tuple[Any, ...],
        PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ]
    max_tokens: int = Field(16, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True

    def job(self, adapter: AdapterRef | None) -> Job:
        max_tokens = self.max_completion_tokens or self.max_tokens
        if max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            message = "max_tokens must be at least 1, unless echo or prompt_logprobs is set."
            raise RequestError(message, "max_tokens")
        own = self.model_dump(include={"logprobs", "echo", "add_special_tokens"})
        return self._job(adapter, self.prompt, max_tokens=max_tokens, grammar=self.grammar(), **own)


class ChatRequest(ChatFields, GenerationRequest):
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def job(self, adapter: AdapterRef | None) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        use = tool_use(self.tools, self.tool_choice, self.parallel_tool_calls)
        if (grammar := self.grammar()) and use and grammar.kind != "json":
            message = 'Beside tools, structured output must be JSON, or tool_choice must be "none".'
            raise RequestError(message, grammar.param)
        return self._job(
            adapter,
            (self.conversation(use),),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            grammar=grammar,
            logprobs=self.top_logprobs if self.logprobs else None,
            add_special_tokens=self.add_special_tokens,
        )

    def echoed(self) -> str:
        """As in vLLM, `echo` repeats the last message if the answer goes on in its role."""
        last = self.messages[-1]
        if not self.echo or (self.add_generation_prompt and last.role != "assistant"):
            return ""
        if isinstance(last.content, str):
            return last.content
        return "\n".join(text for part in last.content if (text := part_text(part)) is not None)
