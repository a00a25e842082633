"""Llama, and the families that differ from it in little but their names."""

from dataclasses import replace

from ..layers.rope import read_rope
from ..spec import DecoderSpec
from .standard import LLAMA_NAMES, Config, in_layers, llama_like, read_head_size, with_mixers


def llama(config: Config) -> DecoderSpec:
    return llama_like(config, mlp_bias=bool(config.mlp_bias))


def mistral(config: Config) -> DecoderSpec:
    spec = with_mixers(llama_like(config), qkv_bias=False, o_bias=False)
    if getattr(config, "layer_types", None):
        return spec
    return with_mixers(spec, window=config.sliding_window)


def phi3(config: Config) -> DecoderSpec:
    qkv, gate_up = "self_attn.qkv_proj", "mlp.gate_up_proj"
    names = in_layers(q=qkv, k=qkv, v=qkv, gate=gate_up, up=gate_up)
    rope = read_rope(config, read_head_size(config), partial=True)
    return replace(with_mixers(mistral(config), rope=rope), names=LLAMA_NAMES | names)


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
    spec = with_mixers(llama_like(config), qkv_bias=bias, o_bias=bias, interleaved_qkv=True)
    return replace(spec, names=LLAMA_NAMES | names)
