"""The asynchronous half of `LLM`, which names its adapters and runs its prompts as engine jobs."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TypeVar

from ...models.adapter.folder import adapter_files
from ...models.adapter.report import Report, inspect_adapter
from ...models.adapter.starts.file import pack_starts
from ...models.adapter.starts.finder import StartingPairs
from ...models.checkpoint.base import BaseCheckpoint
from ...models.errors import AdapterError, RequestError
from ...models.limits import LIMITS
from ...models.tasks.task import TaskName
from ...models.text.tokenizer import Tokenizers
from ..adapters.source import WatchedFolders
from ..engine.request import AdapterRef, GenerationError, Overloaded
from ..frontend.async_engine import AsyncEngine
from ..frontend.delta import Delta
from ..frontend.job import Job, Prompt
from ..frontend.pooling.scoring import SCORING_TASKS, Scoring
from ..frontend.tasks import require_task
from ..settings import EngineSettings
from .arguments import LocalOptions, PoolingOptions
from .results import Answer

T = TypeVar("T")

# The most jobs open at once, unless steps are so large that more are needed to fill them.
_OPEN_JOBS = 512
_RETRY_SECONDS = 0.1
# Inputs to pool share a job, since on a GPU a job can cost more than a short text does.
_INPUTS_PER_JOB = 16

_METHODS: Mapping[TaskName, str] = {
    "generate": "LLM.generate or LLM.chat",
    "classify": "LLM.classify, or LLM.score if it has one output",
    "token_classify": "LLM.classify_tokens",
    "embed": "LLM.embed or LLM.score",
}


class LocalJobs:
    """Runs `LLM`'s prompts on the engine from an event loop, and tracks its adapters."""

    def __init__(
        self, model: str, folder: Path, settings: EngineSettings, resources: ExitStack
    ) -> None:
        """Load the base from `folder`. Whatever must be closed is added to `resources`."""
        self._model, self._dtype, self._base = model, settings.dtype, BaseCheckpoint(folder)
        self._tokenizers = Tokenizers(folder, modality=self._base.modality)
        resources.callback(self._tokenizers.close)
        self._folders, self._adapters = WatchedFolders(), dict[str, AdapterRef]()
        self._starts = StartingPairs(self._base)
        self._scratch = Path(resources.enter_context(tempfile.TemporaryDirectory("-lorafleet")))
        """The folder for starting pairs, since an adapter's own folder is never written to."""
        self.engine = AsyncEngine(self._base, self._tokenizers, settings, source=self._folders)
        resources.callback(self.engine.close)
        wanted = max(_OPEN_JOBS, 2 * self.engine.memory.step.sequences)
        # Jobs beyond one adapter's share of the queue would only be refused, and poll for room.
        self._most_open = min(wanted, int(LIMITS.queue.adapter_share * LIMITS.queue.choices))
        self._open_jobs = asyncio.Semaphore(self._most_open)  # Shared by the calls of all threads.

    async def add(self, name: str, source: Path) -> tuple[str, ...]:
        """Check the adapter in `source`, and give it that name. Returns the warnings about it."""
        try:
            ref, report = await asyncio.to_thread(self._inspect, name, source)
        except (AdapterError, OSError) as cause:
            raise AdapterError(f'Adapter "{name}" is refused. {cause}') from cause
        if name in self._adapters:
            await self.remove(name)
        self._adapters[name] = ref
        return report.warnings

    def _inspect(self, name: str, source: Path) -> tuple[AdapterRef, Report]:
        """Read and check an adapter. Its files are watched from before they are read."""
        files = adapter_files(source.absolute())
        folder, size = files[0].parent, sum(path.stat().st_size for path in files)
        digest = self._folders.watch(folder)
        try:
            context = self.engine.memory.max_model_len
            report = inspect_adapter(
                folder, self._base, self._model, self._tokenizers, self._dtype, context
            )
            self.engine.memory.capacity.require_room(report.footprint)
            starts_file = self._scratch / digest if report.starts else None
            if starts_file:
                pairs = {start.key: self._starts.find(start) for start in report.starts}
                starts_file.write_bytes(pack_starts(pairs))
        except BaseException:
            self._folders.forget(digest)
            raise
        ref = AdapterRef(
            digest, folder, report.vocab_size, size, name, task=report.task, starts_file=starts_file
        )
        return ref, report

    async def remove(self, name: str) -> None:
        ref = self._find(name)
        del self._adapters[name]
        self.engine.forget(ref.digest)
        self._folders.forget(ref.digest)
        if ref.starts_file:
            ref.starts_file.unlink()

    def _find(self, name: str) -> AdapterRef:
        if name not in self._adapters:
            raise RequestError(f'There is no adapter named "{name}".')
        return self._adapters[name]

    def _find_all(
        self, names: Sequence[str | None], tasks: Collection[TaskName]
    ) -> list[AdapterRef | None]:
        """The adapter for each name, which must have one of `tasks`. None is the base."""
        adapters = [None if name is None else self._find(name) for name in names]
        for adapter in adapters:
            require_task(adapter, tasks, _METHODS)
        return adapters

    async def answer(
        self, prompts: Sequence[Prompt], names: Sequence[str | None], options: LocalOptions
    ) -> list[Answer]:
        """Answer each of `prompts` with the adapter that `names` has at the same index.

        Every prompt is checked before any runs, so that a bad one costs no finished work.
        """
        jobs = _by_adapter(options.jobs(prompts, self._find_all(names, ["generate"])))
        if len(jobs) > 1:
            await self._for_each(self.engine.check, jobs)
        answers = await self._for_each(self._complete, jobs)
        return [answers[index] for index in range(len(prompts))]

    async def pool(
        self,
        prompts: Sequence[Prompt],
        names: Sequence[str | None],
        task: TaskName,
        options: PoolingOptions,
    ) -> list[Delta]:
        """The one delta for each of `prompts`, from the adapter that `names` has at its index."""
        jobs = options.jobs(prompts, self._find_all(names, [task]))
        # A token classifier's results for several inputs could pass the limit of one job.
        return await self._pool(jobs, 1 if task == "token_classify" else _INPUTS_PER_JOB)

    async def score(
        self, queries: Sequence[str], documents: Sequence[str], name: str, options: PoolingOptions
    ) -> list[float]:
        [adapter] = self._find_all([name], SCORING_TASKS)
        if not documents:
            return []
        scoring = Scoring(queries, documents, adapter)
        jobs = options.jobs(scoring.prompts, [adapter] * len(scoring.prompts), scoring.queries)
        deltas = await self._pool(jobs, _INPUTS_PER_JOB)
        return scoring.scores([delta.pooled for delta in deltas if delta.pooled])

    async def _pool(self, jobs: list[Job], size: int) -> list[Delta]:
        """Run pooling jobs of one prompt each, joined into jobs of up to `size` prompts."""
        fitting = LIMITS.request.prompt_tokens // self.engine.memory.max_model_len
        size = max(1, min(size, fitting, self._most_open))
        single = _by_adapter(jobs)
        joined = _joined(single, size)
        if len(jobs) > 1:
            try:
                await self._for_each(self.engine.check, joined, size)
            except RequestError:
                await self._for_each(self.engine.check, single)  # Its error names the prompt.
                raise
        by_job = await self._for_each(self._deltas, joined, size)
        in_order = (sorted(by_job[first], key=lambda delta: delta.choice) for first in joined)
        deltas = dict(zip(single, chain.from_iterable(in_order), strict=True))
        return [deltas[index] for index in range(len(jobs))]

    async def _for_each(
        self, work: Callable[[Job], Awaitable[T]], jobs: dict[int, Job], size: int = 1
    ) -> dict[int, T]:
        """The result of `work` for each job, by its prompt's index. An error cancels the rest.

        `size` is the most prompts that one of the jobs has.
        """
        results: dict[int, T] = {}
        waiting = iter(jobs.items())

        async def take_turns() -> None:
            for index, job in waiting:
                async with self._open_jobs:
                    results[index] = await self._retrying(work, job, index)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(len(jobs), self._most_open // size)):
                    group.create_task(take_turns())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return results

    async def _retrying(self, work: Callable[[Job], Awaitable[T]], job: Job, index: int) -> T:
        """Run `work` on a job, and retry for as long as the engine is overloaded."""
        while not self.engine.failure:
            try:
                return await work(job)
            except Overloaded:  # Long chats can keep their template busy.
                await asyncio.sleep(_RETRY_SECONDS)
            except RequestError as error:
                raise RequestError(f"Prompt {index}: {error}", error.param) from error
        raise GenerationError(f"The engine stopped: {self.engine.failure}")

    async def _deltas(self, job: Job) -> list[Delta]:
        """Run one job to its end."""
        async with aclosing(self.engine.generate(job)) as messages:
            return [delta async for message in messages for delta in message]

    async def _complete(self, job: Job) -> Answer:
        deltas = await self._deltas(job)
        first, last = deltas[0], deltas[-1]
        assert first.usage and last.finish
        scores = [score.chosen.logprob or 0.0 for delta in deltas for score in delta.scores]
        return Answer(
            "".join(delta.text for delta in deltas),
            [delta.token for delta in deltas if delta.token is not None],
            list(first.usage.prompt_ids),
            last.finish,
            None if job.options.logprobs is None else scores,
            [score.chosen.logprob for score in first.prompt_scores] or None,
            "".join(delta.reasoning for delta in deltas) or None,
        )


def _by_adapter(jobs: Sequence[Job]) -> dict[int, Job]:
    """The jobs by their indices, with each adapter's together, so that it is loaded only once."""
    names = [job.adapter.name if job.adapter else "" for job in jobs]
    return {index: jobs[index] for index in sorted(range(len(jobs)), key=names.__getitem__)}


def _joined(jobs: dict[int, Job], size: int) -> dict[int, Job]:
    """Join up to `size` neighbours that differ only in their prompts, under the first's index."""

    def kind(index: int) -> object:
        job = jobs[index]
        return job.adapter, job.pooling, job.add_special_tokens

    joined = {}
    for _, alike in groupby(jobs, kind):
        while indices := list(islice(alike, size)):
            prompts = tuple(jobs[index].prompts[0] for index in indices)
            joined[indices[0]] = replace(jobs[indices[0]], prompts=prompts)
    return joined
