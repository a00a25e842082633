"""An event loop on a thread of its own, for callers that block or already run a loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self, clean_up: Callable[[], None]) -> None:
        """`clean_up` runs on that thread after the last task, where Ctrl-C cannot cut it short."""
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._lock, self._stopped = threading.Lock(), False
        self._thread = threading.Thread(
            target=self._serve, args=[clean_up], name="lorafleet", daemon=True
        )
        self._thread.start()

    def _serve(self, clean_up: Callable[[], None]) -> None:
        # At the interpreter's exit the runner can start no thread, and has none left to wait for.
        try:
            with suppress(RuntimeError), asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._stopping.wait())
        finally:
            clean_up()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for `work`. Ctrl-C cancels it, and so does `stop`, with a CancelledError."""
        with self._lock:
            if self._stopped:
                work.close()
                raise CancelledError
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def stop(self) -> None:
        with self._lock:
            if not self._stopped:
                self._stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def join(self) -> None:
        self._thread.join()
