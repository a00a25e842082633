"""A caller's whole request, in text or tokens, and the pieces of its answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .grammar import Grammar
from .request import AdapterRef, FinishReason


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
    cache_salt: str = ""
    progress: Mapping[int, Progress] = field(default_factory=dict)
    """By choice, when the job has moved here from another replica."""


class Candidate(NamedTuple):
    token: bytes
    logprob: float | None
    """None for the first token of a prompt."""
    id: int = 0
    rank: int = 0
    """1 for the likeliest token."""


class Scored(NamedTuple):
    chosen: Candidate
    likeliest: tuple[Candidate, ...]


class Usage(NamedTuple):
    prompt_ids: tuple[int, ...]
    cached_tokens: int


class Delta(NamedTuple):
    """One token's worth of one choice, or its echoed prompt."""

    choice: int
    """The prompt's index times `n`, plus the answer's."""
    text: str
    token: int | None = None
    scores: tuple[Scored, ...] = ()
    finish: FinishReason | None = None
    usage: Usage | None = None
    """In the choice's first delta."""
    prompt_scores: tuple[Scored, ...] = ()
    """Beside `usage`, if the job has `prompt_logprobs`: one for each of the prompt's tokens."""
    stop_reason: str | int | None = None
    """Beside `finish`: which of the job's stop strings or stop tokens ended the choice."""
