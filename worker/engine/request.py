"""The engine's requests, its outputs, and the errors that it raises."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ...kernels.batch import Floats
from ...kernels.weights import Footprint
from ...models.errors import RequestError
from ...models.media.placeholders import Span
from ...models.tasks.pooled import PooledRange
from ...models.tasks.task import TaskName
from ..options import GenerationOptions
from ..structured.token_mask import Constraints

FinishReason = Literal["stop", "length"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


class GenerationError(RuntimeError):
    """The server failed to answer a request, although the request was valid."""


class LoadError(GenerationError):
    """A registered adapter could not be loaded."""


class StoreUnreachable(LoadError):
    """The store did not answer, so the same load may work later."""


class Overloaded(RuntimeError):
    """A request was refused for lack of room. The same request may be sent again later."""


@dataclass(frozen=True)
class AdapterRef:
    """A reference to one version of an adapter.

    Equal files have an equal digest, whatever the adapter's name.
    """

    digest: str
    folder: Path = field(hash=False)  # Hashing a path is slow.
    """Where an `AdapterSource` finds the files: a folder, or a key in a remote store."""
    vocab_size: int
    file_bytes: int
    name: str = ""
    version: int = 0
    footprint: Footprint = field(default=Footprint(0), compare=False)
    """The adapter's size in memory, as registration measured it. Only placement uses this."""
    task: TaskName = "generate"
    """What the adapter may be asked for, as registration found it."""
    starts_file: Path | None = field(default=None, compare=False)
    """The file of PiSSA's or OLoRA's starting pairs, if it is not in the adapter's folder."""


def digest_of(adapter: AdapterRef | None) -> str:
    """The adapter's digest. The base's is empty."""
    return adapter.digest if adapter else ""


@dataclass(frozen=True)
class Request:
    """One answer that the engine is asked for. It is plain data, so it can be pickled."""

    id: int
    prompt: tuple[int, ...]
    options: GenerationOptions
    """The caller's options, with the model's defaults filled in."""
    adapter: AdapterRef | None = None
    choice: int = 0
    """Which of a prompt's `n` answers this is. Each has its own random draws."""
    end_ids: frozenset[int] = frozenset()
    """The tokens that end the answer: the model's own, and the caller's stop tokens."""
    generated: tuple[int, ...] = ()
    """The answer's tokens from before a preemption or failover. They count toward `max_tokens`."""
    media: tuple[Span, ...] = ()
    """The prompt's images and clips. Their positions count any virtual tokens."""
    constraints: Constraints | None = None
    """A grammar, allowed tokens or bad words, which limit what may be drawn."""
    tenant: str = ""
    virtual_tokens: int = 0
    """How many learned embeddings the adapter puts before the prompt, as prompt tuning does.

    They take the sequence's first positions, but no output lists, scores or counts them.
    """
    activation: int = 0
    """The position in the prompt from which the adapter acts. Earlier tokens run on the base."""
    pooled: PooledRange | None = None
    """The states that are wanted in place of tokens. Of `options`, only `cache_salt` applies."""


class Score(NamedTuple):
    """A token's log-probability, or whatever else the engine's `logprobs_mode` asks for."""

    logprob: float
    likeliest: tuple[tuple[int, float], ...]
    """The likeliest tokens at that position, each with its own log-probability."""
    rank: int = 0


@dataclass(slots=True)
class Output:
    """One request's result from one step. The runner makes it, and the scheduler completes it."""

    request_id: int
    tokens: tuple[int, ...] = ()
    """The answer's next tokens. An output without any always ends its request."""
    scores: tuple[Score, ...] = ()
    """One score for each of `tokens`, if the request asked for log-probabilities."""
    finish: FinishReason | None = None
    prompt_scores: tuple[Score, ...] = ()
    """The scores of the prompt's tokens from the second on, only in a request's first output."""
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""
    error: GenerationError | RequestError | None = None
    admitted_at: float = 0
    """The monotonic time at which the request joined the batch, only in its first output."""
    pooled: Floats | None = None
    """A pooled request's result after its adapter's head, [rows, width], in its only output."""


def require_known(ids: Collection[int], vocab_size: int, param: str) -> None:
    """Refuse token ids that are outside the vocabulary. `param` is the field that has them."""
    if not ids:
        return
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocab_size:
            message = f"Token id {token} is outside this model's vocabulary of {vocab_size}."
            raise RequestError(message, param)
