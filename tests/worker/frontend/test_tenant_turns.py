"""On the way to the engine, a place comes before any work, and no backlog delays other tenants."""

import asyncio
import threading
import time

import pytest
import towers
from jobs import job_of, serving, vary

from lorafleet.models.limits import LIMITS
from lorafleet.models.text.tokenizer import Tokenizer
from lorafleet.worker.chat.messages import Chat
from lorafleet.worker.engine.request import Overloaded
from lorafleet.worker.frontend import preprocess
from lorafleet.worker.frontend.preprocess import Preprocessor
from lorafleet.worker.structured.checker import GrammarChecker
from lorafleet.worker.structured.grammar import Grammar

JOB = job_of((5, 6), max_tokens=1, tenant="loud")
CHAT = Chat(({"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "loud"}]},))
IMAGE = vary(JOB, prompts=(CHAT,), media=(towers.some_file("qwen2_vl", 1),))
DIGITS = Grammar.regex("[0-9]")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    towers.make_base(folder := tmp_path_factory.mktemp("turns") / "base", "qwen2_vl")
    return folder


@pytest.fixture(scope="module")
def jobs(folder):
    with serving(folder) as jobs:
        yield jobs


class Reached(Exception):
    """Ends a job at the stage under test."""


def place_behind_a_backlog(jobs, monkeypatch, owner, name, backlog, quiet, is_quiet):
    """How many of the backlog reach a stage before the quiet job, which comes after all of them."""
    order, go = [], threading.Event()

    def stage(*arguments):
        order.append(is_quiet(*arguments))
        assert go.wait(20)
        time.sleep(0.002)
        raise Reached

    async def together():
        tasks = [asyncio.create_task(jobs.deltas(job)) for job in (*backlog, quiet)]
        await asyncio.sleep(0.2)
        go.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    monkeypatch.setattr(owner, name, stage)
    assert {type(end) for end in jobs.wait(together())} == {Reached}
    return order.index(True)


def test_a_backlog_of_media_to_decode_delays_no_other_tenant(jobs, monkeypatch):
    image = vary(IMAGE, prompts=("Rendered.",))
    stage = preprocess, "inspect_media", [image] * 40, vary(image, tenant="")
    assert place_behind_a_backlog(jobs, monkeypatch, *stage, lambda job, *_: not job.tenant) < 10


def test_a_backlog_of_prompts_to_tokenize_delays_no_other_tenant(jobs, monkeypatch):
    stage = Preprocessor, "_choices", [JOB] * 80, vary(JOB, tenant="")
    assert place_behind_a_backlog(jobs, monkeypatch, *stage, lambda _, j, *__: not j.tenant) < 40


def test_every_choice_takes_a_place_and_a_refused_job_costs_no_work(jobs, monkeypatch):
    monkeypatch.setattr(LIMITS.queue, "choices", 8)
    flood = jobs.engine.generate(vary(JOB, prompts=((5,), (6,)), n=3, max_tokens=99))
    blocked, go = threading.Event(), threading.Event()
    prepare = Preprocessor._choices

    def slow_for_the_flood(self, job, *arguments):
        if job.n == 3:
            blocked.set()
            assert go.wait(20)
        return prepare(self, job, *arguments)

    async def beside_the_flood():
        first = asyncio.ensure_future(anext(flood))
        await asyncio.to_thread(blocked.wait, 20)
        with monkeypatch.context() as patch, pytest.raises(Overloaded):
            patch.setattr(Tokenizer, "submit", pytest.fail)
            patch.setattr(preprocess, "inspect_media", pytest.fail)
            patch.setattr(GrammarChecker, "bind", pytest.fail)
            await jobs.deltas(vary(IMAGE, grammar=DIGITS))
        answer = await jobs.deltas(vary(JOB, tenant="quiet"))
        go.set()
        await first
        await flood.aclose()
        return answer

    monkeypatch.setattr(Preprocessor, "_choices", slow_for_the_flood)
    assert jobs.wait(beside_the_flood()) and not jobs.engine.open_choices()
