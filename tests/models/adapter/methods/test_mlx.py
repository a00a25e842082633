"""Folders that mlx-lm trained, against mlx-lm's own answers.

The base has experts and tied tables. `lora` adapts the embedding, and the attention, router and
experts of the last layer. `dora` adapts the embedding and the attention of every layer.
"""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from engines import driving

from lorafleet.models.adapter.folder import MLX_WEIGHTS, adapter_files
from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError

FIXTURE = Path(__file__).with_name("mlx-lm")
LORA = json.loads((FIXTURE / "lora/adapter_config.json").read_text())["lora_parameters"]


@pytest.fixture(scope="module")
def base():
    return BaseCheckpoint(FIXTURE / "model")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE / "lora", tmp_path / "adapter")


def test_answers_are_those_of_mlx_lm(base, folder):
    def join_experts(tensors):  # As older releases saved a switch layer's A.
        return {k: t.flatten(0, -2) if k.endswith("lora_a") else t for k, t in tensors.items()}

    tiny.edit_tensors(folder, join_experts, MLX_WEIGHTS)
    expected = json.loads((FIXTURE / "expected.json").read_text())
    cases = [("lora", FIXTURE / "lora"), ("dora", FIXTURE / "dora"), ("lora", folder)]
    with driving(FIXTURE / "model", kv_cache_bytes=2**22, max_heads=2) as driver:
        for kind, source in cases:
            read_new_adapter(source, base)
            request = driver.request(expected["prompt"], 1, driver.ref(source), score_prompt=True)
            (answer,) = driver.run([request])
            assert answer.logprobs[:-1] == pytest.approx(expected["logprobs"][kind], abs=1e-4)


def test_numbered_checkpoints_are_left_behind():
    assert len(list((FIXTURE / "lora").iterdir())) == 3
    names = [path.name for path in adapter_files(FIXTURE / "lora")]
    assert names == ["adapter_config.json", MLX_WEIGHTS]


@pytest.mark.parametrize(
    ("reason", "fields"),
    [
        ('fine_tune_type is "full"', {"fine_tune_type": "full", "lora_parameters": None}),
        ("no lora_parameters", {"lora_parameters": None}),
        ("scale", {"lora_parameters": {"rank": 2, "alpha": 4}}),
        ("would be a guess", {"lora_layers": 1, "lora_parameters": LORA | {"alpha": 16}}),
        ("the rank 3", {"lora_parameters": LORA | {"rank": 3}}),
        ("keys in its", {"lora_parameters": LORA | {"keys": LORA["keys"][1:]}}),
        ("magnitude", {"fine_tune_type": "dora"}),
    ],
)
def test_a_config_that_does_not_fit_is_refused(base, folder, reason, fields):
    tiny.edit_json(folder / "adapter_config.json", **fields)
    with pytest.raises(AdapterError, match=reason):
        read_new_adapter(folder, base)


def test_a_pair_before_the_adapted_layers_is_refused(base, tmp_path):
    folder = shutil.copytree(FIXTURE / "dora", tmp_path / "adapter")
    tiny.edit_json(folder / "adapter_config.json", num_layers=1)
    with pytest.raises(AdapterError, match=r"layers\.0\..*num_layers"):
        read_new_adapter(folder, base)


def test_a_renamed_file_is_told_its_name(base, folder):
    (folder / MLX_WEIGHTS).rename(folder / "adapter_model.safetensors")
    with pytest.raises(AdapterError, match=f"mlx-lm's format; name it {MLX_WEIGHTS}"):
        read_new_adapter(folder, base)
