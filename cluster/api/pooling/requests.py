"""The bodies of requests to classify, to embed and to score, and the jobs that they ask for."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator, model_validator

from ....models.errors import RequestError
from ....models.limits import LIMITS
from ....models.spec import MediaKind
from ....models.tasks.task import TaskName
from ....worker.engine.request import AdapterRef
from ....worker.frontend.job import Job, Pooling, Prompt
from ....worker.frontend.pooling.scoring import SCORING_TASKS, Scoring
from ....worker.options import GenerationOptions, KeptTokens
from ...budget import Share
from ..bodies import Body
from ..openai.chats import Message, TemplateFields, refuse_many_parts
from ..openai.parts import read_files
from ..openai.requests import PROMPTS_JSON, parse_prompts
from .encoding import EncodingFields
from .shapes import Document

_EMPTY: tuple[Any, ...] = (False, "", [], {})
_RENAMED = ("normalize", "softmax", "activation")
"""vLLM's earlier names for `use_activation`, which would otherwise be ignored as unknown."""


class PoolingRequest(Body):
    """The fields that all of these routes have."""

    unserved = {"padding": ("do_not_pad",)} | dict.fromkeys(
        ("priority", "chat_template", "mm_processor_kwargs", "media_io_kwargs"), _EMPTY
    )

    model: str = Field(description="An adapter's name, or `name@3`.")
    use_activation: bool = Field(
        True, description="With false, logits stay logits, and embeddings are not normalized."
    )
    prompt_name: str | None = Field(
        None,
        max_length=LIMITS.request.id_characters,
        description="Which of the adapter's saved prompts goes before each text.",
    )
    truncate_prompt_tokens: KeptTokens = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: str = Field("", max_length=LIMITS.request.cache_salt_characters)
    request_id: str = Field(
        "", max_length=LIMITS.request.id_characters, description="The reply's id ends with it."
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_earlier_names(cls, fields: Any) -> Any:
        for name in _RENAMED:
            if isinstance(fields, dict) and fields.get(name) is not None:
                raise RequestError(f"{name} is not supported. Send use_activation.", name)
        return fields

    def _options(self, cache_salt: str) -> GenerationOptions:
        # A tenant's salt is longer than the caller's own may be, so it is not validated again.
        kept = GenerationOptions(truncate_prompt_tokens=self.truncate_prompt_tokens)
        return kept.replace(cache_salt=cache_salt)

    def _pooling(self, **fields: Any) -> Pooling:
        return Pooling(
            use_activation=self.use_activation,
            prompt_name=self.prompt_name,
            truncation_side=self.truncation_side,
            **fields,
        )


def _inputs(value: Any) -> tuple[Prompt, ...]:
    if value == []:
        raise RequestError("input must not be an empty list.")
    return parse_prompts(value, "input", LIMITS.request.inputs)


def _chats(value: Any) -> Any:
    """The raw JSON of one chat or of several, as a list of chats whose sizes are checked."""
    if not (isinstance(value, list) and value):
        return value
    chats = value if isinstance(value[0], list) else [value]
    if len(chats) > LIMITS.request.inputs:
        raise RequestError(f"A request may have at most {LIMITS.request.inputs} chats.")
    messages = [message for chat in chats if isinstance(chat, list) for message in chat]
    if len(messages) > LIMITS.request.messages:
        raise RequestError(f"A request may have at most {LIMITS.request.messages} messages.")
    refuse_many_parts(messages)
    return chats


def _holds_messages(value: Any) -> bool:
    """Whether raw JSON is a chat or a list of chats, to judge by its first message."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, dict) and "role" in value


class InputsRequest(PoolingRequest, TemplateFields):
    """A request for one result for each of its texts, lists of token ids or chats."""

    input: Annotated[
        tuple[Any, ...], PlainValidator(_inputs, json_schema_input_type=PROMPTS_JSON)
    ] = Field(default_factory=tuple)
    messages: Annotated[
        list[Annotated[list[Message], Field(min_length=1, fail_fast=True)]],
        Field(fail_fast=True),
        BeforeValidator(_chats, json_schema_input_type=list[Message] | list[list[Message]]),
    ] = Field([], description="In place of `input`: a chat, or a list of chats.")
    add_generation_prompt: bool = Field(
        False, description="If it is left out, a value that the adapter has saved applies."
    )
    add_special_tokens: bool = Field(True, description="For `messages`, the default is false.")

    @model_validator(mode="before")
    @classmethod
    def _take_chats_from_input(cls, fields: Any) -> Any:
        """Read chats in `input` as `messages`, since OpenAI's client always sends an `input`."""
        if not isinstance(fields, dict) or fields.get("messages") is not None:
            return fields
        if not _holds_messages(fields.get("input")):
            return fields
        others = {name: value for name, value in fields.items() if name != "input"}
        return others | {"messages": fields["input"]}

    @model_validator(mode="after")
    def _require_one_form(self) -> Self:
        if bool(self.input) == bool(self.messages):
            raise RequestError("The body must have either an input or messages.", "input")
        if "add_special_tokens" not in self.model_fields_set:
            self.add_special_tokens = not self.messages
        return self

    def _ending_options(self) -> dict[str, bool]:
        """The options that the caller sent. For the others, an embedder may have saved its own."""
        options = super()._ending_options()
        return {name: value for name, value in options.items() if name in self.model_fields_set}

    @property
    def choices(self) -> int:
        return len(self.input or self.messages)

    async def read_media(
        self, kind: MediaKind | None, hosts: Collection[str], memory: Share
    ) -> tuple[bytes, ...]:
        contents = [message.content for chat in self.messages for message in chat]
        media = await read_files(contents, kind, hosts, memory)
        if media and len(self.messages) > 1:
            raise RequestError("A chat with media needs a request of its own.", "messages")
        return media

    def job(
        self, adapter: AdapterRef | None, tenant: str, cache_salt: str, media: tuple[bytes, ...]
    ) -> Job:
        return Job(
            self.input or self.chats_of(self.messages),
            self._options(cache_salt),
            adapter,
            media=media,
            add_special_tokens=self.add_special_tokens,
            tenant=tenant,
            pooling=self._pooling(),
        )


class ClassifyRequest(InputsRequest):
    """A request for a classifier's or a reward model's outputs."""

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        return ("classify",)


class EmbeddingRequest(InputsRequest, EncodingFields):
    """A request for embeddings."""

    dimensions: int | None = Field(
        None, ge=1, description="How many of each embedding's first numbers are kept."
    )

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        return ("embed",)

    def _pooling(self, **fields: Any) -> Pooling:
        return super()._pooling(dimensions=self.dimensions, **fields)


class AnyTaskRequest(EmbeddingRequest):
    """A request for the bare results of any adapter that does not generate."""

    task: Literal["classify", "token_classify", "embed"] | None = Field(
        None, description="By default, the adapter's own."
    )

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        return (self.task,) if self.task else ("classify", "token_classify", "embed")


def _text(value: Any) -> str:
    """A query or a document. Cohere's and Jina's clients may send one as `{"text": ...}`."""
    text = value.get("text") if isinstance(value, dict) and "image" not in value else value
    if not isinstance(text, str):
        raise RequestError('Each query and document must be a text, or an object with a "text".')
    return text


def _texts(value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list) else [value]
    if not 1 <= len(listed) <= LIMITS.request.inputs:
        raise RequestError(
            f"A list of queries or documents must have 1 to {LIMITS.request.inputs} entries."
        )
    return tuple(map(_text, listed))


_Text = Annotated[str, PlainValidator(_text, json_schema_input_type=str | Document)]
_Texts = Annotated[
    tuple[str, ...], PlainValidator(_texts, json_schema_input_type=str | list[str | Document])
]


class ScoringRequest(PoolingRequest):
    """The fields that `/score` and `/v1/rerank` have in common."""

    unserved = (
        dict(PoolingRequest.unserved)
        | dict.fromkeys(("instruction", "chat_template_kwargs", "return_embeddings"), _EMPTY)
        | {"rank_fields": ([], ["text"])}
    )

    documents: _Texts
    max_tokens_per_query: int = Field(0, ge=0, description="With 0, queries are not cut.")
    max_tokens_per_doc: int = Field(0, ge=0, description="With 0, documents are not cut.")

    @property
    @abstractmethod
    def query_texts(self) -> tuple[str, ...]:
        """One query for all documents, or one for each."""

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        return SCORING_TASKS

    @property
    def choices(self) -> int:
        """The prompts that an embedder would run. A classifier runs only one for each document."""
        return len(self.query_texts) + len(self.documents)

    async def read_media(
        self, kind: MediaKind | None, hosts: Collection[str], memory: Share
    ) -> tuple[bytes, ...]:
        return ()

    def scoring(self, adapter: AdapterRef | None) -> Scoring:
        assert adapter is not None  # The base has neither of the `tasks`.
        return Scoring(self.query_texts, self.documents, adapter)

    def job(
        self, adapter: AdapterRef | None, tenant: str, cache_salt: str, media: tuple[bytes, ...]
    ) -> Job:
        scoring = self.scoring(adapter)
        pooling = self._pooling(
            queries=scoring.queries,
            max_tokens_per_query=self.max_tokens_per_query or None,
            max_tokens_per_doc=self.max_tokens_per_doc or None,
        )
        options = self._options(cache_salt)
        return Job(scoring.prompts, options, adapter, tenant=tenant, pooling=pooling)


class ScoreRequest(ScoringRequest):
    """A request for the score of one query with each document, or of each query with its own."""

    queries: _Texts = Field(
        validation_alias=AliasChoices("queries", "text_1", "data_1"),
        description="It may also be called `text_1` or `data_1`.",
    )
    documents: _Texts = Field(
        validation_alias=AliasChoices("documents", "items", "text_2", "data_2"),
        description="It may also be called `items`, `text_2` or `data_2`.",
    )

    @model_validator(mode="after")
    def _refuse_many_texts(self) -> Self:
        if len(self.queries) > 1 and self.choices > LIMITS.request.inputs:
            message = f"Queries and documents together must be at most {LIMITS.request.inputs}."
            raise RequestError(message, "queries")
        return self

    @property
    def query_texts(self) -> tuple[str, ...]:
        return self.queries


class RerankRequest(ScoringRequest):
    """A request to order documents by how well they fit a query."""

    query: _Text
    top_n: int = Field(0, ge=0, description="How many of the best are returned. 0 returns all.")
    return_documents: bool = True

    @property
    def query_texts(self) -> tuple[str, ...]:
        return (self.query,)
