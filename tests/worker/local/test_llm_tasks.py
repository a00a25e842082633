"""`LLM` classifies, embeds and scores as transformers, PEFT and sentence-transformers do."""

import re
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from task_adapters import add_noise
from tokenizers import processors
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from lorafleet.models.limits import LIMITS
from lorafleet.worker.local import LLM

pytestmark = pytest.mark.slow

CLASSES = ("billing", "legal", "other")
PROMPTS = {"query": "Find: ", "document": "Text: ", "topic": "Topic of the text<turn>"}
TEXTS = ["the user asks", " Many ADAPTERS <turn> ΟΔΟΣ ", "one base model, " * 12]
CHAT = [{"role": "user", "content": "the user asks"}, {"role": "assistant", "content": "answers"}]
PARTS_TEMPLATE = (
    "{{ task }}{% for m in messages %}<turn>{{ m.role }} {{ m.content[0].text | trim }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<turn>so{% endif %}"
)


def lora(task, **options):
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type=task, **options)


def save_classifier(folder, base, kind, task, **config):
    model = add_noise(
        get_peft_model(kind.from_pretrained(base, dtype="float32", **config), lora(task))
    )
    model.save_pretrained(folder)
    model.config.save_pretrained(folder)
    return model


def transformer(base, task, templated=False, template=None, **settings):
    """The first module of a model in sentence-transformers, whose tokenizer also ends a text."""
    from sentence_transformers.base.modules import Transformer

    classifies = task == "SEQ_CLS"
    forward = {"method": "forward"}
    forward["method_output_name"] = "logits" if classifies else "last_hidden_state"
    modalities = {"text": forward}
    if templated:
        modalities["message"] = forward | {"format": "structured" if template else "flat"}
    module = Transformer(
        str(base),
        transformer_task="sequence-classification" if classifies else "feature-extraction",
        model_kwargs={"dtype": "float32"},
        modality_config=modalities,
        module_output_name="scores" if classifies else "token_embeddings",
        **settings,
    )
    module.tokenizer.chat_template = template or tiny.CHAT_TEMPLATE
    special = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    framing = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>", special)
    module.tokenizer.backend_tokenizer.post_processor = framing
    module.model.add_adapter(lora(task, modules_to_save=["score"] if classifies else None))
    return add_noise(module)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    tiny.make_adapter(root / "chat", tiny.make_base(root / "base"))
    return root


@pytest.fixture(scope="module")
def models(root):
    """Each adapter's model in the library that saved it."""
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

    base, named = root / "base", {"id2label": dict(enumerate(CLASSES))}
    whole = base, AutoModelForSequenceClassification, "SEQ_CLS"
    by_token = base, AutoModelForTokenClassification, "TOKEN_CLS"
    models = {
        "router": save_classifier(root / "router", *whole, **named),
        "reward": save_classifier(root / "reward", *whole, num_labels=1),
        "tagger": save_classifier(root / "tagger", *by_token, **named),
    }
    embeds, generation = "FEATURE_EXTRACTION", {"chat_template": {"add_generation_prompt": True}}
    embedders = {
        "retriever": [
            transformer(base, embeds, True, max_seq_length=40),
            Pooling(64, "lasttoken"),
            Normalize(),
        ],
        "plain": [
            transformer(base, embeds, max_seq_length=40, do_lower_case=True, query_length=20),
            Pooling(64, "mean", include_prompt=False),
        ],
        "parts": [
            transformer(
                base, embeds, True, PARTS_TEMPLATE, max_seq_length=50, processing_kwargs=generation
            ),
            Pooling(64, "lasttoken"),
        ],
    }
    for name, modules in embedders.items():
        default = "topic" if name == "plain" else None
        models[name] = SentenceTransformer(
            modules=modules, prompts=PROMPTS, default_prompt_name=default
        )
    for name, templated in ("reranker", False), ("judge", True):
        module = transformer(base, "SEQ_CLS", templated, max_seq_length=45)
        models[name] = CrossEncoder(modules=[module], prompts=PROMPTS, default_prompt_name="query")
    for name in models.keys() - {"router", "reward", "tagger"}:
        models[name].save_pretrained(str(root / name), create_model_card=False)
    return models


@pytest.fixture(scope="module")
def llm(root, models):
    adapters = {name: root / name for name in ("chat", *models)}
    with LLM(root / "base", adapters, dtype="float32", kv_cache_gib=0.02, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer(root):
    return AutoTokenizer.from_pretrained(root / "base")


@torch.no_grad()
def logits(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4)


def vectors(results):
    return [result.embedding for result in results]


def test_texts_ids_and_chats_are_classified_by_their_own_adapters(llm, models, tokenizer):
    inputs, names = [TEXTS[1], [9, 200, 0, 0], CHAT, TEXTS[2]], ["router", "reward"] * 2
    prompts = [tokenizer.encode(TEXTS[1]), inputs[1]]
    prompts += [tokenizer.apply_chat_template(CHAT).input_ids, tokenizer.encode(TEXTS[2])]
    results, raw = llm.classify(inputs, names), llm.classify(inputs, names, use_activation=False)
    for name, ids, result, bare in zip(names, prompts, results, raw, strict=True):
        expected = logits(models[name], ids)
        assert result.prompt_token_ids == ids
        assert_close(bare.probs, expected)
        assert_close(result.probs, expected.softmax(0) if name == "router" else expected.sigmoid())
        assert result.classes == (CLASSES if name == "router" else ("LABEL_0",))
        assert result.label == result.classes[expected.argmax()]


def test_a_token_classifier_labels_every_token(llm, models, tokenizer):
    [result] = llm.classify_tokens(TEXTS[1], "tagger")
    expected = logits(models["tagger"], tokenizer.encode(TEXTS[1]))
    assert_close(result.probs, expected.softmax(1))
    assert result.labels == [CLASSES[column] for column in expected.argmax(1)]


def test_a_chat_takes_the_templates_options(llm, tokenizer):
    for options in {"add_generation_prompt": True}, {"continue_final_message": True}:
        [result] = llm.classify(CHAT, "reward", chat_template_kwargs=options)
        assert result.prompt_token_ids == tokenizer.apply_chat_template(CHAT, **options).input_ids


def test_a_long_input_is_cut_only_when_the_caller_asks(llm, tokenizer):
    def kept(given, **options):
        return llm.classify([given], "router", **options)[0].prompt_token_ids

    ids = tokenizer.encode(text := "0123456789" * 60)
    with pytest.raises(ValueError, match="length is 512 tokens, but the prompt has 601"):
        kept(text)
    assert kept(text, truncate_prompt_tokens=-1) == ids[:512]
    assert kept(text, truncate_prompt_tokens=5, truncation_side="left") == [tiny.BOS, *ids[-4:]]
    assert kept(ids, truncate_prompt_tokens=5, truncation_side="left") == ids[-5:]
    assert kept(text, truncate_prompt_tokens=5, add_special_tokens=False) == ids[1:6]


@pytest.mark.parametrize("name", ["retriever", "plain", "parts"])
def test_embeddings_equal_those_of_sentence_transformers(llm, models, name):
    for prompt_name in None, "query":
        results = llm.embed(TEXTS, name, prompt_name=prompt_name)
        assert_close(vectors(results), models[name].encode(TEXTS, prompt_name=prompt_name))
        assert len(results[-1].prompt_token_ids) == models[name].max_seq_length


def test_an_embedded_chat_that_is_cut_keeps_its_ending(llm, models):
    chats = [CHAT, [CHAT[0], {"role": "assistant", "content": TEXTS[2]}]]
    assert_close(vectors(llm.embed(chats, "retriever")), models["retriever"].encode(chats))


def test_dimensions_are_cut_before_an_embedding_is_normalized(llm, models):
    for name, normalizes in ("retriever", True), ("plain", False):
        expected = models[name].encode(TEXTS, truncate_dim=10, normalize_embeddings=normalizes)
        assert_close(vectors(llm.embed(TEXTS, name, dimensions=10)), expected)


@pytest.mark.parametrize("name", ["plain", "parts"])
@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_an_embedder_scores_by_its_saved_similarity(llm, models, tmp_path, name, similarity):
    model = models[name]
    model.similarity_fn_name = similarity
    model.save_pretrained(str(tmp_path), create_model_card=False)
    llm.add_adapter("scorer", tmp_path)
    scores = model.similarity(model.encode_query(TEXTS[::-1]), model.encode_document(TEXTS))
    assert_close(llm.score(TEXTS[-1], TEXTS, "scorer"), scores[0])
    assert_close(llm.score(TEXTS[::-1], TEXTS, "scorer"), scores.diagonal())


@pytest.mark.parametrize("name", ["reranker", "judge"])
def test_a_reranker_scores_as_its_cross_encoder_does(llm, models, name):
    queries, documents = [*TEXTS, TEXTS[2]], [*TEXTS[::-1], TEXTS[2]]
    expected = models[name].predict(list(zip(queries, documents, strict=True)))
    assert_close(llm.score(queries, documents, name), expected)


def test_a_plain_classifier_scores_the_tokenizers_pair(llm, models, tokenizer):
    expected = [logits(models["reward"], tokenizer.encode("asks", text))[0] for text in TEXTS]
    assert_close(llm.score("asks", TEXTS, "reward", use_activation=False), expected)


@pytest.mark.parametrize(
    "size", [100, pytest.param(LIMITS.queue.choices + 100, marks=pytest.mark.exhaustive)]
)
def test_a_batch_of_any_size_keeps_its_order(llm, size):
    inputs = [[1, 10 + index % 7] for index in range(size)]
    results = llm.classify(inputs, ["router", "reward"] * (len(inputs) // 2))
    assert [result.prompt_token_ids for result in results] == inputs
    assert results[14:] == results[:-14] and results[0].probs != results[2].probs


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a", "router"), '"router" is a classifier. Use LLM.classify,'),
        (lambda llm: llm.chat(CHAT, "plain"), "is an embedder. Use LLM.embed"),
        (lambda llm: llm.classify("a", "tagger"), "Use LLM.classify_tokens"),
        (lambda llm: llm.embed("a", None), "The base model generates text. Use LLM.generate"),
        (lambda llm: llm.score("a", "b", "chat"), "Use LLM.generate"),
        (lambda llm: llm.score("a", "b", "router"), "one output, and this one has 3"),
        (lambda llm: llm.score(["a", "b"], TEXTS, "plain"), "2 queries for 3 documents"),
        (lambda llm: llm.score("a", [[5]], "plain"), "must be a text"),
        (lambda llm: llm.embed(["a", "b", ""], ["plain", "parts", "parts"]), "Prompt 2: The text"),
        (lambda llm: llm.embed([[]], "plain"), "no tokens"),
        (lambda llm: llm.embed(["a", [9999]], "plain"), "Prompt 1: Token id 9999"),
        (lambda llm: llm.embed("\ud800", "plain"), "not valid Unicode"),
        (lambda llm: llm.embed("a", "plain", dimensions=65), "from 1 to 64"),
        (lambda llm: llm.classify("a", "router", dimensions=2), "Only an embedder"),
        (lambda llm: llm.embed("a", "plain", prompt_name="x"), 'has "query", "document", "topic"'),
        (lambda llm: llm.embed([[5]], "plain", prompt_name="query"), "take no prompt_name"),
        (lambda llm: llm.embed("a", "plain", truncate_prompt_tokens=0), "at least 1"),
        (lambda llm: llm.embed("a", "plain", temperature=0), "temperature"),
        (lambda llm: llm.embed({"text": "a"}, "plain"), "A dict is not a prompt"),
        (lambda llm: llm.generate({"prompt": "a"}), "A dict is not a prompt"),
        (lambda llm: llm.score("a", {"text": "b"}, "plain"), "A dict is not a prompt"),
        (lambda llm: llm.score("a", "b", "plain", chat_template_kwargs={"a": 1}), "are for chats"),
    ],
)
def test_a_bad_call_names_its_cause(llm, call, message):
    with pytest.raises(ValueError, match=message):
        call(llm)


def test_the_documented_example_runs(llm, root, capsys):
    page = (Path(__file__).parents[3] / "docs/tasks.md").read_text()
    example = re.search("## From Python.*?```python\n(.*?)```", page, re.S)[1]
    example = re.sub('"Hugging.*?"', repr(str(root / "base")), example)
    exec(example.replace('"./', f'"{root}/'), {})
    assert capsys.readouterr().out.split()[0] in CLASSES
