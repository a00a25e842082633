"""Runs whole jobs through an `AsyncEngine` in this process."""

import asyncio
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

from engines import rank_on_thread

from lorafleet.models.adapter.loader import read_adapter
from lorafleet.models.checkpoint.base import BaseCheckpoint
from lorafleet.models.text.tokenizer import Tokenizers
from lorafleet.worker.engine.request import AdapterRef
from lorafleet.worker.frontend.async_engine import AsyncEngine
from lorafleet.worker.frontend.job import Job
from lorafleet.worker.options import GenerationOptions
from lorafleet.worker.settings import EngineSettings


def vary(job, **fields):
    """A copy of the job. Each keyword is a field of the job, or one of its options."""
    options = {name: fields.pop(name) for name in fields.keys() & GenerationOptions.model_fields}
    return replace(job, options=job.options.replace(**options), **fields)


def job_of(*prompts, **fields):
    """A job with seed 1, whose keywords are those of `vary`."""
    return vary(Job(prompts, GenerationOptions(seed=1)), **fields)


@dataclass
class Said:
    """What one choice has said, from its deltas."""

    deltas: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas)

    @property
    def tokens(self):
        return [delta.token for delta in self.deltas if delta.token is not None]

    @property
    def scores(self):
        return [score for delta in self.deltas for score in delta.scores]

    @property
    def finish(self):
        return self.deltas[-1].finish


def by_choice(deltas):
    choices = {}
    for delta in deltas:
        choices.setdefault(delta.choice, Said()).deltas.append(delta)
    return [choices[index] for index in sorted(choices)]


class Jobs:
    """Blocking calls to an engine, for tests."""

    def __init__(self, base, tokenizers, engine, runner):
        self.base, self.tokenizer, self.engine = base, tokenizers.base, engine
        self._runner = runner

    def wait(self, work):
        """The event loop stands still between calls."""
        return self._runner.run(asyncio.wait_for(work, 60))

    def ref(self, folder):
        size = read_adapter(folder, self.base).weights.vocab_size
        return AdapterRef(str(folder), folder, size, 1, folder.name, 1)

    async def deltas(self, job):
        return [delta async for deltas in self.engine.generate(job) for delta in deltas]

    def run(self, job):
        return by_choice(self.wait(self.deltas(job)))

    def together(self, jobs):
        """Each job's choices, or its error."""

        async def gather():
            return await asyncio.gather(*map(self.deltas, jobs), return_exceptions=True)

        ends = self.wait(gather())
        return [end if isinstance(end, Exception) else by_choice(end) for end in ends]


@contextmanager
def serving(folder, loop_factory=None, **settings):
    defaults = {"kernels": "cpu", "dtype": "float32", "kv_cache_bytes": 2**25}
    base, settings = BaseCheckpoint(folder), EngineSettings(**defaults | settings)
    with (
        asyncio.Runner(loop_factory=loop_factory) as runner,
        closing(Tokenizers(folder, modality=base.modality)) as tokenizers,
        closing(AsyncEngine(base, tokenizers, settings, rank_on_thread)) as engine,
    ):
        yield Jobs(base, tokenizers, engine, runner)
