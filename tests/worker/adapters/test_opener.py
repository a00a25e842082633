"""An adapter's files are verified while they load, and nothing unverified is ever served."""

import asyncio
import os
import shutil
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.engine import engine
from lorafleet.worker.engine.request import AdapterRef, LoadError
from lorafleet.worker.engine.stats import Event
from lorafleet.worker.frontend.async_engine import AsyncEngine
from lorafleet.worker.frontend.job import Job
from lorafleet.worker.settings import EngineSettings

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def answers(base):
    """The answers to requests that come together at a new engine, and what it then holds."""

    def ask(fetch, *folders):
        settings = EngineSettings(kv_cache_bytes=2**22)
        generator = AsyncEngine(BaseCheckpoint(base), Tokenizers(base), settings, fetch=fetch)

        async def tokens(folder):
            ref = AdapterRef(folder.name, folder, 320, 1)
            job = Job(((5, 6),), 1, ref, max_tokens=8, sampling={"temperature": 0})
            return [each.token async for deltas in generator.generate(job) for each in deltas]

        async def together():
            asked = asyncio.gather(*map(tokens, folders), return_exceptions=True)
            return await asyncio.wait_for(asked, 20)

        try:
            return asyncio.run(together()), [each.name for each in generator.status().adapters]
        finally:
            generator.close()

    return ask


@pytest.fixture
def was_read(monkeypatch):
    event, read = threading.Event(), engine.read_adapter

    def reading(*arguments):
        try:
            return read(*arguments)
        finally:
            event.set()

    monkeypatch.setattr(engine, "read_adapter", reading)
    return event


def test_first_requests_share_one_hash_which_runs_beside_the_load(answers, adapters, was_read):
    fetched = []

    def fetch(ref):
        assert was_read.wait(20)
        fetched.append(ref)
        return ref

    (first, second), _ = answers(fetch, adapters["plain"], adapters["plain"])
    assert first == second and len(first) == 8 and len(fetched) == 1


def test_files_that_load_but_are_unsound_are_not_kept(answers, adapters, was_read):
    def fetch(_):
        assert was_read.wait(20)
        raise LoadError("damaged")

    (error,), held = answers(fetch, adapters["plain"])
    assert (str(error), held) == ("damaged", [])


def test_what_was_read_just_before_a_repair_is_read_again(answers, adapters, was_read, tmp_path):
    sound, damaged = adapters["plain"], shutil.copytree(adapters["plain"], tmp_path / "damaged")
    data = (sound / WEIGHTS).read_bytes()
    (damaged / WEIGHTS).write_bytes(data[: -len(data) // 2].ljust(len(data), b"\0"))
    (unrepaired, wanted), _ = answers(lambda ref: ref, damaged, sound)
    was_read.clear()

    def repair(ref):
        assert was_read.wait(20)
        os.replace(shutil.copy(sound / WEIGHTS, tmp_path / "new"), damaged / WEIGHTS)
        return ref

    assert answers(repair, damaged)[0] == [wanted] != [unrepaired]


def test_a_remote_adapter_is_read_from_its_local_copy(answers, adapters):
    def fetch(ref):
        return replace(ref, folder=adapters["plain"])

    (remote, local), _ = answers(fetch, Path("bucket/key"), adapters["plain"])
    assert remote == local and len(local) == 8


def test_a_failure_before_any_weights_are_read_is_counted(base, adapters, monkeypatch):
    def fetch(_):
        raise LoadError("damaged")

    monkeypatch.setattr(engine.Engine, "expect", lambda *_: None)  # As behind a queue.
    settings = EngineSettings(kv_cache_bytes=2**22)
    job = Job(((5, 6),), 1, AdapterRef("plain", adapters["plain"], 320, 1), max_tokens=1)

    async def ask():
        with pytest.raises(LoadError, match="damaged"):
            await anext(generator.generate(job))

    with closing(
        AsyncEngine(BaseCheckpoint(base), Tokenizers(base), settings, fetch=fetch)
    ) as generator:
        asyncio.run(ask())
        assert generator.take_events()[Event("load_failure")] == 1
