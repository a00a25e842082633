"""Runs a request of any task and protocol, from reading its body to writing its log line.

- The request is read, its model is resolved and found to have the right task, and it is admitted.
  Only then are its media fetched and its job sent to a replica.
- A stream starts only with its first token, so that a failure before that still gets its status.
- All of this runs in one task. A caller that hangs up cancels the task, which frees everything.
- However it ends, a request is counted and logged exactly once, and before its last bytes are sent.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...models.tasks.task import TaskName
from ...worker.engine.stats import Waits
from ...worker.frontend.delta import Delta
from ...worker.frontend.job import Job
from ...worker.frontend.tasks import require_task
from ..metrics.request_log import RequestRecord, log_request
from .bodies import body_limit, read_body
from .errors import describe
from .gateway import Gateway
from .headers import reply_headers
from .middleware.auth import caller, tenant
from .middleware.memory_limit import request_memory
from .middleware.request_id import request_id
from .routes import INFERENCE_FAULTS, Access, Route, Router, error_response
from .shapes import to_json_in_slices
from .translator import InferenceBody, StreamTranslator, Translator

_SMALL_REPLY_BYTES = 2**21
"""The estimated size from which an unstreamed reply is encoded on a thread, off the event loop."""
_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
_ROUTES_BY_TASK: Mapping[TaskName, str] = {
    "generate": "POST /v1/chat/completions or POST /v1/completions",
    "classify": "POST /classify",
    "token_classify": 'POST /pooling, with the task "token_classify"',
    "embed": "POST /v1/embeddings",
}


def add_inference_route(
    router: Router,
    gateway: Gateway,
    path: str,
    summary: str,
    translator: type[Translator[Any]],
    example: Mapping[str, Any],
) -> None:
    """Add a route that runs the model, in the protocol of that translator."""
    route = Route(
        "POST",
        path,
        summary,
        Access.USE,
        INFERENCE_FAULTS,
        body=translator.body_type,
        example=example,
        reply=translator.reply_shape,
        event=translator.event_shape if issubclass(translator, StreamTranslator) else None,
        successes={200: translator.reply_note},
        error_body=translator.error_body,
        logged=True,
    )

    @router.add(route)
    async def infer(request: Request) -> Response:
        return InferenceResponse(gateway, request, translator)


class InferenceResponse(Response):
    """A response that does all of a request's work while it is being sent."""

    def __init__(
        self, gateway: Gateway, request: Request, translator_type: type[Translator[Any]]
    ) -> None:
        super().__init__()
        self._gateway = gateway
        self._request = request
        self._translator_type = translator_type
        self._began = time.monotonic()
        self._record = RequestRecord(request_id(request.scope), caller(request).tenant)
        self._is_logged = False
        self._warnings: list[str] = []
        self._body_read = asyncio.Event()
        self._streaming: StreamTranslator[Any] | None = None
        """The request's translator once the stream has started. Until then it is None."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A library can swallow a cancellation that races with its own timeout, hence the loops.
        async def cancel_on_hangup() -> None:
            await self._body_read.wait()
            while (await receive())["type"] != "http.disconnect":
                pass
            while answer.cancel():
                await asyncio.sleep(0.05)

        answer = asyncio.create_task(self._answer(scope, receive, send))
        watch = asyncio.create_task(cancel_on_hangup())
        try:
            await asyncio.wait([answer])
        finally:
            watch.cancel()
            self._log_once()
            while answer.cancel():  # Under Serve, a hang-up cancels this task and not the answer.
                await asyncio.wait([answer], timeout=0.05)
        if not answer.cancelled():
            answer.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the request, and send its reply or its error.

        The variable `ending` holds what is sent last: a stream's final frames, or a whole response.
        """
        ending: bytes | Response
        try:
            translator = await self._read()
            deltas = await self._run(translator, send)
            if self._streaming:
                ending = self._streaming.closing_frames()
            else:
                ending = Response(await _encode(translator, deltas), media_type="application/json")
            self._record.outcome, self._record.status = "ok", 200
        except Exception as error:
            # The caller left while sending the body.
            if isinstance(error.__cause__, ClientDisconnect):
                return
            failure = describe(error)
            self._record.outcome = "client_error" if failure.status < 500 else "server_error"
            self._record.status = failure.status
            if self._streaming:
                ending = self._streaming.error_frames(failure)
            else:
                ending = error_response(scope, failure)
        self._log_once()
        if isinstance(ending, Response):
            ending.headers.update(self._reply_headers())
            await ending(scope, receive, send)
        else:
            await send({"type": "http.response.body", "body": ending, "more_body": False})

    async def _read(self) -> Translator[Any]:
        """Read the body, and make the translator for it."""
        limit = body_limit(self._gateway.media)
        body = await read_body(self._request, self._translator_type.body_type, limit)
        self._body_read.set()
        translator = self._translator_type(body, self._record)
        self._record.completion_id = translator.id
        return translator

    async def _run(self, translator: Translator[Any], send: Send) -> list[Delta]:
        """Resolve the model, admit the request to the queue, fetch its media, and run the job."""
        gateway, who = self._gateway, caller(self._request)
        body: InferenceBody = translator.body
        model, tenant_name = who.require_use(body.model), tenant(self._request.scope)
        async with gateway.catalog.using(model, self._warnings.extend, tenant_name) as adapter:
            self._record.model = adapter.name if adapter else model
            self._record.adapter = adapter
            require_task(adapter, body.tasks, _ROUTES_BY_TASK)
            with gateway.admitted(tenant_name, adapter, body.choices) as free_places:
                memory = request_memory(self._request).share
                media = await body.read_media(gateway.media, gateway.settings.media_host, memory)
                job = body.job(adapter, tenant_name, who.salted(body.cache_salt), media)
                return await self._relay(job, translator, send, free_places)

    async def _relay(
        self, job: Job, translator: Translator[Any], send: Send, free_places: Callable[[int], None]
    ) -> list[Delta]:
        """Stream the job's deltas as they come or, if it is not streamed, return them all."""
        record, memory, kept = self._record, request_memory(self._request), list[Delta]()
        async with aclosing(self._gateway.replicas.generate(job, self._note_move)) as replies:
            async for reply in replies:
                record.replica = reply.replica
                if reply.error:
                    raise reply.error
                if reply.waits and record.queue_seconds is None:
                    self._note_first_output(reply.waits)
                if not job.stream:
                    memory.share.take(translator.held_bytes(reply.deltas))
                    kept += reply.deltas
                elif not self._streaming:
                    await self._start_stream(translator, send)
                frames = []
                for delta in reply.deltas:
                    if delta.token is not None:
                        record.completion_tokens += 1
                    if delta.usage and delta.choice % job.n == 0:  # A prompt counts only once.
                        record.prompts += 1
                        record.prompt_tokens += len(delta.usage.prompt_ids)
                        record.cached_tokens += delta.usage.cached_tokens
                    if delta.finish:
                        free_places(1)
                    if self._streaming:
                        frames.append(self._streaming.frames(delta))
                body = b"".join(frames)
                if body and not memory.write_now(body):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        return kept

    async def _start_stream(self, translator: Translator[Any], send: Send) -> None:
        assert isinstance(translator, StreamTranslator)
        self._streaming = translator
        headers = _STREAM_HEADERS | self._reply_headers()
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

    def _reply_headers(self) -> dict[str, str]:
        return reply_headers(self._record.adapter, self._record.replica, self._warnings)

    def _note_move(self) -> None:
        self._record.moves += 1
        self._gateway.counts.move()

    def _note_first_output(self, waits: Waits) -> None:
        """Count the request's wait in the queue and, if it generates, for its first token."""
        self._record.queue_seconds = waits.queued
        self._gateway.counts.left_queue(waits.queued, waits.tier)
        if self._record.task == "generate":
            seconds = time.monotonic() - self._began - waits.held
            self._record.first_token_seconds = seconds
            self._gateway.counts.first_token(seconds)

    def _log_once(self) -> None:
        if self._is_logged:
            return
        self._is_logged = True
        self._record.seconds = time.monotonic() - self._began
        self._gateway.counts.request(self._record)
        log_request(self._record)


async def _encode(translator: Translator[Any], deltas: list[Delta]) -> bytes:
    """Encode an unstreamed reply as JSON. A large reply is encoded on a thread."""
    if translator.held_bytes(deltas) < _SMALL_REPLY_BYTES:
        return translator.encode(deltas)
    return await asyncio.to_thread(lambda: to_json_in_slices(translator.whole(deltas)))
