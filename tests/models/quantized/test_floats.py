"""FP8 and FP4 checkpoints give the values of transformers' decoders, or are refused by name."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks import quantizers
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import ModelError
from lorafleet.models.parallel import Parallelism

FILE, DOWN = "model.safetensors", "model.layers.1.mlp.down_proj"
FORMATS = {
    "fp8": quantizers.block_fp8((32, 48)),
    "mxfp4": quantizers.mxfp4(),
    "nvfp4": quantizers.nvfp4(),
    "modelopt": quantizers.nvfp4(modelopt=True),
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.make_base(tmp_path_factory.mktemp("dense"), hidden_size=80, intermediate_size=176)


def weight(folder, module=DOWN):
    base = BaseCheckpoint(folder)
    return base.weight(base.site_map.modules[module])


def saved(folder, *suffixes):
    tensors = load_file(folder / FILE)
    return [tensors[f"{DOWN}.{suffix}"] for suffix in suffixes]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("block", [(128, 128), (32, 48), (1, 32), None], ids=str)
def test_fp8_has_transformers_values_with_partial_blocks_or_none(dense, tmp_path, block, dtype):
    model = quantizers.write(dense, tmp_path / "model", quantizers.block_fp8(block, dtype))
    codes, scales = saved(model, "weight", "weight_scale_inv")
    assert torch.equal(weight(model), _dequantize_fp8_weight(codes, scales, block, torch.float32))


def test_fp8_with_powers_of_two_for_scales_has_transformers_values(dense, tmp_path):
    model = quantizers.write(dense, tmp_path / "model", quantizers.block_fp8((1, 16)))
    (codes,), exponents = saved(model, "weight"), torch.randint(100, 130, (80, 11)).byte()
    expected = Fp8Dequantize(None)._dequantize_one(codes, exponents, torch.float32)
    for scales in (exponents, exponents.view(torch.float8_e8m0fnu)):
        tiny.edit_tensors(
            model, lambda old, new=scales: old | {f"{DOWN}.weight_scale_inv": new}, FILE
        )
        assert torch.equal(weight(model), expected)


@pytest.mark.parametrize("name", ["nvfp4", "modelopt"])
def test_nvfp4_has_the_values_of_transformers_table_times_both_scales(dense, tmp_path, name):
    model = quantizers.write(dense, tmp_path / "model", FORMATS[name])
    if name == "modelopt":
        pairs, scales, factor = saved(model, "weight", "weight_scale", "weight_scale_2")
    else:
        pairs, scales, divisor = saved(
            model, "weight_packed", "weight_scale", "weight_global_scale"
        )
        factor = 1 / divisor
    expected = Fp8Dequantize(None)._dequantize_one(pairs.view(torch.int8), scales, torch.float32)
    torch.testing.assert_close(weight(model), expected * factor, atol=0, rtol=3e-7)


def test_modelopt_mixes_formats_and_may_be_declared_in_any_of_its_places(dense, tmp_path):
    def encode(values):  # Only the MLPs and the head have four bits.
        if max(values.shape) >= 176:
            return FORMATS["modelopt"].encode(values)
        return quantizers.fp8(per_tensor=True).encode(values)

    twin, mixed = tmp_path / "twin", replace(FORMATS["modelopt"], encode=encode)
    model = quantizers.write(dense, tmp_path / "model", mixed, head=True, twin=twin)
    layers = {
        DOWN: {"quant_algo": "NVFP4"},
        "model.layers.0.self_attn.o_proj": {"quant_algo": "FP8"},
    }
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    for config, apart in (
        ({"quantization_config": settings}, None),
        ({"quantization_config": settings | {"quant_method": "modelopt_mixed"}}, None),
        ({}, {"producer": {"name": "modelopt"}, "quantization": settings}),
    ):
        tiny.edit_json(model / "config.json", "quantization_config", **config)
        if apart:
            (model / "hf_quant_config.json").write_text(json.dumps(apart))
        for module in (*layers, "lm_head"):
            assert torch.equal(weight(model, module), weight(twin, module))


def test_a_base_whose_kv_cache_alone_was_quantized_is_dense(dense, tmp_path):
    model = shutil.copytree(dense, tmp_path / "model")
    settings = {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    (model / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert BaseCheckpoint(model).layers_fingerprint() == BaseCheckpoint(dense).layers_fingerprint()


def fuse(source, target, format_, *, transposed):
    """Quantize each expert of the fused parameters. Returns the folder and its dense twin."""
    packed, plain = load_file(source / FILE), load_file(source / FILE)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts = packed.pop(name).float()
        tensors, values = zip(
            *map(format_.encode, experts.mT if transposed else experts), strict=True
        )
        plain[name] = torch.stack(values).mT if transposed else torch.stack(values)
        for suffix in tensors[0]:
            stacked = torch.stack([one[suffix] for one in tensors])
            if transposed and suffix.startswith("weight") and stacked.ndim == 3:
                stacked = stacked.mT
            ending = {"weight": "", "weight_scale_inv": "_scale_inv"}.get(suffix, f"_{suffix}")
            packed[name + ending] = stacked
    for folder, tensors in ((target / "model", packed), (target / "twin", plain)):
        shutil.copytree(source, folder)
        save_file({name: values.contiguous() for name, values in tensors.items()}, folder / FILE)
    tiny.edit_json(target / "model/config.json", quantization_config=format_.config)
    return target / "model", target / "twin"


GPT_OSS_MXFP4 = quantizers.Format(4, {"quant_method": "mxfp4"}, quantizers.encode_mxfp4)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96}
    return tiny.make_base(tmp_path_factory.mktemp("gpt-oss"), "gpt_oss", **sizes)


@pytest.mark.parametrize(
    "format_",
    [
        GPT_OSS_MXFP4,
        quantizers.block_fp8((48, 48)),
        quantizers.block_fp8(None),
        FORMATS["modelopt"],
    ],
    ids=["mxfp4", "fp8", "fp8 by tensor", "modelopt"],
)
def test_fused_experts_have_their_own_values(gpt_oss, tmp_path, format_):
    ours, twin = map(BaseCheckpoint, fuse(gpt_oss, tmp_path, format_, transposed=True))
    experts = [module for module in ours.site_map.modules.values() if module.expert is not None]
    assert experts and all(not torch.is_tensor(ours.stored(module)) for module in experts)
    assert all(torch.equal(ours.weight(module), twin.weight(module)) for module in experts)


@pytest.mark.slow
def test_gpt_oss_in_mxfp4_gives_the_answers_of_transformers_decoder(gpt_oss, tmp_path):
    model, twin = fuse(gpt_oss, tmp_path, GPT_OSS_MXFP4, transposed=True)
    tensors, name = load_file(model / FILE), "model.layers.0.mlp.experts.gate_up_proj"
    blocks, scales = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert torch.equal(decoded, load_file(twin / FILE)[name])
    # One parameter is left dense, and has its inputs first.
    del tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
    save_file(tensors | {name: decoded}, tmp_path / "mixed")
    shutil.move(tmp_path / "mixed", model / FILE)
    cases = {"base": (None, tiny.oracle(twin))}
    assert tiny.wrong_answers(model, cases, parallelism=Parallelism(tensor=2)) == {}


def with_byte(value):
    return lambda x: x.view(torch.uint8).index_fill(1, torch.tensor(1), value).view(x.dtype)


@pytest.mark.parametrize(
    ("name", "suffix", "damage", "words"),
    [
        ("fp8", "weight_scale_inv", None, "weight_scale_inv is missing"),
        ("fp8", "weight_scale_inv", lambda x: x[:, 1:], "which is not blocks of 32 x 48"),
        ("fp8", "weight_scale_inv", lambda x: x[:0], "which is not blocks of 32 x 48"),
        ("fp8", "weight_scale_inv", lambda x: x / 0, "does not hold finite"),
        ("fp8", "weight", with_byte(0xFF), "weight holds a NaN"),
        ("fp8", "weight", lambda x: x.to(torch.float8_e5m2), "float8_e5m2, which is not read"),
        ("mxfp4", "weight_scale", with_byte(0xFF), "weight_scale holds a NaN"),
        ("nvfp4", "weight_global_scale", None, "weight_global_scale is missing"),
        ("nvfp4", "weight_global_scale", lambda x: x * 0, "is not one positive number"),
        ("nvfp4", "weight_scale", with_byte(0x7F), "holds a NaN or a negative scale"),
        ("nvfp4", "weight_scale", lambda x: x[:, ::2], "weight_scale has the shape"),
        ("modelopt", "weight", lambda x: x[:, 1:], "weight has the shape"),
        ("modelopt", "weight_scale", lambda x: x.float(), "NVFP4's is F8_E4M3"),
        ("modelopt", "weight_scale", None, "weight_scale is missing"),
    ],
)
def test_a_damaged_module_is_refused_with_the_cause(dense, tmp_path, name, suffix, damage, words):
    def edit(tensors):
        original = tensors.pop(f"{DOWN}.{suffix}")
        return tensors | ({f"{DOWN}.{suffix}": damage(original).contiguous()} if damage else {})

    model = quantizers.write(dense, tmp_path / "model", FORMATS[name])
    tiny.edit_tensors(model, edit, FILE)
    with pytest.raises(ModelError, match=f"{DOWN}.*{words}"):
        weight(model)
