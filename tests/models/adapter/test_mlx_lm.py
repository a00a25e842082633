"""mlx-lm's adapters are refused by name, and the manual's conversion restores them."""

import json
import re
from pathlib import Path

import pytest
import tiny
from safetensors.torch import load_file, save_file

from lorafleet.models.adapter.folder import adapter_files
from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError

PAGE = Path(__file__).parents[3] / "docs/adapters.md"


@pytest.fixture
def mlx(tmp_path, untied_base):
    """A PEFT adapter, and the folder in which mlx-lm 0.32 would save it."""
    original = tiny.make_adapter(tmp_path / "original", untied_base, r=4, lora_alpha=10)
    tensors = {
        key.removeprefix("base_model.model.").removesuffix(".weight").lower(): value.T.contiguous()
        for key, value in load_file(original / "adapter_model.safetensors").items()
    }
    (folder := tmp_path / "adapters").mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    config = {"fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 2.5}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return original, folder


def test_the_format_is_named_even_when_its_file_was_renamed(mlx, untied_base):
    _, folder = mlx
    with pytest.raises(AdapterError, match="mlx-lm's format"):
        adapter_files(folder)
    (folder / "adapters.safetensors").rename(folder / "adapter_model.safetensors")
    with pytest.raises(AdapterError, match="mlx-lm's format"):
        read_new_adapter(folder, BaseCheckpoint(untied_base))


def test_the_manuals_conversion_gives_the_fine_tunes_answers(mlx, untied_base, monkeypatch):
    original, folder = mlx
    monkeypatch.chdir(folder.parent)
    exec(re.search(r"### From mlx-lm.*?```python(.*?)```", PAGE.read_text(), re.DOTALL)[1], {})
    read_new_adapter(converted := folder.with_name("converted"), BaseCheckpoint(untied_base))
    cases = {"converted": (converted, tiny.oracle(untied_base, original))}
    assert tiny.wrong_answers(untied_base, cases, backends=["reference"]) == {}
