"""Released models at their real sizes, as configs and tensors without data.

The names and shapes come from transformers' models, and owe nothing to our own site map. Where the
hub's files differ from what transformers would save, `tensors_of` follows the hub.
"""

import json
from copy import deepcopy

import torch
import transformers as hf
from transformers.core_model_loading import revert_weight_conversion

from lorafleet.models.checkpoint.base import Architecture, BaseCheckpoint
from lorafleet.models.checkpoint.files import Checkpoint
from lorafleet.models.checkpoint.tensorfile import Entry


def _layers(count, period, kind):
    kinds = [kind] * (period - 1) + ["full_attention"]
    return {"num_hidden_layers": count, "layer_types": kinds * (count // period)}


def _qwen_with_tower(model_type, first_token, deepstack, text):
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    vision |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
    vision |= {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": deepstack}
    return {
        "model_type": model_type,
        "text_config": text | {"model_type": f"{model_type}_text"},
        "vision_config": vision | {"model_type": model_type, "num_position_embeddings": 2304},
        "tie_word_embeddings": False,
        "vision_start_token_id": first_token,
        "vision_end_token_id": first_token + 1,
        "image_token_id": first_token + 3,
        "video_token_id": first_token + 4,
    }


_DELTA_NETS = {
    "head_dim": 256,
    "num_attention_heads": 16,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "full_attention_interval": 4,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
}


def _qwen3_5(model_type, layers, **sizes):
    rope = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
    rope |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    text = _DELTA_NETS | _layers(layers, 4, "linear_attention") | sizes
    text |= {"vocab_size": 248320, "rope_parameters": rope, "attn_output_gate": True}
    text |= {"mamba_ssm_dtype": "float32", "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    return _qwen_with_tower(model_type, 248053, [], text)


def _qwen3_vl(model_type, **sizes):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    text = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32, "rms_norm_eps": 1e-6}
    text |= {"max_position_embeddings": 262144, "rope_theta": 5_000_000, "rope_scaling": rope}
    return _qwen_with_tower(model_type, 151652, [8, 16, 24], text | sizes)


def _gemma4(model_type, layers, vision, audio, **sizes):
    full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    sliding = {"rope_type": "default", "rope_theta": 1e4}
    text = _layers(layers, 6, "sliding_attention") | {
        "model_type": f"{model_type}_text",
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
        "head_dim": 256,
        "global_head_dim": 512,
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }
    return {
        "model_type": model_type,
        "text_config": text | sizes,
        "vision_config": vision | {"model_type": f"{model_type}_vision"},
        "audio_config": audio and audio | {"model_type": f"{model_type}_audio"},
        "tie_word_embeddings": True,
        "boi_token_id": 255999,
        "eoi_token_id": 258882,
        "image_token_id": 258880,
        "audio_token_id": 258881,
        "video_token_id": 258884,
        "vision_soft_tokens_per_image": 280,
    }


_LARGE_GEMMA = {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
_LARGE_GEMMA_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "standardize": True,
}

CONFIGS = {
    "Qwen3.5-9B": _qwen3_5(
        "qwen3_5", 32, hidden_size=4096, intermediate_size=12288, num_key_value_heads=4
    ),
    "Qwen3.5-27B": _qwen3_5(
        "qwen3_5",
        64,
        hidden_size=5120,
        intermediate_size=17408,
        num_attention_heads=24,
        num_key_value_heads=4,
        linear_num_value_heads=48,
    ),
    "Qwen3.5-35B-A3B": _qwen3_5(
        "qwen3_5_moe",
        40,
        hidden_size=2048,
        num_key_value_heads=2,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "Qwen3-Next-80B-A3B": _DELTA_NETS
    | {
        "model_type": "qwen3_next",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5120,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.25,
        "rope_theta": 10_000_000,
        "rope_scaling": None,
        "tie_word_embeddings": False,
    },
    "Gemma 4 E4B": _gemma4(
        "gemma4",
        42,
        vision={"hidden_size": 768, "num_hidden_layers": 16, "use_clipped_linears": True},
        audio={"hidden_size": 1024, "num_hidden_layers": 12},
        hidden_size=2560,
        intermediate_size=10240,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_kv_shared_layers=18,
        hidden_size_per_layer_input=256,
        max_position_embeddings=131072,
        sliding_window=512,
    ),
    "Gemma 4 12B": _gemma4(
        "gemma4_unified",
        48,
        vision={"mm_embed_dim": 3840, "mm_posemb_size": 1120, "output_proj_dims": 3840},
        audio={"audio_embed_dim": 640},
        hidden_size=3840,
        intermediate_size=15360,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=1,
        **_LARGE_GEMMA,
    ),
    "Gemma 4 26B-A4B": _gemma4(
        "gemma4",
        30,
        vision=_LARGE_GEMMA_TOWER,
        audio=None,
        hidden_size=2816,
        intermediate_size=2112,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        **_LARGE_GEMMA,
    ),
    "Gemma 4 31B": _gemma4(
        "gemma4",
        60,
        vision=_LARGE_GEMMA_TOWER,
        audio=None,
        hidden_size=5376,
        intermediate_size=21504,
        num_attention_heads=32,
        num_key_value_heads=16,
        num_global_key_value_heads=4,
        **_LARGE_GEMMA,
    ),
    "gpt-oss-20b": _layers(24, 2, "sliding_attention")
    | {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "tie_word_embeddings": False,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "Qwen3-VL-8B": _qwen3_vl(
        "qwen3_vl",
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=36,
        num_key_value_heads=8,
    ),
    "Qwen3-VL-30B-A3B": _qwen3_vl(
        "qwen3_vl_moe",
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=48,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
}

_QWEN_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},
}
_GEMMA_PROCESSOR = {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280}


_TYPES = {"BF16": torch.bfloat16, "F32": torch.float32, "U8": torch.uint8}


def tensors_of(config):
    """The tensors of the hub's files by their names, on the meta device."""
    kind, text = config["model_type"], config.get("text_config", config)
    dense = {key: value for key, value in config.items() if key != "quantization_config"}
    parsed = hf.AutoConfig.for_model(**deepcopy(dense))
    auto = hf.AutoModelForImageTextToText if "text_config" in config else hf.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(parsed, dtype=torch.bfloat16)
    tensors = model.state_dict()
    if kind != "qwen3_5_moe":  # Its releases keep the experts fused, as they are in memory.
        tensors = revert_weight_conversion(model, tensors)
    if config["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    if "linear_num_value_heads" in text:
        tensors |= _drafter(tensors, text["hidden_size"])
    if text.get("num_kv_shared_layers"):
        tensors |= _unused_keys_and_values(tensors, text)
    for name, tensor in list(tensors.items()):
        is_fused = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        if is_fused and kind == "qwen3_vl_moe":
            tensors[name] = tensor.mT
        elif is_fused and kind == "gpt_oss":
            experts, inputs, outputs = tensors.pop(name).shape
            scales = tensor.new_empty(experts, outputs, inputs // 32, dtype=torch.uint8)
            tensors[f"{name}_scales"] = scales
            tensors[f"{name}_blocks"] = scales.new_empty(*scales.shape, 16)
        elif kind.startswith("qwen3_5") and name.endswith(("A_log", "linear_attn.norm.weight")):
            tensors[name] = tensor.float()
    return tensors


def _drafter(tensors, hidden):
    """Qwen's layer for predicting several tokens, which is shaped like layer 3."""
    layer = {
        "mtp.layers.0." + name.partition(".layers.3.")[2]: tensor
        for name, tensor in tensors.items()
        if ".layers.3." in name
    }
    norm = torch.empty(hidden, dtype=torch.bfloat16, device="meta")
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    own = {f"mtp.{name}.weight": norm for name in norms}
    return layer | own | {"mtp.fc.weight": norm.new_empty(hidden, 2 * hidden)}


def _unused_keys_and_values(tensors, text):
    """The weights that Gemma 4's files have for the layers that read another's cache."""
    kinds, name = text["layer_types"], "model.language_model.layers.{}.self_attn.{}.weight".format
    return {
        name(layer, module): tensors[name(kinds.index(kinds[layer]), module)]
        for layer in range(len(kinds) - text["num_kv_shared_layers"], len(kinds))
        for module in ("k_proj", "v_proj", "k_norm")
    }


class _HollowCheckpoint(Checkpoint):
    """A checkpoint with headers alone. Every value is 1, and takes no memory."""

    matrices_on = "cpu"
    """With "meta", the dense matrices have no values at all, so that loading copies nothing."""

    def __init__(self, tensors, canonical):
        spelled = {dtype: name for name, dtype in _TYPES.items()}
        self.entries = {
            canonical(key): Entry(None, key, tuple(tensor.shape), spelled[tensor.dtype], 0)
            for key, tensor in tensors.items()
        }

    def read(self, name):
        entry = self.entries[name]
        if len(entry.shape) == 2 and entry.dtype != "U8" and self.matrices_on == "meta":
            return torch.empty(entry.shape, dtype=_TYPES[entry.dtype], device="meta")
        return torch.ones((), dtype=_TYPES[entry.dtype]).expand(entry.shape)


def open_released(name, folder):
    """Write the model's config files to `folder`, and return it as a base, with its tensors."""
    config, tensors = CONFIGS[name], tensors_of(CONFIGS[name])
    (folder / "config.json").write_text(json.dumps(config))
    if config["model_type"].startswith("gemma4"):
        kind = "Gemma4Unified" if "unified" in config["model_type"] else "Gemma4"
        images = _GEMMA_PROCESSOR | {"image_processor_type": f"{kind}ImageProcessor"}
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": images}))
    elif "vision_config" in config:
        (folder / "preprocessor_config.json").write_text(json.dumps(_QWEN_PROCESSOR))
    canonical = Architecture(folder).site_map.canonical
    return BaseCheckpoint(folder, _HollowCheckpoint(tensors, canonical)), tensors
