"""One completion or chat request, from its body to its last byte and its line in the log."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...worker.engine.stats import Waits
from ...worker.frontend.delta import Delta
from ...worker.frontend.job import Job
from ..metrics.request_log import RequestRecord, log_request
from .bodies import MAX_BODY_BYTES, MAX_MEDIA_BODY_BYTES, read_body
from .errors import describe
from .gateway import Gateway
from .headers import reply_headers
from .middleware.auth import caller, tenant
from .middleware.memory_limit import flow
from .middleware.request_id import request_id
from .openai.replies import Json, Replies
from .openai.requests import GenerationRequest

_BYTES_EACH = 256  # Of a delta or a candidate.
_QUICK_WEIGHT = 2**21
_SLICE = 256


class GenerationResponse(Response):
    """It all happens in one task, so that a caller who hangs up frees everything at once."""

    def __init__(
        self, gateway: Gateway, request: Request, body: type[GenerationRequest], form: type[Replies]
    ) -> None:
        super().__init__()
        self._gateway, self._request, self._body, self._form = gateway, request, body, form
        self._caller, self._began = caller(request), time.monotonic()
        self._receipt = RequestRecord(request_id(request.scope), self._caller.tenant)
        self._replies: Replies | None = None
        self._warnings: list[str] = []
        self._body_read = asyncio.Event()
        self._streaming = self._recorded = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_hangup() -> None:
            await self._body_read.wait()
            while (await receive())["type"] != "http.disconnect":
                pass
            while answer.cancel():  # The Redis client can swallow a cancellation.
                await asyncio.sleep(0.05)

        answer = asyncio.create_task(self._answer(scope, receive, send))
        watch = asyncio.create_task(cancel_on_hangup())
        try:
            await asyncio.wait([answer])
        finally:
            watch.cancel()
            self._record()
            while answer.cancel():  # Under Serve, a hang-up cancels this task.
                await asyncio.wait([answer], timeout=0.05)
        if not answer.cancelled():
            answer.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        receipt, closing = self._receipt, list[Json]()
        limit = MAX_MEDIA_BODY_BYTES if self._gateway.media else MAX_BODY_BYTES
        try:
            replies = self._replies = self._form(await read_body(self._request, self._body, limit))
            self._body_read.set()
            deltas = await self._generate(replies, send)
            if self._streaming:
                closing += replies.closing_chunks()
            else:
                response = Response(await _whole(replies, deltas), media_type="application/json")
            receipt.outcome, receipt.status = "ok", 200
        except Exception as error:
            if isinstance(error.__cause__, ClientDisconnect):  # In the middle of its body.
                return
            failure = describe(error)
            receipt.outcome = "client_error" if failure.status < 500 else "server_error"
            receipt.status, closing, response = failure.status, [failure.body], failure.response()
        self._record()  # First, so that whoever has the answer finds it counted.
        if self._streaming:
            return await _send_events(send, closing, last=True)
        response.headers.update(self._routed())
        await response(scope, receive, send)

    async def _generate(self, replies: Replies, send: Send) -> list[Delta]:
        gateway, request, receipt = self._gateway, replies.request, self._receipt
        model, who = self._caller.require_use(request.model), tenant(self._request.scope)
        async with gateway.catalog.using(model, self._warnings.extend, who) as adapter:
            receipt.model, receipt.adapter = adapter.name if adapter else request.model, adapter
            with gateway.admitted(who, adapter, request.choices) as free:
                hosts, memory = gateway.settings.media_host, flow(self._request).memory
                media = await request.read_media(gateway.media, hosts, memory)
                job = request.job(adapter, who, self._caller.salted(request.cache_salt), media)
                return await self._relay(job, replies, send, free)

    async def _relay(
        self, job: Job, replies: Replies, send: Send, free: Callable[[int], None]
    ) -> list[Delta]:
        """A stream starts only with its first token, so that a failure still gets its status."""
        receipt, memory, kept = self._receipt, flow(self._request).memory, list[Delta]()
        async with aclosing(self._gateway.fleet.generate(job, self._note_move)) as stream:
            async for reply in stream:
                receipt.replica = reply.replica
                if reply.error:
                    raise reply.error
                if reply.waits and receipt.first_token_seconds is None:
                    self._note_first_token(reply.waits)
                free(sum(delta.finish is not None for delta in reply.deltas))
                deltas = _counted(replies, reply.deltas)
                if not job.stream:
                    memory.take(_weight(reply.deltas))
                    kept += deltas
                    continue
                if not self._streaming:
                    await self._start_stream(send)
                await _send_events(send, (c for d in deltas for c in replies.chunks(d)))
        return kept

    def _routed(self) -> dict[str, str]:
        return reply_headers(self._receipt.version, self._receipt.replica, self._warnings)

    async def _start_stream(self, send: Send) -> None:
        self._streaming = True
        headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        raw = [(name.encode(), text.encode()) for name, text in (headers | self._routed()).items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

    def _note_move(self) -> None:
        self._receipt.moves += 1
        self._gateway.counts.moves.inc()

    def _note_first_token(self, waits: Waits) -> None:
        seconds = time.monotonic() - self._began - waits.held
        self._receipt.first_token_seconds, self._receipt.queue_seconds = seconds, waits.queued
        self._gateway.counts.first_token(seconds, waits.queued, waits.tier)

    def _record(self) -> None:
        if self._recorded:
            return
        self._recorded, receipt = True, self._receipt
        receipt.seconds = time.monotonic() - self._began
        if replies := self._replies:
            receipt.completion_id, receipt.completion_tokens = replies.id, replies.completion_tokens
            receipt.prompt_tokens = replies.prompt_tokens
            receipt.cached_tokens = replies.cached_tokens
        self._gateway.counts.request(receipt)
        log_request(receipt)


def _counted(replies: Replies, deltas: list[Delta]) -> Iterator[Delta]:
    for delta in deltas:
        replies.count(delta)
        yield delta


def _weight(deltas: list[Delta]) -> int:
    """About the bytes that they take until the reply has been written."""
    return _BYTES_EACH * sum(1 + delta.candidates for delta in deltas)


async def _whole(replies: Replies, deltas: list[Delta]) -> str:
    if _weight(deltas) < _QUICK_WEIGHT:
        return _compact(replies.whole(deltas))
    return await asyncio.to_thread(lambda: _in_slices(replies.whole(deltas)))


def _in_slices(value: Any, key: str = "") -> str:
    """As `_compact`. Other requests get a turn only between two calls of the encoder."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_compact(k)}:{_in_slices(v, k)}" for k, v in value.items()) + "}"
    if not isinstance(value, list):
        return _compact(value)
    if key == "choices":
        return f"[{','.join(map(_in_slices, value))}]"
    slices = (value[start : start + _SLICE] for start in range(0, len(value), _SLICE))
    return f"[{','.join(_compact(each)[1:-1] for each in slices)}]"


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


async def _send_events(send: Send, events: Iterable[Json], last: bool = False) -> None:
    lines = [*map(_compact, events), *(["[DONE]"] if last else [])]
    body = "".join(f"data: {line}\n\n" for line in lines).encode()
    await send({"type": "http.response.body", "body": body, "more_body": not last})
