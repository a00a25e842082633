"""A pooling job has what other jobs have: turns, moves, the prefix cache and limits."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import towers
from jobs import job_of, serving, vary

from lorafleet.models.errors import RequestError
from lorafleet.models.limits import LIMITS
from lorafleet.worker.engine.request import Overloaded
from lorafleet.worker.frontend.delta import Delta, PooledResult
from lorafleet.worker.frontend.job import Pooling, Progress, TextPair
from lorafleet.worker.frontend.stream import Backlog, OutputStream, Pacer

pytestmark = pytest.mark.slow

SCORE = torch.linspace(-1, 1, 64)[None]
LOGITS = Pooling(use_activation=False)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pooled")
    base = towers.make_base(root / "base", "qwen2_vl")
    towers.make_adapter(root / "reward", base, target_modules=["q_proj"])
    tiny.edit_json(
        root / "reward/adapter_config.json", task_type="SEQ_CLS", modules_to_save=["score"]
    )
    tiny.edit_tensors(
        root / "reward", lambda saved: saved | {"base_model.model.score.weight": SCORE}
    )
    return root


@pytest.fixture(scope="module")
def jobs(root):
    with serving(root / "base") as jobs:
        yield jobs


@pytest.fixture(scope="module")
def job(jobs, root):
    adapter = replace(jobs.ref(root / "reward"), task="classify")
    return job_of("a", adapter=adapter, pooling=LOGITS)


def results(jobs, job):
    return {delta.choice: delta for delta in jobs.wait(jobs.deltas(job))}


def test_a_moved_job_gives_only_the_missing_results(jobs, job):
    job = vary(job, prompts=("the", "user", "asks"))
    whole = results(jobs, job)
    rest = results(jobs, vary(job, progress={1: Progress(whole[1].usage.prompt_ids, (), True)}))
    assert rest.keys() == {0, 2} and not jobs.engine.open_choices()
    assert all(rest[index].pooled.values == whole[index].pooled.values for index in rest)


def test_a_single_input_does_not_wait_for_a_batch_on_the_same_adapter(jobs, job):
    batch = vary(job, prompts=tuple((5 + number, *[9] * 255) for number in range(60)))

    async def finished_before_the_single():
        with closing(await jobs.engine.submit(batch, Pacer())) as stream:
            await jobs.deltas(job)
            return len(stream.take())

    assert jobs.wait(finished_before_the_single()) < 50
    assert not jobs.engine.open_choices()


def test_batches_take_places_only_for_the_inputs_that_run(jobs, job, monkeypatch):
    monkeypatch.setattr(LIMITS.queue, "choices", 8)
    monkeypatch.setattr(LIMITS.queue, "open_inputs", 2)
    batch = vary(job, prompts=tuple((5 + number,) for number in range(9)))
    *served, refused = jobs.together([batch] * 4)
    assert list(map(len, served)) == [9] * 3 and isinstance(refused, Overloaded)
    assert not jobs.engine.open_choices()


def test_only_equal_salts_share_a_prefix(jobs, job):
    job = vary(job, prompts=(tuple(range(5, 45)),))
    deltas = [results(jobs, vary(job, cache_salt=salt))[0] for salt in ("a", "a", "b")]
    assert [delta.usage.cached_tokens for delta in deltas] == [0, 32, 0]


def test_queries_and_documents_are_clipped_apart(jobs, job):
    pooling = Pooling(max_tokens_per_query=2, max_tokens_per_doc=4)
    pairs = TextPair("01234", "ABCDEFG"), TextPair("0", "ABC€")  # The last sign has three tokens.
    deltas = results(jobs, vary(job, prompts=pairs, pooling=pooling))
    texts = [jobs.tokenizer.decode(deltas[index].usage.prompt_ids) for index in (0, 1)]
    assert texts == ["01ABCD", "0ABC"]


@pytest.mark.parametrize(
    ("limit", "most", "message"),
    [("input_characters", 29, "29 characters together"), ("result_numbers", 2, "than 2 numbers")],
)
def test_a_small_job_cannot_multiply_past_the_limits(jobs, job, monkeypatch, limit, most, message):
    job = vary(job, prompts=(TextPair("the query", "a"),) * 3)
    monkeypatch.setattr(LIMITS.request, limit, most + 1)
    assert len(results(jobs, job)) == 3
    monkeypatch.setattr(LIMITS.request, limit, most)
    with pytest.raises(RequestError, match=message):
        jobs.run(job)
    assert not jobs.engine.open_choices()


def test_a_bad_input_is_named_and_a_huge_one_is_not_tokenized(jobs, job):
    with pytest.raises(RequestError, match=r"^Input 1: The text is empty"):
        jobs.run(vary(job, prompts=("a", "")))
    with pytest.raises(RequestError, match=r"^Document 1: The text is not valid Unicode"):
        jobs.run(vary(job, prompts=(TextPair("a", "b"), TextPair("a", "\ud800"))))
    with pytest.raises(RequestError, match="not even tokenized"):
        jobs.run(vary(job, prompts=(TextPair("a", "0" * 2**19),)))


def test_unread_results_count_by_their_size(jobs, job, monkeypatch):
    monkeypatch.setattr(LIMITS.queue, "unread_tokens", 100)
    delta = Delta(0, "", finish="stop", pooled=PooledResult(np.zeros((1, 4096), np.float32)))

    async def fill():
        backlog = Backlog()
        stream = OutputStream(job, 3, lambda: None, backlog, Pacer())
        stream.put([delta], 0)
        assert stream.error is None
        stream.put([delta], 0)
        assert "not read" in str(stream.error) and backlog.unread == 0

    jobs.wait(fill())
