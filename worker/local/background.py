"""An event loop on a thread of its own, for callers that block or already run a loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    """Runs coroutines for callers on other threads, from its creation until `stop`."""

    def __init__(self, clean_up: Callable[[], None]) -> None:
        """Start the event loop on a new thread.

        `clean_up` runs on that thread after the loop has ended, where Ctrl-C cannot cut it short.
        """
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._lock, self._stopped = threading.Lock(), False
        self._thread = threading.Thread(
            target=self._serve, args=[clean_up], name="lorafleet", daemon=True
        )
        self._thread.start()

    def _serve(self, clean_up: Callable[[], None]) -> None:
        # On closing, the runner starts a thread to wait for its pool. At the interpreter's exit
        # that raises RuntimeError, but by then the pool has ended.
        try:
            with suppress(RuntimeError), asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._stopping.wait())
        finally:
            clean_up()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run the coroutine `work` on the loop, and block until it returns its result.

        Ctrl-C cancels the work. After `stop`, this raises CancelledError.
        """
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
        """Cancel all work and end the loop, without waiting for that."""
        with self._lock:
            if not self._stopped:
                self._stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def join(self) -> None:
        """Wait until the loop has ended and `clean_up` has run."""
        self._thread.join()
