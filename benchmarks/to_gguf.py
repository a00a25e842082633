"""Write plain Llama models (SmolLM2 tokenizer) and plain LoRA adapters as GGUF."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


@cache
def _names(layers: int) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)


def _name(name: str, config: dict[str, Any]) -> str:
    names = _names(config["num_hidden_layers"])
    mapped: str | None = names.get_name(name, try_suffixes=(".weight",))
    if mapped is None:
        raise ValueError(f"no GGUF name for {name}")
    return mapped


def _rotary_order(name: str, rows: torch.Tensor, config: dict[str, Any]) -> torch.Tensor:
    """Interleave the two halves of each q and k head: llama.cpp rotates adjacent rows."""
    if "q_proj" not in name and "k_proj" not in name:
        return rows
    heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
    low, high = torch.unflatten(rows, 0, (heads, -1)).chunk(2, dim=1)
    return torch.stack((low, high), dim=2).flatten(0, 2)


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, model: Path, config: dict[str, Any]) -> None:
    tokenizer = _read(model / "tokenizer.json")
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    by_id = {i: text for text, i in (tokenizer["model"]["vocab"] | added).items()}
    tokens = [by_id.get(i, f"[PAD{i}]") for i in range(config["vocab_size"])]
    merges = tokenizer["model"]["merges"]
    kind = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kind.CONTROL if t in added else kind.NORMAL for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def write_model(model: Path, target: Path) -> None:
    """Write the model in F16, ready for llama-quantize."""
    config = _read(model / "config.json")
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError("only Llama models without RoPE scaling can be converted")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, model, config)
    for shard in sorted(model.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            rows = _rotary_order(name, tensor, config)
            rows = rows.half() if rows.ndim == 2 else rows.float()
            writer.add_tensor(_name(name, config), rows.numpy())
    _finish(writer)


def write_adapter(model: Path, adapter: Path, target: Path) -> None:
    """Write the adapter in F16."""
    config = _read(model / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", _read(adapter / "adapter_config.json")["lora_alpha"])
    for key, tensor in load_file(adapter / "adapter_model.safetensors").items():
        module, factor, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        rows = _rotary_order(module, tensor, config) if factor == "lora_B" else tensor
        writer.add_tensor(f"{_name(module, config)}.weight.{factor.lower()}", rows.half().numpy())
    _finish(writer)
