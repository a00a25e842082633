"""Serves jobs from an event loop: preprocesses them, feeds the engine and streams the answers.

`submit` shows what a job goes through: admission, loading its adapter's tokenizer, preprocessing,
and then the engine, which runs on a thread of its own. Commands go to that thread, and outputs come
back.

- All state here belongs to one event loop, the first that calls. So none of it needs a lock.
- A choice is in `_open` from when its job is enqueued until it finishes or is aborted. The engine
  may be some steps ahead, so an output for a choice that is no longer there is dropped.
- A pooling job's choices reach the engine through its `Window`, and any other job's at once.
- However a job ends, its requests are aborted and its ticket is given back.
- A fault in one job's output fails only that job. Once the engine has stopped, every open job
  fails, and new ones are refused as overloaded, so that they go to another replica.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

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
    Request,
    require_known,
)
from ..engine.stats import Event, Timing
from ..engine.status import EngineStatus
from ..engine.thread import EngineThread
from ..runner.leader import StartRank
from ..settings import EngineSettings
from ..shares import Turns
from .admission import Admission, Ticket
from .delta import Delta
from .handover import Handover
from .job import Job, TokenIds
from .pooling.window import Window
from .preprocess import AnyChoice, Preprocessor
from .stream import Backlog, OutputStream, Pacer

_DETOKENIZING_THREADS = 2


class _OpenChoice(NamedTuple):
    """An unfinished choice, with what it shares with the rest of its job."""

    choice: AnyChoice
    stream: OutputStream
    ticket: Ticket
    timing: Timing | None
    window: Window | None


class AsyncEngine:
    """The asyncio interface to an engine, which takes jobs and streams their answers as text.

    Each replica has one, and so has each `LLM`.
    """

    def __init__(
        self,
        base: BaseCheckpoint,
        tokenizers: Tokenizers,
        settings: EngineSettings,
        start_rank: StartRank | None = None,
        source: AdapterSource | None = None,
    ) -> None:
        """Load the model. `start_rank` starts the other ranks, and `source` finds adapters."""
        self._tokenizers = tokenizers
        self._thread = EngineThread(base, settings, start_rank, source, tokenizers)
        self._engine = self._thread.engine
        self._admission = Admission()
        self._backlog = Backlog()
        self._stream_interval = settings.stream_interval
        self._preprocessor = Preprocessor(self._engine, base.modality, settings.max_image_tokens)
        self._detokenizing = Turns(_DETOKENIZING_THREADS)
        self._open: dict[int, _OpenChoice] = {}
        """The open choices, by the ids of their requests."""
        self._with_stop_strings: set[int] = set()
        """The ids of those that have stop strings."""
        self._failure: Exception | None = None

    async def submit(self, job: Job, pacer: Pacer, timing: Timing | None = None) -> OutputStream:
        """Begin a job, and return the stream of its deltas. Closing the stream aborts the job.

        `pacer` will say when the stream is due to be read, and `timing` is filled in with how long
        the job has waited. Raises Overloaded if there is no room for the job, RequestError if it is
        unsound, and GenerationError if its adapter cannot be loaded.
        """
        self._require_running()
        ticket = Ticket(self._admission, job)
        try:
            if timing and job.adapter:
                timing.tier = self._engine.adapters.tier(job.adapter.digest)
            tokenizer = await self.tokenizer(job.adapter, job.tenant)
            choices = await self._preprocessor.choices(job, tokenizer)
            return self._enqueue(job, choices, ticket, pacer, timing)
        except BaseException:
            ticket.close()
            raise

    async def generate(self, job: Job) -> AsyncGenerator[list[Delta], None]:
        """Run one job by itself, and yield its deltas in batches. Closing the generator aborts it.

        Raises what `submit` does, and the error of a job that fails later.
        """
        pacer = Pacer()
        with closing(await self.submit(job, pacer)) as stream:
            has_more = True
            while has_more:
                await pacer.wait()
                for _ in pacer.due():
                    if stream.error:
                        raise stream.error
                    has_more = stream.open_choices > 0
                    if deltas := stream.take():
                        yield deltas

    async def check(self, job: Job) -> None:
        """Raise the RequestError that `submit` would raise for the job's prompts, if any."""
        await self._preprocessor.check(job, await self.tokenizer(job.adapter, job.tenant))

    async def tokenizer(self, adapter: AdapterRef | None, tenant: str = "") -> Tokenizer:
        """Return the adapter's tokenizer, or the base's for None.

        If the tokenizer is not cached, this starts to load the adapter.
        """
        self._start()
        if adapter is None:
            return self._tokenizers.base
        return await self._engine.adapters.tokenizer(adapter, tenant)

    async def tokenize(self, job: Job) -> TokenIds:
        """The job's first prompt as the model would read it, even if it is too long to run."""
        return await self._preprocessor.tokenize(job, await self.tokenizer(job.adapter, job.tenant))

    async def detokenize(
        self, adapter: AdapterRef | None, ids: Sequence[int], tenant: str = ""
    ) -> str:
        """The text of token ids, with special tokens spelled out."""
        tokenizer = await self.tokenizer(adapter, tenant)
        # A model may have spare rows past its tokenizer's tokens, or lack some of those.
        size = max(self._engine.vocab_size(adapter), tokenizer.vocabulary.core.get_vocab_size())
        require_known(ids, size, "tokens")
        return await self._detokenizing.in_thread(tenant, tokenizer.decode, ids, False)

    def preload(self, adapter: AdapterRef) -> None:
        """Load an adapter's tokenizer and weights in the background, ahead of its first request."""
        self._start()
        self._thread.send(PreloadAdapter(adapter))

    def set_retention(self, pinned: Collection[str], kept: Collection[str]) -> None:
        """Set which adapters are protected from eviction once they are loaded, by digest.

        The `pinned` adapters stay in slots, and the `kept` ones in the host cache.
        """
        self._thread.send(ApplyPlacement(pinned, kept))

    def forget(self, digest: str) -> None:
        """Free an adapter's memory and cached pages, once its requests have ended."""
        self._thread.send(ForgetAdapter(digest))

    @property
    def memory(self) -> MemoryPlan:
        return self._engine.memory

    @property
    def failure(self) -> Exception | None:
        """Why the engine stopped, if it has."""
        return self._engine.failure or self._failure

    def check_progress(self, seconds: float) -> None:
        """Mark the engine as failed, and fail its jobs, if its step has run for over `seconds`."""
        if self._thread.step_seconds > seconds and not self.failure:
            self._fail(TimeoutError(f"The engine has been stuck in one step for {seconds:g} s."))

    def open_choices(self) -> Counter[AdapterRef | None]:
        """How many choices each adapter has here, from their admission until they end."""
        return self._admission.by_adapter.copy()

    def take_events(self) -> Counter[Event]:
        """How often each event has happened since the last call, for the metrics."""
        return self._engine.stats.take()

    def status(self, since: int | None = None) -> EngineStatus:
        """The engine's state. `since` is the revision of the host cache that the caller knows."""
        return self._engine.status(since)

    def close(self) -> None:
        """Stop the engine, which fails all open jobs, and end its threads and processes."""
        self._thread.close()
        self._preprocessor.close()

    def _start(self) -> None:
        """Start the engine's thread, if need be. It reports to the event loop that calls this."""
        if self._thread.started:
            return
        loop = asyncio.get_running_loop()

        def fail(error: Exception) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._fail, error)

        self._thread.start(Handover(self._dispatch, self._rest_seconds).put, fail)

    def _interval(self) -> float:
        """The seconds between a stream's messages."""
        if self._stream_interval is not None:
            return self._stream_interval
        # On the CPU, messages take their time from the model's own cores. So streams are paced
        # from 40 ms between messages for one choice to 100 ms for many.
        return min(0.1, 0.036 + 0.004 * len(self._open))

    def _rest_seconds(self) -> float:
        """How long outputs may wait for the loop. A stop string must be found without delay."""
        return 0 if self._with_stop_strings else self._interval() / 4

    def _require_running(self) -> None:
        if self.failure:
            raise Overloaded("This replica is restarting.")

    def _enqueue(
        self,
        job: Job,
        choices: Sequence[AnyChoice],
        ticket: Ticket,
        pacer: Pacer,
        timing: Timing | None,
    ) -> OutputStream:
        """Send a job's choices to the engine. The stream that is returned takes the ticket over."""
        self._require_running()  # The engine may have stopped while the job was preprocessed.
        requests = tuple(choice.request for choice in choices)
        ticket.add_prompts(requests)

        def abort() -> None:
            self._abort(request.id for request in requests)
            ticket.close()

        stream = OutputStream(job, len(choices), abort, self._backlog, pacer)
        window = Window(requests, self.memory.step.tokens) if job.pooling else None
        for choice in choices:
            self._open[choice.request.id] = _OpenChoice(choice, stream, ticket, timing, window)
            if job.options.stop:
                self._with_stop_strings.add(choice.request.id)
        self._thread.send(AddRequests(tuple(window.fill()) if window else requests))
        return stream

    def _dispatch(self, outputs: list[Output]) -> None:
        """Turn one step's outputs into deltas, and hand those to their jobs' streams."""
        interval, due = self._interval(), list[Request]()
        for output in outputs:
            open_choice = self._open.get(output.request_id)
            if open_choice is None:
                continue
            choice, stream, _, timing, window = open_choice
            if timing and not timing.first_output:
                timing.note_output(output)
            if output.error:
                stream.fail(output.error)
                continue
            try:
                deltas = choice.take(output)
            except Exception as error:  # An adapter's tokenizer must not fail the others' outputs.
                stream.fail(GenerationError(f"The answer could not be decoded: {error}"))
                continue
            if output.finish:
                self._remove(output.request_id)
                if window:
                    window.remove(choice.request)
                    due += window.fill()
            # A stop string has ended the choice, and the engine knows nothing of stop strings.
            elif deltas[-1].finish:
                self._abort([output.request_id])
            stream.put(deltas, interval)
        # A later output of the same step may have failed a job.
        if due := [request for request in due if request.id in self._open]:
            self._thread.send(AddRequests(tuple(due)))

    def _abort(self, request_ids: Iterable[int]) -> None:
        """End those of the requests that are still open."""
        running = tuple(request_id for request_id in request_ids if request_id in self._open)
        for request_id in running:
            self._remove(request_id)
        if running:
            self._thread.send(AbortRequests(running))

    def _remove(self, request_id: int) -> None:
        ended = self._open.pop(request_id)
        self._with_stop_strings.discard(request_id)
        ended.ticket.remove(ended.choice.request)

    def _fail(self, error: Exception) -> None:
        """Note that the engine has stopped, and fail every open job."""
        self._failure = error
        for stream in {open_choice.stream for open_choice in self._open.values()}:
            stream.fail(GenerationError(f"The engine stopped: {error}"))
