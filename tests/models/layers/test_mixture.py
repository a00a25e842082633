"""Bases with experts, in every form of checkpoint, with adapters that name single experts."""

import shutil

import pytest
import tiny
import torch
from engines import driving
from safetensors.torch import load_file

from benchmarks import quantizers
from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, ModelError
from lorafleet.models.parallel import Parallelism
from lorafleet.models.text.tokenizer import Tokenizers

CHECKPOINT, CONFIG = "model.safetensors", "adapter_config.json"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "head_dim": 16}
GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """A checkpoint with a module for each expert, as on the hub."""
    return tiny.make_base(tmp_path_factory.mktemp("apart"), "qwen3_moe", **EXPERTS)


@pytest.fixture(scope="module")
def fused(apart, tmp_path_factory):
    """The same model, as transformers 5 holds it in memory."""
    folder = shutil.copytree(apart, tmp_path_factory.mktemp("fused"), dirs_exist_ok=True)
    tiny.load_model(apart).bfloat16().save_pretrained(folder, save_original_format=False)
    names = load_file(folder / CHECKPOINT).keys()
    assert GATE_UP in names and not any(".experts.0." in name for name in names)
    return folder


@pytest.fixture(scope="module")
def on_all_experts(apart, tmp_path_factory):
    return tiny.make_adapter(tmp_path_factory.mktemp("all"), apart)


def on_single_experts(root, base, dora):
    """An adapter on some experts' modules, of mixed ranks and alphas, and its merged model.

    PEFT fuses the experts, and so cannot load it. The merged weights are what it computed before.
    """
    torch.manual_seed(1)
    ranks = {"0.gate_proj": 4, "2.gate_proj": 2, "3.gate_proj": 4, "1.up_proj": 4}
    ranks |= {"0.down_proj": 4, "1.down_proj": 4, "3.down_proj": 4}
    alphas = dict.fromkeys(ranks, 8) | {"1.down_proj": 3}
    weights = {name: values.float() for name, values in load_file(base / CHECKPOINT).items()}
    tensors = {}
    for layer in range(2):
        for suffix, rank in ranks.items():
            module = f"model.layers.{layer}.mlp.experts.{suffix}"
            weight = weights[f"{module}.weight"]
            a, b = 0.1 * torch.randn(rank, weight.shape[1]), 0.1 * torch.randn(len(weight), rank)
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weight += alphas[suffix] / rank * b @ a
            if dora:
                magnitude = tensors[f"{module}.lora_magnitude_vector"] = 1 + torch.rand(len(b))
                weight *= (magnitude / weight.norm(dim=1))[:, None]
    folder = tiny.make_adapter(root / "adapter", base, target_modules=["q_proj"])
    tiny.edit_tensors(folder, lambda _: tensors)
    patterns = {"rank_pattern": ranks, "alpha_pattern": alphas}
    targets = ["gate_proj", "up_proj", "down_proj"]
    tiny.edit_json(folder / CONFIG, target_modules=targets, use_dora=dora, **patterns)
    merged = shutil.copytree(base, root / "merged")
    tiny.edit_tensors(merged, lambda _: weights, CHECKPOINT)
    return folder, tiny.oracle(merged)


@pytest.mark.parametrize("tensor", [1, 2])
def test_a_fused_checkpoint_gives_the_answers_of_transformers_and_peft(
    tmp_path, apart, fused, on_all_experts, tensor
):
    cases = {
        "base": (None, tiny.oracle(fused)),
        "all": (on_all_experts, tiny.oracle(fused, on_all_experts)),
        "lora": on_single_experts(tmp_path / "lora", apart, dora=False),
        "dora": on_single_experts(tmp_path / "dora", apart, dora=True),
    }
    assert tiny.wrong_answers(fused, cases, parallelism=Parallelism(tensor)) == {}


def test_fusing_a_checkpoint_keeps_its_fingerprints(apart, fused):
    first, second = BaseCheckpoint(apart), BaseCheckpoint(fused)
    assert first.fingerprint == second.fingerprint
    assert first.layers_fingerprint() == second.layers_fingerprint()


def test_reading_one_expert_of_a_fused_checkpoint_takes_only_its_bytes(fused):
    base = BaseCheckpoint(fused)
    weight = base.stored(base.site_map.modules["model.layers.1.mlp.experts.2.up_proj"])
    assert weight.untyped_storage().nbytes() == 2 * weight.nbytes  # Its gate lies beside it.
    assert torch.equal(weight, load_file(fused / CHECKPOINT)[GATE_UP][2, 96:])


def test_a_fused_parameter_of_another_shape_is_refused(tmp_path, fused):
    base = shutil.copytree(fused, tmp_path / "base")
    tiny.edit_tensors(base, lambda saved: saved | {GATE_UP: saved[GATE_UP].mT}, CHECKPOINT)
    with pytest.raises(ModelError, match=r"gate_up_proj has the shape \[4, 64, 192\]"):
        BaseCheckpoint(base)


def test_a_file_whose_last_fused_expert_is_zeros_is_refused(tmp_path, fused):
    def cut_short(tensors):
        tensors[GATE_UP][-1] = 0
        return {name: values for name, values in tensors.items() if name <= GATE_UP}

    base = shutil.copytree(fused, tmp_path / "base")
    tiny.edit_tensors(base, cut_short, CHECKPOINT)
    with pytest.raises(ModelError, match=f"incomplete: from {GATE_UP} on"):
        BaseCheckpoint(base)


@pytest.mark.parametrize("tensor", [1, 3])
def test_experts_under_act_order_give_pefts_answers(tmp_path, apart, on_all_experts, tensor):
    twin, gptq = tmp_path / "twin", quantizers.gptq(4, 32, sym=False, act_order=True)
    base = quantizers.write(apart, tmp_path / "base", gptq, twin=twin)
    cases = {
        "all": (on_all_experts, tiny.oracle(twin, on_all_experts)),
        "dora": on_single_experts(tmp_path / "dora", twin, dora=True),
    }
    assert tiny.wrong_answers(base, cases, tolerance=1e-3, parallelism=Parallelism(tensor)) == {}


def test_quantizing_at_load_rounds_fused_and_separate_experts_alike(apart, fused):
    def logprobs(base, quantization):
        with driving(base, quantization=quantization, threads=1) as driver:
            (answer,) = driver.run([driver.request(range(3, 30), 0, score_prompt=True)])
        return torch.tensor(answer.logprobs)

    rounded = logprobs(fused, "int8")
    assert torch.equal(rounded, logprobs(apart, "int8"))
    assert 0 < (rounded - logprobs(apart, "none")).abs().median() < 0.05


def test_the_sites_that_each_packed_adapter_lists_do_not_grow_with_the_experts(tmp_path, apart):
    many = tiny.make_base(tmp_path, "qwen3_moe", **EXPERTS | {"num_experts": 16})
    assert len(BaseCheckpoint(many).site_map.sites) == len(BaseCheckpoint(apart).site_map.sites)


def test_the_report_sees_into_single_experts(tmp_path, apart):
    folder, _ = on_single_experts(tmp_path, apart, dora=True)
    report = inspect_adapter(folder, BaseCheckpoint(apart), str(apart), Tokenizers(apart), "auto")
    assert (report.features, report.lora_ranks) == (("lora", "dora", "expert_lora"), (2, 4))
    assert report.warnings == ()


def test_a_fused_pair_beside_a_single_experts_is_refused(tmp_path, apart, on_all_experts):
    module = "model.layers.0.mlp.experts.3.down_proj"
    pair = {
        f"{module}.lora_A.weight": torch.ones(4, 96),
        f"{module}.lora_B.weight": torch.ones(64, 4),
    }
    folder = shutil.copytree(on_all_experts, tmp_path / "adapter")
    tiny.edit_tensors(folder, lambda tensors: tensors | pair)
    with pytest.raises(AdapterError, match="another tensor adapts too"):
        read_adapter(folder, BaseCheckpoint(apart))
