"""Bounds the gateway's memory, however many callers there are and however slow they are."""

import asyncio
import time

from fastapi import FastAPI, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ....worker.engine.request import Overloaded
from ....worker.sizes import GIB, size
from ...budget import Budget, Share
from ...errors import TooSlow
from ..errors import describe
from .auth import tenant

MEMORY_BYTES = GIB
MEDIA_MEMORY_BYTES = 4 * GIB
BODY_SECONDS = 60.0
"""How far a body may fall behind `_LEAST_BYTES_PER_SECOND`."""
MAX_UNREAD_BYTES = 16 * 2**20
UNREAD_SECONDS = 10.0
"""A stream may pass that for so long, since one message can be larger."""

_LEAST_BYTES_PER_SECOND = 4096
_REQUEST_BYTES = 2**15  # Its tasks, buffers and call.
_BODY_COPIES = 4  # As bytes, parsed, as a job, and on the way to a replica.
# Parsed, a number, a string or a container takes far more than its text.
_MARK_BYTES = {b",": 32, b'"': 32, b"[": 128, b"{": 256}
_PIECE_BYTES = 2**18
_FLOW = "lorafleet.flow"


def flow(request: Request) -> "RequestMemory":
    found: RequestMemory = request.scope[_FLOW]
    return found


def install_flow(api: FastAPI, media: bool) -> None:
    limit = MEDIA_MEMORY_BYTES if media else MEMORY_BYTES
    api.add_middleware(_Flows, Budget("memory for open requests", limit, small=_PIECE_BYTES))


class _Flows:
    def __init__(self, app: ASGIApp, memory: Budget) -> None:
        self._app, self._memory = app, memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == f"{scope.get('root_path', '')}/health":
            return await self._app(scope, receive, send)
        with self._memory.share(tenant(scope)) as share:
            try:
                share.take(_REQUEST_BYTES)
            except Overloaded as error:
                return await describe(error).response()(scope, receive, send)
            own = scope[_FLOW] = RequestMemory(share, receive, send)
            try:
                await self._app(scope, own.receive, own.send)
            finally:
                own.close()


class RequestMemory:
    """One request's bytes. A stream's `send` never waits, so no backlog forms on a replica."""

    def __init__(self, share: Share, receive: Receive, send: Send) -> None:
        self.memory, self._receive, self._send = share, receive, send
        self.keeps_body = True
        self._patience, self._body_open = BODY_SECONDS, True
        self._unread, self._unread_since, self._ended = bytearray(), 0.0, False
        self._more = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        if not self._body_open:
            return await self._receive()
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._patience):
                message = await self._receive()
        except TimeoutError:
            raise TooSlow("The body arrives too slowly, or is shorter than it claims.") from None
        body, self._body_open = message.get("body", b""), message.get("more_body", False)
        earned = len(body) / _LEAST_BYTES_PER_SECOND - (time.monotonic() - began)
        self._patience = min(self._patience + earned, BODY_SECONDS)
        if self.keeps_body:
            self._keep(body)
        return message

    def _keep(self, body: bytes) -> None:
        parsed = sum(body.count(mark) * each for mark, each in _MARK_BYTES.items())
        try:
            self.memory.take(len(body) * _BODY_COPIES + parsed)
        except Overloaded:
            # At once, or bodies that arrive side by side would all be refused.
            self.memory.count(-self.memory.held)
            raise

    async def send(self, message: Message) -> None:
        body, more = message.get("body", b""), message.get("more_body", False)
        if self._writer is None:
            if not more and len(body) <= _PIECE_BYTES:
                return await self._send(message)
            self._writer = asyncio.create_task(self._write())
        elif self._writer.done():
            self._writer.result()
        if not self._unread:
            self._unread_since = time.monotonic()
        if more and len(self._unread) > _PIECE_BYTES:
            self._require_reader()
            self.memory.take(len(body))
        else:
            self.memory.count(len(body))
        self._unread += body
        self._ended = not more
        self._more.set()
        if not more:
            await self._writer

    def _require_reader(self) -> None:
        waited = time.monotonic() - self._unread_since
        if len(self._unread) > MAX_UNREAD_BYTES and waited > UNREAD_SECONDS:
            raise TooSlow(f"The stream ends here: over {size(MAX_UNREAD_BYTES)} of it lay unread.")

    async def _write(self) -> None:
        """In pieces, since the server would take any amount at once and hold it uncounted."""
        more = True
        while more:
            if not (self._unread or self._ended):
                self._more.clear()
                await self._more.wait()
            piece = bytes(self._unread[:_PIECE_BYTES])
            del self._unread[:_PIECE_BYTES]
            more = bool(self._unread) or not self._ended
            await self._send({"type": "http.response.body", "body": piece, "more_body": more})
            self.memory.count(-len(piece))

    def close(self) -> None:
        if self._writer and not self._writer.cancel() and not self._writer.cancelled():
            self._writer.exception()  # The connection has gone, and nobody is left to tell.
        self._unread.clear()
