"""Every kind of adapter and of layer on the Triton kernels, against PEFT."""

import pytest

tiny = pytest.importorskip("tiny", exc_type=ModuleNotFoundError)
layer_kinds = pytest.importorskip("layer_kinds")
pytestmark = pytest.mark.triton

GROWN = tiny.VOCAB_SIZE + 3
ADAPTERS = {
    "dora": {"use_dora": True, "bias": "all", "r": 20, "modules_to_save": ["norm"]},
    "table-dora": {"target_modules": ["v_proj", *tiny.TABLES], "use_dora": True},
    "tables": {"modules_to_save": tiny.TABLES, "vocab_size": GROWN},
    "rows": {"trainable_token_indices": {"embed_tokens": [9, 5], "lm_head": [200]}},
    "experts": {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]},
    "everywhere": {"modules_to_save": ["norm", "conv1d"]},
}
GEMMA = {"head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 20}
MODELS = {
    "qwen2": ({"tie_word_embeddings": False}, ["dora", "table-dora", "tables", "rows"]),
    "gemma2": (GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, ["dora"]),
    "qwen3_moe": (
        {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
        ["experts"],
    ),
    "qwen3_5_moe_text": ({}, ["everywhere"]),
}
FURTHER = {"gemma4_text": ({}, ["everywhere"]), "gpt_oss": ({}, ["everywhere", "experts"])}


@pytest.mark.parametrize(
    "family", [*MODELS, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in FURTHER)]
)
def test_adapters_in_one_batch_give_pefts_answers(tmp_path, family):
    fields, names = (MODELS | FURTHER)[family]
    base = layer_kinds.make_base(tmp_path / "base", family, **fields)
    cases = {"base": (None, tiny.oracle(base))}
    for seed, name in enumerate(names):
        folder = tiny.make_adapter(tmp_path / name, base, seed=seed, **ADAPTERS[name])
        cases[name] = folder, tiny.oracle(base, folder, ADAPTERS[name].get("vocab_size"))
    assert tiny.wrong_answers(base, cases, ["triton"], length=15) == {}
