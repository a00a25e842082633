"""Pairs over fused experts in each trainer's layout: served right, or refused if none is told."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model

from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError
from lorafleet.models.text.tokenizer import Tokenizers

CONFIG = "adapter_config.json"
COUNT = 4
GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
# The hidden size is 64, so these make no weight square, or one of the two.
SIZES = {"oblong": 24, GATE_UP: 32, DOWN: 64}
UNSLOTH = {"auto_mapping": {"base_model_class": "Qwen3MoeForCausalLM", "unsloth_fixed": True}}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    fields = {"num_experts": COUNT, "num_experts_per_tok": 2, "head_dim": 16}
    return {
        square: tiny.make_base(
            tmp_path_factory.mktemp("experts"), "qwen3_moe", moe_intermediate_size=size, **fields
        )
        for square, size in SIZES.items()
    }


@torch.no_grad()
def train(folder, base, parameters=(GATE_UP, DOWN), *, swapped=False, r=3, noise=0.1, **fields):
    """The folder and the model that was saved in it. `fields` are then written into its config.

    PEFT still takes the path of 0.18 for experts that it believes to be transposed.
    """
    model = tiny.load_model(base)
    experts = [layer.mlp.experts for layer in model.model.layers]
    for module in experts:
        module.is_transposed = swapped
    options = LoraConfig(r=r, target_modules=["q_proj"], target_parameters=list(parameters))
    model = get_peft_model(model, options).eval()
    for module in experts:
        module.is_transposed = False
    for weight in model.parameters():
        weight += noise * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    tiny.edit_json(folder / CONFIG, **fields)
    return folder, model


def grouped(case, only="experts"):
    """Put each expert's columns of B together, as Unsloth did."""

    def regroup(key, b):
        if "lora_B" not in key or only not in key:
            return b
        return torch.cat([b[:, expert::COUNT] for expert in range(COUNT)], dim=1)

    tiny.edit_tensors(case[0], lambda tensors: {k: regroup(k, v) for k, v in tensors.items()})
    return case


def with_three_axes(case):
    """Save a grouped B as [out, expert, rank], as Unsloth now does."""

    def unflatten(key, b):
        return b.unflatten(1, (COUNT, -1)) if "experts" in key and "lora_B" in key else b

    tiny.edit_tensors(case[0], lambda tensors: {k: unflatten(k, v) for k, v in tensors.items()})
    return case


def assert_served(base, **cases):
    for folder, _ in cases.values():
        read_new_adapter(folder, BaseCheckpoint(base))
    assert tiny.wrong_answers(base, cases) == {}


@pytest.mark.parametrize("square", SIZES)
def test_shapes_tell_peft_018s_layout_whatever_version_is_written(tmp_path, bases, square):
    base = bases[square]
    assert_served(
        base,
        old=train(tmp_path / "old", base, swapped=True, peft_version=None),
        new=train(tmp_path / "new", base, peft_version="0.18.1"),
    )


@pytest.mark.parametrize("square", [GATE_UP, DOWN])
def test_version_tells_the_layout_of_a_square_weight(tmp_path, bases, square):
    swaps = {"0.18.1": True, "0.19.0": True, "0.19.1": False, "0.22.1.dev0@UNKNOWN": False}
    cases = {
        version: train(
            tmp_path / version, bases[square], [square], swapped=swapped, peft_version=version
        )
        for version, swapped in swaps.items()
    }
    assert_served(bases[square], **cases)


def test_unsloths_marks_tell_the_order_of_b(tmp_path, bases):
    base, mark = bases["oblong"], {"lora_B_layout": "grouped_by_expert"}
    detail = {"parameters": {"gate_up_proj": mark, "down_proj": {"lora_B_layout": "rank_major"}}}
    mixed = {"lora_B_layout": "mixed", "unsloth_fused_expert_lora": detail}
    assert_served(
        base,
        grouped=grouped(train(tmp_path / "grouped", base, **mark, **UNSLOTH)),
        also_swapped=grouped(train(tmp_path / "swapped", base, swapped=True, **mark)),
        rank_major=train(tmp_path / "major", base, lora_B_layout="rank_major", **UNSLOTH),
        mixed=grouped(train(tmp_path / "mixed", base, **mixed), only="experts.base_layer"),
        three_axes=with_three_axes(grouped(train(tmp_path / "axes", base, **UNSLOTH))),
        rank_one=grouped(train(tmp_path / "one", base, r=1, **UNSLOTH)),
        untrained=train(tmp_path / "untrained", base, noise=0, **UNSLOTH),
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (UNSLOTH, "cannot be told. Unsloth saved it.* Set lora_B_layout"),
        ({"lora_B_layout": "mixed"}, 'lora_B_layout is "mixed", which is unknown'),
        ({"unsloth_fused_expert_lora": {"lora_A_layout": "rank_major"}}, "lora_A_layout"),
        ({"peft_version": None}, "PEFT 0.18.* gate_up_proj is square.* Set peft_version"),
        ({"peft_version": "0.19.1.dev0@UNKNOWN"}, "names no release"),
    ],
)
def test_untold_layout_is_refused_unless_it_is_already_stored(tmp_path, bases, fields, message):
    base = bases[GATE_UP]
    case = train(tmp_path, base, [GATE_UP], **fields)
    with pytest.raises(AdapterError, match=message):
        read_new_adapter(tmp_path, BaseCheckpoint(base))
    assert tiny.wrong_answers(base, {"stored": case}, backends=["reference"]) == {}


@pytest.mark.parametrize("order", [None, "rank_major"])
def test_base_of_unsloths_warns_unless_the_order_is_marked(tmp_path, bases, order):
    base, name = bases["oblong"], "unsloth/Tiny"
    train(tmp_path, base, base_model_name_or_path=name, lora_B_layout=order)
    report = inspect_adapter(tmp_path, BaseCheckpoint(base), name, Tokenizers(base), "float32")
    assert ["lora_B_layout" in warning for warning in report.warnings] == [True] * (not order)


def test_experts_of_another_size_are_of_another_base(tmp_path, bases):
    train(tmp_path, bases["oblong"], [DOWN])
    with pytest.raises(AdapterError, match=r"another base.*\[64, 24\].*\[64, 32\] for down_proj"):
        read_adapter(tmp_path, BaseCheckpoint(bases[GATE_UP]))


def test_fused_pair_that_the_config_leaves_out_is_refused(tmp_path, bases):
    base = bases["oblong"]
    train(tmp_path, base, target_parameters=[DOWN])
    with pytest.raises(AdapterError, match=r"drop.*experts.base_layer, because target_parameters"):
        read_new_adapter(tmp_path, BaseCheckpoint(base))


@pytest.mark.parametrize("targets", ["all-linear", ["gate", "gate_proj", "up_proj", "down_proj"]])
def test_experts_and_router_may_be_named_as_modules(tmp_path, bases, targets):
    base = bases["oblong"]
    tiny.make_adapter(tmp_path, base, target_modules=targets)
    assert read_new_adapter(tmp_path, BaseCheckpoint(base)).packings
    tiny.edit_json(tmp_path / CONFIG, "target_parameters", target_modules=targets)
    assert read_new_adapter(tmp_path, BaseCheckpoint(base)).packings
