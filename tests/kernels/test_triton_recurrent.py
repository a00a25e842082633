"""The Triton kernels of the convolution and the delta rule, with a GPU's tiles and hard inputs."""

import pytest
import torch
from kernel_cases import (
    Chunk,
    assert_only_wrote,
    batch_of,
    buffer,
    filled,
    install,
    poison_scratch,
    with_tiles_of,
)
from triton.runtime.interpreter import interpreter_builder as builder

from lorafleet.kernels.interface import Convolution, DeltaRule, Part, StateCache
from lorafleet.kernels.weights import AdapterWeights, Update

STEPS = [
    [(1, 0, 5, 0), (2, 0, 5, 1), (70, 0, 5, 2)],
    [(65, 1, 0, 0), (1, 2, 1, 1), (1, 70, 2, 3), (2, 70, 2, 4)],
    [(1, 66, 0, 0), (2, 3, 1, 1), (3, 70, 2, 2), (1, 71, 3, 3), (1, 72, 4, 4)],
]
"""Each chunk's length, past, and states to read and to write. State 2 serves as a snapshot."""


@pytest.fixture(autouse=True)
def last_program_first(monkeypatch):
    """The interpreter's own order would hide a later task that overwrites what an earlier reads."""
    place = builder.set_grid_idx
    monkeypatch.setattr(
        builder, "set_grid_idx", lambda x, *yz: place(builder.grid_dim[0] - 1 - x, *yz)
    )


def run_steps(backend, op, size, width, inputs, steps=STEPS):
    """The outputs of op(inputs, cache, batch, out) in each step, on states that start as NaN."""
    pool = torch.full((6, size + 7), torch.nan, device=backend.device)
    outputs, tokens = [], 0
    for step in steps:
        chunks = [
            Chunk([0] * count, past, (source, target), slot=target % 2 - 1)
            for count, past, source, target in step
        ]
        entries = [state for chunk in chunks for state in chunk.pages]
        table = torch.tensor(entries, dtype=torch.int32, device=backend.device)
        batch = batch_of(chunks)
        out = buffer(len(batch), width)
        own = [filled(values[tokens : tokens + len(batch)]) for values in inputs]
        op(*own, StateCache(pool[:, 3 : 3 + size], table), batch, out)
        assert_only_wrote(out, len(batch))
        outputs.append(out[: len(batch)])
        tokens += len(batch)
    assert pool[:, :3].isnan().all() and pool[:, 3 + size :].isnan().all() and pool[5].isnan().all()
    return torch.cat(outputs)


@pytest.mark.parametrize(("width", "channels"), [(4, 150), (1, 5), (40, 8)])
def test_the_convolution_carries_its_inputs_from_chunk_to_chunk(triton_pair, width, channels):
    with_tiles_of(triton_pair.backend, "hopper")
    x, (weight, own) = torch.randn(150, channels), torch.randn(2, width, channels) * width**-0.5

    def run(backend):
        def convolve(x, *rest):
            backend.convolve(x, Convolution(weight, 1, "silu"), *rest)

        install(backend, [AdapterWeights({1: Update(gain=own)}, 10)])
        return run_steps(backend, convolve, (width - 1) * channels, channels, [x])

    triton_pair.agree(run)


def agree_on_delta_rule(pair, rule, qkv, ba, steps=STEPS):
    width = rule.value_heads * rule.value_size
    own = {1: Update(gain=2 * rule.rates.weight), 2: Update(gain=rule.step_bias.weight - 1)}

    def run(backend):
        def delta_rule(qkv, ba, *rest):
            backend.delta_rule(qkv, ba, rule, *rest)

        install(backend, [AdapterWeights(own, 10)])
        inputs = [values.to(pair.backend.cache_dtype).float() for values in (qkv, ba)]
        outputs = run_steps(backend, delta_rule, width * rule.key_size, width, inputs, steps)
        return outputs * rule.key_size**0.5

    pair.agree(run)


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("hopper", (1, 2, 24, 20)),
        ("interpreter", (2, 6, 6, 5)),
        pytest.param("ampere", (2, 2, 128, 128), marks=pytest.mark.exhaustive),
    ],
)
def test_the_delta_rule_carries_its_state_from_chunk_to_chunk(
    triton_pair, monkeypatch, architecture, sizes
):
    with_tiles_of(triton_pair.backend, architecture)
    poison_scratch(monkeypatch)
    key_heads, heads, key_size, value_size = sizes
    rule = DeltaRule(*sizes, Part(torch.logspace(-2, 0, heads), 1), Part(torch.randn(heads), 2))
    qkv = torch.randn(150, 2 * key_heads * key_size + heads * value_size)
    agree_on_delta_rule(triton_pair, rule, qkv, torch.randn(150, 2 * heads))


def test_the_chunked_form_is_stable_for_equal_keys_and_extreme_decays(triton_pair):
    """A repeated token has equal keys, at which a careless inverse overflows."""
    # Each write then undoes the one before, so in 16 bits a block's 64 rounding errors add up.
    triton_pair.rounding *= 64**0.5
    qkv, ba = torch.randn(128, 2 * 16 + 3 * 16), torch.full((128, 6), 9.0)
    qkv[:, 16:32] = 300 * (qkv[0, 16:32] + 0.01 * qkv[:, 16:32])
    qkv[100, :32] = 0
    # One head never forgets, one forgets slowly by a tiny step, and one all at once at a token.
    ba[:, 3:] = torch.tensor([-60.0, -15.0, -5.0])
    ba[10, 5] = 6e4
    rule = DeltaRule(1, 3, 16, 16, Part(torch.tensor([1.0, 3e5, 16.0]), 1), Part(torch.zeros(3), 2))
    agree_on_delta_rule(triton_pair, rule, qkv, ba, [[(127, 0, 5, 0)], [(1, 127, 0, 0)]])
