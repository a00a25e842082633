"""The Triton back end's packed weights: each format's layout, and the kernels that decode it."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from kernel_cases import Pair, assert_only_wrote, buffer, filled, tokens

from benchmarks.random_model import packed
from lorafleet.kernels.batch import Batch
from lorafleet.kernels.interface import Part
from lorafleet.kernels.weights import floats

pytestmark = pytest.mark.triton

PACKED = {
    "int4 with zeros": {"code": "int4", "group": 128, "zeros": True},
    "int4 symmetric": {"code": "int4", "group": 128, "scale_type": torch.bfloat16},
    "int4 act-order": {"code": "int4", "group": 64, "zeros": True, "shuffled": True},
    "int4 short groups": {"code": "int4", "group": 16},
    "int4 wide scales": {"code": "int4", "group": 32, "zeros": True, "scale_type": torch.float32},
    "int8 by channel": {"code": "int8", "group": 9999},
    "int8 act-order": {"code": "int8", "group": 32, "zeros": True, "shuffled": True},
    "fp8": {"code": "fp8", "group": 9999},
    "fp8 in blocks": {"code": "fp8", "group": 128, "scale_type": torch.float32},
    "nf4": {"code": "table4", "group": 64, "scale_type": torch.float32},
    "mxfp4": {"code": "fp4", "group": 32, "scale_type": torch.bfloat16},
    "nvfp4": {"code": "fp4", "group": 16},
}
ON_NVIDIA = [*((name, 90) for name in PACKED), ("fp8", 80), ("fp8 in blocks", 80)]


@pytest.fixture
def nvidia(monkeypatch):
    """A function that opens a float16 pair which decodes as a GPU of some capability does."""
    from lorafleet.kernels.triton.device import Device

    if torch.cuda.is_available():
        return lambda capability: Pair("triton", "float16")
    import ptx
    from triton.runtime.interpreter import interpreter_builder

    monkeypatch.setattr(interpreter_builder, "create_inline_asm", ptx.evaluate)

    def open_pair(capability):
        monkeypatch.setattr(Device, "capability", capability)
        return Pair("triton", "float16")

    return open_pair


def project(backend, x, weight):
    out = buffer(len(x), weight.shape[0])
    backend.project(filled(x), [Part(backend.pack(weight), 0)], Batch([-1] * len(x)), out)
    assert_only_wrote(out, len(x))
    return out


def embed(backend, weight):
    out = buffer(3, weight.shape[1])
    backend.embed(Part(backend.pack(weight), 0), 9.0, tokens([69, 0, 17], [-1] * 3), out)
    return out._base


def stored_columns(matrix, values):
    """The columns of `values` in the matrix's stored order, and which of those are not padding."""
    order = torch.arange(matrix.inputs) if matrix.order is None else matrix.order.cpu()
    return values[:, order[order >= 0]], order >= 0


@pytest.mark.parametrize("name", PACKED)
def test_every_packed_type_multiplies_and_embeds_as_the_reference(triton_pair, name):
    weight = packed(70, 250, **PACKED[name])
    triton_pair.agree(partial(project, x=torch.randn(5, 250), weight=weight))
    triton_pair.agree(partial(embed, weight=packed(70, 75, **PACKED[name])))


@pytest.mark.parametrize(("name", "capability"), ON_NVIDIA)
def test_a_gpus_layout_and_pairs_multiply_and_embed_as_the_reference(nvidia, name, capability):
    pair, weight = nvidia(capability), packed(70, 250, **PACKED[name])
    for rows in (5, 33):  # Scales multiply the sums of the first, and the levels of the second.
        pair.agree(partial(project, x=torch.randn(rows, 250), weight=weight))
    pair.agree(partial(embed, weight=weight))


@pytest.mark.parametrize("name", ["dense", *PACKED])
def test_dense_rows_are_the_checkpoints_exact_values(nvidia, name):
    from lorafleet.kernels.triton.linear.matmul import dense_rows

    backend = nvidia(90).backend
    weight = torch.randn(70, 75).half() if name == "dense" else packed(70, 185, **PACKED[name])
    matrix = backend.pack(weight)
    expected, held = stored_columns(matrix, floats(weight))
    rows = dense_rows(backend._device, matrix, torch.float32).cpu()
    assert torch.equal(rows[:, held], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "capability"), [c for c in ON_NVIDIA if "fp4" not in c[0]])
def test_pairs_hold_every_level_exactly_and_round_its_scaling_once(nvidia, name, capability, dtype):
    import ptx

    from lorafleet.kernels.triton.abi import element
    from lorafleet.kernels.triton.linear.packing import Packer

    device, options = nvidia(capability).backend._device, PACKED[name]
    weight = packed(64, 128, **options | {"group": min(128, max(32, options["group"]))})
    (matrix,) = Packer(dtype, device).stack([weight])
    out = torch.empty(2, 64, 128, dtype=torch.int16, device=device.place)
    tensors = matrix.codes, matrix.scales, matrix.zeros, matrix.levels
    device.launch(ptx.decode_tile, (1,), out, *tensors, FORMAT=matrix.format, TYPE=element(dtype))

    levels = replace(weight, scales=torch.ones_like(weight.scales)).decode()
    levels = levels.to(dtype).float() if weight.code == "table4" else levels
    scaled = (levels * weight.scales.to(dtype)[:, weight.groups]).to(dtype)
    for ours, expected in zip(out.view(dtype).cpu(), (levels, scaled), strict=True):
        assert torch.equal(ours.float(), stored_columns(matrix, expected.float())[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inputs", [64, 128])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_pairs_hold_fp4s_scaled_values_exactly(nvidia, name, inputs, dtype):
    import ptx

    from lorafleet.kernels.triton.abi import element
    from lorafleet.kernels.triton.linear.packing import Packer

    device, weight = nvidia(90).backend._device, packed(64, inputs, **PACKED[name])
    weight.scales[0], weight.scales[1] = 2**-9, 256  # The ends of e4m3's range.
    (matrix,) = Packer(dtype, device).stack([replace(weight, factor=1.0)])
    out = torch.empty(64, inputs, dtype=torch.int16, device=device.place)
    arguments = out, matrix.codes, matrix.scales
    device.launch(ptx.decode_fp4_tile, (1,), *arguments, FORMAT=matrix.format, TYPE=element(dtype))
    factor = matrix.scales[:4].view(torch.float32).item() * 2**14
    assert torch.equal(out.view(dtype).cpu().float() * factor, replace(weight, factor=1.0).decode())


def test_mxfp4_whose_scales_do_not_fit_a_byte_keeps_its_values(nvidia):
    from lorafleet.kernels.triton.linear.matmul import dense_rows

    backend, weight = nvidia(90).backend, packed(8, 64, **PACKED["mxfp4"])
    weight.scales[0] = 2**-60
    rows = dense_rows(backend._device, backend.pack(weight), torch.float32)
    assert torch.equal(rows.cpu(), weight.decode())


@pytest.mark.parametrize("name", ["fp8 in blocks", "mxfp4", "nvfp4"])
def test_a_gpu_holds_floats_of_few_bits_at_about_their_size_in_the_files(nvidia, name):
    bits = {"fp8 in blocks": 8, "mxfp4": 4.25, "nvfp4": 4.5}[name]
    weight = packed(64, 2880, **PACKED[name])  # gpt-oss's width, which ends within a slice.
    assert nvidia(90).backend.packed_bytes(weight) < 1.06 * weight.shape.numel() * bits / 8


def test_a_stack_takes_one_allocation_of_little_more_than_its_codes(nvidia):
    weights = [packed(256, 1024, **PACKED["int4 with zeros"])] * 16
    stack = nvidia(90).backend.pack_stack(iter(weights))
    memories = [tensor.untyped_storage() for m in stack for tensor in (m.codes, m.scales)]
    assert len({memory.data_ptr() for memory in memories}) == 1
    assert memories[0].nbytes() < 1.1 * 16 * 256 * 1024 / 2
