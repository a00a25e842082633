"""What the folder of a classifier or an embedder means, and which folders are refused."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest
import task_adapters
import tiny
import torch

from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.adapter.tasks.reading import read_task
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError
from lorafleet.models.text.tokenizer import Tokenizers

SCORE, ADAPTER = "base_model.model.score", "adapter_config.json"
TRANSFORMER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"


@pytest.fixture(scope="module")
def read(untied_base):
    """Gives a folder's report and its tokenizer, on a server with a --chat-template."""
    base, tokenizers = BaseCheckpoint(untied_base), Tokenizers(untied_base, "{{ messages }}")

    def read(folder):
        report = inspect_adapter(folder, base, untied_base.name, tokenizers, "float32")
        return report, tokenizers.for_adapter(folder)

    yield read
    tokenizers.close()


def with_tensors(**added):
    named = {f"{SCORE}.{name}": tensor for name, tensor in added.items()}
    return lambda folder: tiny.edit_tensors(folder, lambda tensors: tensors | named)


def with_fields(name, **fields):
    def edit(folder):
        if not (folder / name).exists():
            (folder / name).write_text("{}")
        tiny.edit_json(folder / name, **fields)

    return edit


def with_module(index, **fields):
    def edit(folder):
        modules = json.loads((folder / "modules.json").read_text())
        modules[index] |= fields
        (folder / "modules.json").write_text(json.dumps(modules))

    return edit


def as_classifier(folder):
    with_fields(ADAPTER, task_type="SEQ_CLS", modules_to_save=["classifier", "score"])(folder)
    with_tensors(weight=torch.ones(3, 64))(folder)
    return folder


def as_embedder(folder):
    def headless(tensors):
        return {key.replace("model.model.", "model."): value for key, value in tensors.items()}

    tiny.edit_tensors(folder, headless)
    with_fields(ADAPTER, task_type="FEATURE_EXTRACTION")(folder)
    return task_adapters.add_modules(folder)


def with_code_for_dense(folder):
    (folder / "2_Dense/model.safetensors").unlink()
    (folder / "2_Dense/pytorch_model.bin").write_bytes(pickle.dumps(shutil.which, protocol=2))


def generating(folder):
    (folder / "modules.json").unlink()
    with_fields(ADAPTER, task_type="CAUSAL_LM")(folder)


BAD_CLASSIFIERS = {
    "adapts the score layer": with_tensors(**{"lora_A.weight": torch.ones(4, 64)}),
    "another base": with_tensors(weight=torch.ones(3, 32)),
    "not finite": with_tensors(weight=torch.full((3, 64), torch.nan)),
    r"score.bias has the shape \[2\]": with_tensors(bias=torch.ones(2)),
    "must name the classes 0 to 2": with_fields("config.json", id2label={0: "a", 1: "b"}),
    "config.json: problem_type": with_fields("config.json", problem_type="ranking"),
    "By is_causal": with_fields("config.json", text_config={"is_causal": False}),
    "the module sentence_transformers.models.Pooling": task_adapters.add_modules,
}
BAD_EMBEDDERS = {
    "use_bidirectional_attention": with_fields("config.json", use_bidirectional_attention=True),
    "1_Pooling, config.json is not valid": lambda folder: (folder / POOLING).write_text("{"),
    "mean with cls": with_fields(POOLING, pooling_mode_cls_token=True),
    "pooling_mode is median": with_fields(POOLING, pooling_mode="median"),
    "its Pooling takes 32": with_fields(POOLING, word_embedding_dimension=32),
    "Pooling/config.json: skip_last": with_fields(POOLING, skip_last=True),
    '1_Pooling", but config.json is missing': lambda folder: (folder / POOLING).unlink(),
    r'"\.\./1_Pooling", but config.json is missing': with_module(1, path="../1_Pooling"),
    "custom.Normalize": with_module(3, type="custom.Normalize"),
    "first module in its modules.json is custom": with_module(0, type="custom.Transformer"),
    "my.Tanh": with_fields(DENSE, activation_function="my.Tanh"),
    "module_input_name": with_fields(DENSE, module_input_name="token_embeddings"),
    "its settings call for": with_fields(DENSE, bias=False),
    "never run": with_code_for_dense,
    "none of its prompts": with_fields(MODEL, default_prompt_name="other"),
    "MultiVectorEncoder": with_fields(MODEL, model_type="MultiVectorEncoder"),
    "is_causal among": with_fields(TRANSFORMER, config_args={"is_causal": False}),
    "add_eos_token among": with_fields(TRANSFORMER, tokenizer_args={"add_eos_token": True}),
    "query_expansion": with_fields(TRANSFORMER, query_expansion={"length": 32}),
    "takes hidden_states": with_fields(
        TRANSFORMER,
        modality_config={"text": {"method": "forward", "method_output_name": "hidden_states"}},
    ),
    "add_special_tokens in": with_fields(
        TRANSFORMER, processing_kwargs={"text": {"add_special_tokens": False}}
    ),
    "set its task_type to FEATURE_EXTRACTION": generating,
}


@pytest.mark.parametrize("reason", [*BAD_CLASSIFIERS, *BAD_EMBEDDERS])
def test_what_would_change_the_answer_unseen_is_refused_by_name(read, folder, reason):
    make = as_classifier if reason in BAD_CLASSIFIERS else as_embedder
    (BAD_CLASSIFIERS | BAD_EMBEDDERS)[reason](make(folder))
    with pytest.raises(AdapterError, match=reason):
        read(folder)


@pytest.mark.parametrize("saver", ["peft", "sentence-transformers"])
def test_a_classifier_whose_score_layer_was_not_saved_does_not_generate(read, folder, saver):
    with_fields(ADAPTER, task_type=None)(folder)
    if saver == "peft":
        origin = {"base_model_class": "Qwen2ForSequenceClassification"}
        with_fields(ADAPTER, auto_mapping=origin)(folder)
    else:
        task_adapters.add_modules(folder)
        with_fields(TRANSFORMER, transformer_task="sequence-classification")(folder)
    with pytest.raises(AdapterError, match=r"score\.weight is missing"):
        read(folder)


@pytest.mark.parametrize(
    ("classes", "config", "activation"),
    [
        (3, {}, "softmax"),
        (1, {}, "sigmoid"),
        (3, {"id2label": {0: "LABEL_0", 1: "LABEL_1"}}, "softmax"),
        (1, {"problem_type": "regression"}, "none"),
        (3, {"problem_type": "multi_label_classification"}, "sigmoid"),
        (1, {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, "none"),
    ],
)
def test_the_config_chooses_the_activation(read, folder, classes, config, activation):
    with_tensors(weight=torch.ones(classes, 64))(as_classifier(folder))
    with_fields("config.json", **config)(folder)
    report, tokenizer = read(folder)
    assert (report.task, report.warnings) == ("classify", ())
    assert tokenizer.task.activation == activation
    assert tokenizer.task.labels == tuple(f"LABEL_{index}" for index in range(classes))


@pytest.mark.parametrize(
    ("config", "pad"), [({}, 5), ({"pad_token_id": None}, 5), ({"pad_token_id": 0}, 0)]
)
def test_the_pad_token_is_the_bases_unless_the_config_names_one(untied_base, folder, config, pad):
    spec = replace(BaseCheckpoint(untied_base).spec, pad_token_id=5)
    (as_classifier(folder) / "config.json").write_text(json.dumps(config))
    assert read_task(folder, lambda: spec, {}).pad_token_id == pad


def test_a_score_layer_alone_is_a_classifier_and_takes_only_its_own_memory(read, folder):
    saved = {f"{SCORE}.modules_to_save.default.weight": torch.ones(2, 64).bfloat16()}
    saved[f"{SCORE}.original_module.weight"] = torch.zeros(2, 64)
    tiny.edit_tensors(as_classifier(folder), lambda _: saved)
    with_fields("config.json", id2label={"1": "spam", "0": "ham"})(folder)
    report, tokenizer = read(folder)
    assert (report.memory_bytes, report.warnings) == (2 * 64 * 4, ())
    assert pickle.loads(pickle.dumps(tokenizer.task)).labels == ("ham", "spam")


@pytest.mark.parametrize(
    ("make", "edit", "warning"),
    [
        (lambda folder: folder, task_adapters.add_modules, "served to generate"),
        (as_classifier, with_tensors(bias=torch.ones(3)), "score.bias is applied"),
        (as_embedder, lambda folder: (folder / "modules.json").unlink(), "last token's hidden"),
    ],
)
def test_what_may_surprise_is_warned_of(read, folder, make, edit, warning):
    edit(make(folder))
    [found] = read(folder)[0].warnings
    assert warning in found


def test_an_embedder_keeps_its_template_whatever_the_servers_is(read, folder):
    (folder / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    assert read(folder)[1].chat_template == "{{ messages }}"
    assert read(as_embedder(folder))[1].chat_template == tiny.CHAT_TEMPLATE
