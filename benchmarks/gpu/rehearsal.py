"""Tiny sizes, at which the sweep and the benchmark are rehearsed in Triton's interpreter."""

import triton

REHEARSING = triton.knobs.runtime.interpret
NOTICE = "This is a rehearsal in Triton's interpreter, at tiny sizes. Its times mean nothing."

TINY_SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_global_key_value_heads": 1,
    "num_local_experts": 4,
    "top_k_experts": 2,
    "shared_expert_intermediate_size": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "global_head_dim": 128,
    "vocab_size_per_layer_input": 320,
}


def rehearsed_config(config):
    if not REHEARSING:
        return config
    tiny = {name: TINY_SIZES.get(name, value) for name, value in config.items()}
    if "layer_types" in config:  # Two layers would not have every kind.
        tiny["num_hidden_layers"] = config["num_hidden_layers"]
    return tiny


def rehearsed_load(load):
    if not REHEARSING:
        return load
    tiny = load._replace(decoding=min(load.decoding, 2), prompts=(20,) * bool(load.prompts))
    return tiny._replace(adapters=min(load.adapters, tiny.sequences), context=20)


def rehearsed_draws(draws):
    if not REHEARSING:
        return draws
    return draws._replace(rows=min(draws.rows, 2), vocab_size=TINY_SIZES["vocab_size"])
