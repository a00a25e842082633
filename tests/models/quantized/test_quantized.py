"""Quantized checkpoints keep exactly their values, or are refused by name."""

import json
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from engines import driving
from kernel_cases import open_backend
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import quantizers
from lorafleet.kernels.cpu.library import usable_instruction_sets
from lorafleet.kernels.weights import floats
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.checkpoint.load import pack_matrices, read_part, site_cut
from lorafleet.models.errors import ModelError
from lorafleet.models.parallel import Parallelism
from lorafleet.models.sites import SiteKey

pytestmark = pytest.mark.slow

FIXTURES = sorted((Path(__file__).parents[2] / "fixtures").iterdir())
BACK_ENDS = [{"kernels": "reference"}, *({"cpu_isa": isa} for isa in usable_instruction_sets())]
FORMATS = {
    "gptq-4": quantizers.gptq(4, 32),
    "gptq-4-one-group": quantizers.gptq(4, -1, sym=False),
    "gptq-4-groups-of-16": quantizers.gptq(4, 16, sym=False, v2=True),
    "gptq-8-act-order": quantizers.gptq(8, 64, sym=False, act_order=True),
    "awq": quantizers.awq(32),
    "w4a16": quantizers.w4a16(64, symmetric=False),
    "w8a8": quantizers.w8a8(),
    "fp8": quantizers.fp8(),
    "fp8-per-tensor": quantizers.fp8(per_tensor=True),
    "fp8-blocks": quantizers.block_fp8((32, 48), torch.float32),
    "mxfp4": quantizers.mxfp4(),
    "nvfp4": quantizers.nvfp4(),
    "nf4": quantizers.nf4(),
    "nf4-plain-scales": quantizers.nf4(nested=False),
}
PROMPT = [(7 * i * i + 3) % tiny.VOCAB_SIZE for i in range(37)]


def errors(got, expected):
    return (torch.tensor(got) - torch.tensor(expected)).abs()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    # No width is a multiple of a group, so groups are cut short, and NF4's blocks straddle rows.
    sizes = {"hidden_size": 72, "intermediate_size": 168, "head_dim": 24, "num_attention_heads": 6}
    return tiny.make_base(tmp_path_factory.mktemp("dense"), "qwen2", **sizes)


@pytest.mark.parametrize("back_end", BACK_ENDS, ids=str)
@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_files_from_the_real_quantizers_give_their_own_values(folder, back_end):
    cases = json.loads((folder / "cases.json").read_text())["cases"]
    for dtype, mean in (("float32", 1e-4), ("auto", 0.1)):
        with driving(folder / "model", dtype=dtype, **back_end) as driver:
            refs = [c["adapter"] and driver.ref(folder / "adapters" / c["adapter"]) for c in cases]
            pairs = zip(cases, refs, strict=True)
            answers = driver.run(
                [driver.request(c["ids"], 0, r, score_prompt=True) for c, r in pairs]
            )
        for case, answer in zip(cases, answers, strict=True):
            assert errors(answer.logprobs, case["logprobs"]).mean() < mean


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_pefts_answer_with_adapters_on_one_rank_or_three(name, dense, tmp_path):
    twin = tmp_path / "twin"
    model = quantizers.write(dense, tmp_path / "model", FORMATS[name], head=True, twin=twin)
    everywhere = r".*(_proj|lm_head|embed_tokens)"
    adapters = [
        None,
        tiny.make_adapter(tmp_path / "dora", twin, use_dora=True, target_modules=everywhere),
        tiny.make_adapter(tmp_path / "tables", twin, modules_to_save=tiny.TABLES, bias="all"),
    ]
    expected = [tiny.logprobs(tiny.oracle(twin, adapter), PROMPT) for adapter in adapters]
    runs = [(settings, 1e-3) for settings in (*BACK_ENDS, {"parallelism": Parallelism(tensor=3)})]
    runs += [({"dtype": "auto", **settings}, 0.3) for settings, _ in runs[1:]]
    for settings, worst in runs:
        with driving(model, threads=1, **settings) as driver:
            refs = [adapter and driver.ref(adapter) for adapter in adapters]
            answers = driver.run(
                [driver.request(PROMPT, 0, ref, score_prompt=True) for ref in refs]
            )
        for answer, wanted in zip(answers, expected, strict=True):
            assert errors(answer.logprobs, wanted).max() < worst, settings


def test_the_config_need_not_say_which_modules_are_dense(dense, tmp_path):
    model = quantizers.write(dense, tmp_path / "model", FORMATS["awq"], twin=tmp_path / "twin")
    tensors, plain = (load_file(path / "model.safetensors") for path in (model, tmp_path / "twin"))
    key = "model.layers.1.self_attn.k_proj"  # One part of a fused projection.
    mixed = {name: values for name, values in tensors.items() if not name.startswith(key)}
    mixed |= {name: values for name, values in plain.items() if name.startswith(key)}
    save_file(mixed, tmp_path / "mixed")
    shutil.move(tmp_path / "mixed", model / "model.safetensors")
    with driving(model) as driver:
        (answer,) = driver.run([driver.request(PROMPT, 0, score_prompt=True)])
    assert (
        errors(answer.logprobs, tiny.logprobs(tiny.oracle(tmp_path / "twin"), PROMPT)).max() < 1e-3
    )


@pytest.mark.parametrize(
    "name", ["gptq-4", "gptq-8-act-order", "awq", "w8a8", "fp8", "mxfp4", "nvfp4", "nf4"]
)
def test_weights_stay_packed_at_the_size_that_is_planned(name, tmp_path):
    source = tiny.make_base(tmp_path / "dense", hidden_size=256, intermediate_size=512)
    base = BaseCheckpoint(quantizers.write(source, tmp_path / "model", FORMATS[name]))
    module = base.site_map.modules["model.layers.0.mlp.down_proj"]
    for dtype in ("float32", "auto"):
        backend, weight = open_backend("auto", dtype, threads=1), base.stored(module)
        memory = backend.pack(weight).memory
        assert 0.9 < memory.nbytes / base.stored_bytes(module) < 1.15
        assert memory.nbytes == backend.packed_bytes(weight)


def test_tensor_ranks_get_whole_act_order_groups_of_an_mlp(tmp_path):
    source = tiny.make_base(tmp_path / "dense", intermediate_size=512)
    base = BaseCheckpoint(
        quantizers.write(source, tmp_path / "model", quantizers.gptq(4, 32, act_order=True))
    )
    weight = base.stored(base.site_map.modules["model.layers.0.mlp.down_proj"])
    for shard in Parallelism(tensor=4).shards(base.spec):
        held = weight[site_cut(base, shard, base.site_map.sites[SiteKey("down", 0)])]
        assert held.groups.bincount().tolist() == [32] * 4


class Written(TorchDispatchMode):
    """Counts the bytes that torch's ops write. A view of a file writes none."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.is_tensor(result) and not op.is_view and "set_" not in op.__name__:
            self.bytes += result.nbytes
        return result


def open_as(name, source, folder):
    """The base in a checkpoint's format, or else dense, with the `--quantization` of that name."""
    form = (FORMATS | {"gptq-4-act-order": quantizers.gptq(4, 64, act_order=True)}).get(name)
    if form:
        return BaseCheckpoint(quantizers.write(source, folder, form, head=True)), "none"
    return BaseCheckpoint(source), name


@pytest.mark.parametrize("name", [*FORMATS, "gptq-4-act-order", "int4", "int8"])
def test_a_ranks_part_has_exactly_the_values_of_the_whole(name, dense, tmp_path):
    base, quantization = open_as(name, dense, tmp_path / "model")
    (alone,) = Parallelism().shards(base.spec)
    for site in base.site_map.sites.values():
        if site.spec.kind != "norm" and not site.layer:
            whole = floats(read_part(base, quantization, alone, site))
            for shard in Parallelism(tensor=5).shards(base.spec):
                outputs, inputs = site_cut(base, shard, site)
                part = floats(read_part(base, quantization, shard, site))
                assert torch.equal(part, whole[outputs][:, inputs]), site.modules


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
    return tiny.make_base(tmp_path_factory.mktemp("wide"), **sizes)


@pytest.mark.parametrize(
    "name", ["int4", "gptq-4-act-order", "awq", "w4a16", "fp8", "nvfp4", "nf4"]
)
@pytest.mark.parametrize("role", ["up", "down"])
def test_a_rank_unpacks_only_its_own_part(name, role, wide, tmp_path):
    base, quantization = open_as(name, wide, tmp_path / "model")
    site = base.site_map.sites[SiteKey(role, 0)]
    written = []
    for ranks in (1, 4):
        with Written() as count:
            read_part(base, quantization, Parallelism(ranks).shard(base.spec, 0), site)
        written.append(count.bytes)
    assert written[1] < 0.5 * written[0]  # Scales and act-orders are read whole.


@pytest.mark.parametrize(("spare_bytes", "workers"), [(0, 1), (2**21 + 1, 2), (2**30, 3)])
def test_weights_load_side_by_side_within_the_cores_and_the_spare_memory(
    wide, spare_bytes, workers
):
    base, threads, together = BaseCheckpoint(wide), set(), threading.Barrier(workers)

    def pack(weight):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            together.wait(30)
        return weight.shape

    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        (shard,) = Parallelism().shards(base.spec)
        packed = pack_matrices(base, SimpleNamespace(pack=pack), "int8", shard, spare_bytes)
    finally:
        torch.set_num_threads(usual)
    assert len(threads) == workers
    sites = [site for site in base.site_map.sites.values() if site.spec.kind == "linear"]
    assert all(packed[site.number] == site.spec.shape for site in sites)


@pytest.mark.parametrize(("device_free", "is_threaded"), [(None, True), (2**30, False)])
def test_the_spare_memory_must_hold_the_experts_that_wait_for_a_device(
    tmp_path, device_free, is_threaded
):
    sizes = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    base, threads = BaseCheckpoint(tiny.make_base(tmp_path, "qwen3_moe", **sizes)), set()

    def pack(weight):
        threads.add(threading.get_ident())

    ops = SimpleNamespace(pack=pack, pack_stack=pack, free_bytes=lambda: device_free)
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:  # One stack of experts takes 256 KiB, and each table less than 100.
        pack_matrices(base, ops, "none", Parallelism().shard(base.spec, 0), 400 * 2**10)
    finally:
        torch.set_num_threads(usual)
    assert (threading.get_ident() not in threads) == is_threaded


def test_older_spellings_of_a_checkpoint_give_the_same_weights(dense, tmp_path):
    def values(folder):
        base = BaseCheckpoint(folder)
        return base.weight(base.site_map.modules["model.layers.0.mlp.up_proj"])

    gptq = quantizers.write(dense, tmp_path / "gptq", FORMATS["gptq-4"])
    expected, config = values(gptq), json.loads((gptq / "config.json").read_text())
    (gptq / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (gptq / "config.json").write_text(json.dumps(config))
    (gptq / "model.safetensors").rename(gptq / "gptq_model-4bit-32g.safetensors")
    assert torch.equal(values(gptq), expected)

    packed = quantizers.write(dense, tmp_path / "packed", FORMATS["w4a16"])
    expected = values(packed)
    tensors = {
        name: values.clone() for name, values in load_file(packed / "model.safetensors").items()
    }
    tensors["model.layers.0.mlp.up_proj.weight_g_idx"] = torch.full((72,), -1, dtype=torch.int32)
    save_file(tensors, packed / "model.safetensors")
    assert torch.equal(values(packed), expected)


def scheme(**weights):
    return {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"quant_method": "hqq"},
            '"hqq" are not read.*awq, bitsandbytes, compressed-tensors, fp8, gptq',
        ),
        ({"quant_method": "gptq", "bits": 3}, "3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "8-bit"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, "fp4"),
        ({"format": "marlin-24", **scheme(type="int", num_bits=4)}, "marlin-24"),
        ({"format": "pack-quantized", **scheme(type="float", num_bits=4)}, "float4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quantized_layers": {"a": {"quant_algo": "INT8"}}}, "INT8"),
        ({"format": "pack-quantized", **scheme(type="int", num_bits=3)}, "int3"),
        ({"format": "int-quantized", **scheme(block_structure="128")}, "block_structure"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_a_format_that_is_not_read_is_refused_by_name(settings, words, dense, tmp_path):
    config = json.loads((dense / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "compressed-tensors"} | settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=words):
        BaseCheckpoint(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        ("qzeros", None, "qzeros is missing"),
        ("scales", lambda x: x * torch.nan, "scales does not hold finite"),
        ("g_idx", lambda x: x + 1, "g_idx names a group outside"),
        ("qweight", lambda x: x[: len(x) // 2], "bits for each weight"),
        ("qweight", lambda x: x[:, 1:], "qweight has the shape"),
    ],
)
def test_a_damaged_module_stops_the_start_with_its_name(suffix, damage, words, dense, tmp_path):
    file = quantizers.write(dense, tmp_path / "model", FORMATS["gptq-4"]) / "model.safetensors"
    tensors = {name: values.clone() for name, values in load_file(file).items()}
    original = tensors.pop(key := f"model.layers.1.mlp.down_proj.{suffix}")
    save_file(tensors | ({key: damage(original).contiguous()} if damage else {}), file)
    with pytest.raises(ModelError, match=f"layers.1.mlp.down_proj.*{words}"), driving(file.parent):
        pass


@pytest.mark.parametrize("block", [[32, 48], "32x48"])
def test_compressed_tensors_blocks_are_read_in_both_spellings(block, dense, tmp_path):
    twin = tmp_path / "twin"
    model = quantizers.write(dense, tmp_path / "model", FORMATS["fp8-blocks"], twin=twin)
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    config |= scheme(type="float", block_structure=block)
    tiny.edit_json(model / "config.json", quantization_config=config)

    def rename(tensors):
        return {key.removesuffix("_inv"): tensor for key, tensor in tensors.items()}

    tiny.edit_tensors(model, rename, "model.safetensors")
    name, base = "model.layers.0.mlp.down_proj", BaseCheckpoint(model)
    values = floats(base.stored(base.site_map.modules[name]))
    assert torch.equal(values, load_file(twin / "model.safetensors")[f"{name}.weight"])


def test_asymmetric_weights_without_zero_points_are_not_taken_for_symmetric(tmp_path):
    (fixture,) = (folder for folder in FIXTURES if folder.name == "ct-w4a16-asym")
    model = shutil.copytree(fixture / "model", tmp_path / "model")

    def drop(tensors):
        return {key: tensor for key, tensor in tensors.items() if "zero_point" not in key}

    tiny.edit_tensors(model, drop, "model.safetensors")
    with pytest.raises(ModelError, match="weight_zero_point is missing"), driving(model):
        pass


def test_a_quantized_checkpoint_is_not_quantized_again():
    with (
        pytest.raises(ModelError, match="already quantized"),
        driving(FIXTURES[0] / "model", quantization="int4"),
    ):
        pass


def test_quantizing_a_base_keeps_its_fingerprint(dense, tmp_path):
    model = quantizers.write(dense, tmp_path / "model", FORMATS["awq"], head=True)
    assert BaseCheckpoint(model).fingerprint == BaseCheckpoint(dense).fingerprint
    assert set(BaseCheckpoint(model).rounded_fingerprints()) & set(
        BaseCheckpoint(dense).rounded_fingerprints()
    )
