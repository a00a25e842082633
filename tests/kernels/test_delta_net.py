"""The convolution and the delta rule of a gated delta net, on the CPU."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from kernel_cases import Chunk, assert_only_wrote, batch_of, buffer, filled, install, open_backend

from lorafleet.kernels.batch import BASE_SLOT
from lorafleet.kernels.interface import Convolution, DeltaRule, Part, StateCache
from lorafleet.kernels.weights import AdapterWeights, Update

LENGTHS = (70, 21, 3)
STEPS = [(37, 16, 1), (1, 1, 0), (2, 3, 1), (1, 0, 1), (29, 1, 0)]
SLOTS = (BASE_SLOT, 0, 1)


class Op(NamedTuple):
    """A recurrent op with its weights: run(backend, x, cache, batch, out), and its sizes."""

    run: object
    inputs: int
    outputs: int
    state: int


def convolution(channels, width, activation="silu"):
    weights = Convolution(torch.randn(width, channels), 2, activation)
    own = AdapterWeights({2: Update(gain=torch.randn(width, channels))}, 1)

    def run(backend, x, cache, batch, out):
        install(backend, [own, AdapterWeights({}, 1)])
        backend.convolve(x, weights, cache, batch, out)

    return Op(run, channels, channels, (width - 1) * channels)


def delta_rule(key_heads, value_heads, key_size, value_size, rates=(0.01, 1.0)):
    rates = torch.linspace(*rates, value_heads)
    decay = Part(rates, 1), Part(torch.randn(value_heads), 2)
    rule = DeltaRule(key_heads, value_heads, key_size, value_size, *decay)
    own = {1: Update(gain=rates.flip(0))}, {2: Update(gain=torch.randn(value_heads))}
    values = value_heads * value_size
    channels = 2 * key_heads * key_size + values

    def run(backend, x, cache, batch, out):
        install(backend, [AdapterWeights(updates, 1) for updates in own])
        backend.delta_rule(x[:, :channels], x[:, channels:], rule, cache, batch, out)

    return Op(run, channels + 2 * value_heads, values, key_size * values)


OPS = {
    "convolution": partial(convolution, 530, 4),
    "convolution of one tap": partial(convolution, 7, 1),
    "wide convolution": partial(convolution, 19, 7, "gelu_tanh"),
    "delta rule": partial(delta_rule, 2, 2, 32, 64),
    "shared keys of odd sizes": partial(delta_rule, 2, 6, 13, 43),
    "decay that leaves nothing": partial(delta_rule, 1, 3, 16, 8, rates=(10.0, 1e4)),
}


def run_steps(backend, op, inputs, steps=STEPS, move=False):
    """Each sequence's outputs. With `move`, every chunk leaves its state in another place."""
    states = torch.full((2 * len(inputs), op.state + 5), torch.nan)
    places = list(range(len(inputs)))
    outputs = [torch.empty(0, op.outputs)] * len(inputs)
    for counts in steps:
        chunks, rows, before = [], [], states.clone()
        for i, count in enumerate(counts):
            if count:
                past, source = len(outputs[i]), places[i]
                places[i] = (source + len(inputs) * move) % len(states)
                chunks.append(Chunk([0] * count, past, [source, places[i]], SLOTS[i]))
                rows.append(inputs[i][past : past + count])
        table = torch.tensor([place for chunk in chunks for place in chunk.pages]).int()
        x, out = filled(torch.cat(rows)), buffer(sum(counts), op.outputs)
        op.run(backend, x, StateCache(states[:, 2 : 2 + op.state], table), batch_of(chunks), out)
        assert_only_wrote(out, sum(counts))
        before[table[1::2], 2 : 2 + op.state] = states[table[1::2], 2 : 2 + op.state]
        torch.testing.assert_close(states, before, atol=0, rtol=0, equal_nan=True)
        new = out[: sum(counts)].split(counts)
        outputs = [torch.cat(halves) for halves in zip(outputs, new, strict=True)]
    return torch.cat(outputs)


@pytest.mark.parametrize("name", OPS)
def test_recurrent_ops_match_the_reference_in_place_and_from_a_snapshot(isa, name):
    op, native = OPS[name](), open_backend(isa, "float32")
    inputs = [2 * torch.randn(length, op.inputs) for length in LENGTHS]
    expected = run_steps(open_backend("reference", "float32"), op, inputs, [LENGTHS])
    found = run_steps(native, op, inputs)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)
    assert torch.equal(run_steps(native, op, inputs, move=True), found)


def test_a_run_of_equal_keys_that_never_decay_stays_accurate(isa):
    op = delta_rule(1, 1, 16, 16, rates=(1e-9, 1e-9))
    inputs = torch.randn(64, op.inputs)
    inputs[:, 16:32], inputs[:, -2] = inputs[0, 16:32].clone(), 20
    found, expected = (
        run_steps(open_backend(kernels, "float32"), op, [inputs], [(64,)])
        for kernels in (isa, "reference")
    )
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)


def test_a_prompt_cut_at_pages_gives_the_bits_of_the_whole_on_any_threads(isa):
    op = OPS["shared keys of odd sizes"]()
    inputs = [torch.randn(65, op.inputs)]
    whole = run_steps(open_backend(isa, "float32", threads=1), op, inputs, [(65,)])
    cut = run_steps(open_backend(isa, "float32", threads=3), op, inputs, [(16,), (48,), (1,)])
    assert torch.equal(cut, whole)
