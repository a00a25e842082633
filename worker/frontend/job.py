"""A caller's whole request, in text or tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..chat.thinking import ThinkingStart
from ..engine.request import AdapterRef
from ..structured.grammar import Grammar


@dataclass(frozen=True)
class Chat:
    messages: tuple[Mapping[str, Any], ...]
    template_options: Mapping[str, Any] = field(default_factory=dict)
    text: str | None = None
    """Once it has been rendered."""


Prompt = str | tuple[int, ...] | Chat


class Progress(NamedTuple):
    """What the caller already has of one choice."""

    prompt_ids: tuple[int, ...]
    tokens: tuple[int, ...]
    finished: bool


@dataclass(frozen=True)
class Job:
    prompts: tuple[Prompt, ...]
    seed: int
    adapter: AdapterRef | None = None
    n: int = 1
    media: tuple[bytes, ...] = field(default=(), repr=False)
    """The files of a chat's media parts, in order."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Sampling` that the caller set. The model's own defaults fill the rest."""
    max_tokens: int | None = None
    """None is the model's own default, or else as many as fit."""
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    grammar: Grammar | None = None
    allowed_token_ids: frozenset[int] | None = None
    bad_words: tuple[str, ...] = ()
    truncate_prompt_tokens: int | None = None
    """Keep only so many of a prompt's last tokens. -1 is as many as leave room for the answer."""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False
    stream: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    shown_tokens: frozenset[int] = frozenset()
    """Special tokens that are spelled out even when the others are skipped."""
    thinking: ThinkingStart = "never"
    """Stop strings apply only after the thinking."""
    decoded_alone: bool = False
    """The answer is a text of its own, as a chat's is, and does not go on from the prompt's."""
    cache_salt: str = ""
    tenant: str = ""
    """Whose share of the queue the job takes."""
    progress: Mapping[int, Progress] = field(default_factory=dict)
    """By choice, when the job has moved here from another replica."""


def field_of(prompt: Prompt) -> str:
    """The request's field that an error about it names."""
    return "messages" if isinstance(prompt, Chat) else "prompt"
