"""Checks the arguments of `LLM`'s methods, and builds jobs from them.

This module does for `LLM` what the request bodies do for HTTP.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveInt, model_validator

from ...models.errors import RequestError
from ..chat.messages import Chat
from ..engine.request import AdapterRef
from ..frontend.job import Job, Pooling, Prompt
from ..options import GenerationOptions
from ..structured.grammar import Grammar


class LocalOptions(GenerationOptions, title="the options"):
    """The keyword options of `LLM.generate` and `LLM.chat`.

    Here `logprobs` and `prompt_logprobs` are booleans, and not counts of alternatives.
    """

    json_schema: dict[str, Any] | None = None
    logprobs: bool = False
    prompt_logprobs: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Count a seed of -1 as unset too, so that each prompt gets a random seed of its own."""
        if given.get("seed") == -1:
            given = given | {"seed": None}
        return _without_none(given, cls)

    @model_validator(mode="after")
    def _require_work(self) -> Self:
        if self.max_tokens == 0 and not self.prompt_logprobs:
            raise RequestError("max_tokens must be at least 1, unless prompt_logprobs is set.")
        return self

    def jobs(self, prompts: Sequence[Prompt], adapters: Sequence[AdapterRef | None]) -> list[Job]:
        """A job for each prompt, with its adapter."""
        schema = self.json_schema
        grammar = None if schema is None else Grammar.json_schema(schema, "json_schema")
        scores = {
            "logprobs": 0 if self.logprobs else None,
            "prompt_logprobs": 0 if self.prompt_logprobs else None,
        }
        return [
            Job(
                (prompt,),
                self.extract(**scores),
                adapter,
                grammar=grammar,
                add_special_tokens=not isinstance(prompt, Chat),
                split_answer=grammar is not None,  # So that the text is the JSON alone.
            )
            for prompt, adapter in zip(prompts, adapters, strict=True)
        ]


class PoolingOptions(BaseModel, title="the options", extra="forbid"):
    """The keyword options of `LLM.classify`, `LLM.classify_tokens`, `LLM.embed` and `LLM.score`."""

    use_activation: bool = True
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    add_special_tokens: bool | None = None
    """By default a text gets them, and a chat has only those that its template writes."""
    chat_template_kwargs: dict[str, Any] = {}
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: str = ""

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: dict[str, Any]) -> dict[str, Any]:
        return _without_none(given, cls)

    def inputs(self, given: Any) -> list[Prompt]:
        """Convert one text or chat, or a list of texts, chats and lists of token ids."""
        listed = as_list(given)
        if _is_chat(listed):
            listed = [listed]
        return [
            as_chat(one, self.chat_template_kwargs) if _is_chat(one) else as_prompt(one)
            for one in listed
        ]

    def jobs(
        self,
        prompts: Sequence[Prompt],
        adapters: Sequence[AdapterRef | None],
        queries: int | None = None,
    ) -> list[Job]:
        """A job for each prompt, with its adapter. The first `queries` prompts are queries."""
        options = GenerationOptions(
            truncate_prompt_tokens=self.truncate_prompt_tokens, cache_salt=self.cache_salt
        )
        pooling = Pooling(
            self.use_activation, self.dimensions, self.prompt_name, queries, self.truncation_side
        )
        jobs = []
        for index, (prompt, adapter) in enumerate(zip(prompts, adapters, strict=True)):
            if index == queries:
                pooling = replace(pooling, queries=0)
            special = self.add_special_tokens
            if special is None:
                special = not isinstance(prompt, Chat)
            job = Job((prompt,), options, adapter, add_special_tokens=special, pooling=pooling)
            jobs.append(job)
        return jobs


def _without_none(given: dict[str, Any], options: type[BaseModel]) -> dict[str, Any]:
    """Drop the known options that are None, so that they count as unset."""
    return {
        name: value
        for name, value in given.items()
        if value is not None or name not in options.model_fields
    }


def _is_chat(given: Any) -> bool:
    return isinstance(given, Sequence) and bool(given) and isinstance(given[0], Mapping)


def as_list(given: Any) -> list[Any]:
    """Convert one text, or any collection of prompts, to a list of prompts."""
    if isinstance(given, Mapping):  # Or its keys would be taken for the texts.
        raise RequestError("A dict is not a prompt. Give a text or a list.")
    return [given] if isinstance(given, str) else list(given)


def as_prompt(given: Any) -> Prompt:
    """Convert a caller's prompt to a text, or to a tuple of token ids.

    The ids may come in any sequence of integers, such as a NumPy array.
    """
    if isinstance(given, str):
        return str(given)
    try:
        return tuple(map(operator.index, given))
    except TypeError as cause:
        raise RequestError("Each prompt must be a text, or a list of token ids.") from cause


def as_texts(given: Any) -> list[str]:
    """Convert one text, or any sequence of texts, to a list."""
    texts = as_list(given)
    if not all(isinstance(text, str) for text in texts):
        raise RequestError("Each query and each document must be a text.")
    return texts


def as_chat(given: Any, template_options: Mapping[str, Any]) -> Chat:
    """A chat from a list of messages, in transformers' form or in OpenAI's."""
    messages = tuple(given)
    if not (messages and all(isinstance(m, Mapping) and "role" in m for m in messages)):
        raise RequestError("Each chat must be a list of messages, which are dicts with a role.")
    for message in messages:
        if not _is_text(message.get("content")):
            raise RequestError(
                "A message's content must be text, or a list of text parts. Only the server takes "
                "media."
            )
        calls = message.get("tool_calls") or []
        if not (isinstance(calls, Sequence) and all(isinstance(call, Mapping) for call in calls)):
            raise RequestError("A message's tool_calls must be a list of dicts.")
    return Chat(messages, template_options)


def _is_text(content: Any) -> bool:
    if isinstance(content, list | tuple):
        return all(map(_is_text_part, content))
    return isinstance(content, str | None)


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )
