"""The bodies of completion and chat requests, and the jobs that they ask for.

The generation options and their ranges are inherited from worker/options.py. The fields here are
those that only HTTP has, or that OpenAI spells differently for completions and for chats.
"""

from abc import abstractmethod
from collections.abc import Collection
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, PlainValidator, model_validator

from ....models.errors import RequestError
from ....models.limits import LIMITS
from ....models.spec import MediaKind
from ....models.tasks.task import TaskName
from ....worker.engine.request import AdapterRef
from ....worker.frontend.job import Job, Prompt
from ....worker.options import GenerationOptions
from ...budget import Share
from ..bodies import Body
from .chats import ChatFields
from .constraints import StructuredOutputFields
from .parts import part_text
from .tools import ToolChoice, tool_use

# Fields of OpenAI's or vLLM's that are not implemented, and so must be empty or left out.
_UNSERVED_UNLESS_EMPTY = """
    tools functions documents audio suffix moderation priority use_beam_search prompt_embeds
    logits_processors logprob_token_ids chat_template return_prompt_text mm_processor_kwargs
    media_io_kwargs structural_tag guided_whitespace_pattern repetition_detection
    kv_transfer_params ec_transfer_params vllm_xargs
"""
PROMPTS_JSON = str | list[int] | list[str | list[int]]
"""What `parse_prompts` takes, for the OpenAPI page."""


def parse_prompts(value: Any, field: str, most: int) -> tuple[Prompt, ...]:
    """The prompts in OpenAI's `prompt` or `input` field, which holds one or several."""
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    if not several:
        return (_prompt(value, field),)
    if len(value) > most:
        raise RequestError(f"A request may have at most {most} {field}s.")
    return tuple(_prompt(prompt, field) for prompt in value)


def _prompts(value: Any) -> tuple[Prompt, ...]:
    return parse_prompts(value, "prompt", LIMITS.request.choices)


def _prompt(value: Any, field: str) -> Prompt:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        if all(type(token) is int for token in value):  # The usual case, and much quicker.
            return tuple(value)
        if all(map(_is_whole_number, value)):
            return tuple(map(int, value))
    raise RequestError(f"{field} must be a text, a list of token ids, or a list of either.")


def _is_whole_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


class StreamOptions(Body):
    """Where a stream reports its token counts."""

    model_config = ConfigDict(frozen=True)  # Or each request would copy the default.

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(StructuredOutputFields, GenerationOptions, extra="ignore"):
    """The fields that completions and chats have in common."""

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
    } | dict.fromkeys(_UNSERVED_UNLESS_EMPTY.split(), (False, "", [], {}))

    model: str = Field(description="The base's name, an adapter's name, or `name@3`.")
    n: int = Field(1, ge=1, le=LIMITS.request.choices_per_prompt)
    max_completion_tokens: int | None = Field(None, ge=1, description="It overrides `max_tokens`.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str = Field(
        "", max_length=LIMITS.request.id_characters, description="The reply's id ends with it."
    )
    best_of: int | None = Field(None, description="It must equal `n`.")

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.best_of not in (None, self.n):
            raise RequestError("best_of is not supported, unless it equals n.", "best_of")
        if self.prompt_logprobs and self.stream:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        if self.choices > LIMITS.request.choices:
            raise RequestError(
                f"The prompts times n must be at most {LIMITS.request.choices}.", "n"
            )
        return self

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        return ("generate",)

    @property
    def choices(self) -> int:
        """The number of answers that the request asks for."""
        return self.n

    async def read_media(
        self, kind: MediaKind | None, hosts: Collection[str], memory: Share
    ) -> tuple[bytes, ...]:
        """The files that the request holds or links to. A completion has none."""
        return ()

    @abstractmethod
    def job(
        self,
        adapter: AdapterRef | None,
        tenant: str = "",
        cache_salt: str | None = None,
        media: tuple[bytes, ...] = (),
    ) -> Job:
        """Build the job that a replica runs for this request.

        `cache_salt` replaces the body's own salt, to keep tenants' prefix caches apart. `media` is
        what `read_media` has returned.
        """

    def _options(self, cache_salt: str | None, **changes: Any) -> GenerationOptions:
        if self.max_completion_tokens:
            changes["max_tokens"] = self.max_completion_tokens
        if cache_salt is not None:
            changes["cache_salt"] = cache_salt
        return self.extract(**changes)


class CompletionRequest(GenerationRequest):
    """A request to continue texts or lists of token ids."""

    prompt: Annotated[
        tuple[Any, ...], PlainValidator(_prompts, json_schema_input_type=PROMPTS_JSON)
    ]
    max_tokens: int = Field(16, ge=0)
    add_special_tokens: bool = True

    @property
    def choices(self) -> int:
        return len(self.prompt) * self.n

    def job(
        self,
        adapter: AdapterRef | None,
        tenant: str = "",
        cache_salt: str | None = None,
        media: tuple[bytes, ...] = (),
    ) -> Job:
        options = self._options(cache_salt, max_tokens=self.max_tokens)
        if options.max_tokens == 0 and not self.echo and options.prompt_logprobs is None:
            message = "max_tokens must be at least 1, unless echo or prompt_logprobs is set."
            raise RequestError(message, "max_tokens")
        return Job(
            self.prompt,
            options,
            adapter,
            self.n,
            grammar=self.grammar(),
            add_special_tokens=self.add_special_tokens,
            echo=self.echo,
            stream=self.stream,
            tenant=tenant,
        )


class ChatRequest(ChatFields, GenerationRequest):
    """A request to answer a list of messages."""

    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    max_tokens: int | None = Field(None, ge=1)  # type: ignore[assignment]
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=LIMITS.request.top_logprobs)

    def job(
        self,
        adapter: AdapterRef | None,
        tenant: str = "",
        cache_salt: str | None = None,
        media: tuple[bytes, ...] = (),
    ) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        tools = tool_use(self.tools, self.tool_choice, self.parallel_tool_calls)
        grammar = self.grammar()
        if tools and grammar and grammar.kind != "json":
            message = 'Beside tools, structured output must be JSON, or tool_choice must be "none".'
            raise RequestError(message, grammar.param)
        return Job(
            (self.chat(tools),),
            self._options(cache_salt, logprobs=self.top_logprobs if self.logprobs else None),
            adapter,
            self.n,
            media=media,
            grammar=grammar,
            add_special_tokens=self.add_special_tokens,
            stream=self.stream,
            tenant=tenant,
        )

    def echoed(self) -> str:
        """The text that `echo` puts before the answer.

        As in vLLM, this is the last message's text, if the answer has the same role as that
        message.
        """
        last = self.messages[-1]
        if not self.echo or (self.add_generation_prompt and last.role != "assistant"):
            return ""
        if isinstance(last.content, str):
            return last.content
        return "\n".join(text for text in map(part_text, last.content) if text is not None)
