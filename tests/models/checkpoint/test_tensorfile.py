"""Adapters' and bases' weights files, against safetensors' own reading of them."""

import gc
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorafleet.models.adapter.files import read_tensors
from lorafleet.models.checkpoint.files import Checkpoint
from lorafleet.models.errors import ModelError


def read_checkpoint(folder):
    checkpoint = Checkpoint(folder, str)
    return {name: checkpoint.read(name) for name in checkpoint.entries}


either_kind = pytest.mark.parametrize(
    ("name", "read"),
    [("adapter_model.safetensors", read_tensors), ("model.safetensors", read_checkpoint)],
)


@either_kind
@pytest.mark.parametrize("padding", [0, 1, 6])
def test_every_type_and_shape_is_read_as_safetensors_reads_it(tmp_path, name, read, padding):
    types = torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn
    types += torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool
    shapes = (), (0, 3), (1,), (3, 5), (2, 3, 7)
    random = torch.Generator().manual_seed(padding)
    saved = {
        f"{t} {s}": (torch.randn(s, generator=random) * 9).to(t) for t in types for s in shapes
    }
    save_file(saved, path := tmp_path / name)
    # Other writers leave the data unaligned.
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    header = data[8 : 8 + size] + b" " * padding
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[8 + size :])

    found = read(tmp_path)
    torch.testing.assert_close(found, saved, rtol=0, atol=0)
    assert list(found) == list(load_file(path))


@either_kind
def test_reading_leaves_nothing_behind(tmp_path, name, read):
    save_file({str(number): torch.zeros(100) for number in range(100)}, tmp_path / name)

    def blocks_after(reads):
        for _ in range(reads):
            read(tmp_path)
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(5)
    assert blocks_after(100) - before < 5000  # One block for each tensor would be 10,000.


def test_a_base_that_is_cut_short_while_served_is_named(tmp_path):
    save_file({"weight": torch.zeros(5000)}, path := tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path, str)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ModelError, match=r"model\.safetensors is truncated or corrupt"):
        checkpoint.read("weight")


@pytest.mark.parametrize("copied", [0.1, 0.5, 0.97])
def test_a_base_whose_copy_was_interrupted_is_refused(tmp_path, untied_base, copied):
    whole = (untied_base / "model.safetensors").read_bytes()
    kept = whole[: int(copied * len(whole))]
    (tmp_path / "model.safetensors").write_bytes(kept.ljust(len(whole), b"\0"))
    with pytest.raises(ModelError, match=r"model\.safetensors is incomplete.*interrupted copy"):
        Checkpoint(tmp_path, str)


def test_a_base_may_end_in_padded_rows_norms_and_zero_points(tmp_path):
    saved = {"head.weight": torch.ones(5000, 64), "norm.weight": torch.zeros(64)}
    saved["head.weight"][-500:] = 0
    saved["up.weight_zero_point"] = torch.zeros(64, 2, dtype=torch.int8)
    save_file(saved, tmp_path / "model.safetensors")
    torch.testing.assert_close(read_checkpoint(tmp_path), saved)
