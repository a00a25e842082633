"""An adapter's files are verified while they load, and nothing unverified is ever served."""

import asyncio
import os
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from jobs import job_of

from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.adapters import weights
from lorafleet.worker.adapters.source import AdapterSource
from lorafleet.worker.engine.request import AdapterRef, LoadError
from lorafleet.worker.frontend.async_engine import AsyncEngine
from lorafleet.worker.settings import EngineSettings

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def answers(base):
    """The answers to requests that come together at a new engine, and what it then holds."""

    def ask(*folders, **methods):
        source = AdapterSource()
        vars(source).update(methods)
        settings = EngineSettings(kv_cache_bytes=2**22)
        engine = AsyncEngine(BaseCheckpoint(base), Tokenizers(base), settings, source=source)

        async def tokens(folder):
            ref = AdapterRef(folder.name, folder, 320, 1)
            job = job_of((5, 6), adapter=ref, max_tokens=8, temperature=0)
            return [delta.token async for deltas in engine.generate(job) for delta in deltas]

        async def together():
            asked = asyncio.gather(*map(tokens, folders), return_exceptions=True)
            return await asyncio.wait_for(asked, 20)

        try:
            return asyncio.run(together()), [held.name for held in engine.status().adapters]
        finally:
            engine.close()

    return ask


@pytest.fixture
def was_read(monkeypatch):
    event, read = threading.Event(), weights.read_adapter

    def reading(*arguments):
        try:
            return read(*arguments)
        finally:
            event.set()

    monkeypatch.setattr(weights, "read_adapter", reading)
    return event


def test_first_requests_share_one_hash_which_runs_beside_the_load(answers, adapters, was_read):
    verified = []

    def verify(ref):
        assert was_read.wait(20)
        verified.append(ref)

    (first, second), _ = answers(adapters["plain"], adapters["plain"], verify=verify)
    assert first == second and len(first) == 8 and len(verified) == 1


def test_files_that_load_but_are_unsound_are_not_kept(answers, adapters, was_read):
    def verify(_):
        assert was_read.wait(20)
        raise LoadError("damaged")

    (error,), held = answers(adapters["plain"], verify=verify)
    assert (str(error), held) == ("damaged", [])


@pytest.mark.parametrize("filler", [b"\0", b""], ids=["zeroed", "cut short"])
def test_what_was_read_just_before_a_repair_is_read_again(
    answers, adapters, was_read, tmp_path, filler
):
    sound, damaged = adapters["plain"], shutil.copytree(adapters["plain"], tmp_path / "damaged")
    data = (sound / WEIGHTS).read_bytes()
    half = len(data) // 2
    (damaged / WEIGHTS).write_bytes(data[:-half] + filler * half)
    (unrepaired, wanted), _ = answers(damaged, sound)
    was_read.clear()

    def repair(_):
        assert was_read.wait(20)
        if (damaged / WEIGHTS).read_bytes() != data:
            os.replace(shutil.copy(sound / WEIGHTS, tmp_path / "new"), damaged / WEIGHTS)

    assert answers(damaged, verify=repair)[0] == [wanted] != [unrepaired]


def test_files_that_never_stop_changing_are_not_served(answers, adapters):
    (error,), held = answers(adapters["plain"], stamp=lambda _: object())
    assert isinstance(error, LoadError) and "changed" in str(error) and not held


def test_a_remote_adapter_is_read_from_its_local_copy(answers, adapters):
    @contextmanager
    def copy(ref):
        yield replace(ref, folder=adapters["plain"])

    (remote, local), _ = answers(Path("bucket/key"), adapters["plain"], local=copy)
    assert remote == local and len(local) == 8
