"""The fields of adapter_config.json that the loader reads.

`methods/` says which of them each PEFT method has, and adds the method's own.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import regex
from pydantic import BaseModel, Field

from ..checkpoint.textfiles import read_json
from ..errors import AdapterError
from ..limits import LIMITS
from ..tasks.task import TASK_TYPES, TaskName
from .folder import CONFIG_FILE

Rank = Annotated[int, Field(gt=0, lt=2**31)]
Alpha = Annotated[float, Field(gt=-(2**31), lt=2**31)]


class Pattern:
    """A regular expression from adapter_config.json. An invalid or slow one raises AdapterError."""

    def __init__(self, text: str, template: str = "{}") -> None:
        """Compile `text` in the place of `{}` in `template`."""
        self._text = text
        try:
            self._compiled = regex.compile(template.format(text))
        except (regex.error, RecursionError) as cause:
            raise AdapterError(
                f'The pattern "{text}" in {CONFIG_FILE} is invalid: {cause}.'
            ) from cause

    def fullmatch(self, name: str) -> Any:
        try:
            return self._compiled.fullmatch(name, timeout=LIMITS.adapter.pattern_seconds)
        except TimeoutError as cause:
            raise AdapterError(
                f'The pattern "{self._text}" in {CONFIG_FILE} is too slow to match.'
            ) from cause


class AdapterConfig(BaseModel, allow_inf_nan=False):
    """The fields of adapter_config.json that loading needs, with PEFT's defaults.

    Replicas validate versions that are already stored with this class. So a new field must accept
    any value, or a stored version could stop loading.
    """

    r: Rank = 8
    lora_alpha: Alpha = 8
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    ensure_weight_tying: bool = False
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    peft_type: Any = "LORA"
    task_type: Any = "CAUSAL_LM"
    init_lora_weights: Any = True
    base_model_name_or_path: Any = None

    # These fields tell the layout of LoRA on fused experts. Only Unsloth writes the last two.
    peft_version: Any = None
    auto_mapping: Any = None
    lora_B_layout: Any = None
    unsloth_fused_expert_lora: Any = None

    def target_name(self, module: str) -> str:
        """The name that the patterns see: a parameter's, where PEFT adapts a router as one."""
        parameter = f"{module}.weight"
        return parameter if parameter.endswith(tuple(self.target_parameters)) else module

    def lora_rank(self, module: str) -> int:
        """The module's LoRA rank, from `rank_pattern` or else `r`."""
        key = self._first_match(self.rank_pattern, module)
        return self.r if key is None else self.rank_pattern[key]

    def matches(self, key: str, module: str) -> bool:
        """Whether this key of `rank_pattern` or `alpha_pattern` matches the module."""
        return bool(self._patterns[key].fullmatch(module))

    def scale(self, module: str) -> float:
        """The module's LoRA scale: alpha / rank, or alpha / sqrt(rank) under rsLoRA."""
        key = self._first_match(self.alpha_pattern, module)
        alpha = self.lora_alpha if key is None else self.alpha_pattern[key]
        return float(alpha / self.lora_rank(module) ** (0.5 if self.use_rslora else 1))

    def trained_tokens(self, module: str) -> list[int]:
        """The token ids whose rows `trainable_token_indices` trains in this embedding or head."""
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((ids for suffix, ids in indices.items() if module.endswith(suffix)), [])

    def saves_copy_of(self, module: str) -> bool:
        """Whether PEFT trained a copy of the module, and left the base's own weight alone."""
        return module.endswith(tuple(self.modules_to_save))

    @cached_property
    def _patterns(self) -> dict[str, Pattern]:
        return {key: Pattern(key, r"(.*\.)?({})") for key in self.rank_pattern | self.alpha_pattern}

    def _first_match(self, keys: dict[str, Any], module: str) -> str | None:
        return next((key for key in keys if self.matches(key, module)), None)


def read_fields(folder: Path) -> dict[str, Any]:
    """Read all fields that the folder's adapter_config.json sets, known to PEFT or not."""
    saved = read_json(folder / CONFIG_FILE, AdapterError)
    # A null means unset, except for lora_alpha: PEFT fails on a null there, and a default would be
    # a guess.
    return {k: v for k, v in saved.items() if v is not None or k == "lora_alpha"}


def declared_task(fields: Mapping[str, Any]) -> TaskName | None:
    """The task that an adapter's config names, or None if it names none. Raises AdapterError."""
    task_type = fields.get("task_type")
    if task_type and str(task_type).upper() not in TASK_TYPES:
        raise AdapterError(
            f"Its task_type is {task_type}, and only these are served: {', '.join(TASK_TYPES)}."
        )
    return TASK_TYPES[str(task_type).upper()] if task_type else None
