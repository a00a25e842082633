"""gpt-oss against transformers, with adapters in the layouts of PEFT, Unsloth and Tinker."""

import shutil

import pytest
import tiny
import torch
from engines import driving
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from benchmarks import quantizers
from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError
from lorafleet.models.parallel import Parallelism

pytestmark = pytest.mark.slow

CHECKPOINT, CONFIG = "model.safetensors", "adapter_config.json"
COUNT, SIZE = 5, 64
FIELDS = {
    "num_local_experts": COUNT,
    "num_experts_per_tok": 3,
    "intermediate_size": SIZE,  # As in the real models, down_proj is square.
    "head_dim": 24,
    "sliding_window": 8,
    "swiglu_limit": 1.25,
    "swiglu_alpha": 1.4,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "truncate": False,
    },
}
GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
EXPERTS = [f"model.layers.{layer}.mlp.experts" for layer in range(2)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.make_base(tmp_path_factory.mktemp("gpt-oss"), "gpt_oss", **FIELDS)


def assert_served(base, cases, **settings):
    for folder, _ in cases.values():
        if folder:
            read_new_adapter(folder, BaseCheckpoint(base))
    assert tiny.wrong_answers(base, cases, **settings) == {}


def by_peft(folder, base, **options):
    return folder, tiny.oracle(base, tiny.make_adapter(folder, base, **options))


def by_hand(folder, base, tensors, change, **fields):
    """An adapter of these tensors, and the model whose experts `change` has changed alike."""
    tiny.make_adapter(folder, base)
    tiny.edit_tensors(folder, lambda _: {f"base_model.model.{k}": v for k, v in tensors.items()})
    tiny.edit_json(folder / CONFIG, **{"target_modules": "all-linear"} | fields)
    model = tiny.oracle(base).requires_grad_(False)
    for name in EXPERTS:
        change(name, model.get_submodule(name))
    return folder, model


@pytest.mark.parametrize("sizes", [(1, 1), (2, 1), (1, 2)], ids=["whole", "tensor", "stages"])
def test_the_base_and_pefts_adapters_give_the_answers_of_transformers(tmp_path, base, sizes):
    patterns = {
        "rank_pattern": {"experts.down_proj": 2, "router.weight": 3},
        "alpha_pattern": {r"1\.mlp\.experts\.gate_up_proj": 3, "router.weight": 5},
    }
    adapters = {
        "all": {"target_parameters": [GATE_UP, DOWN, "router.weight"], "bias": "all", **patterns},
        "gate_up": {"target_modules": [], "target_parameters": [GATE_UP], "use_rslora": True},
        "router": {"use_dora": True, "bias": "all", "modules_to_save": ["router", "norm"]},
    }
    cases = {name: by_peft(tmp_path / name, base, **options) for name, options in adapters.items()}
    cases["base"] = None, tiny.oracle(base)
    assert_served(base, cases, parallelism=Parallelism(*sizes))


def test_only_peft_0_19_0_swapped_a_square_down_projection(tmp_path, base):
    cases = {}
    for version in (None, "0.18.1", "0.19.0", "0.19.1"):
        model = tiny.load_model(base)
        experts = [model.get_submodule(name) for name in EXPERTS]
        for module in experts:
            module.is_transposed = version != "0.19.0"
        options = LoraConfig(target_modules=[], target_parameters=[DOWN], init_lora_weights=False)
        model, folder = get_peft_model(model, options).eval(), tmp_path / str(version)
        for module in experts:
            module.is_transposed = True
        model.save_pretrained(folder)
        tiny.edit_json(folder / CONFIG, peft_version=version)
        cases[version] = folder, model
    assert_served(base, cases, backends=["reference"])


def test_tinkers_pairs_give_the_merged_models_answers_raw_and_converted(tmp_path, base):
    raw, converted = {}, {}
    for name in EXPERTS:
        for short, long in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
            a, b = 0.1 * torch.randn(COUNT, 4, SIZE), 0.1 * torch.randn(COUNT, SIZE, 4)
            halves = {"A": a, "B": b[:1]} if short == "w2" else {"A": a[:1], "B": b}
            for half, values in halves.items():
                raw[f"{name}.{short}.lora_{half}.weight"] = values
                for expert, own in enumerate(values.expand(COUNT, -1, -1)):
                    converted[f"{name}.{expert}.{long}.lora_{half}.weight"] = own

    def merge(name, experts):
        gate, up, down = (
            2 * (raw[f"{name}.{w}.lora_B.weight"] @ raw[f"{name}.{w}.lora_A.weight"]).mT
            for w in ("w1", "w3", "w2")
        )
        experts.gate_up_proj[..., 0::2] += gate
        experts.gate_up_proj[..., 1::2] += up
        experts.down_proj += down

    cases = {
        "raw": by_hand(tmp_path / "raw", base, raw, merge),
        "converted": by_hand(tmp_path / "converted", base, converted, merge),
    }
    assert_served(base, cases, parallelism=Parallelism(2))
    weights = read_new_adapter(tmp_path / "raw", BaseCheckpoint(base)).weights
    assert weights.footprint("float32").own_bytes == sum(values.nbytes for values in raw.values())

    tiny.edit_tensors(tmp_path / "raw", lambda saved: {k: v[:3] for k, v in saved.items()})
    with pytest.raises(AdapterError, match=r"another base.*each of 5 experts"):
        read_new_adapter(tmp_path / "raw", BaseCheckpoint(base))


def test_experts_biases_are_served_as_older_peft_saved_them(tmp_path, base):
    biases = {
        f"{name}.base_layer.{attribute}_bias": torch.randn(COUNT, size) / 4
        for name in EXPERTS
        for attribute, size in (("gate_up_proj", 2 * SIZE), ("down_proj", SIZE))
    }

    def assign(name, experts):
        for attribute in ("gate_up_proj_bias", "down_proj_bias"):
            getattr(experts, attribute).copy_(biases[f"{name}.base_layer.{attribute}"])

    case = by_hand(tmp_path, base, biases, assign, bias="all")
    assert_served(base, {"biases": case}, parallelism=Parallelism(2))


def unsloths_base(root, base):
    """A 4-bit checkpoint with a module for each expert, and a fused twin of the same values."""
    nf4, packed, plain = quantizers.nf4(), {}, load_file(base / CHECKPOINT)
    for key, values in plain.items():
        if key.endswith("_proj"):
            plain[key] = values.float()
            for expert, weight in enumerate(values):
                tensors, decoded = nf4.encode(weight.T.float())
                plain[key][expert] = decoded.T
                packed |= {f"{key}s.{expert}.{suffix}": t for suffix, t in tensors.items()}
        elif key.endswith("_proj_bias"):
            packed |= {f"{key[:-5]}s.{expert}.bias": bias for expert, bias in enumerate(values)}
        else:
            packed[key.replace("router.", "router.linear.")] = values
    for name, tensors in (("4-bit", packed), ("twin", plain)):
        tiny.edit_tensors(shutil.copytree(base, root / name), lambda _, t=tensors: t, CHECKPOINT)
    tiny.edit_json(root / "4-bit" / "config.json", quantization_config=nf4.config)
    return root / "4-bit", root / "twin"


def test_unsloths_adapter_is_served_on_its_4_bit_base_and_on_a_fused_one(tmp_path, base):
    quantized, twin = unsloths_base(tmp_path, base)
    pairs = {}
    for name in EXPERTS:
        for module, outputs in (("gate_up_projs.0", 2 * SIZE), ("down_projs.3", SIZE)):
            pairs[f"{name}.{module}"] = 0.1 * torch.randn(4, SIZE), 0.1 * torch.randn(outputs, 4)
    router = "model.layers.1.mlp.router"
    pairs[f"{router}.linear"] = 0.1 * torch.randn(4, SIZE), 0.1 * torch.randn(COUNT, 4)
    deltas = {module: 2 * b @ a for module, (a, b) in pairs.items()}
    tensors = {
        f"{module}.lora_{half}.weight": values
        for module, pair in pairs.items()
        for half, values in zip("AB", pair, strict=True)
    }

    def merge(name, experts):
        experts.gate_up_proj[0] += deltas[f"{name}.gate_up_projs.0"].T
        experts.down_proj[3] += deltas[f"{name}.down_projs.3"].T

    targets = ["gate_up_projs.0", "down_projs.3", "linear"]
    folder, model = by_hand(tmp_path / "adapter", twin, tensors, merge, target_modules=targets)
    model.get_submodule(router).weight += deltas[f"{router}.linear"]
    assert_served(quantized, {"unsloth": (folder, model)}, parallelism=Parallelism(2))
    assert_served(twin, {"unsloth": (folder, model)})


def test_quantizing_at_load_gives_the_same_values_on_any_ranks(base):
    def logprobs(quantization, ranks=1):
        sizes = {"threads": 1, "parallelism": Parallelism(ranks)}
        with driving(base, quantization=quantization, **sizes) as driver:
            (answer,) = driver.run([driver.request(range(3, 30), 0, score_prompt=True)])
        return torch.tensor(answer.logprobs)

    rounded = logprobs("int8")
    torch.testing.assert_close(logprobs("int8", 2), rounded, atol=1e-4, rtol=0)
    assert 0 < (rounded - logprobs("none")).abs().median() < 0.05
