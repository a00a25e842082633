"""What is behind `LLM`: lists of jobs, with adapters that are read from their own folders."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field, PositiveInt

from ...models.adapter.folder import adapter_files
from ...models.adapter.report import Report, inspect_adapter
from ...models.checkpoint.base import BaseCheckpoint
from ...models.errors import AdapterError, RequestError
from ...models.text.tokenizer import Tokenizers
from ..adapters.source import WatchedFolders
from ..chat.template import for_answer, outline_for, render_chat
from ..engine.memory_plan import describe_context
from ..engine.request import (
    AdapterRef,
    FinishReason,
    GenerationError,
    Overloaded,
    require_known,
)
from ..settings import EngineSettings
from ..structured.grammar import Grammar
from .async_engine import AsyncEngine
from .job import Chat, Job, Prompt
from .sampling_fields import SamplingFields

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


class Options(SamplingFields, extra="forbid", title="the options"):
    max_tokens: PositiveInt | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | list[str] = []
    ignore_eos: bool = False
    json_schema: dict[str, Any] | None = None
    logprobs: bool = False
    prompt_logprobs: bool = False

    def job(self, prompt: Prompt, adapter: AdapterRef | None) -> Job:
        schema = self.json_schema
        return Job(
            (prompt,),
            secrets.randbits(63) if self.seed is None else self.seed,
            adapter,
            sampling=self.sampling(),
            max_tokens=self.max_tokens,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            ignore_eos=self.ignore_eos,
            grammar=None if schema is None else Grammar.json_schema(schema, "json_schema"),
            logprobs=0 if self.logprobs else None,
            prompt_logprobs=0 if self.prompt_logprobs else None,
            add_special_tokens=not isinstance(prompt, Chat),
        )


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
        self, prompts: Sequence[Prompt], names: Sequence[str | None], options: Options
    ) -> list[Answer]:
        """Every prompt is checked before any runs, so that a bad one costs no finished work."""
        refs = [None if name is None else self._find(name) for name in names]
        # An adapter's prompts go together, so that it is loaded once however many there are.
        order = sorted(range(len(prompts)), key=lambda index: names[index] or "")
        jobs = {index: options.job(prompts[index], refs[index]) for index in order}
        answers = await self._each(self._complete, await self._each(self._tokenized, jobs))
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

    async def _rendered(self, job: Job) -> Job:
        if not isinstance(chat := job.prompts[0], Chat):
            return job
        tokenizer = await self._generator.tokenizer(job.adapter)
        chat = await render_chat(chat, tokenizer, job.tenant)
        job = for_answer(job, chat, await outline_for(chat, tokenizer, job.tenant), tokenizer)
        if job.grammar or not job.stop:  # A schema covers the whole answer.
            job = replace(job, thinking="never", shown_tokens=frozenset())
        return replace(job, prompts=(chat,))

    async def _tokenized(self, job: Job) -> Job:
        job = await self._rendered(job)
        ids, limit = await self._generator.tokenize(job), self._generator.memory.max_model_len
        if not ids:
            raise RequestError("It is empty.")
        if len(ids) + (job.max_tokens or 1) > limit:
            raise RequestError(
                f"Its {len(ids)} tokens and {job.max_tokens or 1} more for the answer exceed the "
                f"maximum context length of {limit}."
            )
        require_known(ids, (job.adapter or self._base.spec).vocab_size, "prompt")
        return replace(job, prompts=(ids,))

    async def _complete(self, job: Job) -> Answer:
        async with aclosing(self._generator.generate(job)) as messages:
            deltas = [delta async for message in messages for delta in message]
        first, last = deltas[0], deltas[-1]
        assert first.usage and last.finish
        scores = [score.chosen.logprob or 0.0 for delta in deltas for score in delta.scores]
        text = "".join(delta.text for delta in deltas)
        if job.shown_tokens:  # They were spelled out only so that the thinking's end is found.
            tokenizer = await self._generator.tokenizer(job.adapter)
            for marker in tokenizer.pieces(list(job.shown_tokens)):
                text = text.replace(marker, "")
        return Answer(
            text,
            [delta.token for delta in deltas if delta.token is not None],
            list(first.usage.prompt_ids),
            last.finish,
            None if job.logprobs is None else scores,
            [score.chosen.logprob for score in first.prompt_scores] or None,
        )
