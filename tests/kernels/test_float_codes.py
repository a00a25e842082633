"""FP8, FP4 and NF4 weights on the CPU: exact in float32, and as integers on the fast path."""

import pytest
import torch
from kernel_cases import open_backend, project

from lorafleet.kernels.quantize import fp8_as_int8, integer_levels
from lorafleet.kernels.weights import E2M1, EVERY, QuantizedWeight

NF4 = torch.tensor([-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0, 0.0796])
NF4 = torch.cat([NF4, torch.tensor([0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1])])
MOST_ERROR = {"mxfp4": 0.007, "nvfp4": 0.007, "nf4": 0.014, "fp8": 0.011}
"""The fast path's relative error. Rounding the activations alone gives 0.005, or 0.009 for int8."""


def weight(name, outputs, inputs):
    groups = torch.arange(inputs) // {"mxfp4": 32, "nvfp4": 16, "nf4": 64, "fp8": 128}[name]
    scales = torch.exp2(6 * torch.rand(outputs, int(groups[-1]) + 1) - 3)
    if name == "fp8":
        codes = (64 * torch.randn(outputs, inputs)).to(torch.float8_e4m3fn).view(torch.uint8)
        return QuantizedWeight("fp8", codes, scales.bfloat16(), groups)
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    if name == "nf4":
        return QuantizedWeight("table4", codes, scales, groups, levels=NF4)
    powers, e4m3 = scales.log2().round().exp2().bfloat16(), scales.to(torch.float8_e4m3fn).half()
    return QuantizedWeight(
        "fp4", codes, powers if name == "mxfp4" else e4m3, groups, None, E2M1, 0.01
    )


def product(backend, x, values):
    return project(backend, x, [values], [-1] * len(x))


@pytest.mark.parametrize("name", MOST_ERROR)
@pytest.mark.parametrize("inputs", [slice(None), slice(9, 169), slice(16, 64)], ids=str)
def test_any_part_of_a_weight_multiplies_within_its_rounding(cpu_pair, name, inputs):
    part = weight(name, 37, 200)[EVERY, inputs]
    x = torch.randn(35, part.shape[1])
    ours, expected = product(cpu_pair.native, x, part), x @ part.decode().T
    most = MOST_ERROR[name] if cpu_pair.dtype == "auto" else 1e-6
    assert (ours - expected).norm() < most * expected.norm()
    for count in (1, 5, 9):  # Large batches unpack their panels first.
        assert torch.equal(product(cpu_pair.native, x[:count], part), ours[:count])


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_fp4_adds_no_error_to_activations_that_need_no_rounding(isa, name):
    values = weight(name, 20, 96)
    values.scales[:, 0], values.scales[:, 1] = 2**-3, 256
    values.codes[0], values.codes[1] = 7, 15  # The largest sums of either sign.
    x = torch.cat([torch.ones(1, 96), -torch.ones(1, 96), torch.eye(96), torch.randn(4, 96).sign()])
    ours = product(open_backend(isa, "auto"), x, values)
    torch.testing.assert_close(ours, x @ values.decode().T, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("code", [0, 15])
def test_a_tables_largest_levels_do_not_overflow_with_any_activations(isa, code):
    codes = torch.full((1, 64), code, dtype=torch.uint8)
    values = QuantizedWeight("table4", codes, torch.ones(1, 1), torch.zeros(64).long(), None, NF4)
    sparse = [torch.rand(50, 64) < share for share in (0.05, 0.2, 0.6, 1)]
    x = torch.cat([torch.cat(sparse), (torch.arange(64) % 4 < 2)[None], torch.arange(64)[None] < 2])
    x = torch.cat([x.float(), -1.0 * x])
    ours = product(open_backend(isa, "auto"), x, values)
    torch.testing.assert_close(ours, x @ values.decode().T, atol=0, rtol=0.03)


@pytest.mark.parametrize("name", ["nvfp4", "nf4"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_token_spoils_only_its_own_row(isa, name, bad):
    x = torch.randn(3, 64)
    x[1, 20] = bad
    finite = product(open_backend(isa, "auto"), x, weight(name, 9, 64)).isfinite()
    assert finite[[0, 2]].all() and not finite[1].any()


def test_integer_levels_are_exact_for_fp4_and_close_for_nf4():
    integers, step = integer_levels(E2M1, 80)
    assert torch.equal(integers, (2 * E2M1).int()) and step == 0.5
    integers, step = integer_levels(NF4, 80)
    assert integers.abs().max() <= 80 and (integers * step - NF4).norm() < 0.006 * NF4.norm()


@pytest.mark.parametrize("size", [1e-12, 1e-4, 16])
def test_rounding_fp8_to_int8_keeps_large_values_and_moves_the_rest_little(size):
    plain = weight("fp8", 64, 128)
    plain.scales.mul_(size)
    rounded, values = fp8_as_int8(plain).decode(), plain.decode()
    large = values.abs() >= values.abs().amax(1, keepdim=True) / 8
    assert torch.equal(rounded[large], values[large])
    # This is the worst case: most groups' largest codes are just above a power of two.
    assert (rounded - values).norm() < 0.0045 * values.norm()
