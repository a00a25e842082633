"""Each family against transformers, with adapters against PEFT."""

import json
import re
import shutil

import pytest
import tiny
import torch
from engines import driving
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.checkpoint.hub import locate_model
from lorafleet.models.errors import AdapterError, ModelError
from lorafleet.models.families.table import FAMILIES
from lorafleet.models.layers.rope import ROPE_TYPES

pytestmark = pytest.mark.slow

CHECKPOINT = "model.safetensors"
TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
GEMMA = {"head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 20}
GEMMA3 = GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 16}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


MODELS = {
    "llama-sharded": ("llama", {"shard": "60KB", "dtype": torch.float32}),
    "llama-tied-llama3": ("llama", {"tie_word_embeddings": True, **rope("llama3", **LLAMA3)}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16}),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-yarn": ("llama", rope("yarn", factor=16.0, **TRAINED)),
    "llama-dynamic": ("llama", rope("dynamic", factor=2.0)),
    "llama-awkward": (
        "llama",
        {"hidden_size": 42, "intermediate_size": 53, "head_dim": 10, "vocab_size": 333}
        | {"num_attention_heads": 3, "num_key_value_heads": 1},
    ),
    # transformers ignores this factor in most families.
    "mistral": ("mistral", {"sliding_window": 8, **rope("default", partial_rotary_factor=0.5)}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 24, "attention_bias": True}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "phi3": ("phi3", {"sliding_window": 12, **rope("default", partial_rotary_factor=0.75)}),
}


def peft_cases(root, base, **adapters):
    cases = {"base": (None, tiny.oracle(base))}
    for seed, (name, options) in enumerate(adapters.items()):
        folder = tiny.make_adapter(root / name, base, seed=seed, **options)
        cases[name] = folder, tiny.oracle(base, folder)
    return cases


def rename(*pairs):
    def renamed(key):
        for old, new in pairs:
            key = re.sub(old, new, key)
        return key

    return lambda tensors: {renamed(key): tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize("name", MODELS)
def test_family_and_its_adapter_give_the_answers_of_transformers(tmp_path, name):
    family, fields = MODELS[name]
    base = tiny.make_base(tmp_path / "base", family, **fields)
    rich = {"use_dora": True, "bias": "all", "modules_to_save": ["norm", "lm_head"]}
    assert tiny.wrong_answers(base, peft_cases(tmp_path, base, rich=rich)) == {}


def test_gemma_scales_an_adapters_embedding_as_it_does_its_own(tmp_path):
    base = tiny.make_base(tmp_path / "base", "gemma3_text", **GEMMA3)
    cases = peft_cases(
        tmp_path,
        base,
        lora={"target_modules": tiny.TABLES},
        dora={"target_modules": tiny.TABLES, "use_dora": True},
        rows={"trainable_token_indices": [9, 5]},
        whole={"modules_to_save": ["embed_tokens", "q_norm"]},
    )
    assert tiny.wrong_answers(base, cases) == {}
    assert tiny.wrong_answers(base, cases, tolerance=0.15, dtype="auto") == {}


@pytest.mark.parametrize(
    ("name", "dropped", "old"),
    [
        (
            "llama-tied-llama3",
            [],
            {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        ),
        (
            "llama-linear",
            ["head_dim", "mlp_bias", "attention_bias"],
            {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        ),
        ("qwen2-window", ["layer_types"], {"rope_theta": 1e4, "rope_scaling": None}),
        ("gemma", ["tie_word_embeddings"], {"hidden_act": "gelu", "hidden_activation": None}),
        ("gemma2", ["tie_word_embeddings", "layer_types"], {"rope_theta": 1e4}),
        (
            "gemma3",
            ["tie_word_embeddings", "layer_types", "_sliding_window_pattern"],
            {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 2},
        ),
        ("phi3", [], {"rope_theta": 500.0, "partial_rotary_factor": 0.75}),
    ],
)
def test_config_from_transformers_4_describes_the_same_model(tmp_path, name, dropped, old):
    base = tiny.make_base(tmp_path, MODELS[name][0], **MODELS[name][1])
    spec = BaseCheckpoint(base).spec
    dropped = [*dropped, "rope_parameters", "dtype"]
    tiny.edit_json(base / "config.json", *dropped, torch_dtype="bfloat16", **old)
    assert BaseCheckpoint(base).spec == spec


def test_qwen2_window_is_idle_unless_switched_on(tmp_path, untied_base):
    base = shutil.copytree(untied_base, tmp_path / "base")
    tiny.edit_json(base / "config.json", "layer_types", sliding_window=8, max_window_layers=0)
    assert [layer.mixer.window for layer in BaseCheckpoint(base).spec.layers] == [None, None]


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_longrope_is_right_before_across_and_after_its_switch(tmp_path, kernels):
    factors = {"short_factor": [1.0, 1.1] * 4, "long_factor": [2.0, 5.0] * 4}
    base = tiny.make_base(tmp_path, "phi3", **TRAINED, **rope("longrope", **factors, **TRAINED))
    model = tiny.oracle(base)
    with driving(base, kernels=kernels, threads=1) as driver:
        requests = [driver.request(range(3, 3 + length), 6) for length in (20, 30, 40)]
        answers = driver.run(requests)
    for request, answer in zip(requests, answers, strict=True):
        ids = [*request.prompt, *answer.tokens]
        # Each step is its own pass, because the length decides the frequencies of all tokens.
        with torch.no_grad():
            expected = [
                model(torch.tensor([ids[:end]])).logits[0, -1].log_softmax(-1)[ids[end]].item()
                for end in range(len(request.prompt), len(ids))
            ]
        assert answer.logprobs == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize(
    "fields",
    [{"norm_topk_prob": True}, {"mlp_only_layers": [0], "moe_intermediate_size": 32}],
    ids=["all-sparse", "one-dense-layer"],
)
def test_lora_on_fused_experts_and_router_gives_pefts_answer(tmp_path, fields):
    base = tiny.make_base(tmp_path / "base", "qwen3_moe", **EXPERTS | fields)
    both = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"]
    patterns = {
        "rank_pattern": {"experts.down_proj": 2, "gate.weight": 3},
        "alpha_pattern": {"experts.gate_up_proj": 3, "gate.weight": 5},
    }
    cases = peft_cases(
        tmp_path,
        base,
        all_linear={},
        patterns={"target_modules": ["q_proj"], "target_parameters": both, **patterns},
        down={"target_modules": [], "target_parameters": both[1:2], "use_rslora": True},
        gate_up={"target_modules": [], "target_parameters": both[:1]},
        by_old_names={"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]},
    )
    assert tiny.wrong_answers(base, cases) == {}


def test_lora_saved_for_each_expert_gives_pefts_answer(tmp_path):
    base = tiny.make_base(tmp_path / "base", "qwen3_moe", **EXPERTS)
    folder = tiny.make_adapter(tmp_path / "adapter", base, target_modules=["q_proj"])
    pairs = {}
    for key, weight in load_file(base / CHECKPOINT).items():
        if ".mlp." in key:
            module = f"base_model.model.{key.removesuffix('.weight')}"
            pairs[f"{module}.lora_A.weight"] = 0.1 * torch.randn(4, weight.shape[1])
            pairs[f"{module}.lora_B.weight"] = 0.1 * torch.randn(len(weight), 4)
    tiny.edit_tensors(folder, lambda _: pairs)
    targets = ["gate", "gate_proj", "up_proj", "down_proj"]
    tiny.edit_json(folder / "adapter_config.json", "target_parameters", target_modules=targets)
    assert any(".experts.3.up_proj." in key for key in pairs)
    assert tiny.wrong_answers(base, {"adapter": (folder, tiny.oracle(base, folder))}) == {}


def test_internlm2_and_lora_on_its_interleaved_wqkv_equal_the_same_llama(tmp_path):
    base = tiny.make_base(tmp_path / "base")
    folder = tiny.make_adapter(tmp_path / "adapter", base, modules_to_save=tiny.TABLES)
    # A fused module has one A.
    tiny.edit_tensors(
        folder, lambda t: {k: t[re.sub("[kv]_proj.lora_A", "q_proj.lora_A", k)] for k in t}
    )
    cases = {"base": (None, tiny.oracle(base)), "adapter": (folder, tiny.oracle(base, folder))}

    def convert(tensors):
        for key in [key for key in tensors if "q_proj" in key]:
            parts = [tensors.pop(key.replace("q_proj", f"{x}_proj")) for x in "qkv"]
            fused = torch.cat([part.unflatten(0, (2, -1)) for part in parts], 1).flatten(0, 1)
            tensors[key] = parts[0] if "lora_A" in key else fused
        return rename(
            ("self_attn.q_proj", "attention.wqkv"),
            ("self_attn.o_proj", "attention.wo"),
            ("mlp.gate_proj", "feed_forward.w1"),
            ("mlp.down_proj", "feed_forward.w2"),
            ("mlp.up_proj", "feed_forward.w3"),
            ("input_layernorm", "attention_norm"),
            ("post_attention_layernorm", "ffn_norm"),
            ("embed_tokens", "tok_embeddings"),
            ("lm_head", "output"),
        )(tensors)

    intern = shutil.copytree(base, tmp_path / "intern")
    tiny.edit_tensors(intern, convert, CHECKPOINT)
    tiny.edit_tensors(folder, convert)
    tiny.edit_json(folder / "adapter_config.json", modules_to_save=["tok_embeddings", "output"])
    tiny.edit_json(
        intern / "config.json",
        "rope_parameters",
        model_type="internlm2",
        architectures=["InternLM2ForCausalLM"],
        auto_map={"AutoConfig": "configuration_internlm2.InternLM2Config"},
        bias=False,
        rope_theta=10000,
        rope_scaling={"type": "dynamic", "factor": 2.0},
    )
    assert tiny.wrong_answers(intern, cases) == {}


@pytest.fixture(scope="module")
@torch.no_grad()
def multimodal(tmp_path_factory):
    """A Gemma 3 with a vision tower, and an adapter on every linear layer, trained on text."""
    root = tmp_path_factory.mktemp("multimodal")
    tower = {"hidden_size": 16, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3", text_config=tiny.SIZES | GEMMA3, vision_config=tower, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        weight.normal_(std=0.15)
    model.save_pretrained(root / "base")

    def load():
        return AutoModelForImageTextToText.from_pretrained(root / "base").eval()

    options = LoraConfig(target_modules="all-linear", use_dora=True, modules_to_save=["lm_head"])
    trained = get_peft_model(load(), options)
    for name, weight in trained.named_parameters():
        if weight.requires_grad and "vision_tower" not in name:
            weight += 0.06 * torch.randn_like(weight)
    trained.save_pretrained(root / "adapter")
    return root, load(), PeftModel.from_pretrained(load(), root / "adapter").eval()


@pytest.mark.parametrize("old_base", [False, True])
def test_multimodal_gemma3_serves_text_under_older_and_newer_names(tmp_path, multimodal, old_base):
    root, plain, adapted = multimodal
    base = shutil.copytree(root / "base", tmp_path / "base")
    to_new = rename(
        (r"^language_model\.model\.", "model.language_model."), ("^(vision|multi)", r"model.\1")
    )
    to_old = rename(
        (r"model\.language_model\.", "language_model.model."),
        (r"model\.(vision|multi)", r"\1"),
        ("lm_head", "language_model.lm_head"),
    )
    tiny.edit_tensors(base, lambda t: to_old(to_new(t)) if old_base else to_new(t), CHECKPOINT)
    old = shutil.copytree(root / "adapter", tmp_path / "old")
    tiny.edit_tensors(old, to_old)
    cases = {"base": (None, plain), "new": (root / "adapter", adapted), "old": (old, adapted)}
    assert tiny.wrong_answers(base, cases) == {}


def test_trained_vision_tower_is_refused(tmp_path, multimodal):
    folder = shutil.copytree(multimodal[0] / "adapter", tmp_path / "adapter")
    tiny.edit_tensors(folder, lambda tensors: {k: v + 0.1 for k, v in tensors.items()})
    with pytest.raises(AdapterError, match=r"vision_tower.* changes the vision tower"):
        read_adapter(folder, BaseCheckpoint(multimodal[0] / "base"))


@pytest.mark.parametrize("differs", [False, True])
def test_stray_head_in_a_tied_checkpoint_is_read_as_transformers_does(tmp_path, caplog, differs):
    base = tiny.make_base(tmp_path / "base", "gemma", head_dim=16)

    def add_head(tensors):
        table = tensors["model.embed_tokens.weight"]
        return tensors | {"lm_head.weight": table.flip(0) if differs else table}

    tiny.edit_tensors(base, add_head, CHECKPOINT)
    assert BaseCheckpoint(base).tied != differs
    assert ("saved values differ" in caplog.text) == differs
    assert tiny.wrong_answers(base, peft_cases(tmp_path, base, plain={})) == {}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "gpt2"}, ["gpt2", *FAMILIES]),
        ({"model_type": None}, FAMILIES),
        (rope("spiral"), ["spiral", *ROPE_TYPES]),
        ({"layer_types": ["full_attention", "linear_attention"]}, ["linear_attention", "sliding_"]),
        ({"hidden_act": "relu"}, ["relu", "silu"]),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, ["does not generate text"]),
        ({"is_causal": False}, ["is_causal", "cannot generate text"]),
        ({"architectures": 3}, ["not a valid qwen2 config"]),
        ({"hidden_size": "wide"}, ["not a valid qwen2 config"]),
        ({"intermediate_size": 80}, ["gate_proj", "[96, 64]", "[80, 64]"]),
        ({"model_type": "qwen3", "head_dim": 16}, ["lacks", "q_norm"]),
    ],
)
def test_unsupported_base_is_refused_at_start(tmp_path, untied_base, fields, words):
    base = shutil.copytree(untied_base, tmp_path / "base")
    tiny.edit_json(base / "config.json", **fields)
    with pytest.raises(ModelError) as refusal:
        BaseCheckpoint(base)
    assert [word for word in words if word not in str(refusal.value)] == []


def test_missing_shard_is_named(tmp_path):
    base = tiny.make_base(tmp_path, shard="60KB")
    shard = min(json.loads((base / f"{CHECKPOINT}.index.json").read_text())["weight_map"].values())
    (base / shard).unlink()
    with pytest.raises(ModelError, match=shard):
        BaseCheckpoint(base)


def test_folder_is_served_as_it_is_and_has_no_revisions(untied_base):
    assert locate_model(str(untied_base)) == untied_base.resolve()
    with pytest.raises(ModelError, match="--revision"):
        locate_model(str(untied_base), "main")
    with pytest.raises(ModelError, match="neither a folder nor a model"):
        locate_model(str(untied_base / "absent"))
