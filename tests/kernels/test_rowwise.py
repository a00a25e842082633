"""Norms, rotary angles and activations, against the reference."""

import pytest
import torch
from kernel_cases import Chunk, assert_only_wrote, batch_of, buffer, filled, install

from lorafleet.kernels.batch import Batch
from lorafleet.kernels.interface import Norm
from lorafleet.kernels.weights import AdapterWeights, Update

SLOTS = [-1] * 9 + [0] * 7 + [1] * 3
TOKENS = len(SLOTS)


def holding(values):
    view = buffer(*values.shape)
    view[: len(values)] = values
    return view


@pytest.mark.parametrize(("size", "runs"), [(1, 1), (83, 1), (64, 1), (10, 3)])
@pytest.mark.parametrize("in_place", [False, True])
def test_normalizing_matches_the_reference(pair, size, runs, in_place):
    values, extra = torch.randn(2, TOKENS, size * runs)
    values[3] = extra[3] = 0
    norm = Norm(torch.randn(size), 1, 1e-5)
    adapters = [AdapterWeights({site: Update(gain=torch.randn(size))}, 1) for site in (1, 2)]

    def run(backend):
        install(backend, adapters)
        x = holding(values)
        out, add = (x, None) if in_place else (buffer(*values.shape), filled(extra))
        backend.normalize(x, norm, Batch(SLOTS), out, add)
        return x._base, out._base

    pair.agree(run)


def test_angles_match_the_reference_at_far_positions(pair):
    frequencies = torch.rand(2, 11)
    batch = batch_of([Chunk([0] * 9), Chunk([0] * 5, 130_000, rotary_set=1)])

    def run(backend):
        out = buffer(len(batch), 22)
        backend.angles(frequencies, 1.2, batch, out)
        return out._base

    pair.agree(run)


@pytest.mark.parametrize(("head_size", "turned"), [(2, 2), (64, 64), (42, 42), (40, 18)])
def test_rotating_matches_the_reference(pair, head_size, turned):
    values, angles = torch.randn(TOKENS, 3 * head_size), filled(torch.randn(TOKENS, turned))

    def run(backend):
        x = holding(values)
        backend.rotate(x, angles, head_size, Batch(SLOTS))
        return x._base

    pair.agree(run)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("width", [1, 37, 64])
def test_activations_match_the_reference_over_their_whole_range(pair, activation, width):
    values = torch.randn(TOKENS, 2 * width)
    values[:, :width] *= torch.logspace(-4, 4, TOKENS)[:, None]
    values[5, 0] = torch.nan

    def run(backend):
        out = buffer(TOKENS, width)
        backend.activate(filled(values), activation, Batch(SLOTS), out)
        assert_only_wrote(out, TOKENS)
        assert out.isnan().nonzero().tolist() == [[5, 0]]
        return out.nan_to_num()

    pair.agree(run)


@pytest.mark.parametrize(
    ("activation", "gates"), [("sigmoid", 1), ("sigmoid", 37), ("gelu_tanh", 37)]
)
def test_gates_match_the_reference_over_their_whole_range(pair, activation, gates):
    values = torch.randn(TOKENS, 37)
    gates = torch.randn(TOKENS, gates) * torch.logspace(-4, 3, TOKENS)[:, None]

    def run(backend):
        x = filled(values)
        backend.gate(x, filled(gates), activation, Batch(SLOTS))
        return x[:TOKENS]

    pair.agree(run)


@pytest.mark.parametrize(("width", "add"), [(37, False), (1100, True)])
def test_an_overlay_reads_and_changes_only_the_marked_rows(pair, width, add):
    own, given = torch.randn(2, TOKENS, width)
    marks = (torch.arange(TOKENS) % 3 == 1).float()[:, None]
    expected = torch.where(marks.bool(), given + add * own, own)

    def run(backend):
        x, rows = filled(own), filled(given.masked_fill(marks == 0, torch.nan))
        backend.overlay(x, rows, marks, Batch(SLOTS), add)
        assert torch.allclose(x[:TOKENS], expected, atol=0.04)
        return x[:TOKENS]

    pair.agree(run)


@pytest.mark.parametrize("width", [37, 1100])
def test_sum_is_scaled_in_place(pair, width):
    first, second = torch.randn(2, TOKENS, width)

    def run(backend):
        x = filled(first)
        backend.add(x, filled(second), 0.3, Batch(SLOTS))
        assert torch.allclose(x[:TOKENS], (first + second) * 0.3, atol=0.02)
        return x[:TOKENS]

    pair.agree(run)


def test_activations_that_the_kernels_would_misread_are_refused(pair):
    backend = pair.backend
    for x in (backend.buffer(2, 4).double(), backend.buffer(4, 2).T):
        with pytest.raises(ValueError, match=r"float\d+, with contiguous rows"):
            backend.activate(x, "silu", Batch([-1, -1]), backend.buffer(2, 2))
