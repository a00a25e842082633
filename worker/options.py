"""The options that shape an answer, each declared once with its range.

The HTTP bodies inherit these fields, which also puts them on the OpenAPI page, and `LLM` passes its
keywords here. The same object then travels in the job and reaches the sampler by reference. So a
new sampling option is a field in this file, and its arithmetic in the sampler.

No sampling option is ever None. An option that the caller left out holds a neutral value, and is
missing from pydantic's `model_fields_set`. `resolve` gives such options the model's own defaults.
"""

import secrets
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ..models.errors import RequestError
from ..models.limits import LIMITS


def random_seed() -> int:
    return secrets.randbits(63)


def _seed_or_random(seed: int) -> int:
    return random_seed() if seed == -1 else seed


def _stop_strings(stop: Any) -> Any:
    """Normalize `stop` to a list without empty strings. One string becomes a list of one."""
    listed = stop if isinstance(stop, list | tuple | set | frozenset) else [stop]
    return [text for text in listed if text != ""]


def _few_biases(biases: Any) -> Any:
    """Refuse a `logit_bias` with too many entries, before pydantic validates each of them.

    pydantic would check the length only after describing every faulty entry.
    """
    if isinstance(biases, dict) and len(biases) > LIMITS.request.logit_biases:
        raise ValueError(f"it may have at most {LIMITS.request.logit_biases} entries")
    return biases


def _not_zero(kept: int | None) -> int | None:
    if kept == 0:
        raise RequestError("truncate_prompt_tokens must be at least 1, or -1.")
    return kept


KeptTokens = Annotated[int | None, Field(ge=-1), AfterValidator(_not_zero)]
"""The type of `truncate_prompt_tokens`."""


def _from_model(schema: dict[str, Any]) -> None:
    """Edit the JSON schema of an option whose default comes from the model.

    The field's neutral value is removed, since clients would take it for the default.
    """
    schema.pop("default", None)
    schema.setdefault("description", "The default is the model's, from generation_config.json.")


class GenerationOptions(BaseModel):
    """How an answer's tokens are drawn, where it ends, and what is reported. Names are vLLM's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # How tokens are drawn.
    temperature: float = Field(default=1.0, ge=0, le=1e6, json_schema_extra=_from_model)
    top_p: float = Field(default=1.0, ge=0, le=1, json_schema_extra=_from_model)
    top_k: int = Field(default=0, ge=-1, json_schema_extra=_from_model)
    """How many of the likeliest tokens may be drawn. 0 and -1 keep every token."""
    min_p: float = Field(default=0.0, ge=0, le=1, json_schema_extra=_from_model)
    repetition_penalty: float = Field(default=1.0, gt=0, json_schema_extra=_from_model)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    seed: Annotated[int, AfterValidator(_seed_or_random)] = Field(
        default_factory=random_seed, ge=-(2**63), lt=2**64, description="As in vLLM, -1 is none."
    )
    """The seed for sampling.

    A missing seed is drawn here, so that a request keeps its seed if it moves to another replica.
    """
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)
    ] = {}
    allowed_token_ids: list[int] | None = Field(
        default=None, max_length=LIMITS.request.allowed_token_ids, fail_fast=True
    )
    bad_words: list[Annotated[str, Field(min_length=1)]] = Field(default=[], fail_fast=True)

    # Where the answer ends.
    max_tokens: int = Field(default=sys.maxsize, ge=0, json_schema_extra=_from_model)
    """The most tokens that an answer may have. With 0 the prompt is only scored."""
    min_tokens: int = Field(default=0, ge=0)
    stop: Annotated[
        list[Annotated[str, Field(max_length=LIMITS.request.stop_string_characters)]],
        Field(max_length=LIMITS.request.stop_strings),
        BeforeValidator(_stop_strings, json_schema_input_type=str | list[str]),
    ] = []
    stop_token_ids: list[int] = Field(default=[], max_length=LIMITS.request.stop_token_ids)
    ignore_eos: bool = False

    # What is reported.
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = Field(default=None, ge=0, le=LIMITS.request.top_logprobs)
    """How many of the likeliest tokens to report beside each chosen one. None reports no scores."""
    prompt_logprobs: int | None = Field(default=None, ge=0, le=LIMITS.request.top_logprobs)
    """How many of the likeliest tokens to report beside each prompt token.

    With None, the prompt is not scored.
    """

    # How the prompt is read.
    truncate_prompt_tokens: KeptTokens = None
    """How many of a prompt's last tokens to keep. -1 keeps as many as leave room for the answer."""
    cache_salt: str = Field(default="", max_length=LIMITS.request.cache_salt_characters)
    """A salt for the prefix cache. Requests share cached prefixes only if their salts are equal."""

    @property
    def penalizes(self) -> bool:
        """Whether a repetition, presence or frequency penalty is in effect."""
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def is_set(self, name: str) -> bool:
        """Whether the caller gave this option, as opposed to leaving it to the model."""
        return name in self.model_fields_set

    def replace(self, **changes: Any) -> Self:
        """Copy the options with `changes`, which count as set and are not validated."""
        return self.model_copy(update=changes)

    def extract(self, **changes: Any) -> "GenerationOptions":
        """Copy the options that the caller set into a plain `GenerationOptions`.

        This drops the other fields of a subclass, such as a whole HTTP body. `changes` gives the
        options that the subclass names or types differently.
        """
        names = self.model_fields_set & GenerationOptions.model_fields.keys()
        given = {name: getattr(self, name) for name in names}
        given |= changes
        # pydantic would take several times as long, to find and copy each default by itself.
        values = _DEFAULTS | {"seed": random_seed()} | given
        return GenerationOptions.model_construct(set(given), **values)

    def resolve(self, defaults: Mapping[str, float], max_new_tokens: int | None, room: int) -> Self:
        """A copy in which the model's saved settings fill the options that the caller left out.

        `room` is how many tokens fit in the context after the prompt. An answer without
        `max_tokens` gets the model's `max_new_tokens`, or else all of that room.
        """
        filled = {name: value for name, value in defaults.items() if not self.is_set(name)}
        if not self.is_set("max_tokens"):
            wanted = max(max_new_tokens or room, self.min_tokens)
            filled["max_tokens"] = max(1, min(wanted, room))
        resolved = self.replace(**filled)
        if resolved.min_tokens > resolved.max_tokens:
            message = f"min_tokens is above the {resolved.max_tokens} tokens allowed."
            raise RequestError(message, "min_tokens")
        return resolved


_DEFAULTS = dict(GenerationOptions())
"""Each option's default. Options never change, so they can share the empty lists."""
