"""Qwen3.5 and Qwen3-Next against transformers, with adapters against PEFT."""

import re
import shutil

import pytest
import tiny
import torch
from engines import driving

from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError
from lorafleet.models.parallel import Parallelism
from lorafleet.worker.scheduler.scheduler import StepLimits

pytestmark = pytest.mark.slow

DENSE = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
EXPERTS = DENSE | {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
MODELS = {
    "qwen3_5_text": DENSE | {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3_5_moe_text": EXPERTS | {"linear_conv_kernel_dim": 3},
    "qwen3_next": EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
}
ADAPTERS = {
    "plain": {"use_rslora": True},
    "rich": {
        "target_modules": r".*(_attn\..*proj.*|shared_expert_gate)",
        "use_dora": True,
        "bias": "all",
        "modules_to_save": ["norm", "conv1d", "lm_head"],
    },
    "biased": {"target_modules": r".*linear_attn\..*proj.*", "lora_bias": True},
    "whole": {"target_modules": ["q_proj"], "modules_to_save": ["linear_attn"]},
}


def slow_decay(tensors):
    """With transformers' own rates a state lasts for a token or two, which would hide faults."""
    return {key: tensor - 4 if "A_log" in key else tensor for key, tensor in tensors.items()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a family's base and its cases, each made once."""
    families = {}

    def make(family):
        if family not in families:
            root = tmp_path_factory.mktemp(family)
            base = tiny.make_base(root / "base", family, **MODELS[family])
            tiny.edit_tensors(base, slow_decay, "model.safetensors")
            cases = {"base": (None, tiny.oracle(base))}
            for name, options in ADAPTERS.items():
                folder = tiny.make_adapter(root / name, base, **options)
                read_new_adapter(folder, BaseCheckpoint(base))
                cases[name] = folder, tiny.oracle(base, folder)
            families[family] = base, cases
        return families[family]

    return make


@pytest.mark.parametrize("family", MODELS)
def test_family_and_its_adapters_give_the_answers_of_transformers_in_chunks(made, family):
    assert tiny.wrong_answers(*made(family), length=45, step=StepLimits(37, 4)) == {}


@pytest.mark.parametrize(
    ("family", "tensor", "pipeline"), [("qwen3_5_text", 3, 1), ("qwen3_next", 2, 3)]
)
def test_ranks_give_the_same_answers_even_if_they_share_a_key_head(made, family, tensor, pipeline):
    sizes = Parallelism(tensor, pipeline)
    assert tiny.wrong_answers(*made(family), backends=["cpu"], parallelism=sizes) == {}


def test_quantizing_at_load_gives_one_model_on_any_number_of_ranks(made):
    base, cases = made("qwen3_next")
    found = []
    for tensor in (1, 3):
        with driving(base, quantization="int8", parallelism=Parallelism(tensor)) as driver:
            found.append(tiny.deviations(driver, {"base": cases["base"]}, count=1)["base"])
    assert found[0] == pytest.approx(found[1], abs=1e-3)
    assert 1e-3 < found[0] < 0.5


def test_tinkers_pairs_each_adapt_their_part_of_the_fused_projection(made, tmp_path):
    base, _ = made("qwen3_5_text")
    options = {"r": 6, "lora_alpha": 12, "target_modules": ["in_proj_qkv"]}
    fused = tiny.make_adapter(tmp_path / "fused", base, **options)
    rows = {"q": slice(0, 24), "k": slice(24, 48), "v": slice(48, None)}
    ranks = {"q": slice(0, 2), "k": slice(2, 4), "v": slice(4, 6)}

    def block_diagonal(tensors):
        kept = torch.zeros(168, 6)
        for part in rows:
            kept[rows[part], ranks[part]] = 4
        return {key: t * kept if "lora_B" in key else t for key, t in tensors.items()}

    def apart(tensors):
        return {
            key.replace("qkv", part): t[rows[part], ranks[part]] if "_B" in key else t[ranks[part]]
            for key, t in tensors.items()
            for part in rows
        }

    tiny.edit_tensors(fused, block_diagonal)
    tinker = shutil.copytree(fused, tmp_path / "tinker")
    tiny.edit_json(tinker / "adapter_config.json", r=2, lora_alpha=4, target_modules="all-linear")
    both = shutil.copytree(tinker, tmp_path / "both")
    tiny.edit_tensors(tinker, apart)
    read_new_adapter(tinker, BaseCheckpoint(base))
    cases = {"tinker": (tinker, tiny.oracle(base, fused))}
    assert tiny.wrong_answers(base, cases, backends=["cpu"], parallelism=Parallelism(2)) == {}

    tiny.edit_tensors(both, lambda tensors: tensors | apart(tensors))
    tiny.edit_json(both / "adapter_config.json", rank_pattern={"in_proj_qkv": 6})
    with pytest.raises(AdapterError, match="another tensor adapts too"):
        read_new_adapter(both, BaseCheckpoint(base))


def test_pairs_on_the_layers_for_speculative_decoding_are_dropped_as_in_peft(made, tmp_path):
    base, cases = made("qwen3_5_text")
    saved = cases["biased"][0]
    folder, name = shutil.copytree(saved, tmp_path / "mtp"), "base_model.model.mtp.fc"
    pair = {f"{name}.lora_A.weight": torch.ones(4, 128), f"{name}.lora_B.weight": torch.ones(64, 4)}
    tiny.edit_tensors(folder, lambda tensors: tensors | pair)
    found, expected = (read_new_adapter(f, BaseCheckpoint(base)).weights for f in (folder, saved))
    assert found.updates.keys() == expected.updates.keys()


def test_lora_on_the_convolution_does_nothing_in_peft_and_is_refused(made, tmp_path):
    base, cases = made("qwen3_5_text")
    with pytest.warns(UserWarning, match="groups"):
        folder = tiny.make_adapter(tmp_path, base, r=168, target_modules=["conv1d"])
        adapted = tiny.oracle(base, folder)
    ids = torch.tensor([[5, 6, 7]])
    logits = (model(input_ids=ids, use_cache=False).logits for model in (adapted, cases["base"][1]))
    assert torch.equal(*logits)
    with pytest.raises(AdapterError, match=re.escape("took no part in training")):
        read_new_adapter(folder, BaseCheckpoint(base))
