"""However a settings file was saved, it means what the clean one does, or the cause is named."""

import json
import math

import pytest
import tiny
import torch
import towers

from lorafleet.models.adapter.methods.table import read_config
from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, ModelError
from lorafleet.models.text.tokenizer import Tokenizers

SPELLINGS = [float, str, lambda number: int(number) if number == int(number) else number]
FAULTS = [math.nan, math.inf, "N/A", "1,024"]


def respelled(value, spell):
    if isinstance(value, dict):
        return {key: respelled(item, spell) for key, item in value.items()}
    if isinstance(value, list):
        return [respelled(item, spell) for item in value]
    return spell(value) if type(value) in (int, float) else value


def check(path, read, fields):
    """`read` says what the file means. Each of `fields` holds numbers that matter."""
    clean, expected = json.loads(path.read_text()), read()
    text = json.dumps(clean, indent=2, ensure_ascii=False)
    for encoding, newline in (("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")):
        path.write_text(text, encoding, newline=newline)
        assert read() == expected, encoding
    for spell in SPELLINGS:
        path.write_text(json.dumps(respelled(clean, spell)))
        assert read() == expected, spell
    for field in fields:
        for fault in FAULTS:
            spoiled = respelled(clean[field], lambda _, fault=fault: fault)
            path.write_text(json.dumps(clean | {field: spoiled}))
            with pytest.raises((AdapterError, ModelError), match=f"{path.name}: {field}: "):
                read()
    for broken in ("", f"// note\n{text}", text[:-2] + ",}", f"```json\n{text}\n```"):
        path.write_text(broken)
        with pytest.raises((AdapterError, ModelError), match=f"{path.name} is not valid JSON"):
            read()
    path.write_text(json.dumps(clean | {"note": "é"}, ensure_ascii=False), "cp1252")
    with pytest.raises((AdapterError, ModelError), match="save it as UTF-8"):
        read()


def test_adapter_config(folder):
    numbers = {"r": 16, "lora_alpha": 1024, "trainable_token_indices": [5, 300]}
    numbers |= {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 1.5}}
    tiny.edit_json(folder / "adapter_config.json", **numbers)
    check(folder / "adapter_config.json", lambda: read_config(folder), numbers)


def test_generation_config(tmp_path, untied_base):
    numbers = {"eos_token_id": [7, 9], "temperature": 1.0, "top_k": 20, "max_new_tokens": 2048}
    (tmp_path / "generation_config.json").write_text(json.dumps(numbers))
    tokenizers = Tokenizers(untied_base)
    assert tokenizers.for_adapter(tmp_path).max_new_tokens == 2048
    check(tmp_path / "generation_config.json", lambda: tokenizers.for_adapter(tmp_path), numbers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen2_vl", "size patch_size merge_size resample rescale_factor image_mean image_std"),
        ("qwen2_audio", "feature_size sampling_rate hop_length chunk_length n_fft dither"),
    ],
)
@torch.no_grad()
def test_processor_config(tmp_path, family, fields):
    base, data = towers.make_base(tmp_path, family), towers.some_file(family, 0, 1)
    network = BaseCheckpoint(base).modality.network().eval()

    def read():
        modality = BaseCheckpoint(base).modality
        return modality.embed(network, modality.inspect(data, None)).tolist()

    check(base / "preprocessor_config.json", read, fields.split())


def test_a_null_scale_is_never_guessed(folder):
    tiny.edit_json(folder / "adapter_config.json", lora_alpha=None)
    with pytest.raises(AdapterError, match="lora_alpha"):
        read_config(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_emptied_template_is_a_warning(folder, untied_base, encoding):
    (folder / "chat_template.jinja").write_bytes("".encode(encoding))
    base, tokenizers = BaseCheckpoint(untied_base), Tokenizers(untied_base)
    report = inspect_adapter(folder, base, untied_base.name, tokenizers, "auto")
    assert report.warnings == ("Its chat_template.jinja is empty, so the base's template is used.",)


@pytest.mark.parametrize("template", [5, ["a"], {"default": 5}])
def test_a_template_that_is_not_text_is_named(tmp_path, untied_base, template):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    with pytest.raises(AdapterError, match=r"chat_template\.json: chat_template must be text"):
        Tokenizers(untied_base).for_adapter(tmp_path)
