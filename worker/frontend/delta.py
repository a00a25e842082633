"""The pieces in which a job's answer is sent."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..chat.formats import Dialect
from ..engine.request import FinishReason, Score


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
    dialect: Dialect | None = None
    """How the answer marks its thinking and its calls. Only a choice's first delta has it."""

    @property
    def candidates(self) -> int:
        """How many its scores hold."""
        return _candidates(self.scores) + _candidates(self.prompt_scores)


def _candidates(scores: Scores) -> int:
    if isinstance(scores, ScoredPrompt):
        return len(scores) * (1 + scores.count)
    return sum(1 + len(each.likeliest) for each in scores)
