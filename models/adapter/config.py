"""Reads the fields of adapter_config.json that change an adapter's answers.

Every field of PEFT's LoraConfig is either read (here, or by `Targets`), or listed in
`UNSERVED_OPTIONS` or `IGNORED_FIELDS`. A test checks this against the installed PEFT. Fields that
PEFT does not know are harmless.
"""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import regex
from pydantic import BaseModel, Field

from ..checkpoint.textfiles import read_json, validate
from ..errors import AdapterError
from ..limits import LIMITS
from .files import read_tensors
from .folder import CONFIG_FILE

UNSERVED_OPTIONS = (
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
"""PEFT's fields that change the maths in ways that are not implemented. Setting one is refused."""
IGNORED_FIELDS = {
    "inference_mode": "freezes the weights",
    "bias": "chooses which biases are trained, and the keys tell that",
    "revision": "says where to fetch the base",
    "runtime_config": "is never saved",
    "lora_dropout": "acts only in training",
    "velora_config": "acts only in training",
    "monteclora_config": "acts only in training",
    "fan_in_fan_out": "is overruled by the type of the layer",
    "megatron_config": "acts only on Megatron's layers",
    "megatron_core": "acts only on Megatron's layers",
    "qalora_group_size": "acts only with use_qalora",
    "astra_config": "acts only through init_lora_weights",
    "corda_config": "acts only through init_lora_weights",
    "eva_config": "acts only through init_lora_weights",
    "loftq_config": "acts only through init_lora_weights",
    "lora_ga_config": "acts only through init_lora_weights",
}
"""PEFT's fields that do not affect an adapter's answers, each with the reason."""

_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The values of init_lora_weights that leave the base as it is."""
_SUBTRACTED_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
"""Prefixes of the init_lora_weights values that subtract the initial LoRA from the base."""
_LINEAR_PAIR = regex.compile(r"\.lora_[AB](\.default)?\.weight$")
_EXPERT_PARAMETER = regex.compile(
    r"(^|\.)(gate_up_proj|down_proj|(gate|router|router\.proj|shared_expert[\w.]+)\.weight)$"
)

_Rank = Annotated[int, Field(gt=0, lt=2**31)]
_Alpha = Annotated[float, Field(gt=-(2**31), lt=2**31)]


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
    peft_type: Any = "LORA"
    task_type: Any = "CAUSAL_LM"
    init_lora_weights: Any = True
    base_model_name_or_path: Any = None

    # These fields tell the layout of LoRA on fused experts. Only Unsloth writes the last two.
    peft_version: Any = None
    auto_mapping: Any = None
    lora_B_layout: Any = None
    unsloth_fused_expert_lora: Any = None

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


def read_config(folder: Path) -> AdapterConfig:
    """Read the folder's config, and refuse a method or an option that is not served."""
    fields = read_fields(folder)
    method, task = fields.get("peft_type", "LORA"), fields.get("task_type") or "CAUSAL_LM"
    if str(method).upper() != "LORA":
        raise AdapterError(f"Its peft_type is {method}, and only LORA is served.")
    if str(task).upper() != "CAUSAL_LM":
        raise AdapterError(f"Its task_type is {task}, and only CAUSAL_LM is served.")
    for option in UNSERVED_OPTIONS:
        if fields.get(option):
            raise AdapterError(f"It sets {option}, which changes the maths and is not implemented.")
    config = validate(AdapterConfig, fields, CONFIG_FILE, AdapterError)
    _refuse_rewritten_base(config, folder)
    for parameter in config.target_parameters:
        if not _EXPERT_PARAMETER.search(parameter):
            raise AdapterError(
                f'Its target_parameters name "{parameter}". Only experts and routers are served.'
            )
    return config


def _refuse_rewritten_base(config: AdapterConfig, folder: Path) -> None:
    """Refuse an adapter whose initialization changed the base's weights, and say what to do."""
    init = str(config.init_lora_weights).lower()
    if init in _PLAIN_INITS:
        return
    named = f'Its init_lora_weights is "{config.init_lora_weights}"'
    serve_its_base = (
        "Save that base from the trained model with unload().save_pretrained(...), add its "
        "tokenizer, and serve it. Then set the adapter's init_lora_weights to true."
    )
    if init == "loftq":
        raise AdapterError(
            f"{named}, so it was trained against its own quantized copy of the base, and is right "
            f"on no other. {serve_its_base}"
        )
    if not init.startswith(_SUBTRACTED_INITS):
        raise AdapterError(f"{named}, which is unknown and may have rewritten the base.")
    rewritten = f"{named}, so it was trained against a rewritten base."
    if not _survives_conversion(config, read_tensors(folder)):
        raise AdapterError(
            f"{rewritten} PEFT cannot convert all that it trained to plain LoRA. {serve_its_base}"
        )
    raise AdapterError(
        f"{rewritten} Convert it to plain LoRA: before training, save the adapter to a folder with "
        "init_lora_weights set to True, and afterwards give that folder to PEFT's "
        "save_pretrained(path_initial_model_for_weight_conversion=...)."
    )


def _survives_conversion(config: AdapterConfig, keys: Iterable[str]) -> bool:
    """Whether PEFT can convert the adapter to plain LoRA.

    The conversion saves only linear layers' pairs, and fails on rsLoRA with patterns.
    """
    if config.use_rslora and (config.rank_pattern or config.alpha_pattern):
        return False
    return all(_LINEAR_PAIR.search(key) for key in keys)
