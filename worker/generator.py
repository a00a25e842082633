"""Serves jobs from an event loop: tokenizes them, feeds the engine and streams the answers."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TypeVar

from ..models.base import Base
from ..models.errors import AdapterError
from ..models.tokenizer import Tokenizer, Tokenizers
from .choice import Choice, encode, make_request
from .engine import Engine
from .followers import StartRank
from .job import Chat, Delta, Job
from .request import AdapterRef, GenerationError, LoadError, Output, Overloaded
from .settings import EngineSettings
from .status import EngineStatus
from .thread import EngineThread

MAX_OPEN_CHOICES = 4096
_KEPT_TOKENIZERS = 128

T = TypeVar("T")


class _Outbox:
    """Gathers a job's deltas into messages. Each message costs more than a token does."""

    def __init__(self, job: Job, choices: int) -> None:
        self.deltas: list[Delta] = []
        self.open = choices
        self.error: GenerationError | None = None
        self.ready = asyncio.Event()
        self._stream = job.stream
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def put(self, deltas: list[Delta], interval: float) -> None:
        self.deltas += deltas
        self.open -= deltas[-1].finish is not None
        if not self.open:
            self.ready.set()
        elif self._stream and self._timer is None:
            loop = asyncio.get_running_loop()
            when = max(self._due, loop.time())
            self._timer, self._due = loop.call_at(when, self.ready.set), when + interval

    def fail(self, error: GenerationError) -> None:
        self.error = error
        self.ready.set()

    async def take(self) -> list[Delta]:
        await self.ready.wait()
        self.ready.clear()
        if self.error:
            raise self.error
        deltas, self.deltas, self._timer = self.deltas, [], None
        return deltas


class Generator:
    def __init__(
        self,
        base: Base,
        tokenizers: Tokenizers,
        settings: EngineSettings,
        start_rank: StartRank | None = None,
    ) -> None:
        self._tokenizers = tokenizers
        self._adapter_tokenizers: dict[str, Tokenizer] = {}  # The least recently used first.
        self._thread = EngineThread(base, settings, start_rank)
        self._choices: dict[int, tuple[Choice, _Outbox]] = {}
        self._ids = count()
        self._failure: Exception | None = None

    @property
    def failure(self) -> Exception | None:
        """Why the engine stopped, if it has."""
        return self._thread.engine.failure or self._failure

    def _start(self) -> None:
        """The first job decides which event loop the engine reports to."""
        loop = asyncio.get_running_loop()

        def post(callback: Callable[[T], None], value: T) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(callback, value)

        self._thread.start(partial(post, self._dispatch), partial(post, self._fail))

    async def generate(self, job: Job) -> AsyncGenerator[list[Delta], None]:
        """Each message holds all that is new. Closing the stream frees what the job holds."""
        if not self._thread.started:
            self._start()
        choices = await asyncio.to_thread(self._prepare, job)
        if self.failure:
            raise Overloaded("This replica is restarting.")
        if len(self._choices) + len(choices) > MAX_OPEN_CHOICES:
            raise Overloaded(f"The queue is full, with {len(self._choices)} requests.")
        outbox = _Outbox(job, len(choices))
        self._choices.update((choice.request.id, (choice, outbox)) for choice in choices)

        def add(engine: Engine) -> None:
            for choice in choices:
                engine.add(choice.request)

        self._thread.send(add)
        try:
            while outbox.open or outbox.deltas:
                if deltas := await outbox.take():
                    yield deltas
        finally:
            self._abort(choice.request.id for choice in choices)

    def _prepare(self, job: Job) -> list[Choice]:
        engine, tokenizer = self._thread.engine, self._tokenizer(job.adapter)
        limit, choices = engine.memory.max_model_len, list[Choice]()
        for prompt in job.prompts:
            ids = encode(prompt, job, tokenizer, limit)
            for answer in range(job.n):
                request = make_request(next(self._ids), job, ids, answer, tokenizer, limit)
                engine.check(request, "messages" if isinstance(prompt, Chat) else "prompt")
                choices.append(Choice(len(choices), job, request, tokenizer))
        return choices

    def _tokenizer(self, adapter: AdapterRef | None) -> Tokenizer:
        if adapter is None:
            return self._tokenizers.base
        known = self._adapter_tokenizers
        try:
            tokenizer = known.pop(adapter.digest, None) or self._tokenizers.for_adapter(
                adapter.folder
            )
        except (AdapterError, OSError) as error:
            raise LoadError(str(error)) from error
        known[adapter.digest] = tokenizer
        for oldest in list(known)[:-_KEPT_TOKENIZERS]:  # Several threads may be here at once.
            known.pop(oldest, None)
        return tokenizer

    def _dispatch(self, outputs: list[Output]) -> None:
        # Streams are paced, more so when there are many, to leave the cores to the model.
        interval = min(0.1, 0.016 + 0.004 * len(self._choices))
        for output in outputs:
            if output.request_id not in self._choices:
                continue
            choice, outbox = self._choices[output.request_id]
            if output.error:
                outbox.fail(output.error)
                continue
            try:
                deltas = list(choice.take(output))
            except Exception as error:  # An adapter's tokenizer must not fail the others' outputs.
                outbox.fail(GenerationError(f"The answer could not be decoded: {error}"))
                continue
            outbox.put(deltas, interval)
            if output.finish:
                del self._choices[output.request_id]
            elif deltas[-1].finish:
                self._abort([output.request_id])

    def _abort(self, request_ids: Iterable[int]) -> None:
        def abort(engine: Engine) -> None:
            for request_id in running:
                engine.abort(request_id)

        if running := [each for each in request_ids if self._choices.pop(each, None)]:
            self._thread.send(abort)

    def _fail(self, error: Exception) -> None:
        self._failure = error
        for _, outbox in self._choices.values():
            outbox.fail(GenerationError(f"The engine stopped: {error}"))

    def forget(self, digest: str) -> None:
        self._adapter_tokenizers.pop(digest, None)
        self._thread.send(lambda engine: engine.forget(digest))

    def status(self) -> EngineStatus:
        return self._thread.engine.status()

    def close(self) -> None:
        self._thread.close()
