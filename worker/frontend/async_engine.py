"""Serves jobs from an event loop: tokenizes them, feeds the engine and streams the answers."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import TypeVar

from ...models.checkpoint.base import BaseCheckpoint
from ...models.text.tokenizer import Tokenizer, Tokenizers
from ..adapters.source import AdapterSource
from ..engine.commands import (
    AbortRequests,
    AddRequests,
    ApplyPlacement,
    ForgetAdapter,
    PreloadAdapter,
)
from ..engine.memory_plan import MemoryPlan
from ..engine.request import (
    AdapterRef,
    GenerationError,
    Output,
    Overloaded,
    require_known,
)
from ..engine.stats import Event, Timing
from ..engine.status import EngineStatus
from ..engine.thread import EngineThread
from ..runner.leader import StartRank
from ..settings import EngineSettings
from ..shares import Turns
from .admission import Admission, Ticket
from .choice import Choice
from .delta import Delta
from .job import Job
from .preprocess import Preprocessor
from .stream import OutputStream

T = TypeVar("T")


class AsyncEngine:
    def __init__(
        self,
        base: BaseCheckpoint,
        tokenizers: Tokenizers,
        settings: EngineSettings,
        start_rank: StartRank | None = None,
        source: AdapterSource | None = None,
    ) -> None:
        self._queue = Admission()
        self._tokenizers = tokenizers
        self._thread = EngineThread(base, settings, start_rank, source, tokenizers)
        self._intake = Preprocessor(self._thread.engine, base.modality, settings.max_image_tokens)
        self._detokenizing = Turns(2)
        self._choices: dict[int, tuple[Choice, OutputStream, Ticket, Timing | None]] = {}
        self._failure: Exception | None = None

    @property
    def failure(self) -> Exception | None:
        """Why the engine stopped, if it has."""
        return self._thread.engine.failure or self._failure

    def check_progress(self, seconds: float) -> None:
        """Give up on an engine that has been in one step for so long, and fail its jobs."""
        if self._thread.step_seconds > seconds and not self.failure:
            self._fail(TimeoutError(f"The engine has been stuck in one step for {seconds:g} s."))

    def _start(self) -> None:
        """The first call decides which event loop the engine reports to."""
        if self._thread.started:
            return
        loop = asyncio.get_running_loop()

        def post(callback: Callable[[T], None], value: T) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(callback, value)

        self._thread.start(partial(post, self._dispatch), partial(post, self._fail))

    async def generate(
        self, job: Job, timing: Timing | None = None
    ) -> AsyncGenerator[list[Delta], None]:
        """Each message holds all that is new. Closing the stream frees what the job holds."""
        with closing(Ticket(self._queue, job)) as place:
            async with aclosing(self._generate(job, place, timing)) as messages:
                async for deltas in messages:
                    yield deltas

    async def tokenizer(self, adapter: AdapterRef | None, tenant: str = "") -> Tokenizer:
        self._start()
        if adapter is None:
            return self._tokenizers.base
        return await self._thread.engine.adapters.tokenizer(adapter, tenant)

    async def check(self, job: Job) -> None:
        """Raise the RequestError that `generate` would raise for the job's prompts, if any."""
        await self._intake.check(job, await self.tokenizer(job.adapter, job.tenant))

    async def tokenize(self, job: Job) -> tuple[int, ...]:
        """The job's first prompt as the model would read it, even if it is too long to run."""
        return await self._intake.tokenize(job, await self.tokenizer(job.adapter, job.tenant))

    async def detokenize(
        self, adapter: AdapterRef | None, ids: Sequence[int], tenant: str = ""
    ) -> str:
        """Special tokens are spelled out."""
        tokenizer = await self.tokenizer(adapter, tenant)
        size = max(
            self._thread.engine.vocab_size(adapter), tokenizer.vocabulary.core.get_vocab_size()
        )
        require_known(ids, size, "tokens")
        return await self._detokenizing.in_thread(tenant, tokenizer.decode, ids, False)

    async def _generate(
        self, job: Job, place: Ticket, timing: Timing | None
    ) -> AsyncGenerator[list[Delta], None]:
        self._start()
        if timing and job.adapter:
            timing.tier = self._thread.engine.adapters.tier(job.adapter.digest)
        tokenizer = await self.tokenizer(job.adapter, job.tenant)
        choices = await self._intake.choices(job, tokenizer)
        requests = [choice.request for choice in choices]
        ids = [request.id for request in requests]
        outbox = OutputStream(job, len(choices), partial(self._abort, ids))
        try:
            if self.failure:
                raise Overloaded("This replica is restarting.")
            place.add_prompts(requests)
            self._choices.update(
                (choice.request.id, (choice, outbox, place, timing)) for choice in choices
            )
            self._thread.send(AddRequests(tuple(requests)))
            while outbox.has_more:
                deltas = await outbox.take()
                if deltas:
                    yield deltas
        finally:
            outbox.close()

    def _dispatch(self, outputs: list[Output]) -> None:
        # Streams are paced, more so when there are many, to leave the cores to the model.
        interval = min(0.1, 0.036 + 0.004 * len(self._choices))
        for output in outputs:
            if output.request_id not in self._choices:
                continue
            choice, outbox, _, timing = self._choices[output.request_id]
            if timing:
                timing.note_output(output)
            if output.error:
                outbox.fail(output.error)
                continue
            try:
                deltas = list(choice.take(output))
            except Exception as error:  # An adapter's tokenizer must not fail the others' outputs.
                outbox.fail(GenerationError(f"The answer could not be decoded: {error}"))
                continue
            if output.finish:
                self._close(output.request_id)
            elif deltas[-1].finish:
                self._abort([output.request_id])
            outbox.put(deltas, interval)

    def _abort(self, request_ids: Iterable[int]) -> None:
        if running := [each for each in request_ids if each in self._choices]:
            for request_id in running:
                self._close(request_id)
            self._thread.send(AbortRequests(tuple(running)))

    def _close(self, request_id: int) -> None:
        choice, _, place, _ = self._choices.pop(request_id)
        place.remove(choice.request)

    def _fail(self, error: Exception) -> None:
        self._failure = error
        for outbox in {outbox for _, outbox, *_ in self._choices.values()}:
            outbox.fail(GenerationError(f"The engine stopped: {error}"))

    def preload(self, ref: AdapterRef) -> None:
        """Do in the background all that an adapter's first request would wait for."""
        self._start()
        self._thread.send(PreloadAdapter(ref))

    def steer(self, pinned: Collection[str], kept: Collection[str]) -> None:
        self._thread.send(ApplyPlacement(pinned, kept))

    def forget(self, digest: str) -> None:
        self._thread.send(ForgetAdapter(digest))

    def open_choices(self) -> Counter[AdapterRef | None]:
        return self._queue.by_adapter.copy()

    @property
    def memory(self) -> MemoryPlan:
        return self._thread.engine.memory

    def take_events(self) -> Counter[Event]:
        return self._thread.engine.stats.take()

    def status(self, since: int | None = None) -> EngineStatus:
        return self._thread.engine.status(since)

    def close(self) -> None:
        self._thread.close()
        self._intake.close()
