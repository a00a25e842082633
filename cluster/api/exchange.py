"""One completion or chat request, from resolving its model to its last byte."""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ...worker.job import Delta
from ..gateway import Gateway
from ..metrics import Outcome
from .errors import describe
from .replies import Json, Replies


class Exchange(Response):
    """It all happens in one task, so that a caller who hangs up frees everything at once."""

    def __init__(self, gateway: Gateway, replies: Replies) -> None:
        super().__init__()
        self._gateway, self._replies = gateway, replies
        self._routed: dict[str, str] = {}
        self._began = time.monotonic()
        self._streaming = False
        self._outcome: Outcome = "aborted"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_hangup() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            while answer.cancel():  # The Redis client can swallow a cancellation.
                await asyncio.sleep(0.05)

        answer = asyncio.create_task(self._answer(scope, receive, send))
        watch = asyncio.create_task(cancel_on_hangup())
        try:
            await asyncio.wait([answer])
        finally:
            answer.cancel()
            watch.cancel()
            self._record()
        if not answer.cancelled():
            answer.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            deltas = await self._generate(send)
            self._outcome = "ok"
            if self._streaming:
                return await _send_events(send, self._replies.closing_chunks(), last=True)
            response = Response(
                _compact(self._replies.whole(deltas)), media_type="application/json"
            )
        except Exception as error:
            failure = describe(error)
            self._outcome = "client_error" if failure.status < 500 else "server_error"
            if self._streaming:
                return await _send_events(send, [failure.body], last=True)
            response = failure.response()
        response.headers.update(self._routed)
        await response(scope, receive, send)

    async def _generate(self, send: Send) -> list[Delta]:
        """A stream starts only with its first token, so that a failure still gets its status."""
        request, kept = self._replies.request, list[Delta]()
        async with self._gateway.catalog.using(request.model) as adapter:
            if adapter:
                self._routed["x-lorafleet-adapter"] = f"{adapter.name}@{adapter.version}"
            async with aclosing(self._gateway.fleet.generate(request.job(adapter))) as stream:
                async for reply in stream:
                    self._routed["x-lorafleet-replica"] = reply.replica
                    if reply.error:
                        raise reply.error
                    if not request.stream:
                        kept += self._counted(reply.deltas)
                        continue
                    if not self._streaming:
                        await self._start_stream(send)
                    deltas = self._counted(reply.deltas)
                    await _send_events(send, (c for d in deltas for c in self._replies.chunks(d)))
        return kept

    def _counted(self, deltas: list[Delta]) -> Iterator[Delta]:
        for delta in deltas:
            self._replies.count(delta)
            yield delta

    async def _start_stream(self, send: Send) -> None:
        self._gateway.metrics.first_token.observe(time.monotonic() - self._began)
        self._streaming = True
        headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        raw = [(name.encode(), value.encode()) for name, value in (headers | self._routed).items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

    def _record(self) -> None:
        metrics, replies = self._gateway.metrics, self._replies
        metrics.requests.labels(self._outcome).inc()
        metrics.prompt_tokens.inc(replies.prompt_tokens)
        metrics.cached_tokens.inc(replies.cached_tokens)
        metrics.generated_tokens.inc(replies.completion_tokens)
        if self._outcome == "ok":
            metrics.duration.observe(time.monotonic() - self._began)


def _compact(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))


async def _send_events(send: Send, events: Iterable[Json], last: bool = False) -> None:
    lines = [*map(_compact, events), *(["[DONE]"] if last else [])]
    body = "".join(f"data: {line}\n\n" for line in lines).encode()
    await send({"type": "http.response.body", "body": body, "more_body": not last})
