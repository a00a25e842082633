"""An activated adapter gives PEFT's answers, on pages that it shares with the base."""

from dataclasses import replace
from random import Random

import pytest
import tiny
import torch
import towers
from engines import driving
from jobs import job_of, serving
from peft import LoraConfig
from peft.tuners.lora.variants import calculate_alora_offsets

from lorafleet.models.adapter.registration.checks import read_new_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import AdapterError, RequestError
from lorafleet.models.parallel import Parallelism
from lorafleet.models.tasks.task import last_invocation
from lorafleet.worker.frontend.job import Progress

INVOCATION = [7, 8, 9]
DOCUMENT = Random(0).choices(range(10, 300), k=70)
PAIRS = {"target_modules": r".*(proj(_\w+)?|projection|lm_head)", "lora_bias": True}
FAMILIES = {
    "qwen2": {},
    "gemma4_text": {
        "head_dim": 16,
        "global_head_dim": 16,
        "sliding_window": 8,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
    },
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}


def activated(folder, base, invocation=INVOCATION, **options):
    return tiny.make_adapter(folder, base, alora_invocation_tokens=invocation, **options)


@torch.no_grad()
def generated(model, prompt, count):
    """The tokens of PEFT's `generate`, and their log-probabilities."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(
        input_ids=torch.tensor([prompt]), max_new_tokens=count, eos_token_id=None, **options
    )
    best = torch.cat(result.logits).log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values.tolist()


def test_the_invocation_is_found_where_peft_finds_it():
    random = Random(0)
    for _ in range(100):
        prompt, invocation = (random.choices([1, 2], k=random.randint(1, n)) for n in (9, 3))
        configs = {"it": LoraConfig(alora_invocation_tokens=invocation, task_type="CAUSAL_LM")}
        (from_end,) = calculate_alora_offsets(configs, "it", torch.tensor([prompt]))
        assert last_invocation(prompt, invocation) == (from_end and len(prompt) - from_end)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"parallelism": Parallelism(2, 2), "overlap": True}),
        ("gemma4_text", {}),
        ("qwen3_5_text", {}),
        pytest.param(
            "qwen2", {"kernels": "triton"}, marks=[pytest.mark.triton, pytest.mark.exhaustive]
        ),
    ],
    ids=["ranks", "windows and a tail", "recurrent", "triton"],
)
def test_adapters_that_share_a_document_give_pefts_answers(tmp_path, family, settings):
    base = tiny.make_base(tmp_path / "base", family, **FAMILIES[family])
    folders = [activated(tmp_path / str(seed), base, seed=seed, **PAIRS) for seed in range(2)]
    prompt = [*DOCUMENT, *INVOCATION, 11, 12]
    with driving(base, **settings) as driver:
        refs = [None, *map(driver.ref, folders)]
        for ref in refs:
            driver.load(ref)
        requests = [driver.request(prompt, 3, ref, activation=70) for ref in refs[1:]]
        answers = driver.run(requests) + driver.run([driver.request(prompt, 3)])
        scoring = driver.request(prompt[60:], 0, refs[1], activation=10, score_prompt=True)
        (scored,) = driver.run([scoring])
    assert [answer.cached_tokens for answer in answers] == [0, 64, 64]
    models = [tiny.oracle(base, folder) for folder in (*folders, None)]
    for answer, model in zip(answers, models, strict=True):
        tokens, logprobs = generated(model, prompt, 3)
        assert (answer.tokens, answer.logprobs) == (tokens, pytest.approx(logprobs, abs=3e-4))
    assert scored.logprobs == pytest.approx(tiny.logprobs(models[0], prompt[60:]), abs=3e-4)


@pytest.mark.slow
def test_only_the_prompts_last_invocation_activates_even_after_a_move(tmp_path, untied_base):
    (first,) = tiny.greedy(tiny.oracle(untied_base), DOCUMENT, 1)
    folder = activated(tmp_path, untied_base, [first])
    model = tiny.oracle(untied_base, folder)
    assert first not in DOCUMENT
    prompts = [DOCUMENT, [first, 5], [*DOCUMENT[:32], first], [5, first, *DOCUMENT, first, 6]]
    with serving(untied_base) as jobs:
        options = {"adapter": jobs.ref(folder), "temperature": 0, "ignore_eos": True}
        for prompt in map(tuple, prompts):
            tokens, _ = generated(model, prompt, 8)
            assert jobs.run(job_of(prompt, max_tokens=8, **options))[0].tokens == tokens
            moved = {0: Progress(prompt_ids=prompt, tokens=tuple(tokens[:2]), finished=False)}
            (rest,) = jobs.run(job_of(prompt, max_tokens=8, progress=moved, **options))
            assert rest.tokens == tokens[2:]


REFUSED = {
    "head of its own": {"modules_to_save": ["lm_head"]},
    "trainable or added": {"trainable_token_indices": [5]},
    "added tokens": {"vocab_size": tiny.VOCAB_SIZE + 2},
    "whole weight .*norm": {"modules_to_save": ["norm"]},
    "trained bias": {"bias": "lora_only"},
    "DoRA": {"use_dora": True},
    "LoRA on an embedding": {"target_modules": ["embed_tokens"]},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_change_that_would_reach_earlier_tokens_is_refused(tmp_path, untied_base, cause):
    folder = tiny.make_adapter(tmp_path, untied_base, **REFUSED[cause])
    tiny.edit_json(folder / "adapter_config.json", alora_invocation_tokens=INVOCATION)
    with pytest.raises(AdapterError, match=f"alora_invocation_tokens.*{cause}"):
        read_new_adapter(folder, BaseCheckpoint(untied_base))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"task_type": None}, "only if its task_type is CAUSAL_LM"),
        ({"task_type": "FEATURE_EXTRACTION"}, "only if its task_type is CAUSAL_LM"),
        ({"init_lora_weights": "pissa"}, '"pissa" changes the base'),
        ({"alora_invocation_tokens": [5, tiny.VOCAB_SIZE]}, "id 320, which is outside"),
        ({"alora_invocation_tokens": [-1]}, "id -1, which is outside"),
        ({"alora_invocation_tokens": "<check>"}, "valid list"),
        ({"alora_invocation_tokens": ["5"]}, "valid integer"),
    ],
)
def test_a_config_that_cannot_be_activated_is_refused(folder, untied_base, fields, cause):
    fields = {"alora_invocation_tokens": INVOCATION} | fields
    tiny.edit_json(folder / "adapter_config.json", **fields)
    with pytest.raises(AdapterError, match=f"alora_invocation_tokens.*{cause}"):
        read_new_adapter(folder, BaseCheckpoint(untied_base))


def test_lora_on_experts_is_refused(tmp_path):
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    base = tiny.make_base(tmp_path / "base", "qwen3_moe", **sizes)
    folder = tiny.make_adapter(tmp_path / "adapter", base)
    tiny.edit_json(folder / "adapter_config.json", alora_invocation_tokens=INVOCATION)
    with pytest.raises(AdapterError, match=r"alora_invocation_tokens.*experts"):
        read_new_adapter(folder, BaseCheckpoint(base))


@pytest.mark.slow
def test_an_image_before_the_invocation_is_the_bases(tmp_path):
    base = towers.make_base(tmp_path / "base", "gemma3")
    options = {"task_type": "CAUSAL_LM", "alora_invocation_tokens": INVOCATION}
    targets = r".*language_model.*_proj"
    folder = towers.make_adapter(tmp_path / "text", base, target_modules=targets, **options)
    ids, files = [1, 5, towers.PLACEHOLDER, *INVOCATION], [towers.some_file("gemma3", 0)]
    with driving(base) as driver:
        request = towers.request(driver, ids, files, 3, logit_bias=towers.NO_PLACEHOLDER)
        start = len(request.prompt) - len(INVOCATION)
        (answer,) = driver.run([replace(request, adapter=driver.ref(folder), activation=start)])
    expected = towers.logprobs(towers.oracle(base, folder), ids, files, answer.tokens)
    assert answer.logprobs == pytest.approx(expected, abs=3e-4)

    tiny.edit_json(folder / "adapter_config.json", alora_invocation_tokens=[towers.PLACEHOLDER])
    with pytest.raises(AdapterError, match="activated inside"):
        read_new_adapter(folder, driver.base)


@pytest.mark.slow
def test_an_adapter_with_pairs_on_the_tower_is_served_for_text_alone(tmp_path):
    base = towers.make_base(tmp_path / "base", "gemma3")
    options = {"task_type": "CAUSAL_LM", "alora_invocation_tokens": INVOCATION}
    folder = towers.make_adapter(tmp_path / "all", base, **options)
    prompt, files = [1, 5, *INVOCATION], [towers.some_file("gemma3", 0)]
    with driving(base) as driver:
        read_new_adapter(folder, driver.base)
        ref = driver.ref(folder)
        seeing = towers.request(driver, [*INVOCATION, towers.PLACEHOLDER], files, 3, ref)
        refused, answer = driver.run([seeing, driver.request(prompt, 3, ref, activation=2)])
    assert isinstance(refused.error, RequestError) and "takes only text" in str(refused.error)
    tokens, logprobs = generated(towers.oracle(base, folder), prompt, 3)
    assert (answer.tokens, answer.logprobs) == (tokens, pytest.approx(logprobs, abs=3e-4))
