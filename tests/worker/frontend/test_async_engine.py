"""`AsyncEngine` streams whole jobs, and frees what they hold however they end."""

import asyncio
import threading
from contextlib import aclosing

import pytest
from engines import eventually
from jobs import job_of, vary

from lorafleet.cluster.routing.failover import Transcript
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.errors import RequestError
from lorafleet.models.limits import LIMITS
from lorafleet.models.text.tokenizer import Tokenizer, Tokenizers
from lorafleet.worker.engine.engine import Engine
from lorafleet.worker.engine.request import AdapterRef, GenerationError, LoadError, Overloaded
from lorafleet.worker.frontend.async_engine import AsyncEngine
from lorafleet.worker.settings import EngineSettings

JOB = job_of("the user asks", max_tokens=24, ignore_eos=True)
LONG = vary(JOB, max_tokens=400, stream=True)


@pytest.fixture(scope="module")
def tokenizers(base):
    return Tokenizers(base)


@pytest.fixture
def run():
    """Every call uses the same event loop, which stands still between them."""
    with asyncio.Runner() as runner:
        yield lambda work: runner.run(asyncio.wait_for(work, 20))


@pytest.fixture
def engine(base, tokenizers, run):
    engine = AsyncEngine(BaseCheckpoint(base), tokenizers, EngineSettings(kv_cache_bytes=2**22))
    yield engine
    engine.close()


@pytest.fixture
def steps(monkeypatch, engine):
    """The engine takes one step for each release, once it has work."""
    allowed, step = threading.Semaphore(0), Engine.step

    def gated(engine):
        status = engine.status()
        if status.running or status.waiting:
            assert allowed.acquire(timeout=20)
        return step(engine)

    monkeypatch.setattr(Engine, "step", gated)
    yield allowed
    allowed.release(1000)


async def collect(messages):
    return [delta async for deltas in messages for delta in deltas]


def text_of(deltas, choice=0):
    return "".join(delta.text for delta in deltas if delta.choice == choice)


def assert_freed_early(engine):
    eventually(lambda: not (engine.status().running or engine.status().pages_used))
    assert engine.status().steps < 10


def test_a_stream_sends_each_token_before_the_next_and_adds_up(engine, run, steps, tokenizers):
    messages, streamed = engine.generate(vary(JOB, max_tokens=4, stream=True)), []
    for count in range(1, 5):
        steps.release()
        streamed += run(anext(messages))
        assert len(streamed) == count
    assert run(collect(messages)) == []
    assert [delta.finish for delta in streamed] == [None, None, None, "length"]
    assert text_of(streamed) == tokenizers.base.decode([delta.token for delta in streamed])
    steps.release(4)
    assert run(collect(engine.generate(vary(JOB, max_tokens=4)))) == streamed


def test_each_choice_of_each_prompt_has_its_own_index_usage_and_finish(engine, run, tokenizers):
    job = vary(JOB, prompts=("one", (5, 6), "<s>hi"), n=2, add_special_tokens=False)
    deltas = run(collect(engine.generate(job)))
    prompts = sorted((delta.choice, delta.usage.prompt_ids) for delta in deltas if delta.usage)
    texts = ["one", tokenizers.base.decode([5, 6]), "<s>hi"]
    decoded = [tokenizers.base.decode(ids, False) for _, ids in prompts]
    assert decoded == [text for text in texts for _ in range(2)]
    assert sorted(delta.choice for delta in deltas if delta.finish) == list(range(6))
    assert len({text_of(deltas, choice) for choice in range(6)}) == 6


def test_an_echo_scores_every_prompt_token_but_the_first(engine, run):
    job = vary(JOB, echo=True, logprobs=2, max_tokens=0)
    echo, end = run(collect(engine.generate(job)))
    first, *others = echo.scores
    assert (echo.text, end.token, end.finish) == ("the user asks", None, "length")
    assert b"".join(score.chosen.token for score in echo.scores) == b"<s>the user asks"
    assert first.chosen.logprob is None
    assert all(s.chosen.logprob <= s.likeliest[0].logprob and len(s.likeliest) == 2 for s in others)


def repeating(tokenizers, **fields):
    (token,) = tokenizers.base.encode("a", add_special_tokens=False)
    return vary(LONG, logit_bias={token: 100.0}, **fields)


@pytest.mark.parametrize(("min_tokens", "text"), [(0, ""), (3, "aa")])
def test_a_stop_string_ends_the_answer_and_frees_the_engine(
    engine, run, steps, tokenizers, min_tokens, text
):
    steps.release(5)
    job = repeating(tokenizers, stop=("aa",), min_tokens=min_tokens)
    deltas = run(collect(engine.generate(job)))
    assert (text_of(deltas), deltas[-1].finish) == (text, "stop")
    steps.release(1000)
    assert_freed_early(engine)


def test_closing_a_stream_frees_the_engine(engine, run, steps):
    async def leave_early():
        async with aclosing(engine.generate(vary(LONG, n=3))) as messages:
            await anext(messages)

    steps.release()
    run(leave_early())
    steps.release(1000)
    assert_freed_early(engine)


def test_cancelling_a_caller_frees_the_engine(engine, run, steps):
    async def cancel():
        task = asyncio.create_task(collect(engine.generate(vary(LONG, stream=False))))
        await asyncio.to_thread(eventually, lambda: engine.status().running)
        task.cancel()
        await asyncio.wait([task])

    steps.release()
    run(cancel())
    steps.release(1000)
    assert_freed_early(engine)


def test_a_full_queue_refuses_jobs_until_it_has_room(engine, run, steps, monkeypatch):
    monkeypatch.setattr(LIMITS.queue, "choices", 3)
    first, second = engine.generate(vary(LONG, n=2)), vary(JOB, n=2)
    steps.release()
    run(anext(first))
    with pytest.raises(Overloaded, match="queue is full"):
        run(collect(engine.generate(second)))
    run(first.aclose())
    steps.release(1000)
    assert len(run(collect(engine.generate(second)))) == 2 * JOB.options.max_tokens


def test_long_prompts_fill_the_queue_sooner(engine, run, steps, monkeypatch):
    monkeypatch.setattr(LIMITS.queue, "prompt_tokens", 400)
    job = vary(LONG, prompts=((5,) * 100,), n=2, max_tokens=9)
    first = engine.generate(job)
    steps.release()
    run(anext(first))
    with pytest.raises(Overloaded, match="long prompts"):
        run(collect(engine.generate(job)))
    run(first.aclose())
    steps.release(1000)
    assert len(run(collect(engine.generate(job)))) == 18


def test_one_adapter_cannot_fill_the_whole_queue(engine, run, steps, monkeypatch, adapters):
    monkeypatch.setattr(LIMITS.queue, "choices", 4)
    flood = engine.generate(vary(LONG, n=3))
    steps.release()
    run(anext(flood))
    with pytest.raises(Overloaded):
        run(collect(engine.generate(JOB)))
    other = vary(JOB, adapter=AdapterRef("plain", adapters["plain"], 320, 1), max_tokens=1)

    async def beside_the_flood():
        task = asyncio.create_task(collect(engine.generate(other)))
        while engine.open_choices().total() < 4 and not task.done():
            await asyncio.sleep(0.001)
        steps.release(10_000)
        return await task

    assert run(beside_the_flood())
    run(flood.aclose())


@pytest.mark.parametrize(
    "fields",
    [
        {"prompts": ("one", (5, 6)), "n": 2, "echo": True, "logprobs": 1},
        {"frequency_penalty": 1.0, "repetition_penalty": 1.3},
        {"logit_bias": {2: 6.0}, "ignore_eos": False, "min_tokens": 5, "n": 3},
        {"stop": ("aab", "bbb"), "logit_bias": {68: 50.0, 69: 50.0}, "n": 3},
    ],
    ids=["echo", "penalties", "end tokens", "stop strings"],
)
def test_a_job_goes_on_from_any_token_with_nothing_lost_or_repeated(engine, run, fields):
    """Random bytes are mostly parts of characters, so text is often held back at the cut."""

    def comparable(deltas):
        return sorted(
            ((d.choice, d.text, d.token, d.finish, bool(d.usage), len(d.scores)) for d in deltas),
            key=lambda fields: fields[0],
        )

    job = vary(JOB, max_tokens=12, **fields)
    whole = run(collect(engine.generate(job)))
    assert "stop" not in fields or any(delta.finish == "stop" for delta in whole)
    for cut in range(1, len(whole)):
        if whole[cut - 1].token is None:
            continue  # An echo always comes in one message with the first token.
        transcript = Transcript(job)
        transcript.record(whole[:cut])
        rest = run(collect(engine.generate(transcript.rest())))
        assert comparable(whole[:cut] + rest) == comparable(whole)


def test_an_engine_that_is_stuck_in_a_step_fails_and_an_idle_one_does_not(engine, run, steps):
    async def wait_in_vain():
        task = asyncio.create_task(collect(engine.generate(JOB)))
        while not engine.failure:
            await asyncio.sleep(0.01)
            engine.check_progress(0.2)
        await task

    steps.release(JOB.options.max_tokens)
    run(collect(engine.generate(JOB)))
    run(asyncio.sleep(0.3))
    engine.check_progress(0.2)
    assert not engine.failure
    with pytest.raises(GenerationError, match="stuck in one step"):
        run(wait_in_vain())


def test_a_bad_job_runs_none_of_its_prompts_and_harms_no_other(engine, run, tmp_path):
    faults = [
        (RequestError, {"prompts": ("fine", (10**6,))}),
        (RequestError, {"prompts": ("x" * 10**6,)}),
        (RequestError, {"min_tokens": 25}),
        (LoadError, {"adapter": AdapterRef("lost", tmp_path / "lost", 320, 1)}),
        (LoadError, {"adapter": AdapterRef("empty", tmp_path, 320, 1)}),
    ]
    for error, fields in faults:
        with pytest.raises(error):
            run(collect(engine.generate(vary(JOB, **fields))))
    assert engine.status().steps == 0
    assert run(collect(engine.generate(JOB)))[-1].finish == "length"


def test_without_max_tokens_an_answer_fills_the_context(engine, run):
    job = job_of((5,) * 500, ignore_eos=True)
    assert len(run(collect(engine.generate(job)))) == 12


def test_an_engine_failure_reaches_its_callers_and_turns_later_ones_away(engine, run, monkeypatch):
    def step(_):
        raise MemoryError("no memory")

    monkeypatch.setattr(Engine, "step", step)
    with pytest.raises(GenerationError, match="no memory"):
        run(collect(engine.generate(JOB)))
    assert isinstance(engine.failure, MemoryError)
    monkeypatch.setattr(Tokenizer, "encode", pytest.fail)  # A refused job costs no work.
    with pytest.raises(Overloaded):
        run(collect(engine.generate(JOB)))


def test_closing_leaves_no_caller_waiting_and_no_thread(base, tokenizers, run, monkeypatch):
    monkeypatch.setattr(Engine, "add", lambda *_: None)  # So that the job can never finish.
    before = set(threading.enumerate())
    engine = AsyncEngine(BaseCheckpoint(base), tokenizers, EngineSettings(kv_cache_bytes=2**22))

    async def close_meanwhile():
        task = asyncio.create_task(collect(engine.generate(JOB)))
        while not engine._open:
            await asyncio.sleep(0)
        engine.close()
        await task

    with pytest.raises(GenerationError, match="closed"):
        run(close_meanwhile())
    with pytest.raises(Overloaded):
        run(collect(engine.generate(JOB)))
    assert "engine" not in [thread.name for thread in set(threading.enumerate()) - before]
