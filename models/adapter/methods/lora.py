"""LoRA, with DoRA, rsLoRA and trained tokens. Its tensors are the loader's forms as they are."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import regex

from ...errors import AdapterError
from ..config import AdapterConfig
from ..files import read_tensors
from ..keys import ADAPTER_NAME, Suffixes
from .method import IGNORED_BY_ALL, LORA_FIELDS, Method
from .pissa import subtracting_init

_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The values of init_lora_weights that leave the base as it is."""
_SUBTRACTED_INITS = ("pissa", "corda", "astra", "lora_ga")
"""Prefixes of the init_lora_weights values that subtract a pair which cannot be found again."""
_LINEAR_PAIR = regex.compile(r"\.lora_[AB](\.default)?\.weight$")
_EXPERT_PARAMETER = regex.compile(
    r"(^|\.)(gate_up_proj|down_proj|(gate|router|router\.proj|shared_expert[\w.]+)\.weight)$"
)


class Lora(Method):
    """The config of a LoRA adapter."""

    SUFFIXES: ClassVar[Suffixes] = (
        (rf"lora_A{ADAPTER_NAME}\.weight|lora_embedding_A{ADAPTER_NAME}", "a"),
        (rf"lora_B{ADAPTER_NAME}\.weight|lora_embedding_B{ADAPTER_NAME}", "b"),
        (rf"lora_B{ADAPTER_NAME}\.bias", "b_bias"),
        (rf"lora_magnitude_vector{ADAPTER_NAME}(\.weight)?", "magnitude"),
        (rf"token_adapter\.trainable_tokens_delta{ADAPTER_NAME}", "rows"),
    )
    FROM_LORA: ClassVar[frozenset[str]] = LORA_FIELDS
    UNSERVED: ClassVar[tuple[str, ...]] = (
        "layer_replication",
        "use_qalora",
        "use_bdlora",
        "arrow_config",
        "kasa_config",
    )
    IGNORED: ClassVar[Mapping[str, str]] = IGNORED_BY_ALL | {
        "bias": "chooses which biases are trained, and the keys tell that",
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

    alora_invocation_tokens: Any = None
    """If this is set, the config is read as an `ActivatedLora`."""

    def refuse_unserved(self, folder: Path) -> None:
        _refuse_rewritten_base(self, folder)
        for name in self.target_parameters:
            if not _EXPERT_PARAMETER.search(name):
                raise AdapterError(
                    f'Its target_parameters name "{name}". Only experts and routers are served.'
                )


def _refuse_rewritten_base(config: AdapterConfig, folder: Path) -> None:
    """Refuse an adapter whose initialization changed the base's weights, and say what to do."""
    init = str(config.init_lora_weights).lower()
    if init in _PLAIN_INITS or subtracting_init(config):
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
