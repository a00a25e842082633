"""IA3, AdaLoRA, LN tuning and whole linear layers give PEFT's answers, or are refused."""

from pathlib import Path

import pytest
import tiny
import torch
import towers
from peft import AdaLoraConfig, IA3Config, LNTuningConfig, LoraConfig, get_peft_model

from lorafleet.kernels.quantize import quantize
from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError
from lorafleet.models.parallel import Parallelism
from lorafleet.models.text.tokenizer import Tokenizers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

CONFIG = "adapter_config.json"
LAYER = "base_model.model.model.layers.1"
LINEARS = r".*(_proj(_[a-z]+)?|\.proj|_gate|projection|lm_head)"
NORMS = r".*(?<!v_)(?<!router\.)norm(_\d)?"  # PEFT fails on Gemma 4's norms without a weight.

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
DELTA_NET = dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16)
DELTA_NET |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2)
DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "phi3": {},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8},
    "qwen3_next": EXPERTS | DELTA_NET | {"shared_expert_intermediate_size": 40},
    "qwen3_5_text": DELTA_NET | {"head_dim": 16},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 16},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        **dict.fromkeys(("head_dim", "global_head_dim", "hidden_size_per_layer_input"), 16),
        "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
        **{"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2},
        "moe_intermediate_size": 32,
    },
}


def ia3(targets, feedforward, **options):
    return IA3Config(target_modules=targets, feedforward_modules=feedforward, **options)


def adalora(targets="all-linear", **options):
    return AdaLoraConfig(target_modules=targets, init_r=4, total_step=9, **options)


def saving(*modules, **options):
    return LoraConfig(r=2, target_modules=["lm_head"], modules_to_save=modules, **options)


@torch.no_grad()
def make(folder, base, config, load=tiny.load_model):
    """Save an adapter with noise in all that PEFT trains. Some gains are zero or negative."""
    torch.manual_seed(0)
    config.task_type = "CAUSAL_LM"
    model = get_peft_model(load(base), config)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight += (0.3 if "lora_E" in name or "ia3" in name else 0.06) * torch.randn_like(
                weight
            )
        if "ia3" in name:
            weight.view(-1)[1:3] = torch.tensor([0, -0.5])[: weight.numel() - 1]
    if isinstance(config, AdaLoraConfig) and config.target_r == 2:
        names = [name for name, _ in model.base_model.model.named_parameters() if "lora_E" in name]
        masks = [[False] * 4, [True, False, False, True], [True] * 4]
        config.rank_pattern = {name: masks[index % 3] for index, name in enumerate(names)}
    Path(folder).mkdir()
    Path(folder, "README.md").write_text("---\nlibrary_name: peft\n---\n")
    model.save_pretrained(folder)
    return folder


def report_on(folder, base, dtype="float32"):
    return inspect_adapter(folder, BaseCheckpoint(base), str(base), Tokenizers(base), dtype)


def cases_for(root, base, **configs):
    """Each config's adapter, which registration accepts, with the model that PEFT loads from it."""
    cases = {}
    for name, config in configs.items():
        folder = make(root / name, base, config)
        report_on(folder, base)
        cases[name] = folder, tiny.oracle(base, folder)
    return cases


def every_method(root, base):
    return cases_for(
        root,
        base,
        on_outputs=ia3(LINEARS, []),
        on_inputs=ia3(LINEARS, LINEARS, modules_to_save=["input_layernorm", "model.norm"]),
        pruned=adalora(LINEARS, target_r=2),
        norms=LNTuningConfig(target_modules=NORMS),
        layer=saving("layers.0", "o_proj"),
    )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.make_base(tmp_path_factory.mktemp("base"), **FAMILIES["llama"])


@pytest.fixture(scope="module")
def cases(tmp_path_factory, base):
    root = tmp_path_factory.mktemp("adapters")
    return every_method(root, base) | cases_for(
        root,
        base,
        usual=ia3(None, None),
        onto_a_whole_up=ia3(["down_proj"], ["down_proj"], modules_to_save=["up_proj"]),
        no_alpha=adalora(target_r=2, lora_alpha=0, bias="all", r=3, use_rslora=True),
        biased=saving("mlp", "k_proj", bias="all"),
        blocks=LNTuningConfig(target_modules=["0.mlp", "v_proj", "embed_tokens"]),
    )


def test_each_method_gives_pefts_answers_on_tensor_ranks(base, cases):
    assert tiny.wrong_answers(base, cases, parallelism=Parallelism(2)) == {}


@pytest.mark.exhaustive
def test_each_method_gives_pefts_answers_on_stages_in_16_bits(base, cases):
    settings = {"parallelism": Parallelism(1, 2), "dtype": "auto"}
    assert tiny.wrong_answers(base, cases, ["cpu"], tolerance=0.03, **settings) == {}


@pytest.mark.triton
@pytest.mark.exhaustive
def test_gains_and_whole_matrices_give_pefts_answers_on_the_triton_kernels(base, cases):
    some = {name: cases[name] for name in ("on_outputs", "onto_a_whole_up")}
    assert tiny.wrong_answers(base, some, ["triton"], length=6) == {}


@pytest.mark.parametrize(
    "family",
    ["phi3", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in list(FAMILIES)[2:])],
)
def test_each_method_gives_pefts_answers_in_other_families(tmp_path, family):
    base = tiny.make_base(tmp_path / "base", family, **FAMILIES[family])
    cases = every_method(tmp_path, base)
    assert tiny.wrong_answers(base, cases, ["cpu"], parallelism=Parallelism(2)) == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma3", "qwen2_vl"])
def test_each_method_gives_pefts_answers_in_a_tower(tmp_path, family):
    base = towers.make_base(tmp_path / "base", family)
    layers = r".*(qkv|attn\.proj|fc\d|_proj|patch_embed\.proj|patch_embedding)"
    configs = {
        "on_outputs": ia3(layers, []),
        "on_inputs": ia3(layers, layers),
        "pruned": adalora(r".*(qkv|fc1|v_proj|patch_embedding)", target_r=2),
        "norms": LNTuningConfig(target_modules=NORMS + r"|.*norm\d"),
    }
    models = {}
    for name, config in configs.items():
        report_on(make(tmp_path / name, base, config, load=towers.oracle), base)
        models[name] = towers.oracle(base, tmp_path / name)
    assert towers.deviation(tmp_path, family, models, count=2)[0] < 3e-4


def test_features_name_the_method_and_what_else_was_trained(base, cases):
    reports = {name: report_on(folder, base) for name, (folder, _) in cases.items()}
    assert {name: (report.features, report.lora_ranks) for name, report in reports.items()} == {
        "on_outputs": (("ia3",), ()),
        "on_inputs": (("ia3", "norms"), ()),
        "usual": (("ia3",), ()),
        "onto_a_whole_up": (("ia3", "biases", "whole_linear"), ()),
        "pruned": (("adalora", "lora", "head_lora"), (2, 4)),
        "no_alpha": (("adalora", "lora", "biases"), (2, 4)),
        "norms": (("ln_tuning", "norms"), ()),
        "blocks": (("ln_tuning", "biases", "whole_linear", "whole_embedding"), ()),
        "biased": (("lora", "biases", "whole_linear", "head_lora"), (2,)),
        "layer": (("lora", "biases", "norms", "whole_linear", "head_lora"), (2,)),
    }
    warned = {name for name, report in reports.items() if report.warnings}
    assert warned == {"on_inputs"} and "12 matrices whole" in reports["on_inputs"].warnings[0]


def test_usual_gains_take_only_vectors_and_a_whole_matrix_only_its_own_size(tmp_path, untied_base):
    def memory(name, config):
        return report_on(
            make(tmp_path / name, untied_base, config), untied_base, "auto"
        ).memory_bytes

    assert memory("usual", ia3(["o_proj", "down_proj"], ["down_proj"])) == 2 * (64 + 96) * 4
    assert memory("whole", LNTuningConfig(target_modules=["mlp"])) == 2 * 3 * 64 * 96 * 2


def test_a_whole_matrix_owes_nothing_to_a_base_that_is_quantized_at_load(tmp_path, untied_base):
    folder = make(tmp_path / "mlp", untied_base, LNTuningConfig(target_modules=".*_proj"))
    model = tiny.oracle(untied_base, folder)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data = quantize(table.weight.data.bfloat16(), 8).decode()
    assert tiny.wrong_answers(untied_base, {"": (folder, model)}, quantization="int4") == {}


@pytest.mark.exhaustive
def test_adalora_answers_as_it_did_when_its_training_had_pruned_it(tmp_path, base):
    config = adalora(target_r=1, tinit=1, tfinal=2, task_type="CAUSAL_LM")
    model = get_peft_model(tiny.load_model(base), config)
    optimizer = torch.optim.Adam((w for w in model.parameters() if w.requires_grad), 0.03)
    ids = torch.randint(tiny.VOCAB_SIZE, (2, 12))
    for step in range(config.total_step):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        model.base_model.update_and_allocate(step)
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    assert 0 in map(sum, config.rank_pattern.values())
    report_on(tmp_path, base)
    assert tiny.wrong_answers(base, {"trained": (tmp_path, model.eval())}) == {}


@pytest.mark.exhaustive
def test_gains_on_each_experts_own_modules_give_the_merged_models_answers(tmp_path):
    """PEFT saved these on transformers 4, where experts were linear layers."""
    base = tiny.make_base(tmp_path / "base", "qwen3_moe", **EXPERTS)
    folder = make(tmp_path / "adapter", base, ia3(["v_proj"], []))
    model, experts = tiny.oracle(base, folder), f"{LAYER}.mlp.experts"
    fused, (gate, up, down) = model.get_submodule(experts), torch.rand(3, 64) + 0.5
    fused.gate_up_proj.data[0, :32] *= gate
    fused.gate_up_proj.data[1, 32:] *= up[:32, None]
    fused.down_proj.data[1] *= down[:32]
    gains = {"0.gate_proj": gate[None], "1.up_proj": up[:32, None], "1.down_proj": down[None, :32]}
    for module, gain in gains.items():
        holding(f"mlp.experts.{module}.ia3_l", gain)(folder)
    configured(target_modules=".*_proj", feedforward_modules=["gate_proj", "down_proj"])(folder)
    report_on(folder, base)
    assert tiny.wrong_answers(base, {"": (folder, model)}, parallelism=Parallelism(2)) == {}


def test_modules_to_save_may_name_a_layer_that_only_fused_experts_have(tmp_path):
    base = tiny.make_base(tmp_path / "base", "qwen3_moe", **EXPERTS)
    folder = make(tmp_path / "adapter", base, saving("down_proj"))
    assert "whole_linear" not in report_on(folder, base).features
    configured(modules_to_save=["experts"])(folder)
    with pytest.raises(AdapterError, match="name experts, but its weight is missing"):
        report_on(folder, base)


def test_untrained_adapters_are_served_with_a_warning(tmp_path, base):
    for name, config in {"ia3": ia3(LINEARS, LINEARS), "adalora": adalora()}.items():
        get_peft_model(tiny.load_model(base), config).save_pretrained(tmp_path / name)
        assert "untrained" in report_on(tmp_path / name, base).warnings[0]
    assert read_adapter(tmp_path / "ia3", BaseCheckpoint(base)).weights.updates == {}


def configured(**fields):
    return lambda folder: tiny.edit_json(folder / CONFIG, **fields)


def without(part):
    def edit(tensors):
        return {key: tensor for key, tensor in tensors.items() if part not in key}

    return lambda folder: tiny.edit_tensors(folder, edit)


def holding(key, tensor):
    return lambda folder: tiny.edit_tensors(folder, lambda held: held | {f"{LAYER}.{key}": tensor})


def zeroed(count):
    def edit(folder):
        path = folder / "adapter_model.safetensors"
        path.write_bytes(path.read_bytes()[:-count] + bytes(count))

    return edit


REFUSED = {
    "feedforward_modules lacks": ("usual", configured(feedforward_modules=[])),
    "feedforward_modules names": ("usual", configured(feedforward_modules=".*_proj")),
    "drop its trained gain": ("usual", configured(exclude_modules=["k_proj"])),
    "another base": ("usual", holding("self_attn.k_proj.ia3_l", torch.ones(31, 1))),
    "not finite": ("usual", holding("self_attn.k_proj.ia3_l", torch.ones(32, 1) / 0)),
    "no meaning": ("usual", holding("input_layernorm.ia3_l", torch.ones(64, 1))),
    "saves no such key": ("usual", holding("mlp.up_proj.lora_A", torch.ones(2, 64))),
    "random values": ("usual", configured(init_ia3_weights=False), without("1.self_attn.k_proj")),
    "v_proj.ia3_l on, it holds zeros": (
        "usual",
        holding("self_attn.v_proj.ia3_l", torch.ones(32, 1)),
        zeroed(40),
    ),
    "has no lora_E": ("pruned", without("lora_E")),
    "is empty": ("pruned", configured(rank_pattern=None)),
    "the rank 2, but": ("pruned", holding("mlp.down_proj.lora_E", torch.ones(5, 1))),
    "sets use_dora": ("pruned", configured(use_dora=True)),
    "drop its trained copy": ("norms", configured(target_modules=["norm"])),
    "values up to": ("layer", holding("self_attn.o_proj.weight", torch.full((64, 64), 1e5))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause(tmp_path, base, cases, message):
    name, *edits = REFUSED[message]
    for path in cases[name][0].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    for edit in edits:
        edit(tmp_path)
    with pytest.raises(AdapterError, match=message):
        report_on(tmp_path, base, "float16")
