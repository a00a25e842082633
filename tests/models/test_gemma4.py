"""Gemma 4's decoders against transformers, with adapters against PEFT."""

import shutil

import pytest
import tiny
import torch
from engines import driving
from peft import PeftModel
from transformers import AutoConfig, AutoModelForImageTextToText

from lorafleet.kernels.quantize import quantize
from lorafleet.kernels.reference import ReferenceBackend
from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, ModelError
from lorafleet.models.families.table import read_spec
from lorafleet.models.parallel import Parallelism
from lorafleet.worker.scheduler.scheduler import StepLimits

S, F = "sliding_attention", "full_attention"
PER_LAYER = "embed_tokens_per_layer"
COMMON = tiny.SIZES | {
    "head_dim": 16,
    "global_head_dim": 40,
    "sliding_window": 8,
    "final_logit_softcapping": 9.0,
    "rms_norm_eps": 1e-2,  # Large, so that a factor on the wrong side of a norm shows.
}
EDGE = COMMON | {
    "num_hidden_layers": 6,
    "layer_types": [S, F, S, F, S, F],
    "num_kv_shared_layers": 2,
    "num_key_value_heads": 1,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
}
LARGE = COMMON | {"layer_types": [S, F], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
}
EVERYWHERE = r".*(proj|projection|input_gate|embed_tokens.*|lm_head)"
ON_EDGE = {
    "dora": {"use_dora": True, "target_modules": EVERYWHERE, "modules_to_save": ["norm"]},
    "tables": {"modules_to_save": [*tiny.TABLES, PER_LAYER]},
    "rows": {"trainable_token_indices": {"embed_tokens": [5, 200], PER_LAYER: [9, 200]}},
    "grown": {"vocab_size": 340, "modules_to_save": [*tiny.TABLES, PER_LAYER]},
}


def scale_layers(base):
    """Give each layer a scalar of its own. It is a buffer, which `make_base` leaves at 1."""

    def edit(tensors):
        return {k: t * (0.6 + torch.rand(())) if "scalar" in k else t for k, t in tensors.items()}

    tiny.edit_tensors(base, edit, "model.safetensors")
    return base


def cases_for(root, family, fields, **adapters):
    base = scale_layers(tiny.make_base(root / "base", family, **fields))
    cases = {"base": (None, tiny.oracle(base))}
    for seed, (name, options) in enumerate(adapters.items()):
        folder = tiny.make_adapter(root / name, base, seed=seed, **options)
        cases[name] = folder, tiny.oracle(base, folder, options.get("vocab_size"))
    return base, cases


@pytest.fixture(scope="module")
def edge(tmp_path_factory):
    """A base like E2B, with every kind of adapter."""
    return cases_for(tmp_path_factory.mktemp("edge"), "gemma4_text", EDGE, **ON_EDGE)


@pytest.mark.slow
def test_per_layer_inputs_and_shared_caches_give_the_answers_of_peft(edge):
    assert tiny.wrong_answers(*edge, length=45, step=StepLimits(tokens=40)) == {}


@pytest.mark.slow
def test_quantizing_rounds_the_layers_to_four_bits_and_every_table_to_eight(edge):
    model = tiny.oracle(edge[0])
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.data = quantize(weight.data, 8 if "embed" in name else 4).decode()
    assert tiny.wrong_answers(edge[0], {"base": (None, model)}, ["cpu"], quantization="int4") == {}


@pytest.mark.triton
@pytest.mark.exhaustive
def test_the_triton_kernels_give_those_answers_too(edge):
    base, cases = edge
    some = {name: cases[name] for name in ("dora", "rows", "grown")}
    assert tiny.wrong_answers(base, some, ["triton"], length=11) == {}


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(3, 1), (2, 3)], ids=str)
def test_ranks_that_overlap_their_steps_give_those_answers_too(edge, sizes):
    assert tiny.wrong_answers(*edge, ["cpu"], parallelism=Parallelism(*sizes), overlap=True) == {}


@pytest.mark.slow
def test_a_prompt_skips_the_shared_layers_but_for_its_last_token(edge, monkeypatch):
    attended, attend = [], ReferenceBackend.attend

    def counting(self, qkv, attention, cache, batch, *others):
        attended.append(len(batch))
        attend(self, qkv, attention, cache, batch, *others)

    monkeypatch.setattr(ReferenceBackend, "attend", counting)
    base, cases = edge
    prompt = list(range(3, 53))
    with driving(base, kernels="reference", step=StepLimits(tokens=40)) as driver:
        [answer] = driver.run([driver.request(prompt, 1)])
    assert attended == [40] * 4 + [10] * 4 + [1] * 2
    assert list(answer.tokens) == tiny.greedy(cases["base"][1], prompt, 1)


@pytest.mark.slow
def test_added_tokens_without_per_layer_rows_take_those_that_resizing_gives(edge, tmp_path):
    base, _ = edge
    folder = tiny.make_adapter(tmp_path, base, vocab_size=324, modules_to_save=tiny.TABLES)
    model = tiny.load_model(base)
    model.resize_token_embeddings(324)
    cases = {"grown": (folder, PeftModel.from_pretrained(model, folder).eval())}
    assert tiny.wrong_answers(base, cases, ["cpu"], tolerance=1e-3) == {}
    assert read_adapter(folder, BaseCheckpoint(base)).mean_rows == 4


@pytest.mark.slow
def test_pairs_on_a_shared_layers_keys_or_on_the_audio_tower_are_dropped(edge, tmp_path):
    base = BaseCheckpoint(edge[0])
    folder = tiny.make_adapter(tmp_path, edge[0], target_modules=["k_proj"])
    sites = read_adapter(folder, base).weights.updates.keys()

    def copy_to(layer):
        return lambda held: (
            held
            | {
                key.replace(".2.", f".{layer}."): tensor
                for key, tensor in held.items()
                if ".2." in key
            }
        )

    audio = "base_model.model.model.embed_audio.embedding_projection"
    pair = {f"{audio}.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}
    tiny.edit_tensors(folder, lambda held: copy_to(4)(held) | pair)
    assert read_adapter(folder, base).weights.updates.keys() == sites
    tiny.edit_tensors(folder, copy_to(6))
    with pytest.raises(AdapterError, match="matches no module"):
        read_adapter(folder, base)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", ""])
def test_an_adapter_loads_under_any_trainers_prefix(edge, tmp_path, prefix):
    base, (saved, _) = BaseCheckpoint(edge[0]), edge[1]["dora"]
    folder = shutil.copytree(saved, tmp_path / "renamed")
    usual, theirs = "base_model.model.model.", f"base_model.model.{prefix}"
    tiny.edit_tensors(folder, lambda held: {k.replace(usual, theirs): t for k, t in held.items()})
    sites = [read_adapter(each, base).weights.updates.keys() for each in (folder, saved)]
    assert sites[0] == sites[1]


@pytest.mark.slow
def test_experts_beside_the_mlp_give_the_answers_of_peft_on_any_ranks(tmp_path):
    fields = LARGE | EXPERTS | {"hidden_size_per_layer_input": 0, "attention_bias": True}
    base, cases = cases_for(
        tmp_path,
        "gemma4_text",
        fields,
        dora={"use_dora": True, "modules_to_save": ["layernorm_1", "layernorm_2"]},
        experts={"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    )
    assert tiny.wrong_answers(base, cases) == {}
    assert tiny.wrong_answers(base, cases, ["cpu"], parallelism=Parallelism(2, 2)) == {}


@pytest.mark.slow
def test_a_first_stage_may_hold_only_the_embeddings(tmp_path):
    fields = LARGE | {"num_hidden_layers": 4, "layer_types": [S, F] * 2, "num_kv_shared_layers": 2}
    base, cases = cases_for(tmp_path, "gemma4_unified_text", fields, lora={})
    assert tiny.wrong_answers(base, cases, ["cpu"], parallelism=Parallelism(1, 2)) == {}


@pytest.mark.slow
def test_media_tokens_in_a_text_are_embedded_as_the_pad_token(tmp_path):
    ids = {"image_token_id": 319, "video_token_id": 318, "audio_token_id": 200}
    text = EDGE | {"pad_token_id": 7, "initializer_range": 0.15, "vocab_size_per_layer_input": 330}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("gemma4", text_config=text, **ids)
    )
    model.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert tiny.wrong_answers(tmp_path, {"base": (None, model.eval())}) == {}


def spec_of(**fields):
    return read_spec({"model_type": "gemma4_text"} | fields)


def test_both_spellings_of_the_full_layers_heads_describe_one_model():
    saved = AutoConfig.for_model("gemma4_text", **LARGE).to_dict()
    assert "global_head_dim" not in saved
    assert spec_of(**saved) == spec_of(**LARGE)
    heads = [(layer.mixer.kv_heads, layer.mixer.head_size) for layer in spec_of(**saved).layers]
    assert heads == [(2, 16), (1, 40)]


def test_layers_that_share_caches_are_in_one_stage():
    layers = {"num_hidden_layers": 35, "layer_types": [S, S, S, S, F] * 7}
    spec = spec_of(**layers, num_kv_shared_layers=20)
    stages = [shard.layers for shard in reversed(Parallelism(1, 3).shards(spec))]
    assert stages == [range(7), range(7, 13), range(13, 35)]
    with pytest.raises(ModelError, match="from 1 to 14 work"):
        Parallelism(1, 15).shards(spec)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("use_bidirectional_attention", "all"),
        ("vocab_size_per_layer_input", 300),
        ("num_kv_shared_layers", 5),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_its_field(field, value):
    with pytest.raises(ModelError, match=field):
        spec_of(**EDGE | {field: value})
