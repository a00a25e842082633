"""An engine with recurrent states answers as transformers does, whatever befalls the states."""

from random import Random

import numpy as np
import pytest
import tiny
from engines import driving

from lorafleet.models.parallel import Parallelism
from lorafleet.worker.engine import cache_plan
from lorafleet.worker.scheduler.scheduler import StepLimits
from lorafleet.worker.structured.token_mask import Constraints, TokenMasks

pytestmark = pytest.mark.slow

SIZES = {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SYSTEM, FIRST, SECOND, THIRD = (Random(n).choices(range(4, 300), k=n) for n in (130, 20, 21, 22))
ODD_TOKENS = Constraints(np.full(40, 0b10101010, np.uint8), {}, "allowed_token_ids")


def make_base(folder, *kinds):
    """A base whose states decay slowly, so that a wrong one shows many tokens later."""
    layers = {"num_hidden_layers": len(kinds), "layer_types": [f"{k}_attention" for k in kinds]}
    base = tiny.make_base(folder, "qwen3_5_text", **SIZES, **layers)
    tiny.edit_tensors(
        base,
        lambda tensors: {key: t - 5 if "A_log" in key else t for key, t in tensors.items()},
        "model.safetensors",
    )
    return base


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """The base's folder, an adapter's, and the model that has the answers of each."""
    root = tmp_path_factory.mktemp("hybrid")
    base = make_base(root / "base", "linear", "full", "linear")
    adapter = tiny.make_adapter(root / "adapter", base)
    return base, adapter, {False: tiny.oracle(base), True: tiny.oracle(base, adapter)}


def checked(driver, models, requests):
    """Run the requests together, and compare their scores with those of transformers."""
    answers = driver.run(requests)
    for request, answer in zip(requests, answers, strict=True):
        ids = [*request.prompt, *request.generated, *answer.tokens]
        expected = tiny.logprobs(models[bool(request.adapter)], ids)
        assert answer.finish and len(answer.logprobs) >= len(answer.tokens) > 0
        assert answer.logprobs == pytest.approx(expected[-len(answer.logprobs) :], abs=3e-4)
    return answers


@pytest.mark.parametrize(
    "settings",
    [
        {"overlap": True},
        pytest.param(
            {"kernels": "reference", "step": StepLimits(37, 8)}, marks=pytest.mark.exhaustive
        ),
        {"parallelism": Parallelism(2, 2)},
    ],
    ids=["overlapped", "reference", "ranks"],
)
def test_snapshots_serve_repeats_system_prompts_and_turns_for_each_adapter(hybrid, settings):
    base, folder, models = hybrid
    with driving(base, threads=1, **settings) as driver:
        adapters = None, driver.ref(folder)

        def cached(prompt, **fields):
            requests = [driver.request(prompt, 4, adapter, **fields) for adapter in adapters]
            [count] = {answer.cached_tokens for answer in checked(driver, models, requests)}
            return count

        assert [cached(SYSTEM + FIRST), cached(SYSTEM + FIRST)] == [0, 128]
        assert cached(SYSTEM + FIRST, cache_salt="other") == 0
        assert cached(SYSTEM + FIRST, score_prompt=True) == 0
        questions = [SYSTEM[:120] + question * 2 for question in (SECOND, THIRD)]
        assert list(map(cached, questions)) == [0, 112]

        [turn] = checked(driver, models, [driver.request(THIRD, 50, adapters[1])])
        following = driver.request(THIRD + turn.tokens + FIRST, 4, adapters[1])
        moved = driver.request(SYSTEM + FIRST, 9, adapters[1], generated=tuple(SECOND[:5]))
        choices = [driver.request(FIRST * 5, 4, temperature=1, seed=seed) for seed in range(3)]
        answers = checked(driver, models, [following, moved, *choices])
        assert [answer.cached_tokens for answer in answers] == [64, 128, 0, 80, 80]


def test_states_survive_preemption_stop_tokens_and_late_masks(hybrid, monkeypatch):
    base, folder, models = hybrid
    random, fetch = Random(0), TokenMasks.fetch
    monkeypatch.setattr(cache_plan, "_TYPICAL_LENGTH", 16)  # So that pages run out before states.
    with driving(base, threads=1, overlap=True, max_model_len=192, kv_cache_bytes=2**18) as driver:

        def fetch_most(self, queries):
            driver.woken.set()
            return {key: m for key, m in fetch(self, queries).items() if random.random() < 0.7}

        monkeypatch.setattr(TokenMasks, "fetch", fetch_most)
        adapters = None, driver.ref(folder)
        endings = {"constraints": ODD_TOKENS}, {"end_ids": frozenset(range(0, 300, 30))}, {}
        requests = [
            driver.request(SYSTEM[: 10 + 10 * n], 70, adapters[n % 2], **endings[n % 3])
            for n in range(12)
        ]
        answers = checked(driver, models, requests)
        assert driver.engine.status().preemptions
        assert {answer.finish for answer in answers} == {"stop", "length"}


def test_a_model_without_any_attention_runs_on_states_alone(tmp_path):
    base = make_base(tmp_path, "linear", "linear")
    model = tiny.oracle(base)
    model.config.use_cache = False  # The cache of transformers needs a layer with attention.
    with driving(base, threads=1) as driver:
        answers = [checked(driver, {False: model}, [driver.request(SYSTEM)])[0] for _ in range(2)]
    assert [answer.cached_tokens for answer in answers] == [0, 112]
