"""The fingerprint by which a server's processes know that they have the same base."""

import gc
import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from engines import driving

from lorafleet.models.checkpoint import files
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.checkpoint.fingerprint import fingerprint_files, require_fingerprint
from lorafleet.models.errors import AdapterError, ModelError
from lorafleet.models.text.tokenizer import Tokenizers

WEIGHTS, TENSOR = "model.safetensors", "model.layers.1.mlp.up_proj.weight"
FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.make_base(tmp_path_factory.mktemp("original"))


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def nudge(folder, rows=slice(-1, None)):
    def edit(tensors):
        tensors[TENSOR] = tensors[TENSOR].clone()
        tensors[TENSOR][rows] *= 1.01  # No sign changes.
        return tensors

    tiny.edit_tensors(folder, edit, WEIGHTS)


def edit_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))


def test_a_copy_with_other_files_beside_it_is_the_same_base(original, copy):
    (copy / "eval_results.json").write_text("{}")
    assert fingerprint_files(BaseCheckpoint(copy)) == fingerprint_files(BaseCheckpoint(original))


@pytest.mark.parametrize(
    ("change", "file"),
    [
        (nudge, WEIGHTS),
        (edit_config, "config.json"),
        (lambda folder: (folder / "chat_template.jinja").write_text("x"), "chat_template.jinja"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json"),
    ],
)
def test_a_change_that_the_stored_fingerprint_misses_is_refused_by_file(
    original, copy, change, file
):
    change(copy)
    assert BaseCheckpoint(copy).fingerprint == BaseCheckpoint(original).fingerprint
    with pytest.raises(ModelError, match=f"another base model .* differs in {file}\\."):
        require_fingerprint(BaseCheckpoint(copy), fingerprint_files(BaseCheckpoint(original)))


def test_a_large_tensor_is_sampled_to_its_end(original, copy, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(files, "_SAMPLED_BLOCKS", 8 * len(BaseCheckpoint(copy).checkpoint.entries))
    rows = BaseCheckpoint(copy).checkpoint.entries[TENSOR].shape[0]
    nudge(copy, slice(rows * 3 // 4, None))
    assert fingerprint_files(BaseCheckpoint(copy)) != fingerprint_files(BaseCheckpoint(original))


def test_an_open_base_reads_a_fresh_copy_of_its_file_but_no_other_weights(original, copy):
    base = BaseCheckpoint(copy)
    fingerprint_files(base)
    wanted = base.checkpoint.read(TENSOR).clone()
    nudge(copy)
    with pytest.raises(ModelError, match="has changed since it was opened"):
        base.checkpoint.read(TENSOR)
    os.replace(shutil.copy(original / WEIGHTS, copy / "new"), copy / WEIGHTS)
    assert torch.equal(base.checkpoint.read(TENSOR), wanted)


def test_no_adapter_inherits_tokenizer_files_that_changed_after_the_start(copy, tmp_path):
    tokenizers, settings = Tokenizers(copy), (copy / "tokenizer_config.json").read_text()
    (tmp_path / "tokenizer_config.json").write_text(settings + " ")
    saved = (copy / "tokenizer.json").read_text()
    (copy / "tokenizer.json").write_text(
        json.dumps(json.loads(saved) | {"normalizer": {"type": "Lowercase"}})
    )
    with pytest.raises(AdapterError, match="have changed since the start"):
        tokenizers.for_adapter(tmp_path)
    (copy / "tokenizer.json").write_text(saved)
    assert tokenizers.for_adapter(tmp_path)


def test_a_file_that_is_replaced_before_its_digest_is_taken_is_refused(copy):
    base = BaseCheckpoint(copy)
    nudge(copy)
    with pytest.raises(ModelError, match="has changed since it was opened"):
        fingerprint_files(base)


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("kind", ["dense", "ct-fp8-dynamic"])
def test_a_loaded_base_maps_no_file_so_overwriting_one_changes_no_answer(original, kind, kernels):
    folder = original if kind == "dense" else FIXTURES / kind / "model"
    gc.collect()
    before = Path("/proc/self/maps").read_text().count(str(folder / WEIGHTS))
    with driving(folder, kernels=kernels):
        assert Path("/proc/self/maps").read_text().count(str(folder / WEIGHTS)) <= before
