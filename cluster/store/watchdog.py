"""Gives up on calls to a file system that hangs, as a lost network mount does.

Such a call cannot be interrupted, and a sound one may take minutes for a large file. So each call
runs on a thread that can be abandoned, and a probe tells a slow call from a silent file system.
"""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from ...models.limits import LIMITS

PROBE_EVERY_SECONDS = 1.0
"""How often the file system is probed while a call is slow."""

T = TypeVar("T")


class Watchdog:
    """Runs calls to one file system, and fails them all while it hangs."""

    def __init__(self, probe: Callable[[], object]) -> None:
        """Create a watchdog. `probe` must return quickly unless the file system hangs."""
        self._probe, self._lock = probe, threading.Lock()
        self._probing: Future[object] | None = None
        self._probed_at = -math.inf

    def run(self, call: Callable[..., T], *arguments: object) -> T:
        """Return the call's result, or raise ConnectionAbortedError if the file system hangs."""
        self._require_answering()
        work = _in_thread(call, *arguments)
        while not wait([work], PROBE_EVERY_SECONDS).done:
            self._require_answering()
            self._start_probe()
        return work.result()

    def _require_answering(self) -> None:
        with self._lock:
            unanswered = self._probing is not None and not self._probing.done()
            if (
                unanswered
                and time.monotonic() > self._probed_at + LIMITS.storage.file_system_seconds
            ):
                raise ConnectionAbortedError("its file system does not answer")

    def _start_probe(self) -> None:
        with self._lock:
            if self._probing is None or self._probing.done():
                self._probing, self._probed_at = _in_thread(self._probe), time.monotonic()


def _in_thread(call: Callable[..., T], *arguments: object) -> Future[T]:
    """Run a call on a new daemon thread, and return its future.

    Unlike an executor's thread, a daemon thread that hangs does not keep the process from exiting.
    """
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(call(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="store", daemon=True).start()
    return outcome
