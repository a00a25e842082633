"""Downloads of a base, by the hub's own client from a stand-in on loopback."""

import json
import shutil

import pytest
from hubs import serving_models

from lorafleet.cluster.commands.check import verdict
from lorafleet.cluster.settings import Settings
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.checkpoint.hub import commit_of, locate_configs, locate_model
from lorafleet.models.errors import AdapterError, ModelError
from lorafleet.worker.local import LLM


@pytest.fixture
def model(untied_base, tmp_path):
    return shutil.copytree(untied_base, tmp_path / "model")


@pytest.fixture
def hub(model, tmp_path):
    with serving_models(model, tmp_path / "cache") as hub:
        yield hub


def test_a_sound_base_is_downloaded_whole_from_one_commit(hub, model):
    first = hub.commit
    folder = locate_model("org/base", check=lambda _: setattr(hub, "commit", "b" * 40))
    assert commit_of("org/base", folder) == first
    assert BaseCheckpoint(folder).fingerprint == BaseCheckpoint(model).fingerprint
    assert commit_of(str(model), model) is None


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model_type": "mamba"}, "not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"quantization_config": {"quant_method": "hqq"}}, '"hqq" are not read'),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "3 bits"),
    ],
)
def test_a_config_is_refused_before_its_weights_are_downloaded(hub, model, fields, reason):
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    with pytest.raises(ModelError, match=reason):
        locate_model("org/base")
    assert not hub.weights_sent


@pytest.mark.parametrize(
    ("file", "reason"), [("tokenizer.json", "tokenizer"), ("config.json",) * 2]
)
def test_a_base_that_lacks_a_file_is_refused_without_its_weights(hub, model, file, reason):
    (model / file).unlink()
    with pytest.raises(ModelError, match=reason):
        BaseCheckpoint(locate_model("org/base"))
    assert not hub.weights_sent


def test_llm_refuses_a_setting_before_the_weights_are_downloaded(hub):
    with pytest.raises(ModelError, match="the model's limit"):
        LLM("org/base", max_model_len=2**30)
    assert not hub.weights_sent


def test_check_refuses_an_adapters_config_before_the_base_is_downloaded(hub, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LOHA"}')
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(AdapterError, match="only these are served"):
        verdict(Settings(model="org/base"), tmp_path)
    assert not hub.weights_sent


def test_configs_alone_come_without_weights(hub):
    assert (locate_configs("org/base") / "tokenizer.json").exists()
    assert not hub.weights_sent
