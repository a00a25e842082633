"""Gemma 1 to 3."""

from dataclasses import replace

from ..errors import ModelError
from ..spec import DecoderSpec, TowerSpec
from .standard import LLAMA_NAMES, WRAPPER_RENAMES, Config, in_layers, llama_like, with_mixers


def gemma(config: Config) -> DecoderSpec:
    if getattr(config, "use_bidirectional_attention", None):
        raise ModelError("A model with use_bidirectional_attention cannot generate text.")
    return replace(llama_like(config), embedding_scale=config.hidden_size**0.5, norm_offset=1.0)


def gemma2(config: Config) -> DecoderSpec:
    scale = config.query_pre_attn_scalar**-0.5
    spec = with_mixers(gemma(config), scale=scale, soft_cap=config.attn_logit_softcapping)
    norms = in_layers(
        mixer_output_norm="post_attention_layernorm",
        feed_forward_norm="pre_feedforward_layernorm",
        feed_forward_output_norm="post_feedforward_layernorm",
    )
    return replace(
        spec,
        layers=tuple(replace(layer, output_norms=True) for layer in spec.layers),
        names=LLAMA_NAMES | norms,
        logit_soft_cap=config.final_logit_softcapping,
    )


def gemma3_text(config: Config) -> DecoderSpec:
    # transformers reads this family's attention cap, and never applies it.
    spec = with_mixers(gemma2(config), qk_norm=True, soft_cap=None)
    return replace(spec, renames=WRAPPER_RENAMES)


def gemma3(config: Config) -> DecoderSpec:
    tower = TowerSpec(
        "image",
        config.image_token_id,
        config,
        optional=True,
        bidirectional_tokens=config.mm_tokens_per_image,
    )
    towers = ("vision_tower.", "multi_modal_projector.")
    # transformers 4, and so the hub's files, have one more level in the tower's names.
    nested = ((f"{outer}vision_tower.vision_model.", towers[0]) for outer in ("", "model."))
    return replace(
        with_mixers(gemma3_text(config.text_config), looks_ahead=True),
        tied=config.tie_word_embeddings,
        logit_soft_cap=None,
        tower=tower,
        renames=(*WRAPPER_RENAMES, *nested, *((f"model.{name}", name) for name in towers)),
        unserved=towers,
        unused=("vision_tower.head.",),
    )
