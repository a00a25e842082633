"""HTTP connections with the limits that uvicorn lacks. They apply before any key is seen."""

import asyncio
from collections import deque

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 2**16
MAX_PIPELINED = 64
STALL_SECONDS = 120.0
"""For a request's head to arrive, or for a caller to read a piece of its answer."""


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._open = deque[RequestResponseCycle]()
        self._head_bytes = 0
        self._stall: asyncio.TimerHandle | None = None
        self._watch()

    def data_received(self, data: bytes) -> None:
        """In pieces, or a head that ends within one read could be as large as that."""
        while data and not self.transport.is_closing():
            if not (room := MAX_HEAD_BYTES - self._head_bytes):
                message = f"The headers are larger than {MAX_HEAD_BYTES // 1024} KiB."
                return self.send_400_response(message)
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if len(self._open) > MAX_PIPELINED:
                self.transport.abort()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._open.append(self.cycle)
        self._head_bytes = 0
        self._watch()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0  # Trailers count as a head does.
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._open.popleft()
        super().on_response_complete()
        self._watch()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._open:  # uvicorn tells only the last, while it is the first that runs.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)
        if self._stall:
            self._stall.cancel()

    def _watch(self) -> None:
        """The clock runs while it is the caller's turn. Closing would wait for it to read."""
        if self.flow.write_paused or not self._open:
            self._stall = self._stall or self.loop.call_later(STALL_SECONDS, self.transport.abort)
        elif self._stall:
            self._stall.cancel()
            self._stall = None
