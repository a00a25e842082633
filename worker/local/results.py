"""What `LLM`'s methods return, made from a job's deltas."""

from dataclasses import dataclass
from typing import Self

from ...kernels.batch import Floats
from ..engine.request import FinishReason
from ..frontend.delta import Delta


@dataclass(frozen=True)
class Answer:
    """What `LLM.generate` and `LLM.chat` return for one prompt."""

    text: str
    """The answer as it was written, without special tokens. Under a schema it is the JSON alone."""
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None
    """The log-probability of each of `token_ids`, if they were asked for."""
    prompt_logprobs: list[float | None] | None
    """The log-probability of each of `prompt_token_ids`, if asked for. The first is None."""
    reasoning: str | None = None
    """The thinking that came before the JSON, in a chat with a schema."""


@dataclass(frozen=True)
class Classification:
    """What `LLM.classify` returns for one input."""

    label: str
    """The name of the likeliest class."""
    probs: list[float]
    """Each class's probability or, without the activation, its logit."""
    classes: tuple[str, ...]
    """The name of each class, in the order of `probs`."""
    prompt_token_ids: list[int]

    @classmethod
    def of(cls, delta: Delta) -> Self:
        assert delta.pooled and delta.usage
        [label], [probs] = delta.pooled.likeliest_labels, delta.pooled.values.tolist()
        return cls(label, probs, delta.pooled.labels, list(delta.usage.prompt_ids))


@dataclass(frozen=True)
class TokenClassification:
    """What `LLM.classify_tokens` returns for one input."""

    labels: list[str]
    """The name of the likeliest class for each of `prompt_token_ids`."""
    probs: list[list[float]]
    """For each token, each class's probability or, without the activation, its logit."""
    classes: tuple[str, ...]
    """The name of each class, in the order of a row of `probs`."""
    prompt_token_ids: list[int]

    @classmethod
    def of(cls, delta: Delta) -> Self:
        assert delta.pooled and delta.usage
        result, ids = delta.pooled, list(delta.usage.prompt_ids)
        return cls(result.likeliest_labels, result.values.tolist(), result.labels, ids)


@dataclass(frozen=True, eq=False)
class Embedding:
    """What `LLM.embed` returns for one input."""

    embedding: Floats
    """A float32 array, since a list would take eight times the memory."""
    prompt_token_ids: list[int]

    @classmethod
    def of(cls, delta: Delta) -> Self:
        assert delta.pooled and delta.usage
        return cls(delta.pooled.values[0].copy(), list(delta.usage.prompt_ids))
