"""adapter_config.json: the fields that change the maths. Unknown ones are harmless."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import regex
from pydantic import BaseModel, Field

from ..errors import AdapterError
from ..textfiles import read_json, validate
from .folder import CONFIG_FILE

_UNSERVED_OPTIONS = (
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_EXPERT_PARAMETER = regex.compile(r"(^|\.)(gate_up_proj|down_proj|gate\.weight)$")

_Rank = Annotated[int, Field(gt=0, lt=2**31)]
_Alpha = Annotated[float, Field(gt=-(2**31), lt=2**31)]


class AdapterConfig(BaseModel, allow_inf_nan=False):
    """The defaults are PEFT's."""

    r: _Rank = 8
    lora_alpha: _Alpha = 8
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    ensure_weight_tying: bool = False
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    base_model_name_or_path: Any = None

    def lora_rank(self, module: str) -> int:
        key = self._first_match(self.rank_pattern, module)
        return self.r if key is None else self.rank_pattern[key]

    def scale(self, module: str) -> float:
        key = self._first_match(self.alpha_pattern, module)
        alpha = self.lora_alpha if key is None else self.alpha_pattern[key]
        return float(alpha / self.lora_rank(module) ** (0.5 if self.use_rslora else 1))

    def trained_tokens(self, module: str) -> list[int]:
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((ids for suffix, ids in indices.items() if module.endswith(suffix)), [])

    def saves_copy_of(self, module: str) -> bool:
        """Whether PEFT trained a copy of the module, and left the base's own weight alone."""
        return module.endswith(tuple(self.modules_to_save))

    @cached_property
    def _patterns(self) -> dict[str, Any]:
        compiled = {}
        for key in self.rank_pattern | self.alpha_pattern:
            try:
                compiled[key] = regex.compile(rf"(.*\.)?({key})$")
            except (regex.error, RecursionError) as cause:
                raise AdapterError(
                    f'The pattern "{key}" in {CONFIG_FILE} is invalid: {cause}.'
                ) from cause
        return compiled

    def _first_match(self, keys: dict[str, Any], module: str) -> str | None:
        patterns = self._patterns
        for key in keys:
            try:
                if patterns[key].match(module, timeout=1):
                    return key
            except TimeoutError as cause:
                raise AdapterError(
                    f'The pattern "{key}" in {CONFIG_FILE} is too slow to match.'
                ) from cause
        return None


def read_config(folder: Path) -> AdapterConfig:
    saved = read_json(folder / CONFIG_FILE, AdapterError)
    # A null means unset, except in the scale: PEFT fails on that, and a default would be a guess.
    fields = {k: v for k, v in saved.items() if v is not None or k == "lora_alpha"}
    if str(method := fields.get("peft_type", "LORA")).upper() != "LORA":
        raise AdapterError(f"Its peft_type is {method}, and only LORA is served.")
    if str(task := fields.get("task_type") or "CAUSAL_LM").upper() != "CAUSAL_LM":
        raise AdapterError(f"Its task_type is {task}, and only CAUSAL_LM is served.")
    for option in _UNSERVED_OPTIONS:
        if fields.get(option):
            raise AdapterError(f"It sets {option}, which changes the maths and is not implemented.")
    if str(init := fields.get("init_lora_weights", True)).lower() not in _PLAIN_INITS:
        raise AdapterError(
            f'Its init_lora_weights is "{init}", so it was trained against a rewritten base. '
            "Convert it to plain LoRA with PEFT's "
            "save_pretrained(path_initial_model_for_weight_conversion=...)."
        )
    config = validate(AdapterConfig, fields, CONFIG_FILE, AdapterError)
    for parameter in config.target_parameters:
        if not _EXPERT_PARAMETER.search(parameter):
            raise AdapterError(
                f'Its target_parameters name "{parameter}". Only experts and routers are served.'
            )
    return config
