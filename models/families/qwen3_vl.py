"""Qwen3-VL, dense and with experts, and its tower, which Qwen3.5 has too."""

from collections.abc import Sequence
from dataclasses import replace

from ..layers.attention import SelfAttention
from ..spec import DecoderSpec, TowerSpec
from .qwen import qwen3, qwen3_moe
from .standard import WRAPPER_RENAMES, Config

_SECTIONS = (24, 20, 20)  # transformers' default for mrope_section.


def qwen3_vl_text(config: Config) -> DecoderSpec:
    return _as_wrapped(qwen3(_without_unread_fields(config)))


def qwen3_vl_moe_text(config: Config) -> DecoderSpec:
    config.norm_topk_prob = True  # transformers renormalizes, whatever the config says.
    family = qwen3_moe if config.num_experts else qwen3
    return _as_wrapped(family(_without_unread_fields(config)))


def qwen3_vl(config: Config) -> DecoderSpec:
    spec = qwen3_vl_text(config.text_config)
    return _with_deep_stack(replace(spec, tied=spec.tied or config.tie_word_embeddings), config)


def qwen3_vl_moe(config: Config) -> DecoderSpec:
    spec = qwen3_vl_moe_text(config.text_config)
    return _with_deep_stack(replace(spec, tied=config.tie_word_embeddings), config)


def with_tower(
    spec: DecoderSpec, config: Config, default_sections: Sequence[int], deep_layers: int = 0
) -> DecoderSpec:
    """`spec` with the tower of a multimodal config, and with interleaved M-RoPE.

    The frequencies follow time, height and width in turn. Once height or width has had the number
    that `mrope_section` gives it, time takes its turns.
    """
    sections = config.text_config.rope_parameters.get("mrope_section", default_sections)
    ropes = [layer.mixer.rope for layer in spec.layers if isinstance(layer.mixer, SelfAttention)]
    frequencies = len(ropes[0].frequencies[0]) if ropes else 0
    axes = tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(frequencies))
    tower = TowerSpec(
        "image",
        config.image_token_id,
        config,
        optional=True,
        rotary_axes=axes,
        deep_layers=min(deep_layers, len(spec.layers)),
    )
    return replace(spec, tower=tower)


def _with_deep_stack(spec: DecoderSpec, config: Config) -> DecoderSpec:
    vision = config.vision_config
    tapped = set(vision.deepstack_visual_indexes) & set(range(vision.depth))
    return with_tower(spec, config, _SECTIONS, len(tapped))


def _without_unread_fields(config: Config) -> Config:
    """The text config, less the fields that Qwen3 obeys and transformers' Qwen3-VL does not."""
    config.layer_types = config.sliding_window = None
    config.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    return config


def _as_wrapped(spec: DecoderSpec) -> DecoderSpec:
    """Let a decoder take the names of the whole model, with or without its tower."""
    renames = (*WRAPPER_RENAMES, ("model.visual.", "visual."))
    return replace(spec, renames=renames, unserved=("visual.",))
