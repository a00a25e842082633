"""Each model family is a function from its transformers config to a DecoderSpec.

A family is named after its `model_type`. It starts from the nearest family and states what differs.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from ..kernels.interface import Activation, Routing
from .errors import ModelError
from .layers.attention import SelfAttention
from .layers.experts import MixtureOfExperts
from .layers.mlp import Mlp
from .layers.rope import read_rope
from .spec import DecoderSpec, LayerSpec, TowerSpec

Config = Any  # transformers' configs have no common type that names their fields.

LAYER_TYPES = ("full_attention", "sliding_attention")
"""The entries of a config's `layer_types` that are served."""
ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def in_layers(**modules: str) -> dict[str, str]:
    """Turn each role's module name within a layer into a full name, with a `{layer}` field."""
    return {role: "model.layers.{layer}." + module for role, module in modules.items()}


def with_mixers(spec: DecoderSpec, **fields: Any) -> DecoderSpec:
    """`spec` with these fields changed in every layer's mixer."""
    layers = (replace(layer, mixer=replace(layer.mixer, **fields)) for layer in spec.layers)
    return replace(spec, layers=tuple(layers))


LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
} | in_layers(
    mixer_norm="input_layernorm",
    q="self_attn.q_proj",
    k="self_attn.k_proj",
    v="self_attn.v_proj",
    q_norm="self_attn.q_norm",
    k_norm="self_attn.k_norm",
    o="self_attn.o_proj",
    feed_forward_norm="post_attention_layernorm",
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
)
"""Llama's module for each role, and the usual names of the QK norms that some families add."""


def _activation(config: Config) -> Activation:
    name = getattr(config, "hidden_activation", None) or config.hidden_act
    if name not in ACTIVATIONS:
        supported = ", ".join(ACTIVATIONS)
        raise ModelError(f'The activation "{name}" is not supported; these are: {supported}.')
    return ACTIVATIONS[name]


def _head_size(config: Config) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _attention(config: Config, layer_type: str) -> SelfAttention:
    if layer_type not in LAYER_TYPES:
        supported = ", ".join(LAYER_TYPES)
        raise ModelError(f'The layer type "{layer_type}" is not supported; these are: {supported}.')
    head_size, bias = _head_size(config), bool(getattr(config, "attention_bias", False))
    rope_key = layer_type if layer_type in config.rope_parameters else None
    return SelfAttention(
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        rope=read_rope(config, head_size, rope_key),
        window=config.sliding_window if layer_type == "sliding_attention" else None,
        qkv_bias=bias,
        o_bias=bias,
    )


def _llama_like(config: Config, mlp_bias: bool = False) -> DecoderSpec:
    """Build a decoder with attention and a gated MLP in every layer, and Llama's module names."""
    types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    mixers = {layer_type: _attention(config, layer_type) for layer_type in dict.fromkeys(types)}
    mlp = Mlp(config.hidden_size, config.intermediate_size, _activation(config), mlp_bias)
    rope = mixers[types[0]].rope
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(LayerSpec(mixers[layer_type], mlp) for layer_type in types),
        max_length=max(config.max_position_embeddings, rope.reach),
        epsilon=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        fingerprint_sizes=(config.intermediate_size, config.num_attention_heads),
        names=LLAMA_NAMES,
        long_rope_after=rope.long_after,
    )


def llama(config: Config) -> DecoderSpec:
    return _llama_like(config, mlp_bias=bool(config.mlp_bias))


def mistral(config: Config) -> DecoderSpec:
    spec = with_mixers(_llama_like(config), qkv_bias=False, o_bias=False)
    if getattr(config, "layer_types", None):
        return spec
    return with_mixers(spec, window=config.sliding_window)


def qwen2(config: Config) -> DecoderSpec:
    return with_mixers(_llama_like(config), qkv_bias=True, o_bias=False)


def qwen3(config: Config) -> DecoderSpec:
    return with_mixers(_llama_like(config), qk_norm=True)


def qwen3_moe(config: Config) -> DecoderSpec:
    spec = with_mixers(qwen3(config), window=config.sliding_window)
    experts = MixtureOfExperts(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        activation=_activation(config),
        count=config.num_experts,
        routing=Routing(config.num_experts_per_tok, config.norm_topk_prob),
    )
    layers = list(spec.layers)
    for index, layer in enumerate(layers):
        if index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0:
            layers[index] = replace(layer, feed_forward=experts)
    names = in_layers(
        router="mlp.gate",
        expert_gate="mlp.experts.{expert}.gate_proj",
        expert_up="mlp.experts.{expert}.up_proj",
        expert_down="mlp.experts.{expert}.down_proj",
    )
    fused_names = in_layers(
        expert_gate="mlp.experts.gate_up_proj",
        expert_up="mlp.experts.gate_up_proj",
        expert_down="mlp.experts.down_proj",
    )
    return replace(spec, layers=tuple(layers), names=LLAMA_NAMES | names, fused_names=fused_names)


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
    head_size = _head_size(config.text_config)
    if 2 * len(axes) != head_size:
        raise ModelError(f"mrope_section must add up to half the head size of {head_size}.")
    return replace(
        spec,
        tower=TowerSpec("image", config.image_token_id, config),
        rotary_axes=axes,
        renames=(("model.language_model.", "model."), ("model.visual.", "visual.")),
    )


def qwen2_5_vl(config: Config) -> DecoderSpec:
    return qwen2_vl(config)


def qwen2_audio(config: Config) -> DecoderSpec:
    towers = ((f"model.{name}", name) for name in ("audio_tower.", "multi_modal_projector."))
    return replace(
        _text_part(config),
        tower=TowerSpec("audio", config.audio_token_id, config),
        renames=(("model.language_model.", "model."), ("language_model.", ""), *towers),
    )


def gemma(config: Config) -> DecoderSpec:
    if getattr(config, "use_bidirectional_attention", None):
        raise ModelError("A model with use_bidirectional_attention cannot generate text.")
    return replace(_llama_like(config), embedding_scale=config.hidden_size**0.5, norm_offset=1.0)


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
    return with_mixers(gemma2(config), qk_norm=True, soft_cap=None)


def gemma3(config: Config) -> DecoderSpec:
    towers = ("vision_tower.", "multi_modal_projector.")
    return replace(
        gemma3_text(config.text_config),
        tied=config.tie_word_embeddings,
        logit_soft_cap=None,
        renames=(("model.language_model.", "model."), ("language_model.", "")),
        unserved=(*towers, *(f"model.{tower}" for tower in towers)),
    )


def phi3(config: Config) -> DecoderSpec:
    qkv, gate_up = "self_attn.qkv_proj", "mlp.gate_up_proj"
    names = in_layers(q=qkv, k=qkv, v=qkv, gate=gate_up, up=gate_up)
    return replace(mistral(config), names=LLAMA_NAMES | names)


def internlm2(config: Config) -> DecoderSpec:
    names = {"embedding": "model.tok_embeddings", "head": "output"} | in_layers(
        mixer_norm="attention_norm",
        q="attention.wqkv",
        k="attention.wqkv",
        v="attention.wqkv",
        o="attention.wo",
        feed_forward_norm="ffn_norm",
        gate="feed_forward.w1",
        up="feed_forward.w3",
        down="feed_forward.w2",
    )
    bias = bool(getattr(config, "bias", True))
    spec = with_mixers(_llama_like(config), qkv_bias=bias, o_bias=bias, interleaved_qkv=True)
    return replace(spec, names=LLAMA_NAMES | names)


FAMILIES: Mapping[str, Callable[[Config], DecoderSpec]] = {
    family.__name__: family
    for family in (
        llama,
        mistral,
        qwen2,
        qwen3,
        qwen3_moe,
        qwen2_vl,
        qwen2_5_vl,
        qwen2_audio,
        gemma,
        gemma2,
        gemma3_text,
        gemma3,
        phi3,
        internlm2,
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
        return FAMILIES[family](config)
    except ModelError:
        raise
    except Exception as cause:  # transformers' validators raise errors of their own.
        raise ModelError(f"config.json is not a valid {family} config: {cause}") from cause
