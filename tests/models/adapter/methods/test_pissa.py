"""PiSSA and OLoRA, unconverted, against PEFT's own reloading of them."""

import shutil
from pathlib import Path

import pytest
import tiny
from peft import AdaLoraConfig, get_peft_model

from lorafleet.models.adapter.folder import STARTS_FILE
from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.adapter.starts.file import pack_starts
from lorafleet.models.adapter.starts.finder import StartingPairs
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError

CONFIG = "adapter_config.json"
FIXTURES = Path(__file__).parents[3] / "fixtures"
PATTERNS = {"rank_pattern": {"k_proj": 40, "up_proj": 2}, "alpha_pattern": {"v_proj": 3}}
OPTIONS = {
    "patterns": {"use_rslora": True, **PATTERNS},  # k_proj has 32 rows.
    "dora": {"use_dora": True, "modules_to_save": ["norm"]},
    "tables": {"target_modules": ["o_proj", *tiny.TABLES]},
}


def with_starts(folder, base):
    """Add the starting pairs to a folder, as registration does."""
    base = BaseCheckpoint(base)
    pairs, starts = StartingPairs(base), read_new_adapter(folder, base).starts
    (folder / STARTS_FILE).write_bytes(pack_starts({s.key: pairs.find(s) for s in starts}))
    return folder


def case(folder, base, init, dropped="nothing", **options):
    tiny.make_adapter(folder, base, init_lora_weights=init, **options)
    tiny.edit_tensors(folder, lambda saved: {k: t for k, t in saved.items() if dropped not in k})
    return with_starts(folder, base), tiny.oracle(base, folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_answers_are_those_of_peft_after_reloading(tmp_path, untied_base, tied_base, init):
    cases = {name: case(tmp_path / name, untied_base, init, **o) for name, o in OPTIONS.items()}
    cases["bare head"] = case(tmp_path / "a", untied_base, init, "base_layer", **OPTIONS["tables"])
    cases["target without keys"] = case(tmp_path / "b", untied_base, init, "layers.0.")
    assert tiny.wrong_answers(untied_base, cases, backends=["cpu"]) == {}
    tied = {"tables": case(tmp_path / "c", tied_base, init, **OPTIONS["tables"])}
    assert tiny.wrong_answers(tied_base, tied, backends=["cpu"]) == {}


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_fused_modules_routers_and_narrow_layers_are_as_in_peft(tmp_path, init):
    sizes = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes |= {"head_dim": 16, "shared_expert_intermediate_size": 40}
    layers = ["linear_attention", "full_attention"]
    base = tiny.make_base(tmp_path / "base", "qwen3_5_moe_text", layer_types=layers, **sizes)
    options = {
        "target_modules": ["in_proj_qkv", "in_proj_a", "q_proj", "shared_expert_gate"],
        "target_parameters": ["mlp.gate.weight"],
        "rank_pattern": {"gate.weight": 2},
    }
    cases = {init: case(tmp_path / "adapter", base, init, **options)}
    assert tiny.wrong_answers(base, cases, backends=["cpu"]) == {}


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_a_small_change_survives_rounding_to_16_bits(tmp_path, untied_base, init):
    options = {"init_lora_weights": init, "target_modules": ["down_proj"], "noise": 1e-3}
    folder = with_starts(tiny.make_adapter(tmp_path, untied_base, **options), untied_base)
    updates = read_adapter(folder, BaseCheckpoint(untied_base)).weights.updates
    assert len(updates) == 2
    for update in updates.values():
        exact, rounded = (
            update.b @ update.a,
            update.b.bfloat16().float() @ update.a.bfloat16().float(),
        )
        assert (rounded - exact).norm() < 0.01 * exact.norm()


def test_what_peft_cannot_reload_is_refused(tmp_path, tied_base):
    base = BaseCheckpoint(tied_base)
    folder = tiny.make_adapter(tmp_path, tied_base, target_modules=["q_proj", "lm_head"])
    for fields, reason in [
        ({"init_lora_weights": "PiSSA"}, "rewritten base"),
        ({"init_lora_weights": "pissa", "lora_alpha": -8}, "the scale -2"),
        ({"init_lora_weights": "olora", "r": 5}, "the rank 5"),
    ]:
        tiny.edit_json(folder / CONFIG, **fields)
        with pytest.raises(AdapterError, match=reason):
            read_new_adapter(folder, base)
    tiny.edit_json(folder / CONFIG, r=4)
    tiny.edit_tensors(folder, lambda saved: {k: t for k, t in saved.items() if "lora" in k})
    with pytest.raises(AdapterError, match="save_embedding_layers=True"):
        read_new_adapter(folder, base)
    tiny.edit_tensors(folder, lambda saved: {k: t for k, t in saved.items() if "q_proj" in k})
    with pytest.raises(AdapterError, match="target_modules name the head"):
        read_new_adapter(folder, base)


@pytest.mark.filterwarnings("ignore")
def test_adalora_subtracts_nothing_whatever_its_config_names(tmp_path, untied_base):
    config = AdaLoraConfig(target_modules=["q_proj"], init_lora_weights="pissa", total_step=9)
    model = get_peft_model(tiny.load_model(untied_base), config)
    model.save_pretrained(tmp_path)
    assert tiny.logprobs(model, [1, 5, 9]) == tiny.logprobs(tiny.oracle(untied_base), [1, 5, 9])
    assert read_new_adapter(tmp_path, BaseCheckpoint(untied_base)).starts == []


def test_of_quantized_checkpoints_only_one_that_peft_would_quantize_again_is_refused(tmp_path):
    def starts(fixture, init):
        folder = shutil.copytree(
            FIXTURES / fixture / "adapters/all-linear", tmp_path / fixture / init
        )
        tiny.edit_json(folder / CONFIG, init_lora_weights=init)
        return read_new_adapter(folder, BaseCheckpoint(FIXTURES / fixture / "model")).starts

    assert starts("ct-fp8-dynamic", "olora") and starts("bnb-nf4-double", "pissa")
    with pytest.raises(AdapterError, match=r"olora.*bitsandbytes quantized"):
        starts("bnb-nf4-double", "olora")
