"""The table of all families, and the way from a config.json to its decoder."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from ..errors import ModelError
from ..spec import DecoderSpec
from . import gemma, gemma4, gpt_oss, llama, qwen, qwen3_5, qwen3_vl
from .standard import Config

FAMILIES: Mapping[str, Callable[[Config], DecoderSpec]] = {
    family.__name__: family
    for family in (
        llama.llama,
        llama.mistral,
        qwen.qwen2,
        qwen.qwen3,
        qwen.qwen3_moe,
        qwen.qwen2_vl,
        qwen.qwen2_5_vl,
        qwen.qwen2_audio,
        qwen3_5.qwen3_5,
        qwen3_5.qwen3_5_text,
        qwen3_5.qwen3_5_moe,
        qwen3_5.qwen3_5_moe_text,
        qwen3_5.qwen3_next,
        qwen3_vl.qwen3_vl,
        qwen3_vl.qwen3_vl_text,
        qwen3_vl.qwen3_vl_moe,
        qwen3_vl.qwen3_vl_moe_text,
        gemma.gemma,
        gemma.gemma2,
        gemma.gemma3_text,
        gemma.gemma3,
        gpt_oss.gpt_oss,
        gemma4.gemma4_text,
        gemma4.gemma4,
        gemma4.gemma4_unified_text,
        gemma4.gemma4_unified,
        llama.phi3,
        llama.internlm2,
    )
}
CONFIG_CLASSES = {"internlm2": "llama"}
"""The family whose config class to use, for each family that transformers has no class for.

transformers loads such a family only as remote code.
"""


def read_spec(fields: Mapping[str, Any]) -> DecoderSpec:
    """The decoder that a config.json describes, whether transformers 4 or 5 wrote it."""
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        supported = ", ".join(sorted(FAMILIES))
        raise ModelError(f'The model type "{family}" is not supported; these are: {supported}.')
    rest = {key: value for key, value in fields.items() if key not in ("model_type", "auto_map")}
    try:
        for name in fields.get("architectures") or ():
            if "For" in name and not name.endswith(("CausalLM", "ConditionalGeneration")):
                raise ModelError(f"The architecture {name} does not generate text.")
        config = AutoConfig.for_model(CONFIG_CLASSES.get(family, family), **deepcopy(rest))
        # Only a tower uses this setting. It is overwritten because a config may name code on the
        # hub here.
        config._attn_implementation = "sdpa"
        spec = FAMILIES[family](config)
        if not getattr(config.get_text_config(), "is_causal", True):
            raise ModelError("A model whose config sets is_causal to false cannot generate text.")
        return replace(spec, pad_token_id=getattr(config.get_text_config(), "pad_token_id", None))
    except ModelError:
        raise
    except Exception as cause:  # transformers' validators raise errors of their own.
        raise ModelError(f"config.json is not a valid {family} config: {cause}") from cause
