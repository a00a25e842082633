"""Pooled requests get the final hidden states of transformers, however their prompts are run."""

from random import Random

import layer_kinds
import numpy as np
import pytest
import task_adapters
import tiny
import torch
import towers
from engines import driving

from lorafleet.models.decoder.decoder import Decoder
from lorafleet.models.errors import RequestError
from lorafleet.models.parallel import Parallelism
from lorafleet.models.tasks.pooled import PooledRange
from lorafleet.worker.runner.runner import NOT_FINITE
from lorafleet.worker.scheduler import plan, step
from lorafleet.worker.scheduler.scheduler import StepLimits

PROMPT = Random(0).choices(range(4, 300), k=45)
REDUCTIONS = {
    "each": lambda states, positions: states,
    "mean": lambda states, positions: states.mean(0),
    "weighted_mean": lambda states, positions: np.average(states, 0, positions + 1),
    "mean_sqrt_length": lambda states, positions: states.sum(0) / len(states) ** 0.5,
    "max": lambda states, positions: states.max(0),
}


@torch.no_grad()
def expected(model, prompt, pooled, **inputs):
    decoder = (model.get_base_model() if hasattr(model, "peft_config") else model).model
    states = decoder(input_ids=torch.tensor([prompt]), **inputs).last_hidden_state
    positions = np.arange(pooled.start, pooled.end)
    return np.atleast_2d(REDUCTIONS[pooled.reduction](states[0].numpy()[positions], positions))


def assert_pools_as(model, driver, adapter):
    """Run every kind of pooling beside a stream, and compare them all."""
    prompt, end = PROMPT, len(PROMPT)
    kinds = [
        PooledRange(end - 1, end),
        PooledRange(0, 1),
        PooledRange(0, end),
        PooledRange(0, end, "mean"),
    ]
    kinds += [PooledRange(5, end - 2, reduction) for reduction in REDUCTIONS]
    requests = [driver.request(prompt, adapter=adapter, pooled=pooled) for pooled in kinds]
    stream, *answers = driver.run([driver.request(prompt[:9], 4, adapter), *requests])
    assert stream.tokens == tiny.greedy(model, prompt[:9], 4)
    for pooled, answer in zip(kinds, answers, strict=True):
        assert (answer.finish, answer.tokens, answer.pooled.dtype) == ("stop", [], np.float32)
        wanted = expected(model, prompt, pooled)
        np.testing.assert_allclose(answer.pooled, wanted, 0, 2e-4, err_msg=str(pooled))


@pytest.mark.parametrize(
    "settings", [{"kernels": "reference"}, {"step": StepLimits(13), "overlap": True}], ids=str
)
def test_every_reduction_gives_the_states_of_transformers(base, adapters, settings):
    model = tiny.oracle(base, adapters["plain"])
    with driving(base, threads=1, **settings) as driver:
        assert_pools_as(model, driver, driver.ref(adapters["plain"]))


def test_a_large_step_copies_only_a_few_states_at_once(base, monkeypatch):
    asked, final_states = [], Decoder.final_states

    def counting(self, batch, rows):
        asked.append(len(rows))
        return final_states(self, batch, rows)

    monkeypatch.setattr(Decoder, "final_states", counting)
    for module in (plan, step):
        monkeypatch.setattr(module, "POOLED_TOKENS", 16)
    with driving(base, threads=1) as driver:
        assert_pools_as(tiny.oracle(base), driver, None)
    assert max(asked) == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks"),
    [("gemma4_text", (2, 2)), ("qwen3_5_moe_text", (1, 2)), ("gpt_oss", (2, 1))],
    ids=str,
)
def test_tails_states_and_windows_are_pooled_on_any_ranks(tmp_path, family, ranks):
    base = layer_kinds.make_base(tmp_path / "base", family)
    folder = tiny.make_adapter(tmp_path / "adapter", base, target_modules=["q_proj", "o_proj"])
    settings = {"parallelism": Parallelism(*ranks), "step": StepLimits(40), "overlap": True}
    with driving(base, threads=1, **settings) as driver:
        assert_pools_as(tiny.oracle(base, folder), driver, driver.ref(folder))


@pytest.mark.triton
@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_the_triton_kernels_pool_more_tokens_than_a_tail_takes_at_once(tmp_path, family):
    base, prompt = layer_kinds.make_base(tmp_path, family), PROMPT[:37]
    model, kinds = tiny.oracle(base), [PooledRange(1, 37), PooledRange(36, 37, "mean")]
    with driving(base, kernels="triton", step=StepLimits(48, 4)) as driver:
        requests = [driver.request(prompt, pooled=pooled) for pooled in kinds]
        stream, *answers = driver.run([driver.request(prompt[:3], 2), *requests])
    assert stream.tokens == tiny.greedy(model, prompt[:3], 2)
    for pooled, answer in zip(kinds, answers, strict=True):
        np.testing.assert_allclose(answer.pooled, expected(model, prompt, pooled), 0, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "qwen3_vl"])
def test_a_position_inside_an_image_sees_what_it_does_in_the_whole_prompt(tmp_path, family):
    base, files = towers.make_base(tmp_path, family), [towers.some_file(family, 0)]
    model = towers.oracle(base)
    with driving(base, threads=1, step=StepLimits(9, 4)) as driver:
        whole = towers.request(driver, towers.ONE, files)
        kinds = [PooledRange(0, 1), PooledRange(1, 4), PooledRange(0, len(whole.prompt), "mean")]
        answers = driver.run([towers.request(driver, towers.ONE, files, pooled=p) for p in kinds])
    _, inputs = towers.model_inputs(model, towers.ONE, files)
    for pooled, answer in zip(kinds, answers, strict=True):
        wanted = expected(model, whole.prompt, pooled, **inputs)
        np.testing.assert_allclose(answer.pooled, wanted, 0, 2e-4, err_msg=str(pooled))


def test_a_head_outlasts_its_adapters_eviction_under_a_step_in_flight(base, tmp_path):
    kinds = {"SEQ_CLS": PooledRange(44, 45), "TOKEN_CLS": PooledRange(0, 45)}
    models = [task_adapters.make(tmp_path / task, base, task) for task in kinds]
    with driving(base, threads=1, overlap=True, max_loras=1, step=StepLimits(30)) as driver:
        refs = [driver.ref(tmp_path / task) for task in kinds]
        for ref in refs:
            driver.load(ref)
        driver.engine.adapters._budget = 0  # An adapter leaves the host cache with its slot.
        pairs = zip(refs, kinds.values(), strict=True)
        answers = driver.run([driver.request(PROMPT, 1, ref, pooled=p) for ref, p in pairs])
        assert refs[0].digest not in driver.engine.adapters.loaded
    for model, answer in zip(models, answers, strict=True):
        wanted = np.atleast_2d(task_adapters.answer(model, PROMPT))
        np.testing.assert_allclose(answer.pooled, wanted, 0, 2e-4)


def test_states_that_overflow_fail_their_request_alone(base, adapters):
    with driving(base, threads=1, step=StepLimits(60)) as driver:
        refs = driver.ref(adapters["overflowing"]), None
        driver.load(refs[0])
        kinds = [(ref, PooledRange(0, 45, how)) for how in ("each", "max") for ref in refs]
        answers = driver.run([driver.request(PROMPT, 1, ref, pooled=p) for ref, p in kinds])
    assert [str(answer.error or answer.finish) for answer in answers] == [NOT_FINITE, "stop"] * 2


def test_a_pooled_prompt_may_fill_the_context_but_must_have_its_positions(base):
    with driving(base, threads=1, max_model_len=45) as driver:
        driver.engine.check(request := driver.request(PROMPT, pooled=PooledRange(44, 45)))
        assert driver.run([request])[0].pooled.shape == (1, 64)
        with pytest.raises(RequestError, match=r"45 tokens, but the prompt has 46\."):
            driver.engine.check(driver.request([*PROMPT, 5], pooled=PooledRange(0, 1)))
        for pooled in (PooledRange(45, 45, "mean"), PooledRange(45, 46), PooledRange(-1, 0)):
            with pytest.raises(RequestError, match="no tokens to pool"):
                driver.engine.check(driver.request(PROMPT, pooled=pooled))


def test_only_tokens_that_are_drawn_from_reach_the_vocabularys_head(base, monkeypatch):
    asked, logits = [], Decoder.logits

    def counting(self, batch, rows):
        asked.append(len(rows))
        return logits(self, batch, rows)

    monkeypatch.setattr(Decoder, "logits", counting)
    with driving(base, threads=1) as driver:
        kinds = PooledRange(44, 45), PooledRange(0, 45)
        driver.run([driver.request(PROMPT, score_prompt=True, pooled=each) for each in kinds])
        assert asked == []
        driver.run([driver.request(PROMPT, 1, pooled=each) for each in (*kinds, None)])
        assert asked == [1]
