"""Prompt tuning and P-tuning against PEFT."""

import random
import shutil

import layer_kinds
import pytest
import soft_prompts
import tiny
import torch
import towers
import transformers
from engines import driving
from jobs import job_of, serving
from peft import PeftModel

from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.adapter.report import inspect_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, RequestError
from lorafleet.models.parallel import Parallelism
from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.local import LLM
from lorafleet.worker.scheduler.scheduler import StepLimits

pytestmark = pytest.mark.filterwarnings(
    "ignore:Setting `save_embedding_layers`", "ignore:Position ids are not supported"
)

GEMMA = {
    "head_dim": 16,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
SHORT_STEPS = StepLimits(tokens=13, sequences=4)
PROMPT = [1, *random.Random(0).choices(range(4, tiny.VOCAB_SIZE), k=20)]


def tuned_cases(root, base):
    """Folders and their models: the two methods, one with copies, and one with added tokens."""
    recipes = {
        "prompt": (None, {"count": 19}),
        "p": (None, {"count": 1, "method": "p", "encoder_hidden_size": 8}),
        "copies": (None, {"modules_to_save": ["norm", *tiny.TABLES]}),
        "grown": (tiny.VOCAB_SIZE + 9, {"count": 13}),
    }
    return {
        root / name: soft_prompts.save(root / name, tiny.load_model(base, size), **options)
        for name, (size, options) in recipes.items()
    }


def assert_answers_of_peft(base, cases, **settings):
    """Score a prompt and continue it with every case in one batch, in chunks of a few tokens."""
    sizes = {"max_loras": 4, "max_heads": 4, "kv_cache_bytes": 2**24, "step": SHORT_STEPS}
    with driving(base, threads=1, **sizes | settings) as driver:
        requests = []
        for folder, model in cases.items():
            adapter, count = driver.ref(folder), model.active_peft_config.num_virtual_tokens
            prompt = [*PROMPT[:9], adapter.vocab_size - 1]
            requests.append(
                driver.request(prompt, 3, adapter, score_prompt=True, virtual_tokens=count)
            )
        answers = driver.run(requests)
    for (folder, model), request, answer in zip(cases.items(), requests, answers, strict=True):
        expected = soft_prompts.logprobs(model, [*request.prompt, *answer.tokens])
        assert answer.logprobs == pytest.approx(expected, abs=3e-4), folder.name


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, tied_base):
    """The folder and the model of an adapter whose 37 virtual tokens fill two pages."""
    folder = tmp_path_factory.mktemp("tuned") / "adapter"
    return folder, soft_prompts.save(folder, tiny.load_model(tied_base), 37)


@pytest.fixture
def editable(tmp_path, tuned):
    return shutil.copytree(tuned[0], tmp_path / "adapter")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A base that scales its embedding, ties its head and has a window, with its cases."""
    root = tmp_path_factory.mktemp("gemma")
    base = tiny.make_base(root / "base", "gemma3_text", **GEMMA)
    return base, tuned_cases(root, base)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kernels": "reference", "overlap": True},
        {"parallelism": Parallelism(2, 2)},
        pytest.param({"kernels": "triton"}, marks=[pytest.mark.triton, pytest.mark.exhaustive]),
    ],
    ids=["cpu", "overlapped", "ranks", "triton"],
)
def test_virtual_tokens_give_the_answers_of_peft(gemma, settings):
    assert_answers_of_peft(*gemma, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_5_moe_text", {}),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("llama", {}),
                ("gemma2", GEMMA),
                ("gpt_oss", {}),
                ("gemma4_text", {"hidden_size_per_layer_input": 0}),
            ]
        ),
    ],
)
def test_other_families_give_the_answers_of_peft(tmp_path, family, fields):
    base = layer_kinds.make_base(tmp_path / "base", family, **fields)
    assert_answers_of_peft(base, tuned_cases(tmp_path, base))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "qwen3_vl",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("qwen2_vl", "qwen3_5")),
    ],
)
def test_images_give_the_answers_that_peft_generates(tmp_path, family):
    base, folder = towers.make_base(tmp_path / "base", family), tmp_path / "adapter"
    model = soft_prompts.save(folder, towers.oracle(base), modules_to_save=["q_norm"])
    assert_answers_of_peft(base, {folder: model})
    files = tuple(towers.some_file(family, size, size) for size in range(3))
    prompt, inputs = towers.model_inputs(model, towers.SEVERAL, files)
    options = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
    with serving(base, step=SHORT_STEPS) as jobs:
        job = job_of(tuple(towers.SEVERAL), adapter=jobs.ref(folder), media=files, **options)
        assert jobs.run(job)[0].tokens == soft_prompts.generate(model, prompt, 6, **inputs)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen2_audio"])
def test_media_that_peft_mishandles_are_refused(tmp_path, family):
    base, folder = towers.make_base(tmp_path / "base", family), tmp_path / "adapter"
    soft_prompts.save(folder, towers.oracle(base))
    with serving(base) as jobs:
        file = towers.some_file(family, 0)
        job = job_of(tuple(towers.ONE), adapter=jobs.ref(folder), media=(file,))
        with pytest.raises(RequestError, match="virtual tokens takes only text"):
            jobs.run(job)


@pytest.mark.slow
def test_options_see_only_the_real_tokens(tied_base, tuned):
    folder, model = tuned
    plain = soft_prompts.generate(model, PROMPT, 8)
    with serving(tied_base) as jobs:

        def tokens(**options):
            options = {"temperature": 0, "max_tokens": 8, "ignore_eos": True} | options
            return jobs.run(job_of(tuple(PROMPT), adapter=jobs.ref(folder), **options))[0].tokens

        assert tokens() == plain
        penalized = soft_prompts.generate(model, PROMPT, 8, repetition_penalty=0.3)
        assert tokens(repetition_penalty=0.3) == penalized != plain
        ending = {"eos_token_id": plain[0], "min_new_tokens": 4}
        late = soft_prompts.generate(model, PROMPT, 8, **ending)
        assert tokens(stop_token_ids=[plain[0]], min_tokens=4) == late
        assert tokens(truncate_prompt_tokens=6) == soft_prompts.generate(model, PROMPT[-6:], 8)


def test_requests_share_the_virtual_tokens_pages_and_do_not_count_them(tied_base, tuned):
    folder, model = tuned
    with driving(tied_base, kv_cache_bytes=2**22) as driver:
        adapter, stats = driver.ref(folder), driver.engine.stats
        computed = []

        def run(prompt, **fields):
            request = driver.request(prompt, 1, adapter, virtual_tokens=37, **fields)
            computed.clear()
            return driver.run([request])[0]

        planned = stats.planned
        stats.planned = lambda plan, *rest: (computed.extend(plan.token_ids), planned(plan, *rest))
        assert (run(PROMPT).cached_tokens, len(computed)) == (0, 37 + 21)
        assert (run(PROMPT).cached_tokens, len(computed)) == (48 - 37, 37 + 21 - 48)
        assert (run([7, 8]).cached_tokens, len(computed)) == (0, 5 + 2)
        scored = run(PROMPT, score_prompt=True)
        assert (scored.cached_tokens, len(computed)) == (0, 5 + 21)
    expected = soft_prompts.logprobs(model, [*PROMPT, *scored.tokens])
    assert scored.logprobs == pytest.approx(expected, abs=3e-4)


@pytest.mark.slow
def test_a_preempted_request_keeps_its_seeded_answer(tied_base, tuned):
    with driving(tied_base) as driver:
        page_bytes = driver.engine.memory.page_bytes
    answers = []
    for pages in (100, 11):
        with driving(tied_base, kv_cache_bytes=pages * page_bytes, max_model_len=128) as driver:
            adapter = driver.ref(tuned[0])
            options = {"temperature": 1, "presence_penalty": 0.5, "virtual_tokens": 37}
            requests = [
                driver.request([seed], 60, adapter, seed=seed, **options) for seed in (4, 5, 6)
            ]
            answers.append([answer.tokens for answer in driver.run(requests)])
            assert bool(driver.engine.status().preemptions) == (pages == 11)
    assert answers[0] == answers[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Adapter")
def test_classifiers_and_embedders_pool_the_positions_that_peft_does(tmp_path, untied_base):
    classes = {
        "SEQ_CLS": transformers.AutoModelForSequenceClassification,
        "TOKEN_CLS": transformers.AutoModelForTokenClassification,
        "FEATURE_EXTRACTION": transformers.AutoModel,
    }
    ids, wanted = [*PROMPT, 0, 0], {}  # PEFT hides the ids, so it scores the last pad token.
    for task, kind in classes.items():
        model = kind.from_pretrained(untied_base, dtype=torch.float32)
        soft_prompts.save(tmp_path / task, model, task_type=task)
        fresh = kind.from_pretrained(untied_base, dtype=torch.float32)
        with torch.no_grad():
            loaded = PeftModel.from_pretrained(fresh, tmp_path / task).eval()
            wanted[task] = loaded(input_ids=torch.tensor([ids]))[0][0]
    folders = {task: tmp_path / task for task in classes}
    with LLM(untied_base, folders, dtype="float32", kv_cache_gib=0.01, threads=1) as llm:
        found = (
            llm.classify([ids], "SEQ_CLS", use_activation=False)[0].probs,
            llm.classify_tokens([ids], "TOKEN_CLS", use_activation=False)[0].probs,
            llm.embed([ids], "FEATURE_EXTRACTION")[0].embedding,
        )
    expected = wanted["SEQ_CLS"], wanted["TOKEN_CLS"][5:], wanted["FEATURE_EXTRACTION"][-1]
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(torch.tensor(ours), theirs, atol=3e-4, rtol=0)

    embedder = folders["FEATURE_EXTRACTION"]
    (embedder / "1_Pooling").mkdir()
    pooling = '{"pooling_mode": "mean", "embedding_dimension": 64}'
    (embedder / "1_Pooling/config.json").write_text(pooling)
    (embedder / "modules.json").write_text(
        '[{"path": "", "type": "sentence_transformers.models.Transformer"},'
        ' {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]'
    )
    with LLM(untied_base, {"mean": embedder}, dtype="float32", kv_cache_gib=0.01, threads=1) as llm:
        mean = torch.tensor(llm.embed([ids], "mean")[0].embedding)
    torch.testing.assert_close(mean, wanted["FEATURE_EXTRACTION"].mean(0), atol=3e-4, rtol=0)

    (embedder / "1_Pooling/config.json").write_text(pooling.replace("mean", "cls"))
    with pytest.raises(AdapterError, match="virtual tokens and cls pooling"):
        inspect(embedder, untied_base)


def inspect(folder, base, dtype="float32", context=None):
    tokenizers = Tokenizers(base)
    try:
        return inspect_adapter(folder, BaseCheckpoint(base), base.name, tokenizers, dtype, context)
    finally:
        tokenizers.close()


def test_the_report_names_virtual_tokens_and_nothing_else(tied_base, tuned):
    report = inspect(tuned[0], tied_base, context=39)
    assert (report.features, report.warnings) == (("virtual_tokens",), ())
    assert report.vocab_size == tiny.VOCAB_SIZE
    with pytest.raises(AdapterError, match=r"37 virtual tokens leave no room .* of 38 tokens"):
        inspect(tuned[0], tied_base, context=38)


def test_virtual_tokens_beyond_float16_are_refused_only_under_it(tied_base, editable):
    tiny.edit_tensors(editable, lambda tensors: {k: t * 1e5 for k, t in tensors.items()})
    with pytest.raises(AdapterError, match="virtual tokens hold values up to"):
        inspect(editable, tied_base, "float16")
    assert inspect(editable, tied_base, "bfloat16").features == ("virtual_tokens",)


def test_an_encoder_beside_the_embeddings_is_left_out_as_in_peft(tied_base, editable):
    base = BaseCheckpoint(tied_base)
    rows = read_adapter(editable, base).weights.embedding.rows
    encoder = {"prompt_encoder.default.embedding.weight": torch.ones(37, 64)}
    tiny.edit_tensors(editable, lambda tensors: tensors | encoder)
    assert torch.equal(read_adapter(editable, base).weights.embedding.rows, rows)
    tiny.edit_tensors(editable, lambda tensors: encoder)
    with pytest.raises(AdapterError, match="has no prompt_embeddings"):
        read_adapter(editable, base)


EMBEDDING = "base_model.model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("fields", "tensors", "cause"),
    [
        ({"num_virtual_tokens": 36}, {}, "num_virtual_tokens is 36"),
        ({"num_virtual_tokens": None}, {}, "num_virtual_tokens"),
        ({"num_transformer_submodules": 2}, {}, "num_transformer_submodules is 2"),
        ({"task_type": None}, {}, "no task_type"),
        ({}, {"prompt_embeddings": torch.ones(37, 48)}, "hidden size is 64"),
        ({}, {"prompt_embeddings": torch.full((37, 64), torch.nan)}, "not finite"),
        ({}, {"base_model.extra.weight": torch.ones(3)}, r"^base_model\.extra\.weight matches no"),
        (
            {"modules_to_save": ["embed_tokens"]},
            {EMBEDDING: torch.ones(320, 64)},
            "a changed model",
        ),
    ],
)
def test_a_folder_that_peft_cannot_run_is_refused(tied_base, editable, fields, tensors, cause):
    tiny.edit_json(editable / "adapter_config.json", **fields)
    tiny.edit_tensors(editable, lambda saved: saved | tensors)
    with pytest.raises(AdapterError, match=cause):
        read_adapter(editable, BaseCheckpoint(tied_base))


@pytest.mark.slow
def test_a_base_with_per_layer_inputs_refuses_them_as_peft_does(tmp_path):
    base = layer_kinds.make_base(tmp_path / "base", "gemma4_text")
    model = soft_prompts.save(tmp_path / "adapter", tiny.load_model(base))
    with pytest.raises(RuntimeError, match="reverse the embedding"):
        soft_prompts.logprobs(model, PROMPT)
    with pytest.raises(AdapterError, match="PROMPT_TUNING, which PEFT cannot run on this base"):
        read_adapter(tmp_path / "adapter", BaseCheckpoint(base))
