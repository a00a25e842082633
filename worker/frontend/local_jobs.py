"""What is behind `LLM`: lists of jobs, with adapters that are read from their own folders."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import model_validator

from ...models.adapter.folder import adapter_files
from ...models.adapter.report import Report, inspect_adapter
from ...models.checkpoint.base import BaseCheckpoint
from ...models.errors import AdapterError, RequestError
from ...models.text.tokenizer import Tokenizers
from ..adapters.source import WatchedFolders
from ..chat.answer_format import special_ids
from ..chat.messages import Chat
from ..chat.thinking import END_THINK, THINK
from ..engine.memory_plan import describe_context
from ..engine.request import (
    AdapterRef,
    FinishReason,
    GenerationError,
    Overloaded,
)
from ..options import GenerationOptions
from ..settings import EngineSettings
from ..structured.grammar import Grammar
from .async_engine import AsyncEngine
from .job import Job, Prompt

logger = logging.getLogger(__name__)

T = TypeVar("T")

_OPEN_JOBS = 512  # Enough to fill every step, and far below the queue's limit.


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None
    """One for each of `token_ids`, if they were asked for."""
    prompt_logprobs: list[float | None] | None
    """One for each of `prompt_token_ids`, likewise. The first is None."""


class LocalOptions(GenerationOptions, title="the options"):
    """The keywords of `LLM.generate` and `LLM.chat`."""

    json_schema: dict[str, Any] | None = None
    logprobs: bool = False
    prompt_logprobs: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: dict[str, Any]) -> dict[str, Any]:
        """None leaves an option unset. So does a seed of -1, and each prompt gets its own."""
        unset = {name for name in given.keys() & cls.model_fields.keys() if given[name] is None}
        if given.get("seed") == -1:
            unset.add("seed")
        return {name: value for name, value in given.items() if name not in unset}

    @model_validator(mode="after")
    def _require_work(self) -> Self:
        if self.max_tokens == 0 and not self.prompt_logprobs:
            raise RequestError("max_tokens must be at least 1, unless prompt_logprobs is set.")
        return self

    def jobs(self, prompts: Sequence[Prompt], adapters: Sequence[AdapterRef | None]) -> list[Job]:
        """A job for each prompt, with its adapter."""
        schema = self.json_schema
        grammar = None if schema is None else Grammar.json_schema(schema, "json_schema")
        scores = {
            "logprobs": 0 if self.logprobs else None,
            "prompt_logprobs": 0 if self.prompt_logprobs else None,
        }
        return [
            Job(
                (prompt,),
                self.extract(**scores),
                adapter,
                grammar=grammar,
                add_special_tokens=not isinstance(prompt, Chat),
                split_answer=False,
            )
            for prompt, adapter in zip(prompts, adapters, strict=True)
        ]


class LocalJobs:
    """Runs `LLM`'s prompts on the engine from an event loop, and tracks its adapters."""

    def __init__(
        self, model: str, folder: Path, settings: EngineSettings, resources: ExitStack
    ) -> None:
        self._model, self._dtype, self._base = model, settings.dtype, BaseCheckpoint(folder)
        self._tokenizers = Tokenizers(folder, medium=self._base.medium)
        resources.callback(self._tokenizers.close)
        self._folders, self._adapters = WatchedFolders(), dict[str, AdapterRef]()
        self._generator = AsyncEngine(self._base, self._tokenizers, settings, source=self._folders)
        resources.callback(self._generator.close)
        memory = self._generator.memory
        if not settings.max_model_len and memory.max_model_len < memory.model_limit:
            logger.warning("%s takes %s.", model, describe_context(memory, settings))
        self._room = asyncio.Semaphore(_OPEN_JOBS)

    async def add(self, name: str, source: Path) -> tuple[str, ...]:
        """Returns the warnings."""
        try:
            ref, report = await asyncio.to_thread(self._inspect, name, source)
        except (AdapterError, OSError) as cause:
            raise AdapterError(f'Adapter "{name}" is refused. {cause}') from cause
        if name in self._adapters:
            await self.remove(name)
        self._adapters[name] = ref
        return report.warnings

    def _inspect(self, name: str, source: Path) -> tuple[AdapterRef, Report]:
        files = adapter_files(source.absolute())
        folder, size = files[0].parent, sum(path.stat().st_size for path in files)
        digest = self._folders.watch(folder)
        try:
            report = inspect_adapter(folder, self._base, self._model, self._tokenizers, self._dtype)
            self._generator.memory.capacity.require_room(report.footprint)
        except BaseException:
            self._folders.forget(digest)
            raise
        return AdapterRef(digest, folder, report.vocab_size, size, name), report

    async def remove(self, name: str) -> None:
        digest = self._find(name).digest
        del self._adapters[name]
        self._generator.forget(digest)
        self._folders.forget(digest)

    def _find(self, name: str) -> AdapterRef:
        if name not in self._adapters:
            raise RequestError(f'There is no adapter named "{name}".')
        return self._adapters[name]

    async def answer(
        self, prompts: Sequence[Prompt], names: Sequence[str | None], options: LocalOptions
    ) -> list[Answer]:
        """Every prompt is checked before any runs, so that a bad one costs no finished work."""
        jobs = options.jobs(prompts, [None if name is None else self._find(name) for name in names])
        # An adapter's prompts go together, so that it is loaded once however many there are.
        order = sorted(range(len(jobs)), key=lambda index: names[index] or "")
        ordered = {index: jobs[index] for index in order}
        if len(jobs) > 1:
            await self._each(self._generator.check, ordered)
        answers = await self._each(self._complete, ordered)
        return [answers[index] for index in range(len(prompts))]

    async def _each(
        self, work: Callable[[Job], Awaitable[T]], jobs: dict[int, Job]
    ) -> dict[int, T]:
        results: dict[int, Any] = dict.fromkeys(jobs)
        waiting = iter(jobs.items())

        async def take_turns() -> None:
            for index, job in waiting:
                async with self._room:
                    results[index] = await self._patiently(work, job, index)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(len(jobs), _OPEN_JOBS)):
                    group.create_task(take_turns())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return results

    async def _patiently(self, work: Callable[[Job], Awaitable[T]], job: Job, index: int) -> T:
        while not self._generator.failure:
            try:
                return await work(job)
            except Overloaded:  # Long chats can keep their template busy.
                await asyncio.sleep(0.1)
            except RequestError as error:
                raise RequestError(f"Prompt {index}: {error}", error.param) from error
        raise GenerationError(f"The engine stopped: {self._generator.failure}")

    async def _complete(self, job: Job) -> Answer:
        async with aclosing(self._generator.generate(job)) as messages:
            deltas = [delta async for message in messages for delta in message]
        first, last = deltas[0], deltas[-1]
        assert first.usage and last.finish
        scores = [score.chosen.logprob or 0.0 for delta in deltas for score in delta.scores]
        text = "".join(delta.text for delta in deltas)
        if job.chat and job.options.skip_special_tokens:
            # Special tokens around the thinking were spelled out only so that its end is found.
            tokenizer = await self._generator.tokenizer(job.adapter)
            for marker in special_ids((THINK, END_THINK), tokenizer):
                text = text.replace(marker, "")
        return Answer(
            text,
            [delta.token for delta in deltas if delta.token is not None],
            list(first.usage.prompt_ids),
            last.finish,
            None if job.options.logprobs is None else scores,
            [score.chosen.logprob for score in first.prompt_scores] or None,
        )
