"""A folder with anything in it is refused with a reason, or else it runs.

Each test also counts its outcomes, so it fails if the loader refuses everything, or nothing.
"""

import json
import shutil
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
import tiny
import torch
from engines import driving
from fuzzing import damages, json_values, paths_in, replaced_at
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.errors import AdapterError
from lorafleet.models.text.tokenizer import Tokenizers

pytestmark = pytest.mark.fuzz

WEIGHTS = "adapter_model.safetensors"
RECIPES = [
    {"use_dora": True, "modules_to_save": ["lm_head", "norm"], "target_modules": ["q_proj"]},
    {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "rank_pattern": {"v_proj": 2}},
    {"target_modules": ["k_proj"], "trainable_token_indices": [5, 9], "bias": "all"},
    {"target_modules": ["o_proj"], "modules_to_save": tiny.TABLES, "vocab_size": 323},
]
KEY_PARTS = [
    *("", "0", "1", "-1", "99", "model", "layers", "self_attn", "q_proj", "up_proj", "norm"),
    *("lm_head", "embed_tokens", "default", "base_layer", "original_module", "modules_to_save"),
    *("lora_A", "lora_B", "lora_embedding_A", "lora_magnitude_vector", "weight", "bias"),
]
TENSOR_EDITS = [
    *(torch.t, torch.flatten, torch.zeros_like, torch.Tensor.half, torch.Tensor.double),
    *(torch.Tensor.long, torch.sum, lambda t: t[:1], lambda t: t[:0], lambda t: t[None]),
    *(lambda t: t[..., :3], lambda t: torch.cat([t, t]), lambda t: t * 1e37, lambda t: t / 0),
]


@pytest.fixture(scope="module")
def sound(untied_base, tmp_path_factory):
    folders = [tiny.make_adapter(tmp_path_factory.mktemp("s"), untied_base, **r) for r in RECIPES]
    for folder in folders:
        tiny.make_tokenizer().save_pretrained(folder)
        texts = {
            "generation_config.json": {"eos_token_id": [2], "top_k": 5, "max_new_tokens": 9},
            "special_tokens_map.json": {"eos_token": {"content": "</s>"}, "pad_token": "<pad>"},
            "added_tokens.json": {"<turn>": 3},
            "chat_template.json": {"chat_template": tiny.CHAT_TEMPLATE},
        }
        for name, fields in texts.items():
            (folder / name).write_text(json.dumps(fields))
    return folders


@pytest.fixture(scope="module")
def outcome(untied_base):
    """A function that says whether a folder is "refused" or "runs", and fails on anything else."""
    tokenizers = Tokenizers(untied_base)

    def try_folder(folder):
        try:
            report = inspect_adapter(folder, driver.base, "base", tokenizers, "float32")
        except AdapterError as refusal:
            assert str(refusal).encode(), "a reply must be able to carry the reason"
            return "refused"
        ref = driver.ref(folder)  # A replica may not refuse what registration accepted.
        (answer,) = driver.run([driver.request([0, report.vocab_size - 1], 2, ref)])
        driver.engine.adapters.forget(ref.digest)
        assert len(answer.tokens) == 2 or "not finite" in str(answer.error)
        return "runs"

    with driving(untied_base, threads=1, kv_cache_bytes=2**22) as driver:
        yield try_folder


@pytest.fixture
def try_changes(outcome, sound, tmp_path):
    """A function that tries many copies of the sound folders, each after `change(data, folder)`."""
    folder, outcomes = tmp_path / "adapter", Counter()

    def try_many(change):
        @given(st.data())
        def try_one(data):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(sound[data.draw(st.integers(0, len(sound) - 1))], folder)
            change(data, folder)
            outcomes[outcome(folder)] += 1

        try_one()
        assert min(outcomes["runs"], outcomes["refused"]) >= outcomes.total() / 20, outcomes

    return try_many


def some_file(data, folder, pattern):
    return folder / data.draw(st.sampled_from(sorted(path.name for path in folder.glob(pattern))))


def test_every_sound_folder_runs(outcome, sound):
    assert [outcome(folder) for folder in sound] == ["runs"] * len(RECIPES)


def test_any_value_in_any_json_file(try_changes):
    def change(data, folder):
        config = st.just(folder / "adapter_config.json")
        file = data.draw(config | st.just(some_file(data, folder, "*.json")))
        fields = json.loads(file.read_text())
        for _ in range(data.draw(st.integers(1, 2))):
            fields = replaced_at(fields, data.draw(paths_in(fields)), data.draw(json_values))
        file.write_text(json.dumps(fields))

    try_changes(change)


def test_any_keys_shapes_and_types(try_changes):
    def edit(data, tensors):
        for _ in range(data.draw(st.integers(1, 2))):
            key = data.draw(st.sampled_from(sorted(tensors)))
            tensor, parts = tensors[key], key.split(".")
            if data.draw(st.booleans()):
                del tensors[key]
            if data.draw(st.booleans()):
                at = data.draw(st.integers(0, len(parts)))
                new = data.draw(st.lists(st.sampled_from(KEY_PARTS), max_size=2))
                parts[at : at + data.draw(st.integers(0, 2))] = new
            with suppress(RuntimeError, IndexError):  # The second edit may not fit the first.
                tensor = data.draw(st.sampled_from([torch.clone, *TENSOR_EDITS]))(tensor)
            tensors[".".join(parts)] = tensor
        return tensors

    try_changes(lambda data, folder: tiny.edit_tensors(folder, partial(edit, data)))


def test_any_damage_to_any_file(try_changes):
    def change(data, folder):
        if data.draw(st.booleans()):
            torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
            (folder / WEIGHTS).unlink()
        file = some_file(data, folder, data.draw(st.sampled_from(["adapter_model.*", "*"])))
        file.write_bytes(data.draw(damages).to(file.read_bytes()))

    try_changes(change)
