"""The asynchronous half of `LLM`, which names its adapters and runs its prompts as engine jobs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ...models.adapter.folder import adapter_files
from ...models.adapter.report import Report, inspect_adapter
from ...models.checkpoint.base import BaseCheckpoint
from ...models.errors import AdapterError, RequestError
from ...models.limits import LIMITS
from ...models.text.tokenizer import Tokenizers
from ..adapters.source import WatchedFolders
from ..engine.request import (
    AdapterRef,
    FinishReason,
    GenerationError,
    Overloaded,
)
from ..frontend.async_engine import AsyncEngine
from ..frontend.job import Job, Prompt
from ..settings import EngineSettings
from .arguments import LocalOptions

T = TypeVar("T")

# The most jobs open at once, unless steps are so large that more are needed to fill them.
_OPEN_JOBS = 512
_RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class Answer:
    """What `LLM` returns for one prompt."""

    text: str
    """The answer as it was written, without special tokens. Under a schema it is the JSON alone."""
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None
    """The log-probability of each of `token_ids`, if they were asked for."""
    prompt_logprobs: list[float | None] | None
    """The log-probability of each of `prompt_token_ids`, if asked for. The first is None."""
    reasoning: str | None = None
    """The thinking that came before the JSON, in a chat with a schema."""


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
            report = inspect_adapter(folder, self._base, self._model, self._tokenizers, self._dtype)
            self.engine.memory.capacity.require_room(report.footprint)
        except BaseException:
            self._folders.forget(digest)
            raise
        return AdapterRef(digest, folder, report.vocab_size, size, name), report

    async def remove(self, name: str) -> None:
        digest = self._find(name).digest
        del self._adapters[name]
        self.engine.forget(digest)
        self._folders.forget(digest)

    def _find(self, name: str) -> AdapterRef:
        if name not in self._adapters:
            raise RequestError(f'There is no adapter named "{name}".')
        return self._adapters[name]

    async def answer(
        self, prompts: Sequence[Prompt], names: Sequence[str | None], options: LocalOptions
    ) -> list[Answer]:
        """Answer each of `prompts` with the adapter that `names` has at the same index.

        Every prompt is checked before any runs, so that a bad one costs no finished work.
        """
        jobs = options.jobs(prompts, [None if name is None else self._find(name) for name in names])
        # An adapter's prompts go together, so that it is loaded once however many there are.
        order = sorted(range(len(jobs)), key=lambda index: names[index] or "")
        ordered = {index: jobs[index] for index in order}
        if len(jobs) > 1:
            await self._for_each(self.engine.check, ordered)
        answers = await self._for_each(self._complete, ordered)
        return [answers[index] for index in range(len(prompts))]

    async def _for_each(
        self, work: Callable[[Job], Awaitable[T]], jobs: dict[int, Job]
    ) -> dict[int, T]:
        """The result of `work` for each job, by its prompt's index. An error cancels the rest."""
        results: dict[int, T] = {}
        waiting = iter(jobs.items())

        async def take_turns() -> None:
            for index, job in waiting:
                async with self._open_jobs:
                    results[index] = await self._retrying(work, job, index)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(len(jobs), self._most_open)):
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

    async def _complete(self, job: Job) -> Answer:
        """Run one job to its end."""
        async with aclosing(self.engine.generate(job)) as messages:
            deltas = [delta async for message in messages for delta in message]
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
