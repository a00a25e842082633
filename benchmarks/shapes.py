"""The shapes of released models, for benchmarks on random weights."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoConfig, PretrainedConfig

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

QWEN3_5_0_8B = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "mtp_num_hidden_layers": 1,
}
GEMMA_4_E2B = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "vocab_size": 262144,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 262144,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
SHAPES = {"qwen3.5-0.8b": QWEN3_5_0_8B, "gemma-4-e2b": GEMMA_4_E2B}


def config_of(shape: str) -> PretrainedConfig:
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(**SHAPES[shape], **ids, tie_word_embeddings=True, dtype="bfloat16")


def write_tokenizer(vocab_size: int, target: Path) -> None:
    """Write SmolLM2's tokenizer, filled up with tokens that no text is split into."""
    source = Path(snapshot_download(TOKENIZER, allow_patterns=["tokenizer.json"]))
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġfiller{token}": token for token in range(len(vocabulary), vocab_size)}
    # llama.cpp converts Gemma only with a tokenizer that has these two marks of Gemma's own.
    tokenizer["model"]["byte_fallback"] = True
    tokenizer["decoder"] = {"type": "Sequence", "decoders": [tokenizer["decoder"]]}
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (target / "tokenizer_config.json").write_text(json.dumps(config))
