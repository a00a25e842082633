"""Gemma 4: E2B and E4B, the dense models, and the one with experts."""

from collections.abc import Collection
from dataclasses import replace

from ...kernels.interface import Routing
from ..errors import ModelError
from ..layers.attention import SelfAttention
from ..layers.experts import MixtureOfExperts
from ..layers.layer_inputs import InputGate, LayerInputs
from ..layers.mlp import Mlp
from ..layers.side_experts import SideExperts
from ..spec import DecoderSpec, LayerSpec, TowerSpec
from .standard import (
    LAYER_TYPES,
    LLAMA_NAMES,
    WRAPPER_RENAMES,
    Config,
    in_layers,
    read_activation,
    read_attention,
)

_NAMES = {
    **LLAMA_NAMES,
    "layer_embedding": "model.embed_tokens_per_layer",
    "layer_inputs": "model.per_layer_model_projection",
    "layer_inputs_norm": "model.per_layer_projection_norm",
} | in_layers(
    mixer_output_norm="post_attention_layernorm",
    feed_forward_norm="pre_feedforward_layernorm",
    main_branch_norm="post_feedforward_layernorm_1",
    router_norm="router.scale",
    router="router.proj",
    expert_scales="router.per_expert_scale",
    experts_norm="pre_feedforward_layernorm_2",
    expert_gate="experts.{expert}.gate_proj",
    expert_up="experts.{expert}.up_proj",
    expert_down="experts.{expert}.down_proj",
    side_branch_norm="post_feedforward_layernorm_2",
    feed_forward_output_norm="post_feedforward_layernorm",
    input_gate="per_layer_input_gate",
    input_projection="per_layer_projection",
    input_gate_output_norm="post_per_layer_input_norm",
    layer_scale="layer_scalar",
)
_FUSED_NAMES = in_layers(
    expert_gate="experts.gate_up_proj",
    expert_up="experts.gate_up_proj",
    expert_down="experts.down_proj",
)
_AUDIO = ("audio_tower.", "embed_audio.")
_TOWERS = ("vision_tower.", "embed_vision.", *_AUDIO)
_RENAMES = (
    *((f"model.{tower}", tower) for tower in _TOWERS),
    *WRAPPER_RENAMES,
    ("per_layer_", "model.per_layer_"),
)
_UNIFIED_RENAMES = (
    ("model.vision_embedder.", "embed_vision."),
    (
        "model.embed_vision.embedding_projection",
        "embed_vision.multimodal_embedder.embedding_projection",
    ),
)
"""The 12B's files name its image modules otherwise than transformers does in memory."""
_MOST_IMAGE_TOKENS = 1120  # The largest max_soft_tokens that a processor may have.


def gemma4_text(config: Config) -> DecoderSpec:
    experts = _experts(config) if config.enable_moe_block else None
    return _decoder(config, experts, _layer_inputs(config))


def gemma4(config: Config) -> DecoderSpec:
    return _with_media(gemma4_text(config.text_config), config, ("sliding_attention",))


def gemma4_unified_text(config: Config) -> DecoderSpec:
    return _decoder(config, None, None)


def gemma4_unified(config: Config) -> DecoderSpec:
    spec = _with_media(gemma4_unified_text(config.text_config), config, LAYER_TYPES)
    return replace(spec, renames=(*_UNIFIED_RENAMES, *spec.renames))


def _with_media(spec: DecoderSpec, config: Config, looking_ahead: Collection[str]) -> DecoderSpec:
    """The decoder within a multimodal config, whose placeholders are embedded as the pad token.

    If the config lets an image's tokens see each other, they do in layers of type `looking_ahead`.
    """
    placeholders = (config.image_token_id, config.video_token_id, config.audio_token_id)
    pad = config.text_config.pad_token_id
    if pad not in range(spec.vocab_size):
        raise ModelError(f"pad_token_id is {pad}, but must be a token: media are embedded as it.")
    if config.vision_config:
        spec = _with_tower(spec, config, looking_ahead)
    return replace(
        spec,
        tied=config.tie_word_embeddings,
        token_aliases=tuple((token, pad) for token in placeholders if token is not None),
    )


def _with_tower(spec: DecoderSpec, config: Config, looking_ahead: Collection[str]) -> DecoderSpec:
    tower = TowerSpec("image", config.image_token_id, config, optional=True)
    if config.text_config.use_bidirectional_attention != "vision":
        return replace(spec, tower=tower)
    layers = []
    for layer, layer_type in zip(spec.layers, config.text_config.layer_types, strict=True):
        assert isinstance(layer.mixer, SelfAttention)
        mixer = replace(layer.mixer, looks_ahead=layer_type in looking_ahead)
        layers.append(replace(layer, mixer=mixer))
    tower = replace(tower, bidirectional_tokens=_MOST_IMAGE_TOKENS)
    return replace(spec, layers=tuple(layers), tower=tower)


def _decoder(
    config: Config, experts: SideExperts | None, inputs: LayerInputs | None
) -> DecoderSpec:
    if config.use_bidirectional_attention == "all":
        raise ModelError('A model with use_bidirectional_attention "all" cannot generate text.')
    hidden_size, activation = config.hidden_size, read_activation(config)
    layers, unused = [], list(_AUDIO)
    for index, mixer in enumerate(_mixers(config)):
        is_shared = mixer.kv_layer is not None
        widening = 2 if is_shared and config.use_double_wide_mlp else 1
        layer = LayerSpec(
            mixer,
            Mlp(hidden_size, widening * config.intermediate_size, activation),
            output_norms=True,
            side_feed_forward=experts,
            input_gate=InputGate(hidden_size, inputs, index, activation) if inputs else None,
            scaled=True,
        )
        layers.append(layer)
        if is_shared:
            unused += (_NAMES[role].format(layer=index) for role in ("k", "v", "k_norm"))
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=hidden_size,
        layers=tuple(layers),
        max_length=config.max_position_embeddings,
        epsilon=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        fingerprint_sizes=(config.intermediate_size, config.num_attention_heads),
        names=_NAMES,
        fused_names=_FUSED_NAMES if experts else {},
        # A text-only re-save takes the adapters that were trained on the whole model too.
        renames=_RENAMES,
        unserved=_TOWERS,
        unused=tuple(unused),
        embedding_scale=hidden_size**0.5,
        layer_inputs=inputs,
        logit_soft_cap=config.final_logit_softcapping,
    )


def _mixers(config: Config) -> list[SelfAttention]:
    """Each layer's attention. A shared layer reads the last unshared one of its type."""
    first_shared = config.num_hidden_layers - config.num_kv_shared_layers
    for parameters in config.rope_parameters.values():
        if parameters["rope_type"] == "longrope":
            raise ModelError('The RoPE type "longrope" is not supported in Gemma 4.')

    mixers: list[SelfAttention] = []
    last_unshared: dict[str, int] = {}
    for index, layer_type in enumerate(config.layer_types):
        if index < first_shared:
            last_unshared[layer_type] = index
            mixer = replace(
                read_attention(config.per_layer_config[index], layer_type),
                scale=1.0,
                qk_norm=True,
                value_norm=True,
                values_from_keys=config.attention_k_eq_v and layer_type == "full_attention",
            )
        elif layer_type in last_unshared:
            mixer = replace(mixers[last_unshared[layer_type]], kv_layer=last_unshared[layer_type])
        else:
            raise ModelError(
                f"num_kv_shared_layers is {config.num_kv_shared_layers}, which leaves layer "
                f"{index} no earlier {layer_type} layer to take its keys and values from."
            )
        mixers.append(mixer)
    return mixers


def _experts(config: Config) -> SideExperts:
    mixture = MixtureOfExperts(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        activation=read_activation(config),
        count=config.num_experts,
        routing=Routing(config.top_k_experts, renormalize=True),
        scaled=True,
    )
    return SideExperts(config.hidden_size, mixture)


def _layer_inputs(config: Config) -> LayerInputs | None:
    size, rows = config.hidden_size_per_layer_input, config.vocab_size_per_layer_input
    if not size:
        return None
    if rows < config.vocab_size:
        raise ModelError(
            f"vocab_size_per_layer_input is {rows}, which leaves some of the {config.vocab_size} "
            "tokens without a per-layer embedding."
        )
    return LayerInputs(config.hidden_size, config.num_hidden_layers, size, rows, config.vocab_size)
