"""Drives an engine in this process."""

import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from lorafleet.models.adapter.folder import adapter_files
from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.tasks.pooled import PooledRange
from lorafleet.worker.engine.engine import Engine
from lorafleet.worker.engine.request import AdapterRef, Request
from lorafleet.worker.options import GenerationOptions
from lorafleet.worker.runner.follower import follow
from lorafleet.worker.settings import EngineSettings


def make_request(request_id, prompt, max_tokens, adapter=None, score_prompt=False, **fields):
    """`fields` are those of a Request and of its options. It is greedy, and reports scores."""
    options = {"temperature": 0, "seed": 0, "logprobs": 0, "max_tokens": max_tokens}
    options["prompt_logprobs"] = 0 if score_prompt else None
    options |= {name: fields.pop(name) for name in GenerationOptions.model_fields if name in fields}
    unchecked = GenerationOptions().replace(**options)
    return Request(request_id, tuple(prompt), unchecked, adapter, **fields)


def poolings(length):
    """The kinds of pooling that tasks ask for, on a prompt of that length."""
    runs = [(length - 1, length), (0, 1), (0, length), (length // 2, length)]
    return [*(PooledRange(*run) for run in runs), *(PooledRange(*run, "mean") for run in runs[2:])]


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    """Of the prompt from its second token on, if it was scored, and then of `tokens`."""
    cached_tokens: int = 0
    finish: str | None = None
    error: Exception | None = None
    pooled: object = None

    def take(self, output):
        assert not (self.finish or self.error), "an output came after the last"
        self.logprobs += [score.logprob for score in (*output.prompt_scores, *output.scores)]
        self.tokens += output.tokens
        self.cached_tokens, self.pooled = output.cached_tokens, output.pooled
        self.finish, self.error = output.finish, output.error


def rank_on_thread(invitation):
    """A rank is the same on a thread as in a process, and starts seconds sooner."""
    pool = ThreadPoolExecutor(1)
    life = pool.submit(follow, invitation)
    pool.shutdown(wait=False)
    return life


class OverlapSettings(EngineSettings):
    """Gives a back end in host memory what makes the engine overlap its steps on a GPU.

    As there, every step's tokens land in the same buffer.
    """

    def backend(self, base, rank=0):
        backend = super().backend(base, rank)
        likeliest, drawn = backend.likeliest, backend.buffer(self.step.sequences, 2)
        backend.likeliest = lambda logits: drawn[: len(logits)].copy_(likeliest(logits))
        backend.queues = True
        return backend


class Driver:
    def __init__(self, folder, start_rank=rank_on_thread, overlap=False, **settings):
        self.base, self.woken, self._ids = BaseCheckpoint(folder), threading.Event(), count()
        defaults = {"kernels": "cpu", "dtype": "float32", "threads": 2, "kv_cache_bytes": 2**27}
        settings = (OverlapSettings if overlap else EngineSettings)(**defaults | settings)
        self.engine = Engine(self.base, settings, self.woken.set, start_rank)

    def ref(self, folder):
        files = adapter_files(folder)
        vocab_size = read_adapter(files[0].parent, self.base).weights.vocab_size
        size = sum(path.stat().st_size for path in files)
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
        return AdapterRef(digest, files[0].parent, vocab_size, size, folder.name, 1)

    def load(self, ref):
        """Into the host cache, without a step."""
        cache = self.engine.adapters

        def loaded():
            assert not cache.update()
            return ref.digest in cache.loaded

        if ref:
            cache.preload(ref)
            eventually(loaded)

    def request(self, prompt, max_tokens=6, adapter=None, **fields):
        return make_request(next(self._ids), prompt, max_tokens, adapter, **fields)

    def step(self):
        self.woken.clear()
        return self.engine.step()

    def wait_for_work(self):
        assert not self.engine.stalled or self.woken.wait(60), "the engine is stuck"

    def run(self, requests):
        """Run them together, and return their answers in order."""
        answers = {request.id: Answer() for request in requests}
        for request in requests:
            self.engine.add(request)
        while not all(answer.finish or answer.error for answer in answers.values()):
            for output in self.step():
                answers[output.request_id].take(output)
            self.wait_for_work()
        return list(answers.values())


@contextmanager
def driving(folder, *arguments, **settings):
    driver = Driver(folder, *arguments, **settings)
    try:
        yield driver
    finally:
        driver.engine.close()


def page_bytes(folder, **settings):
    """The size of a KV page. The CPU kernels pad it, so it differs between processors."""
    with driving(folder, **settings) as driver:
        return driver.engine.memory.page_bytes


def eventually(condition, patience=20):
    """Wait for what another thread is about to do."""
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
