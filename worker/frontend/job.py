"""A caller's whole request, in text or tokens, and the pieces of its answer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..chat.thinking import ThinkingStart
from ..engine.request import AdapterRef, FinishReason, Score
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


def scored(token: int, score: Score, spell: Callable[[int], bytes]) -> Scored:
    likeliest = tuple(
        Candidate(spell(other), logprob, other, rank)
        for rank, (other, logprob) in enumerate(score.likeliest, 1)
    )
    return Scored(Candidate(spell(token), score.logprob, token, score.rank), likeliest)


@dataclass(frozen=True)
class ScoredPrompt:
    """Its entries are made as they are read. To build and pickle them would stall an event loop."""

    ids: tuple[int, ...]
    scores: tuple[Score, ...]
    """From the second token on."""
    count: int
    """How many of each score's likeliest are shown."""
    spellings: Mapping[int, bytes]

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Scored]:
        spell = self.spellings.__getitem__
        yield Scored(Candidate(spell(self.ids[0]), None, self.ids[0]), ())
        for token, score in zip(self.ids[1:], self.scores, strict=True):
            yield scored(token, score._replace(likeliest=score.likeliest[: self.count]), spell)


Scores = tuple[Scored, ...] | ScoredPrompt


class Usage(NamedTuple):
    prompt_ids: tuple[int, ...]
    cached_tokens: int


class Delta(NamedTuple):
    """One token's worth of one choice, or its echoed prompt."""

    choice: int
    """The prompt's index times `n`, plus the answer's."""
    text: str
    token: int | None = None
    scores: Scores = ()
    finish: FinishReason | None = None
    usage: Usage | None = None
    """In the choice's first delta."""
    prompt_scores: Scores = ()
    """Beside `usage`, if the job has `prompt_logprobs`: one for each of the prompt's tokens."""
    stop_reason: str | int | None = None
    """Beside `finish`: which of the job's stop strings or stop tokens ended the choice."""

    @property
    def candidates(self) -> int:
        """How many its scores hold."""
        return _candidates(self.scores) + _candidates(self.prompt_scores)


def _candidates(scores: Scores) -> int:
    if isinstance(scores, ScoredPrompt):
        return len(scores) * (1 + scores.count)
    return sum(1 + len(each.likeliest) for each in scores)


def field_of(prompt: Prompt) -> str:
    """The request's field that an error about it names."""
    return "messages" if isinstance(prompt, Chat) else "prompt"
