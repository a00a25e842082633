"""Qwen3.5 and Qwen3-Next, in which most layers are gated delta nets."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...kernels.interface import Routing
from ..errors import ModelError
from ..layers.block import Block
from ..layers.delta_net import GatedDeltaNet
from ..layers.experts import MixtureOfExperts
from ..layers.mlp import Mlp
from ..layers.rope import read_rope
from ..spec import DecoderSpec, LayerSpec
from .qwen3_vl import with_tower
from .standard import (
    EXPERT_NAMES,
    FUSED_NAMES,
    LLAMA_NAMES,
    WRAPPER_RENAMES,
    Config,
    in_layers,
    read_activation,
    read_attention,
)

_NAMES = (LLAMA_NAMES | EXPERT_NAMES) | in_layers(
    q_gate="self_attn.q_proj",
    delta_q="linear_attn.in_proj_qkv",
    delta_k="linear_attn.in_proj_qkv",
    delta_v="linear_attn.in_proj_qkv",
    delta_z="linear_attn.in_proj_z",
    delta_b="linear_attn.in_proj_b",
    delta_a="linear_attn.in_proj_a",
    delta_convolution="linear_attn.conv1d",
    delta_log_rates="linear_attn.A_log",
    delta_step_bias="linear_attn.dt_bias",
    delta_norm="linear_attn.norm",
    delta_out="linear_attn.out_proj",
)
_NEXT_NAMES = _NAMES | in_layers(
    **dict.fromkeys(("delta_q", "delta_k", "delta_v", "delta_z"), "linear_attn.in_proj_qkvz"),
    **dict.fromkeys(("delta_b", "delta_a"), "linear_attn.in_proj_ba"),
)
_TINKER_NAMES = in_layers(
    delta_q="linear_attn.in_proj_q",
    delta_k="linear_attn.in_proj_k",
    delta_v="linear_attn.in_proj_v",
)
_TOWER_RENAMES = ("model.language_model.visual.", "visual."), ("model.visual.", "visual.")


def qwen3_5_text(config: Config) -> DecoderSpec:
    return _hybrid(config, [_mlp(config)] * config.num_hidden_layers, config.intermediate_size)


def qwen3_5_moe_text(config: Config) -> DecoderSpec:
    feed_forwards = [_experts(config, renormalize=True)] * config.num_hidden_layers
    spec = _hybrid(config, feed_forwards, config.moe_intermediate_size)
    return replace(spec, fused_names=FUSED_NAMES)


def qwen3_5(config: Config) -> DecoderSpec:
    return _wrapped(config, qwen3_5_text)


def qwen3_5_moe(config: Config) -> DecoderSpec:
    return _wrapped(config, qwen3_5_moe_text)


def qwen3_next(config: Config) -> DecoderSpec:
    def feed_forward(index: int) -> Block:
        dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        if dense or not config.num_experts:
            return _mlp(config)
        return _experts(config, config.norm_topk_prob)

    feed_forwards = [feed_forward(index) for index in range(config.num_hidden_layers)]
    spec = _hybrid(config, feed_forwards, config.moe_intermediate_size, interleaved=True)
    return replace(spec, names=_NEXT_NAMES, fused_names=FUSED_NAMES, renames=(), unserved=())


def _wrapped(config: Config, text_family: Callable[[Config], DecoderSpec]) -> DecoderSpec:
    """The decoder within a multimodal config."""
    spec = text_family(config.text_config)
    spec = replace(spec, tied=spec.tied or config.tie_word_embeddings)
    return with_tower(spec, config, default_sections=(11, 11, 10))


def _hybrid(
    config: Config,
    feed_forwards: Sequence[Block],
    intermediate_size: int,
    interleaved: bool = False,
) -> DecoderSpec:
    """A decoder with these feed-forwards, and a delta net or gated attention before each."""
    attention = read_attention(config, "full_attention")
    rope = read_rope(config, attention.head_size, partial=True)
    attention = replace(attention, rope=rope, qk_norm=True, output_gate=True)
    mixers = {"linear_attention": _delta_net(config, interleaved), "full_attention": attention}
    for layer_type in config.layer_types:
        if layer_type not in mixers:
            raise ModelError(
                f'The layer type "{layer_type}" is not supported; these are: {", ".join(mixers)}.'
            )
    layers = zip(config.layer_types, feed_forwards, strict=True)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(LayerSpec(mixers[layer_type], block) for layer_type, block in layers),
        max_length=max(config.max_position_embeddings, attention.rope.reach),
        epsilon=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        fingerprint_sizes=(intermediate_size, config.num_attention_heads),
        names=_NAMES,
        part_names=_TINKER_NAMES,
        # A text-only re-save takes the adapters that were trained on the whole model too.
        renames=(*_TOWER_RENAMES, *WRAPPER_RENAMES),
        unserved=("visual.",),
        unused=("mtp.", "model.mtp."),  # The layers that draft tokens for speculative decoding.
        norm_offset=1.0,
        long_rope_after=attention.rope.long_after,
    )


def _delta_net(config: Config, interleaved: bool) -> GatedDeltaNet:
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ModelError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    return GatedDeltaNet(
        hidden_size=config.hidden_size,
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        convolution_width=config.linear_conv_kernel_dim,
        activation=read_activation(config),
        interleaved=interleaved,
    )


def _mlp(config: Config) -> Mlp:
    return Mlp(config.hidden_size, config.intermediate_size, read_activation(config))


def _experts(config: Config, renormalize: bool) -> MixtureOfExperts:
    return MixtureOfExperts(
        hidden_size=config.hidden_size,
        intermediate_size=config.moe_intermediate_size,
        activation=read_activation(config),
        count=config.num_experts,
        routing=Routing(config.num_experts_per_tok, renormalize),
        shared_size=config.shared_expert_intermediate_size,
    )
