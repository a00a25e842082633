"""Rounding of dense weights to int8 and int4: its error, and the memory of the result."""

from dataclasses import fields

import pytest
import torch

from lorafleet.kernels.quantize import quantize


def error(weight, bits):
    return float((quantize(weight, bits).decode() - weight).norm() / weight.norm())


@pytest.mark.parametrize(("bits", "most"), [(4, 0.085), (8, 0.006)])
@pytest.mark.parametrize("shape", [(700, 256), (40, 83)])
def test_rounding_error_is_small(bits, most, shape):
    assert error(0.02 * torch.randn(shape), bits) < most


def test_int4_beats_scaling_by_the_largest_value():
    groups = torch.randn(2000, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / scales).round().clamp(-8, 7) * scales
    assert error(groups, 4) < 0.97 * float((plain - groups).norm() / groups.norm())


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_stay_zero_and_an_outlier_harms_no_distant_weight(bits):
    weight = torch.randn(3, 512)
    weight[0], weight[1, 0] = 0, 3000
    decoded = quantize(weight, bits).decode()
    assert not decoded[0].any()
    assert decoded[1, 0] == pytest.approx(3000, rel=0.01)
    assert (decoded - weight)[1:, 256:].abs().max() < 0.5


@pytest.mark.parametrize("bits", [4, 8])
def test_some_rows_decode_as_they_do_in_the_whole(bits):
    quantized, rows = quantize(torch.randn(9, 45).bfloat16(), bits), torch.tensor([8, 0, 8])
    assert quantized.shape == (9, 45)
    assert torch.equal(quantized.decode(rows), quantized.decode()[rows])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_packed_weight_takes_at_most_one_more_bit_than_its_codes(pair, bits):
    packed = pair.native.pack(quantize(torch.randn(256, 576), bits))
    held = (getattr(packed, field.name) for field in fields(packed))
    size = sum(value.nbytes for value in held if isinstance(value, torch.Tensor))
    assert bits <= 8 * size / (256 * 576) <= bits + 1
