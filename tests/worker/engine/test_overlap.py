"""An engine that launches each step before it has read the last answers as the serial one does."""

import asyncio
from collections import Counter
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest
import tiny
import towers
from engines import Answer, driving, page_bytes, poolings

from lorafleet.kernels.interface import Download
from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.runner.rank import Rank
from lorafleet.worker.scheduler.scheduler import StepLimits
from lorafleet.worker.structured.checker import GrammarChecker
from lorafleet.worker.structured.grammar import Grammar
from lorafleet.worker.structured.token_mask import TokenMasks, word_constraints

CONTEXT = 96
STEMS = [Random(seed).choices(range(4, 300), k=60) for seed in range(2)]
PICTURES = [towers.some_file("qwen2_vl", seed) for seed in (1, 2)]
OPTIONS = [
    {"temperature": 1, "top_p": 0.9, "top_k": 50},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"end_ids": frozenset(range(0, 300, 9))},
    {"min_tokens": 3},
    {"logit_bias": {9: 3.0}},
    {"logprobs": None},
    {"score_prompt": True},
]
FAMILIES = {"llama": {}, "gemma2": {"head_dim": 16, "sliding_window": 20}}


def make_models(root, family):
    """Returns the base's folder, and those of two sound adapters and one that overflows."""
    maker = towers if family in towers.FAMILIES else tiny
    base = maker.make_base(root / "base", family, **FAMILIES.get(family, {}))
    kinds = [{"seed": 1}, {"seed": 2}, {"noise": 1e25}]
    return base, [
        maker.make_adapter(root / str(n), base, target_modules=["q_proj", "down_proj"], **kind)
        for n, kind in enumerate(kinds)
    ]


def make_constraints(driver, base):
    """Allowed tokens, a grammar that soon ends, and a grammar that never does."""
    with closing(Tokenizers(base)) as tokenizers, closing(GrammarChecker()) as checker:
        tokenizer, size = tokenizers.base, tiny.VOCAB_SIZE
        request = driver.request([5], constraints=word_constraints(None, (), tokenizer, size))
        constraints = [word_constraints(range(100), (), tokenizer, size)]
        for pattern in ("[a-c][0-9]{4}", "([a-z][0-9])*"):
            [bound] = asyncio.run(checker.bind(Grammar.regex(pattern), [request], tokenizer, size))
            constraints.append(bound.constraints)
    return constraints


def random_request(random, driver, refs, constraints):
    fields = {"seed": random.randrange(100), "tenant": random.choice(["", "", "acme"])}
    for options in OPTIONS:
        if random.random() < 0.35:
            fields |= options
    if random.random() < 0.35:
        fields["constraints"] = random.choice(constraints)
    prompt, ref = random.choice(STEMS)[: random.randint(1, 60)], random.choice(refs)
    if driver.base.spec.tower and random.random() < 0.6:
        ids, files = [*prompt[:30], towers.PLACEHOLDER, 7], [random.choice(PICTURES)]
        return towers.request(driver, ids, files, random.randint(1, 20), ref, **fields)
    max_tokens = random.choice([0, 1, 2, 20, 20, CONTEXT - len(prompt)])
    return driver.request(prompt, max_tokens, ref, **fields)


def with_pooled(random, requests):
    """The requests, and beside some of them one that pools the same prompt."""
    for request in requests:
        yield request
        if random.random() < 0.3:
            pooled = random.choice(poolings(len(request.prompt)))
            yield replace(request, id=-1 - request.id, constraints=None, pooled=pooled)


def crowd(random, driver):
    """Requests that outgrow the pages together. They wait for no thread, so they always do."""
    prompts = [random.choices(range(4, 300), k=length) for length in range(30, 34)]
    return [driver.request(prompt, CONTEXT - len(prompt), **OPTIONS[1]) for prompt in prompts]


def run_roughly(random, driver, requests):
    """Run requests that arrive at random, while some are aborted and adapters are forgotten."""
    engine, coming, answers, running = driver.engine, list(requests), {}, set()
    while coming or running:
        while coming and (not running or random.random() < 0.25):
            request = coming.pop()
            engine.add(request)
            answers[request.id] = Answer()
            running.add(request.id)
        for output in driver.step():
            assert output.request_id in running
            answers[output.request_id].take(output)
            if output.finish or output.error:
                running.remove(output.request_id)
        if running and random.random() < 0.02:
            aborted = random.choice(sorted(running))
            engine.abort(aborted)
            running.remove(aborted)
        elif adapter := random.random() < 0.05 and random.choice(requests).adapter:
            engine.adapters.forget(adapter.digest)
        if running:
            driver.wait_for_work()
    return [answers[request.id] for request in requests]


def delay_masks(monkeypatch, random, driver):
    fetch = TokenMasks.fetch

    def fetch_most(self, queries):
        driver.woken.set()
        return {key: mask for key, mask in fetch(self, queries).items() if random.random() < 0.8}

    monkeypatch.setattr(TokenMasks, "fetch", fetch_most)


def assert_same(ours, theirs, rounding):
    if ours.finish or ours.error:
        assert (ours.finish, repr(ours.error)) == (theirs.finish, repr(theirs.error))
        tokens, logprobs = theirs.tokens, theirs.logprobs
    else:  # It was aborted.
        tokens, logprobs = theirs.tokens[: len(ours.tokens)], theirs.logprobs[: len(ours.logprobs)]
    if ours.finish and theirs.pooled is not None:  # Chunks change how a mean is rounded.
        assert ours.pooled == pytest.approx(theirs.pooled, rel=0, abs=max(rounding, 2e-6))
    assert ours.tokens == tokens
    assert ours.logprobs == pytest.approx(logprobs, rel=0, abs=rounding)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 10), marks=pytest.mark.exhaustive)], ids=str
)
@pytest.mark.parametrize("family", [*FAMILIES, "qwen2_vl"])
def test_overlapped_steps_give_the_serial_answers_under_any_traffic(tmp_path, family, seeds):
    base, folders = make_models(tmp_path, family)
    settings, seen = {"threads": 1, "max_model_len": CONTEXT}, Counter()
    # A chunk with an image gets its angles from torch, so its rounding depends on where it ends.
    rounding = 1e-4 if family == "qwen2_vl" else 0
    with driving(base, **settings) as serial:
        plain, other, overflowing = map(serial.ref, folders)
        lost = replace(plain, digest="lost", folder=tmp_path / "lost")
        refs = [None, plain, other] * 4 + [overflowing, lost]
        constraints = make_constraints(serial, base)
        settings["kv_cache_bytes"] = 14 * page_bytes(base, **settings)
        for random in map(Random, seeds):
            requests = [random_request(random, serial, refs, constraints) for _ in range(50)]
            requests = list(with_pooled(random, requests))
            crowding = crowd(random, serial)
            expected = serial.run(requests + crowding)
            limits = StepLimits(tokens=random.choice([13, 100]), sequences=random.choice([4, 9]))
            with (
                driving(base, overlap=True, max_loras=1, step=limits, **settings) as driver,
                pytest.MonkeyPatch.context() as monkeypatch,
            ):
                delay_masks(monkeypatch, random, driver)
                answers = run_roughly(random, driver, requests) + driver.run(crowding)
                status = driver.engine.status()
            assert not (status.running or status.waiting or status.pages_used)
            seen.update(preempted=status.preemptions, evicted=status.adapter_evictions)
            for ours, theirs in zip(answers, expected, strict=True):
                assert_same(ours, theirs, rounding)
                seen[ours.finish or ("failed" if ours.error else "aborted")] += 1
                seen.update(cached=bool(ours.cached_tokens), pooled=ours.pooled is not None)
    events = "stop", "length", "failed", "aborted", "cached", "preempted", "evicted", "pooled"
    assert all(seen[event] for event in events), seen


@pytest.fixture
def calls(monkeypatch):
    """The number of tokens in each forward pass, and "wait" for each wait for the device."""
    calls, forward, wait = [], Rank.forward, Download.wait

    def noted_forward(self, plan, *arguments):
        calls.append(len(plan.token_ids))
        return forward(self, plan, *arguments)

    monkeypatch.setattr(Rank, "forward", noted_forward)
    monkeypatch.setattr(Download, "wait", lambda self: calls.append("wait") or wait(self))
    return calls


def test_each_step_is_launched_before_the_last_is_read_even_with_masks(base, calls):
    with driving(base, overlap=True, threads=1) as driver:
        with closing(Tokenizers(base)) as tokenizers:
            allowed = word_constraints(range(9), (), tokenizers.base, tiny.VOCAB_SIZE)
        driver.run([driver.request([5] * 4, 3, constraints=each) for each in (None, allowed)])
    assert calls == [8, 2, "wait", 2, "wait", "wait"]


@pytest.mark.parametrize(("overlap", "extra"), [(False, []), (True, [1])])
def test_only_an_overlapping_engine_computes_a_stop_token(base, calls, overlap, extra):
    with driving(base, overlap=overlap, threads=1) as driver:
        request = driver.request([5] * 4, logit_bias={7: 100.0}, end_ids=frozenset([7]))
        (answer,) = driver.run([request])
        assert not (driver.step() or driver.step()) and driver.engine.stalled
    assert (answer.tokens, answer.finish) == ([7], "stop")
    assert [call for call in calls if call != "wait"] == [4, *extra]


def test_a_sequence_gives_up_its_row_as_soon_as_its_last_step_is_launched(base, calls):
    with driving(base, overlap=True, threads=1, step=StepLimits(sequences=1)) as driver:
        driver.run([driver.request([5] * length, 2) for length in (3, 4)])
    assert calls == [3, 1, "wait", 4, "wait", 1, "wait", "wait"]


def test_a_pooled_request_gives_up_its_row_at_once_and_only_its_result_is_awaited(base, calls):
    with driving(base, overlap=True, threads=1, step=StepLimits(8, 1)) as driver:
        last, first = poolings(12)[:2]
        driver.run([driver.request([5] * 12, pooled=pooled) for pooled in (last, first)])
    assert calls == [8, 4, 1, "wait", "wait"]


def test_an_adapter_is_not_freed_under_a_step_in_flight(base, adapters):
    with driving(base, overlap=True, threads=1) as driver:
        engine, ref = driver.engine, driver.ref(adapters["plain"])
        driver.load(ref)
        engine.add(request := driver.request([5], 9, ref))
        engine.step()
        engine.abort(request.id)
        engine.adapters.forget(ref.digest)
        assert not engine.step() and ref.digest in engine.adapters.loaded and not engine.stalled
        assert not engine.step() and not engine.adapters.loaded
