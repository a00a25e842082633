"""What sentence-transformers saves around an adapter, against its own `encode` and `predict`."""

import shutil

import numpy as np
import pytest
import task_adapters
import tiny
import torch
from peft import LoraConfig

from lorafleet.models.errors import AdapterError
from lorafleet.worker.local import LLM

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Adapter")]

TEXTS = ["the user asks", "Many ADAPTERS share one base model, " * 6]
TRANSFORMER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
PLAIN = {"modality_config": {"text": FORWARD}}
PROMPTED = {"default_prompt_name": "query", "prompts": {"query": "Find a text: ", "other": None}}
EDITS = {
    "as-saved": {},
    **{
        mode: {POOLING: {"pooling_mode": mode, "include_prompt": False}}
        | {TRANSFORMER: PLAIN, MODEL: PROMPTED}
        for mode in ("cls", "max", "weightedmean", "mean_sqrt_len_tokens")
    },
    "cut-left": {"tokenizer_config.json": {"truncation_side": "left"}, TRANSFORMER: PLAIN},
    "older-length": {TRANSFORMER: {"max_seq_length": 30, "do_lower_case": True}},
    "tokenizer-arguments": {TRANSFORMER: {"tokenizer_args": {"model_max_length": 17}}},
    "text-length": {TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 19}}}},
    "uncut": {TRANSFORMER: {"processing_kwargs": {"common": {"truncation": False}}} | PLAIN},
    "chat-still-cut": {TRANSFORMER: {"processing_kwargs": {"common": {"truncation": False}}}},
    "no-suffix": {
        TRANSFORMER: {"processing_kwargs": {"chat_template": {"restore_suffix": False}}},
        MODEL: PROMPTED | {"truncate_dim": 5},
    },
}
"""The fields that each case sets, by file."""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.make_base(tmp_path_factory.mktemp("base"), "qwen3", dtype=torch.float32)


@pytest.fixture(scope="module")
def llm(base):
    with LLM(base, dtype="float32", kv_cache_gib=0.02, threads=1) as llm:
        yield llm


def transformer(base, task="feature-extraction", **lora):
    from sentence_transformers.base.modules import Transformer

    torch.manual_seed(0)
    module = Transformer(str(base), transformer_task=task, max_seq_length=40)
    module.model.add_adapter(LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **lora))
    return module


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    """An embedder without a task_type, which has every module that is served."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [
        transformer(base),
        modules.Pooling(64, "mean"),
        modules.Dense(64, 24, use_residual=True),
        modules.Normalize(),
        modules.Dropout(),
        modules.Dense(24, 24, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(24),
        modules.Normalize(),
    ]
    folder = tmp_path_factory.mktemp("saved")
    model = task_adapters.add_noise(SentenceTransformer(modules=layers))
    model.save_pretrained(str(folder), create_model_card=False)
    return folder


def assert_equal_to_encode(llm, folder):
    from sentence_transformers import SentenceTransformer

    llm.add_adapter("embedder", folder)
    found = [each.embedding for each in llm.embed(TEXTS, "embedder")]
    model = SentenceTransformer(str(folder), local_files_only=True)
    np.testing.assert_allclose(found, model.encode(TEXTS), atol=2e-4)


@pytest.mark.parametrize("case", EDITS)
def test_saved_settings_apply_as_in_encode(llm, saved, tmp_path, case):
    folder = shutil.copytree(saved, tmp_path / "embedder")
    for name, fields in EDITS[case].items():
        tiny.edit_json(folder / name, **fields)
    assert_equal_to_encode(llm, folder)


def test_a_folder_of_version_3_with_a_pickled_dense_layer_is_read(llm, base, tmp_path):
    from safetensors.torch import load_file

    task_adapters.make(folder := tmp_path / "old", base, "FEATURE_EXTRACTION")
    tiny.make_tokenizer().save_pretrained(task_adapters.add_modules(folder))
    weights = folder / "2_Dense/model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    assert_equal_to_encode(llm, folder)


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()])
def test_a_cross_encoder_keeps_its_activation_and_length(llm, base, tmp_path, activation):
    from sentence_transformers import CrossEncoder

    module = transformer(base, "sequence-classification", modules_to_save=["score"])
    del module.modality_config["message"]
    model = task_adapters.add_noise(CrossEncoder(modules=[module], activation_fn=activation))
    model.save_pretrained(str(tmp_path), create_model_card=False)
    llm.add_adapter("reranker", tmp_path)
    expected = CrossEncoder(str(tmp_path)).predict([(TEXTS[0], text) for text in TEXTS])
    np.testing.assert_allclose(llm.score(TEXTS[0], TEXTS, "reranker"), expected, atol=2e-4)


def test_a_module_of_another_kind_is_refused_by_name(llm, base, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [transformer(base), modules.CNN(64, 4, [1]), modules.Pooling(4)]
    SentenceTransformer(modules=layers).save_pretrained(str(tmp_path), create_model_card=False)
    with pytest.raises(AdapterError, match=r"Module 1 in its modules.json is .*\.CNN"):
        llm.add_adapter("other", tmp_path)
