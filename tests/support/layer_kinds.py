"""The configs of tiny bases that have, between them, each kind of layer beyond Llama's."""

import tiny

_SLIDING, _FULL = "sliding_attention", "full_attention"
FIELDS = {
    "qwen3_5_moe_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 20,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
    },
    "gemma4_text": {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, _FULL, _FULL],
        "num_kv_shared_layers": 1,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 8,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": 340,
        "enable_moe_block": True,
        "num_experts": 3,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 8,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
    },
}


def make_base(folder, family, **fields):
    """Save a random base, whose recurrent states last for many tokens."""
    base = tiny.make_base(folder, family, **FIELDS.get(family, {}) | fields)

    def slow_decay(tensors):
        return {key: tensor - 4 if "A_log" in key else tensor for key, tensor in tensors.items()}

    tiny.edit_tensors(base, slow_decay, "model.safetensors")
    return base
