"""What happens to a job whose reader falls behind."""

import asyncio

import pytest
from jobs import by_choice, job_of, serving, vary

from lorafleet.models.limits import LIMITS
from lorafleet.worker.engine.request import GenerationError

JOB = job_of(tuple(range(5, 45)), n=4, max_tokens=400, ignore_eos=True, stream=True)


@pytest.fixture(scope="module")
def jobs(base):
    with serving(base) as jobs:
        yield jobs


async def read_late(jobs, job):
    """Read one message, and the rest only once the engine has let go of the job."""
    messages = jobs.engine.generate(job)
    deltas = await anext(messages)
    while jobs.engine.open_choices() or jobs.engine.status().pages_used:
        await asyncio.sleep(0.01)
    return by_choice(deltas + [delta async for message in messages for delta in message])


def test_a_late_reader_gets_the_whole_answer_and_holds_no_pages_meanwhile(jobs):
    job = vary(JOB, max_tokens=30, logprobs=20)
    late, prompt = jobs.wait(read_late(jobs, job)), jobs.run(job)
    assert [(said.text, said.tokens) for said in late] == [
        (said.text, said.tokens) for said in prompt
    ]


def test_a_job_that_is_unread_beyond_the_bound_fails_and_gives_up_its_places(jobs, monkeypatch):
    monkeypatch.setattr(LIMITS.queue, "unread_tokens", 400)
    with pytest.raises(GenerationError, match="not read"):
        jobs.wait(read_late(jobs, JOB))
