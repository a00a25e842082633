"""Linear layers in every format, with mixed adapters, against the reference."""

from functools import partial

import pytest
import torch
from kernel_cases import (
    FORMATS,
    assert_only_wrote,
    buffer,
    filled,
    install,
    low_rank,
    open_backend,
    weight,
)

from lorafleet.kernels.batch import Batch
from lorafleet.kernels.interface import Part
from lorafleet.kernels.quantize import quantize
from lorafleet.kernels.weights import AdapterWeights, QuantizedWeight, Update

INPUTS, OUTPUTS = 83, (50, 7, 33)
MIXED = [-1] * 3 + [0] * 35 + [1] + [2] * 9 + [3] * 2 + [-1] + [0] * 19


def project(backend, x, weights, slots, biases=(None, None, None)):
    parts = [Part(backend.pack(w), site, biases[site]) for site, w in enumerate(weights)]
    out = buffer(len(slots), sum(w.shape[0] for w in weights))
    backend.project(filled(x), parts, Batch(slots), out)
    assert_only_wrote(out, len(slots))
    return out[: len(slots)]


def fused_layer(form):
    """Three parts with four adapters, none of which changes them all in the same way."""
    q, k, v = OUTPUTS
    updates = [
        {0: low_rank(q, INPUTS, 1), 2: low_rank(v, INPUTS, 3, "bfloat16")},
        {1: low_rank(k, INPUTS, 200, "float16", gain=torch.rand(k), bias=torch.randn(k))},
        {0: Update(bias=torch.randn(q)), 2: low_rank(v, INPUTS, 17, gain=torch.rand(v) + 0.5)},
        {},
    ]
    weights = [weight(outputs, INPUTS, form) for outputs in OUTPUTS]
    biases = [torch.randn(q), None, torch.randn(v)]

    def run(backend, x, slots=MIXED):
        install(backend, [AdapterWeights(by_site, 1) for by_site in updates])
        return project(backend, x, weights, slots, biases)

    return run


def test_the_reference_computes_the_stated_equation():
    base, bias, x = weight(5, 9), torch.randn(5), torch.randn(2, 9)
    u = low_rank(5, 9, 3, gain=torch.randn(5), bias=torch.randn(5))
    reference = open_backend("reference", "float32")
    install(reference, [AdapterWeights({0: u}, 1)])
    adapted = u.gain * ((base + u.scale * u.b @ u.a) @ x[1]) + u.bias
    expected = torch.stack([base @ x[0], adapted]) + bias
    torch.testing.assert_close(project(reference, x, [base], [-1, 0], [bias]), expected)


@pytest.mark.parametrize("form", FORMATS)
def test_weights_of_any_shape_match_the_reference(pair, form):
    for outputs, inputs in [(1, 1), (15, 31), (32, 64), (33, 65), (420, 200)]:
        weights = [weight(outputs, inputs, form)]
        x = torch.randn(7, inputs)
        pair.agree(partial(project, x=x, weights=weights, slots=[-1] * 7), form)


@pytest.mark.parametrize("form", FORMATS)
def test_mixed_adapters_on_fused_parts_match_the_reference(pair, form):
    pair.agree(partial(fused_layer(form), x=torch.randn(len(MIXED), INPUTS)), form)


@pytest.mark.parametrize("slots", [[-1, *[0] * 17, 1, 2], [0, 0]], ids=["mixed", "alone"])
def test_whole_matrices_take_the_place_of_the_bases(pair, slots):
    q, k, v = OUTPUTS
    updates = [
        {0: Update(whole=weight(q, INPUTS)), 2: Update(whole=weight(v, INPUTS, "bfloat16"))},
        {0: low_rank(q, INPUTS, 2)},
        {1: Update(gain=torch.rand(k), bias=torch.randn(k), whole=weight(k, INPUTS, "float16"))},
    ]
    weights, x = [weight(n, INPUTS, "int4") for n in OUTPUTS], torch.randn(len(slots), INPUTS)
    biases = [torch.randn(q), None, None]

    def run(backend):
        install(backend, [AdapterWeights(by_site, 1) for by_site in updates])
        return project(backend, x, weights, slots, biases)

    pair.agree(run, "int4")
    exact = run(open_backend("reference", "float32"))
    torch.testing.assert_close(exact[1, :q], updates[0][0].whole @ x[1] + biases[0])


@pytest.mark.parametrize(("size", "error"), [(1, 2**-11), (1e-7, 2**-8), (1e7, 2**-8)])
def test_a_whole_matrix_keeps_the_most_bits_that_its_range_allows(isa, size, error):
    backend, whole = open_backend(isa, "auto"), (1 + torch.rand(9, 40)) * size
    install(backend, [AdapterWeights({0: Update(whole=whole)}, 1)])
    stored = project(backend, torch.eye(40), [weight(9, 40)], [0] * 40).T
    torch.testing.assert_close(stored, whole, rtol=error, atol=0)


def test_parts_of_different_formats_share_one_projection(pair):
    weights = [weight(20, 70, form) for form in ("int4", "bfloat16", "int8")]
    pair.agree(partial(project, x=torch.randn(5, 70), weights=weights, slots=[-1] * 5), "int4")


@pytest.mark.parametrize("form", ["bfloat16", "int8", "int4"])
def test_a_row_has_the_same_bits_in_a_batch_of_any_size(cpu_pair, form):
    run, x = fused_layer(form), torch.randn(len(MIXED), INPUTS)
    whole = run(cpu_pair.native, x)
    for count in [*range(1, 10), 33, 69]:
        assert torch.equal(run(cpu_pair.native, x[-count:], MIXED[-count:]), whole[-count:])


@pytest.mark.parametrize("form", ["float32", "bfloat16", "float16"])
def test_an_adapters_row_has_the_same_bits_in_any_tile_when_inputs_end_within_a_vector(isa, form):
    backend, weights, x = open_backend(isa, "float32"), [weight(83, 41)], torch.randn(10, 41)
    install(backend, [AdapterWeights({0: low_rank(83, 41, 32, form)}, 1)])
    alone = torch.cat([project(backend, row[None], weights, [0]) for row in x])
    for count in range(2, len(x) + 1):
        assert torch.equal(project(backend, x[:count], weights, [0] * count), alone[:count])


@pytest.mark.parametrize("bits", [4, 8])
def test_integer_sums_are_exact_at_the_extremes(cpu_pair, bits):
    signs = torch.cat([torch.ones(1, 96), -torch.ones(1, 96), torch.randn(5, 96).sign()])
    nearly = signs * -0.9  # The code at the other end of the range from its group's largest.
    nearly[:, ::32] = signs[:, ::32]
    weights = [quantize(torch.cat([signs, nearly]), bits)]
    # Without VNNI, eight activations share the range of two when the weights have 8 bits.
    run = torch.tensor([127, 0, 127, 0, *[21, 20] * 6]) / 127
    x = signs if bits == 4 else signs * run.repeat(6)
    ours = project(cpu_pair.native, x, weights, [-1] * 7)
    torch.testing.assert_close(ours, x @ weights[0].decode().T, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("code", [0, 255])
def test_the_largest_codes_do_not_overflow_with_any_activations(cpu_pair, code):
    codes = torch.full((1, 64), code, dtype=torch.uint8)
    weights = [QuantizedWeight("int8", codes, torch.ones(1, 2).half(), torch.arange(64) // 32)]
    x = torch.cat([torch.ones(1, 64), 1 + torch.rand(99, 64), -1 - torch.rand(99, 64)])
    x = torch.cat([x, x * (torch.rand(x.shape) < torch.rand(len(x), 1))])
    ours = project(cpu_pair.native, x, weights, [-1] * len(x))
    torch.testing.assert_close(ours, x @ weights[0].decode().T, atol=0, rtol=0.02)


@pytest.mark.parametrize("form", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_token_spoils_its_own_row_and_no_other(pair, form, bad):
    run, x = fused_layer(form), torch.randn(len(MIXED), INPUTS)
    clean = run(pair.native, x)
    x[4, 0] = x[20] = x[40, -1] = bad
    spoiled, others = run(pair.native, x), x.isfinite().all(1)
    assert not spoiled[~others].isfinite().any()
    assert torch.equal(spoiled[others], clean[others])


@pytest.mark.parametrize("form", ["bfloat16", "int8", "int4"])
def test_one_and_three_threads_give_the_same_bits(isa, form):
    run, x = fused_layer(form), torch.randn(len(MIXED), INPUTS)
    assert torch.equal(*(run(open_backend(isa, "auto", threads), x) for threads in (1, 3)))
