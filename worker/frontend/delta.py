"""Deltas: the pieces in which a job's answers are streamed, independent of any HTTP protocol.

A choice sends one `Delta` for each token. Joining each field over its deltas gives the whole
answer, so a streamed reply and an unstreamed one are written from the same data. A choice of a
pooling job sends a single delta, with `usage`, `pooled` and `finish`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...kernels.batch import Floats
from ...models.tasks.task import Similarity
from ..chat.calls import CallDelta
from ..engine.request import FinishReason, Score


class Candidate(NamedTuple):
    """A token with its bytes, and how likely it was at one position."""

    token: bytes
    logprob: float | None
    """The token's log-probability, or None for the first token of a prompt."""
    id: int = 0
    rank: int = 0
    """The token's place by likelihood, from 1 for the likeliest."""


class Scored(NamedTuple):
    """One position's token, and the likeliest tokens at that position."""

    chosen: Candidate
    likeliest: tuple[Candidate, ...]


def scored(token: int, score: Score, spell: Callable[[int], bytes]) -> Scored:
    """Convert the engine's `Score` of a token to a `Scored`. `spell` gives each token's bytes."""
    likeliest = tuple(
        Candidate(spell(other), logprob, other, rank)
        for rank, (other, logprob) in enumerate(score.likeliest, 1)
    )
    return Scored(Candidate(spell(token), score.logprob, token, score.rank), likeliest)


@dataclass(frozen=True)
class ScoredPrompt:
    """The log-probabilities of a prompt, as an iterable with one `Scored` for each token.

    Each `Scored` is made only as it is read, since to build and pickle all of them would stall an
    event loop.
    """

    ids: tuple[int, ...]
    scores: tuple[Score, ...]
    """The score of each token from the second on."""
    count: int
    """How many of each score's likeliest tokens are shown."""
    spellings: Mapping[int, bytes]
    """The bytes of every token that is shown."""

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Scored]:
        spell = self.spellings.__getitem__
        yield Scored(Candidate(spell(self.ids[0]), None, self.ids[0]), ())
        for token, score in zip(self.ids[1:], self.scores, strict=True):
            yield scored(token, score._replace(likeliest=score.likeliest[: self.count]), spell)


Scores = tuple[Scored, ...] | ScoredPrompt


class Usage(NamedTuple):
    """A choice's prompt, and how many of its tokens were found in the prefix cache."""

    prompt_ids: tuple[int, ...]
    cached_tokens: int


class PooledResult(NamedTuple):
    """What a classifier or an embedder makes of one prompt."""

    values: Floats
    """Finite float32 numbers [rows, width], with the job's activation and `dimensions` applied.

    A token classifier has a row for each of the prompt's tokens, and any other task has one.
    """
    labels: tuple[str, ...] = ()
    """A classifier's name for each column."""
    similarity: Similarity = "cosine"
    """How an embedder's results are compared."""

    @property
    def likeliest_labels(self) -> list[str]:
        """The name of each row's largest column."""
        return [self.labels[column] for column in self.values.argmax(axis=1)]


class Delta(NamedTuple):
    """What one token adds to one choice. With `echo`, a choice's first delta is its prompt.

    A delta may add nothing, while text is held back. If it adds several things, they count in the
    order `reasoning`, `text`, `calls`.
    """

    choice: int
    """The choice's index: its prompt's index times `n`, plus its number among the `n` answers."""
    text: str
    """New text of the answer itself, without thinking and tool calls."""
    token: int | None = None
    reasoning: str = ""
    """New text of the thinking."""
    calls: tuple[CallDelta, ...] = ()
    """Tool calls that start, and new arguments of the one that is open."""
    scores: Scores = ()
    """The token's log-probabilities, or those of an echoed prompt, if the job has `logprobs`."""
    finish: FinishReason | None = None
    """Why the choice ended, in its last delta."""
    stop_reason: str | int | None = None
    """The stop string or stop token that ended the choice, in its last delta."""
    called: bool = False
    """Whether the answer has a tool call and no call was cut off, in the choice's last delta."""
    usage: Usage | None = None
    """The prompt's token ids and count of cached tokens, only in the choice's first delta."""
    prompt_scores: Scores = ()
    """The prompt's log-probabilities, in the first delta, if the job has `prompt_logprobs`."""
    pooled: PooledResult | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the delta has nothing but its choice, text and token, as nearly all have."""
        return self[3:] == _NO_EXTRAS

    @property
    def candidates(self) -> int:
        """How many tokens the delta's log-probabilities list, the alternatives included."""
        return _candidates(self.scores) + _candidates(self.prompt_scores)


_NO_EXTRAS = Delta(0, "")[3:]


def _candidates(scores: Scores) -> int:
    if not scores:
        return 0
    if isinstance(scores, ScoredPrompt):
        return len(scores) * (1 + scores.count)
    return sum(1 + len(score.likeliest) for score in scores)
