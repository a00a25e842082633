"""Adapters on routers, shared experts and fused experts, in each family that has a new form."""

import pytest
import tiny

from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.parallel import Parallelism
from lorafleet.models.text.tokenizer import Tokenizers

pytestmark = pytest.mark.slow

QWEN = {
    "layer_types": ["full_attention"] * 2,
    "head_dim": 16,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,  # With this size, gate_up_proj is square.
    "shared_expert_intermediate_size": 40,
}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 16,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,  # With this size, down_proj is square.
}
FAMILIES = {
    "qwen3_5_moe_text": (QWEN, "gate", ["mlp.gate.weight", "shared_expert_gate.weight"]),
    "gemma4_text": (GEMMA, "router", ["router.proj.weight"]),
    "qwen3_next": (QWEN, "gate", ["gate.weight"]),
}


def report_on(folder, base):
    return inspect_adapter(folder, BaseCheckpoint(base), str(base), Tokenizers(base), "float32")


@pytest.mark.parametrize(
    "family",
    ["qwen3_5_moe_text", "gemma4_text", pytest.param("qwen3_next", marks=pytest.mark.exhaustive)],
)
def test_routers_and_experts_give_pefts_answers_on_tensor_ranks(tmp_path, family):
    fields, router, parameters = FAMILIES[family]
    base = tiny.make_base(tmp_path / "base", family, **fields)
    fused, attention = ["experts.gate_up_proj", "experts.down_proj"], {"target_modules": ["q_proj"]}
    patterns = {"rank_pattern": {fused[1]: 2, parameters[0]: 3}, "alpha_pattern": {fused[0]: 3}}
    adapters = {
        "all_linear": {},
        "parameters": attention | patterns | {"target_parameters": fused + parameters},
        "gate_up": attention | {"target_parameters": fused[:1]},
        "down": attention | {"target_parameters": fused[1:]},
        "whole_experts": attention | {"modules_to_save": ["experts"]},
        "whole": attention | {"modules_to_save": [router]},
    }
    cases, reports = {}, {}
    for name, options in adapters.items():
        folder = tiny.make_adapter(tmp_path / name, base, **options)
        cases[name], reports[name] = (folder, tiny.oracle(base, folder)), report_on(folder, base)
    assert tiny.wrong_answers(base, cases, parallelism=Parallelism(2)) == {}
    whole = reports["whole"]
    assert (whole.features, whole.lora_ranks) == (("lora", "whole_routers"), (4,))
