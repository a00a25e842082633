"""The standard decoder from which families start, and the ways to vary it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...kernels.interface import Activation
from ..errors import ModelError
from ..layers.attention import SelfAttention
from ..layers.mlp import Mlp
from ..layers.rope import read_rope
from ..spec import DecoderSpec, LayerSpec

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

EXPERT_NAMES = in_layers(
    router="mlp.gate",
    expert_gate="mlp.experts.{expert}.gate_proj",
    expert_up="mlp.experts.{expert}.up_proj",
    expert_down="mlp.experts.{expert}.down_proj",
    shared_router="mlp.shared_expert_gate",
    shared_gate="mlp.shared_expert.gate_proj",
    shared_up="mlp.shared_expert.up_proj",
    shared_down="mlp.shared_expert.down_proj",
)
"""The usual module for each role of a `MixtureOfExperts`."""
FUSED_NAMES = in_layers(
    expert_gate="mlp.experts.gate_up_proj",
    expert_up="mlp.experts.gate_up_proj",
    expert_down="mlp.experts.down_proj",
)
"""The usual fused parameter for each role of the experts."""

WRAPPER_RENAMES = (
    # A model that was loaded and saved again may repeat the name of its wrapper.
    ("model.language_model.language_model.language_model.", "model."),
    ("model.language_model.language_model.", "model."),
    ("model.language_model.model.", "model."),
    ("model.language_model.lm_head", "lm_head"),
    ("model.language_model.", "model."),
    # transformers 4 and vLLM wrap a whole causal model.
    ("language_model.model.", "model."),
    ("language_model.lm_head", "lm_head"),
    # PEFT may be applied to a part of the model.
    ("language_model.", "model."),
    ("layers.", "model.layers."),
    ("embed_tokens", "model.embed_tokens"),
    ("norm", "model.norm"),
)
"""The prefixes under which files name a multimodal model's decoder, each with Llama's."""


def read_activation(config: Config) -> Activation:
    name = getattr(config, "hidden_activation", None) or config.hidden_act
    if name not in ACTIVATIONS:
        supported = ", ".join(ACTIVATIONS)
        raise ModelError(f'The activation "{name}" is not supported; these are: {supported}.')
    return ACTIVATIONS[name]


def read_head_size(config: Config) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def read_attention(config: Config, layer_type: str) -> SelfAttention:
    if layer_type not in LAYER_TYPES:
        supported = ", ".join(LAYER_TYPES)
        raise ModelError(f'The layer type "{layer_type}" is not supported; these are: {supported}.')
    head_size, bias = read_head_size(config), bool(getattr(config, "attention_bias", False))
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


def llama_like(config: Config, mlp_bias: bool = False) -> DecoderSpec:
    """Build a decoder with attention and a gated MLP in every layer, and Llama's module names."""
    types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    mixers = {layer_type: read_attention(config, layer_type) for layer_type in dict.fromkeys(types)}
    mlp = Mlp(config.hidden_size, config.intermediate_size, read_activation(config), mlp_bias)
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
