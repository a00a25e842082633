"""Starting pairs are exact for any weight, and are worked out only once."""

import pytest
import torch
from safetensors.torch import load_file

from lorafleet.models.adapter.starts import decompose
from lorafleet.models.adapter.starts.finder import StartingPairs
from lorafleet.models.adapter.starts.start import Start
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.limits import LIMITS


@pytest.mark.parametrize(
    "spectrum",
    [
        0.97 ** torch.arange(400.0),
        torch.cat([torch.full([6], 50.0), torch.linspace(1, 0.99, 394)]),  # Repeated values.
        torch.linspace(1, 0.9, 400),  # Too flat to converge.
        (12 - torch.arange(400.0)).clamp(min=0),
    ],
    ids=["falling", "repeated", "flat", "low rank"],
)
def test_principal_components_are_exact_for_any_spectrum(spectrum):
    torch.manual_seed(0)
    u, v = (torch.linalg.qr(torch.randn(rows, 400).double()).Q for rows in (400, 450))
    a, b = decompose.principal_components((u * spectrum) @ v.T, 6)
    expected = (u * spectrum)[:, :6] @ v.T[:6]
    assert (b @ a - expected).norm() < 1e-6 * expected.norm()


def test_a_value_that_is_repeated_more_often_than_a_block_is_wide_is_found_each_time():
    spectrum = torch.cat([torch.full([11], 2.0), 0.9 ** torch.arange(389.0)])
    a, b = decompose.principal_components(torch.diag(spectrum), 12)
    torch.testing.assert_close((b @ a).diagonal(), spectrum * (torch.arange(400) < 12))


def test_a_weight_of_zeros_starts_from_zeros():
    for find in (decompose.principal_components, decompose.leading_columns):
        a, b = find(torch.zeros(200, 150), 4)
        assert torch.equal(b @ a, torch.zeros(200, 150))


def test_a_pair_is_worked_out_once_for_every_rank_up_to_its_own(untied_base, monkeypatch):
    base, reads = BaseCheckpoint(untied_base), []
    weights = load_file(untied_base / "model.safetensors")
    monkeypatch.setattr(base, "weight", lambda m: reads.append(m) or weights[m.weight_name])
    first, second = (base.site_map.modules[f"model.layers.{n}.mlp.up_proj"] for n in (0, 1))
    monkeypatch.setattr(LIMITS.adapter, "starting_pair_bytes", 4 * 8 * sum(first.shape))
    pairs = StartingPairs(base)
    found = [pairs.find(Start("pissa", first, rank)) for rank in (4, 8, 4, 8)]
    assert reads == [first, first]
    torch.testing.assert_close(found[2].b @ found[2].a, found[0].b @ found[0].a)
    for module in (second, first):  # There is room for only one.
        pairs.find(Start("pissa", module, 8))
    assert reads[2:] == [second, first]
