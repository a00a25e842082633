import pickle
import shutil
import threading
from collections import Counter
from dataclasses import replace
from random import Random

import psutil
import pytest
import tiny
import torch
from engines import driving, eventually, page_bytes
from safetensors.torch import load_file, save_file

from lorafleet.models.errors import RequestError
from lorafleet.worker.adapters import weights
from lorafleet.worker.engine.commands import AddRequests
from lorafleet.worker.engine.request import LoadError
from lorafleet.worker.engine.stats import Event
from lorafleet.worker.scheduler.scheduler import StepLimits

PROMPT = Random(0).choices(range(4, 300), k=70)


def mixed(driver, adapters):
    """Greedy, sampled and scoring requests for the base and for four adapters."""
    refs = [None, *(driver.ref(adapters[name]) for name in ("plain", "head", "other", "wide"))]
    sampled = {"temperature": 1, "seed": 5, "top_p": 0.9}
    sampled |= {"repetition_penalty": 1.3, "frequency_penalty": 0.5}
    kinds = [(33, {}), (20, sampled), (45, {"score_prompt": True})]
    return [
        driver.request(PROMPT[start : start + length], 20, ref, **fields)
        for start, (length, fields) in enumerate(kinds)
        for ref in refs
    ]


def assert_same(answers, expected):
    for ours, theirs in zip(answers, expected, strict=True):
        assert (ours.tokens, ours.finish, ours.error) == (theirs.tokens, theirs.finish, None)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.fixture(
    scope="module",
    params=[{}, {"dtype": "auto", "quantization": "int4"}],
    ids=["float32", "int4"],
)
def mode(request):
    return request.param | {"threads": 1}


@pytest.fixture(scope="module")
def alone(base, adapters, mode):
    with driving(base, **mode) as driver:
        answers = [driver.run([request])[0] for request in mixed(driver, adapters)]
    assert len({tuple(answer.tokens) for answer in answers}) == len(answers)
    assert not any(answer.cached_tokens for answer in answers)
    return answers


@pytest.fixture
def driver(base):
    with driving(base, threads=1) as driver:
        yield driver


def test_answers_are_the_same_in_a_mixed_batch(base, adapters, mode, alone):
    with driving(base, **mode) as driver:
        assert_same(driver.run(mixed(driver, adapters)), alone)
        assert driver.engine.status().steps < 15 * 20 / 2


def test_answers_are_the_same_in_small_chunks(base, adapters, mode, alone):
    with driving(base, **mode, step=StepLimits(tokens=7)) as driver:
        assert_same(driver.run(mixed(driver, adapters)), alone)


def test_answers_are_the_same_from_cached_prefixes(base, adapters, mode, alone):
    with driving(base, **mode) as driver:
        driver.run(mixed(driver, adapters))
        answers = driver.run(mixed(driver, adapters))
    assert_same(answers, alone)
    assert [answer.cached_tokens for answer in answers] == [32] * 5 + [16] * 5 + [0] * 5


def test_answers_are_the_same_after_preemption(base, adapters, mode, alone):
    room = 6 * page_bytes(base, **mode)
    with driving(base, **mode, max_model_len=80, kv_cache_bytes=room) as driver:
        assert_same(driver.run(mixed(driver, adapters)), alone)
        status = driver.engine.status()
        events = driver.engine.stats.take()
    assert status.preemptions and not status.pages_used
    assert events[Event("preemption")] == status.preemptions


def test_answers_are_the_same_after_eviction_and_reloading(base, adapters, mode, alone):
    with driving(base, **mode) as driver:
        requests = mixed(driver, adapters)
        driver.run([requests[4]])
        largest = driver.engine.status().host_bytes_used
    with driving(base, **mode, max_loras=1, max_heads=1, adapter_cache_bytes=largest) as driver:
        for _ in range(2):
            assert_same(driver.run(requests), alone)
        status = driver.engine.status()
        kinds = Counter(event.kind for event in driver.engine.stats.take().elements())
        assert not driver.engine.stats.take()
    assert status.adapter_evictions > 4 and status.adapter_loads > 4
    assert (kinds["device_eviction"], kinds["step"]) == (status.adapter_evictions, status.steps)
    assert kinds["load"] >= status.adapter_loads == kinds["host_eviction"] + status.cached_adapters


def test_replaced_adapter_never_reuses_cached_prefix(driver, base, adapters):
    old = driver.ref(adapters["plain"])
    new = replace(driver.ref(adapters["other"]), name=old.name, version=2)
    answers = [driver.run([driver.request(PROMPT, 4, ref)])[0] for ref in (old, new, old)]
    assert [answer.cached_tokens for answer in answers] == [0, 0, 64]
    assert answers[1].tokens == tiny.greedy(tiny.oracle(base, adapters["other"]), PROMPT, 4)


def test_a_prefix_is_shared_only_under_the_same_salt(driver):
    requests = [driver.request(PROMPT, cache_salt=salt) for salt in ("", "a", "\ud800", "a")]
    assert [driver.run([each])[0].cached_tokens for each in requests] == [0, 0, 0, 64]


def test_several_answers_read_their_prompt_once(driver):
    requests = [driver.request(PROMPT, temperature=1, choice=n) for n in range(3)]
    apart = [driver.request(PROMPT, temperature=1, choice=n, cache_salt=str(n)) for n in range(3)]
    together = driver.run(requests)
    assert [answer.cached_tokens for answer in together] == [0, 64, 64]
    assert len({tuple(answer.tokens) for answer in together}) == 3
    assert_same(together, driver.run(apart))


def test_an_end_token_stops_an_answer_but_not_before_min_tokens(driver):
    fields = {"logit_bias": {7: 100.0}, "end_ids": frozenset({7})}
    answers = driver.run([driver.request(PROMPT, min_tokens=n, **fields) for n in (0, 3)])
    assert [(a.tokens.index(7), a.finish) for a in answers] == [(0, "stop"), (3, "stop")]


def test_an_overflowing_adapter_fails_alone(base, adapters, mode, alone):
    with driving(base, **mode) as driver:
        ref = driver.ref(adapters["overflowing"])
        bad = [driver.request(PROMPT, 3, ref), driver.request(PROMPT, 0, ref, score_prompt=True)]
        *answers, first, second = driver.run([*mixed(driver, adapters), *bad])
        assert "not finite" in str(first.error) and "not finite" in str(second.error)
        assert_same(answers, alone)
        assert_same(driver.run(mixed(driver, adapters)), alone)


def test_a_token_that_overflows_fails_no_request_that_shares_its_prefix(base, adapters, tmp_path):
    path = shutil.copytree(adapters["head"], tmp_path / "a") / "adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    (table,) = (each for name, each in tensors.items() if "embed_tokens" in name)
    (a,) = (each for name, each in tensors.items() if "0.self_attn.v_proj.lora_A" in name)
    table[:, 0], table[301], a[:, 0] = 0, 0, 1e7  # Only this token's values overflow float16.
    table[301, 0] = 1
    save_file(tensors, path)
    with driving(base, dtype="auto", threads=1) as driver:
        ref = driver.ref(path.parent)
        bad, beside = driver.run([driver.request([*PROMPT[:33], t], 3, ref) for t in (301, 5)])
        (after,) = driver.run([driver.request([*PROMPT[:33], 5], 3, ref)])
    assert "not finite" in str(bad.error)
    assert beside.finish == after.finish == "length"


def test_an_adapter_whose_files_are_gone_fails_alone(driver, adapters, tmp_path):
    ref = driver.ref(adapters["plain"])
    lost = replace(ref, digest="lost", folder=tmp_path / "lost")
    bad, good = driver.run([driver.request(PROMPT, 2, each) for each in (lost, ref)])
    assert isinstance(bad.error, LoadError) and good.finish == "length"


def test_a_slow_load_never_stalls_a_step(driver, adapters, monkeypatch):
    release, read = threading.Event(), weights.read_adapter
    monkeypatch.setattr(weights, "read_adapter", lambda *a: release.wait(20) and read(*a))
    slow = driver.request(PROMPT, 2, driver.ref(adapters["plain"]))
    driver.engine.add(slow)
    assert driver.run([driver.request(PROMPT)])[0].finish == "length"
    status = driver.engine.status()
    release.set()
    assert (status.waiting, status.adapter_loads) == (1, 0)


def test_a_forgotten_adapter_finishes_its_requests_and_then_is_freed(driver, adapters):
    engine, ref = driver.engine, driver.ref(adapters["head"])
    driver.run([driver.request(PROMPT, 1, ref)])
    engine.add(driver.request(PROMPT, 3, ref))
    engine.adapters.forget(ref.digest)
    assert [engine.step()[0].finish for _ in range(3)] == [None, None, "length"]
    engine.step()
    status = engine.status()
    assert (status.adapters, status.host_bytes_used, status.slots_used) == ((), 0, 0)


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ([], {}, "prompt"),
        ([1] * 512, {}, "prompt"),
        ([1] * 507, {}, "max_tokens"),
        ([1, tiny.VOCAB_SIZE], {}, "prompt"),
        ([-1, 1], {}, "prompt"),
        ([1], {"logit_bias": {tiny.VOCAB_SIZE: 1.0}}, "logit_bias"),
        ([1], {"min_tokens": 1, "end_ids": frozenset(range(tiny.VOCAB_SIZE))}, "min_tokens"),
    ],
)
def test_a_request_that_cannot_run_is_refused_by_its_field(driver, prompt, fields, param):
    with pytest.raises(RequestError) as refusal:
        driver.engine.check(driver.request(prompt, **fields))
    assert refusal.value.param == param


def test_closing_ends_the_engines_threads(base, adapters):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    with driving(base, threads=3) as driver:  # Libraries start their own pools on first use.
        ref = driver.ref(adapters["plain"])
    before = threads()
    with driving(base, threads=3) as driver:
        driver.run([driver.request(PROMPT, 2, ref)])
        started = threads() - before
    assert len(started) >= 3
    eventually(lambda: not started & threads())


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize(("family", "pages"), [("mistral", 4), ("gemma2", 18)])
def test_sliding_layers_serve_transformers_answer_from_less_than_its_length(
    tmp_path, kernels, family, pages
):
    """The answer's 190 tokens would take 12 pages in each group of layers."""
    base = tiny.make_base(tmp_path, family, head_dim=16, sliding_window=20)
    settings = {"kernels": kernels, "threads": 1, "step": StepLimits(tokens=16)}
    room = pages * page_bytes(base, **settings)
    prompts = [(PROMPT * 2)[first : first + 130] for first in (0, 0, 3)]
    with driving(base, **settings, max_model_len=190, kv_cache_bytes=room) as driver:
        answers = driver.run([driver.request(prompt, 60) for prompt in prompts])
    oracle = tiny.oracle(base)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = oracle(torch.tensor([prompt + answer.tokens])).logits[0, 129:-1]
        assert answer.tokens == logits.argmax(-1).tolist()


def test_a_sliding_window_of_zero_is_full_attention(tmp_path):
    base = tiny.make_base(tmp_path, "mistral", head_dim=16, sliding_window=None)
    expected = tiny.greedy(tiny.oracle(base), PROMPT[:40], 4)
    tiny.edit_json(base / "config.json", sliding_window=0)
    with driving(base, threads=1, step=StepLimits(tokens=16)) as driver:
        assert driver.run([driver.request(PROMPT[:40], 4)])[0].tokens == expected


def test_commands_and_outputs_can_cross_to_another_process(driver, adapters):
    ref = driver.ref(adapters["plain"])
    request = driver.request(PROMPT, 1, ref, temperature=1, logit_bias={3: 1.0})
    (expected,) = driver.run([request])
    driver.engine.execute(pickle.loads(pickle.dumps(AddRequests((request,)))))
    (output,) = pickle.loads(pickle.dumps(driver.engine.step()))
    assert (list(output.tokens), output.finish) == (expected.tokens, "length")
