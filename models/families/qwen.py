"""Qwen2 and Qwen3, with their forms for experts, images and audio."""

from dataclasses import replace

from ...kernels.interface import Routing
from ..errors import ModelError
from ..layers.experts import MixtureOfExperts
from ..spec import DecoderSpec, TowerSpec
from .standard import (
    EXPERT_NAMES,
    FUSED_NAMES,
    LLAMA_NAMES,
    WRAPPER_RENAMES,
    Config,
    llama_like,
    read_activation,
    read_head_size,
    with_mixers,
)


def qwen2(config: Config) -> DecoderSpec:
    return with_mixers(llama_like(config), qkv_bias=True, o_bias=False)


def qwen3(config: Config) -> DecoderSpec:
    return with_mixers(llama_like(config), qk_norm=True)


def qwen3_moe(config: Config) -> DecoderSpec:
    spec = with_mixers(qwen3(config), window=config.sliding_window)
    experts = MixtureOfExperts(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        activation=read_activation(config),
        count=config.num_experts,
        routing=Routing(config.num_experts_per_tok, config.norm_topk_prob),
    )
    layers = list(spec.layers)
    for index, layer in enumerate(layers):
        if index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0:
            layers[index] = replace(layer, feed_forward=experts)
    names = LLAMA_NAMES | EXPERT_NAMES
    return replace(spec, layers=tuple(layers), names=names, fused_names=FUSED_NAMES)


def _text_part(config: Config) -> DecoderSpec:
    """The Qwen2 decoder within a multimodal config."""
    text = config.text_config
    tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, text))
    text.tie_word_embeddings = tied
    return qwen2(text)


def qwen2_vl(config: Config) -> DecoderSpec:
    spec = _text_part(config)
    sections = config.text_config.rope_parameters.get("mrope_section", (16, 24, 24))
    axes = tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))
    head_size = read_head_size(config.text_config)
    if 2 * len(axes) != head_size:
        raise ModelError(f"mrope_section must add up to half the head size of {head_size}.")
    return replace(
        spec,
        tower=TowerSpec("image", config.image_token_id, config, rotary_axes=axes),
        renames=(("model.visual.", "visual."), *WRAPPER_RENAMES),
    )


def qwen2_5_vl(config: Config) -> DecoderSpec:
    return qwen2_vl(config)


def qwen2_audio(config: Config) -> DecoderSpec:
    towers = ((f"model.{name}", name) for name in ("audio_tower.", "multi_modal_projector."))
    return replace(
        _text_part(config),
        tower=TowerSpec("audio", config.audio_token_id, config),
        renames=(*towers, *WRAPPER_RENAMES),
    )
