"""What goes into the engine and what comes out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ...kernels.weights import Footprint
from ...models.errors import RequestError
from ...models.media.placeholders import Span
from ..structured.token_mask import Constraints

FinishReason = Literal["stop", "length"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


class GenerationError(RuntimeError):
    """A sound request failed."""


class LoadError(GenerationError):
    """A registered adapter could not be loaded."""


class StoreUnreachable(LoadError):
    """The adapter may be sound, and the same request may work later."""


class Overloaded(RuntimeError):
    """Nothing is wrong with the request, and it may be sent again later."""


@dataclass(frozen=True)
class AdapterRef:
    """One version of an adapter. Equal content has an equal digest, whatever its name."""

    digest: str
    folder: Path = field(hash=False)  # Hashing a path is slow.
    """Absolute if every node can read it, or else a key in a remote store."""
    vocab_size: int
    file_bytes: int
    name: str = ""
    version: int = 0
    footprint: Footprint = field(default=Footprint(0), compare=False)
    """As measured at registration, for placement. An engine measures it again."""


def digest_of(adapter: AdapterRef | None) -> str:
    """Empty for the base."""
    return adapter.digest if adapter else ""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    choice: int = 0
    """Which of a request's `n` answers this is. Each has its own random draws."""

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


@dataclass(frozen=True)
class Request:
    id: int
    prompt: tuple[int, ...]
    max_tokens: int
    adapter: AdapterRef | None = None
    sampling: Sampling = field(default_factory=Sampling)
    min_tokens: int = 0
    end_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each chosen one. None reports nothing."""
    score_prompt: bool = False
    prompt_logprobs: int = 0
    """How many of the likeliest tokens to report beside each of a scored prompt's."""
    cache_salt: str = ""
    generated: tuple[int, ...] = ()
    """The start of the answer, if another replica has made it. It counts toward `max_tokens`."""
    media: tuple[Span, ...] = ()
    rules: Constraints | None = None
    tenant: str = ""


class Score(NamedTuple):
    """A token's log-probability, or whatever else the engine's `logprobs_mode` asks for."""

    logprob: float
    likeliest: tuple[tuple[int, float], ...]
    rank: int = 0


@dataclass(frozen=True, slots=True)
class Output:
    """What one step gave one request."""

    request_id: int
    token: int | None = None
    score: Score | None = None
    finish: FinishReason | None = None
    prompt_scores: tuple[Score, ...] = ()
    """In the first output: the scores of the prompt's tokens, from its second on."""
    cached_tokens: int = 0
    error: GenerationError | RequestError | None = None


def require_known(ids: Collection[int], vocab_size: int, param: str) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            message = f"Token id {token} is outside this model's vocabulary of {vocab_size}."
            raise RequestError(message, param)
