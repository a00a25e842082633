"""Each model family is a function from its transformers config to a DecoderSpec."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from ..kernels.interface import Activation
from .errors import ModelError
from .layers.rope import read_rope
from .spec import DecoderSpec, ExpertsSpec, LayerSpec, TowerSpec

Config = Any  # transformers' configs have no common type that names their fields.

QKV = frozenset({"q", "k", "v"})
MLP = frozenset({"gate", "up", "down"})
ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def in_layers(**modules: str) -> dict[str, str]:
    return {role: "model.layers.{layer}." + module for role, module in modules.items()}


LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
} | in_layers(
    attention_norm="input_layernorm",
    q="self_attn.q_proj",
    k="self_attn.k_proj",
    v="self_attn.v_proj",
    o="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
)
QK_NORMS = in_layers(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")


def llama(config: Config) -> DecoderSpec:
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in ACTIVATIONS:
        supported = ", ".join(ACTIVATIONS)
        raise ModelError(f'The activation "{activation}" is not supported; these are: {supported}.')
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    by_kind = {
        kind: LayerSpec(
            read_rope(config, head_size, kind if kind in config.rope_parameters else None),
            config.sliding_window if kind == "sliding_attention" else None,
        )
        for kind in set(kinds)
    }
    biased = QKV | {"o"} if getattr(config, "attention_bias", False) else frozenset()
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=head_size,
        layers=tuple(by_kind[kind] for kind in kinds),
        max_length=max(config.max_position_embeddings, by_kind[kinds[0]].rope.reach),
        epsilon=config.rms_norm_eps,
        activation=ACTIVATIONS[activation],
        attention_scale=head_size**-0.5,
        tied=config.tie_word_embeddings,
        names=LLAMA_NAMES,
        biased=biased | MLP if getattr(config, "mlp_bias", False) else biased,
    )


def mistral(config: Config) -> DecoderSpec:
    spec = replace(llama(config), biased=frozenset())
    if getattr(config, "layer_types", None):
        return spec
    return replace(
        spec, layers=tuple(replace(x, window=config.sliding_window) for x in spec.layers)
    )


def qwen2(config: Config) -> DecoderSpec:
    return replace(llama(config), biased=QKV)


def qwen3(config: Config) -> DecoderSpec:
    spec = llama(config)
    return replace(spec, names=LLAMA_NAMES | QK_NORMS, biased=spec.biased - MLP)


def qwen3_moe(config: Config) -> DecoderSpec:
    def has_experts(layer: int) -> bool:
        return layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0

    spec = qwen3(config)
    layers = tuple(
        replace(layer, window=config.sliding_window, has_experts=has_experts(index))
        for index, layer in enumerate(spec.layers)
    )
    names = in_layers(
        router="mlp.gate",
        expert_gate="mlp.experts.{expert}.gate_proj",
        expert_up="mlp.experts.{expert}.up_proj",
        expert_down="mlp.experts.{expert}.down_proj",
    )
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    experts = ExpertsSpec(*sizes, renormalize=config.norm_topk_prob)
    return replace(spec, layers=layers, names={**spec.names, **names}, experts=experts)


def _text_part(config: Config) -> DecoderSpec:
    text = config.text_config
    tied = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    text.tie_word_embeddings = tied
    return qwen2(text)


def qwen2_vl(config: Config) -> DecoderSpec:
    spec = _text_part(config)
    sections = config.text_config.rope_parameters.get("mrope_section", (16, 24, 24))
    axes = tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))
    if 2 * len(axes) != spec.head_size:
        raise ModelError(f"mrope_section must add up to half the head size of {spec.head_size}.")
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
    return replace(llama(config), embedding_scale=config.hidden_size**0.5, norm_offset=1.0)


def gemma2(config: Config) -> DecoderSpec:
    norms = in_layers(
        attention_out_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_out_norm="post_feedforward_layernorm",
    )
    return replace(
        gemma(config),
        names=LLAMA_NAMES | norms,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_soft_cap=config.attn_logit_softcapping,
        logit_soft_cap=config.final_logit_softcapping,
    )


def gemma3_text(config: Config) -> DecoderSpec:
    spec = gemma2(config)  # transformers reads this family's attention cap, and never applies it.
    return replace(spec, names={**spec.names, **QK_NORMS}, attention_soft_cap=None)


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
        attention_norm="attention_norm",
        **dict.fromkeys(QKV, "attention.wqkv"),
        o="attention.wo",
        mlp_norm="ffn_norm",
        gate="feed_forward.w1",
        up="feed_forward.w3",
        down="feed_forward.w2",
    )
    biased = QKV | {"o"} if getattr(config, "bias", True) else frozenset()
    return replace(llama(config), names=LLAMA_NAMES | names, biased=biased, interleaved_qkv=True)


FAMILIES: Mapping[str, Callable[[Config], DecoderSpec]] = {
    family.__name__: family
    for family in (
        *(llama, mistral, qwen2, qwen3, qwen3_moe, qwen2_vl, qwen2_5_vl, qwen2_audio),
        *(gemma, gemma2, gemma3_text, gemma3, phi3, internlm2),
    )
}
# These are remote code to transformers, which is never run. Another family's class reads them.
CONFIG_CLASSES = {"internlm2": "llama"}


def read_spec(fields: Mapping[str, Any]) -> DecoderSpec:
    """`fields` is config.json, as transformers 4 or 5 wrote it."""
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
        config._attn_implementation = "sdpa"  # For a tower. A file may name code on the hub here.
        return FAMILIES[family](config)
    except ModelError:
        raise
    except Exception as cause:  # transformers' validators raise errors of their own.
        raise ModelError(f"config.json is not a valid {family} config: {cause}") from cause
