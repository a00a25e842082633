"""Stops the server when its Ray cluster has died, so that a supervisor can restart both.

Nothing restarts a raylet or the GCS, and without them no replica is ever replaced. Calls into a
dead Ray block for a minute or forever, its own shutdown and exit hook included. So a thread does
the watching, and a server that has lost Ray exits without calling Ray again.
"""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import NoReturn, Self
from urllib.parse import urlsplit

import psutil
from ray.exceptions import RayError

from ...models.limits import LIMITS
from ..ray_compat import LocalNode
from .processes import descendants

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0
_ANSWER_SECONDS = 2.0
_LISTING_PROBES = 5  # Our descendants are listed at every fifth probe.
# The unanswered probes in a row after which Ray is lost. Probes are counted and not timed, so that
# a stall of the whole machine counts only once.
_SILENT_PROBES = 5


class RayWatch:
    """Detects that Ray has died, and sends a stop signal to the main thread.

    Enter this context before anything else that the server opens. If Ray was lost, leaving the
    context ends the process.
    """

    def __init__(self) -> None:
        self.fault: str | None = None
        """A description of how Ray was lost, or None while Ray runs."""
        self.descendants: set[psutil.Process] = set()
        """This process's descendants, as last listed.

        The list is kept because a dead raylet's workers can no longer be traced to this process.
        """
        self._exit_status = 1
        self._unanswered = 0
        self._alive_at = time.monotonic()
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.fault:
            self._exit()

    def stop_begins(self, drain_seconds: float) -> float:
        """Note that a signal is stopping the server, and return how long it may drain."""
        if self.fault is None:  # A supervisor may signal Ray's processes too, which is no failure.
            self._exit_status = 0
            return drain_seconds
        return min(
            drain_seconds,
            max(0, self._alive_at + LIMITS.shutdown.lost_ray_drain_seconds - time.monotonic()),
        )

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the Ray that this process has joined. Afterwards, `fault` is up to date."""
        node = LocalNode()
        self._alive_at = time.monotonic()
        thread = threading.Thread(target=self._watch, args=(node,), name="ray-watch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._ended.set()
            thread.join()
            if self.fault is None and (fault := _stopped_process(node)):
                self._lose(fault)

    def _watch(self, node: LocalNode) -> None:
        for probe in count():
            if probe % _LISTING_PROBES == 0:
                living = {process for process in self.descendants if process.is_running()}
                self.descendants = living | descendants()
            if self._ended.wait(_PAUSE_SECONDS):
                return
            if fault := _stopped_process(node) or self._ask_gcs(node):
                self._lose(fault)
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                return

    def _ask_gcs(self, node: LocalNode) -> str | None:
        """Ask the GCS about this node, and return the fault if either is frozen or cut off."""
        try:
            alive = node.is_alive(_ANSWER_SECONDS)
        except RayError:
            self._unanswered += 1
            return "Ray's GCS does not answer" if self._unanswered >= _SILENT_PROBES else None
        if not alive:
            return "Ray's GCS has given this node's raylet up for dead"
        self._unanswered, self._alive_at = 0, time.monotonic()
        return None

    def _lose(self, fault: str) -> None:
        """Record why Ray is lost, and start the timer that ends this process if its stop hangs."""
        self.fault = fault
        logger.error("%s, so the server is stopping; start it again.", fault)
        # Force an exit if the main thread is stuck in Ray. Children then end as after `kill -9`.
        last_resort = threading.Timer(
            self._alive_at + LIMITS.shutdown.lost_ray_exit_seconds - time.monotonic(), self._exit
        )
        last_resort.daemon = True
        last_resort.start()

    def _exit(self) -> NoReturn:
        os._exit(self._exit_status)


def _stopped_process(node: LocalNode) -> str | None:
    """A message if the GCS or the raylet has closed its port, and otherwise None.

    Ray's own health checks take far longer to notice.
    """
    gcs = urlsplit(f"//{node.gcs_address}")
    addresses = {"GCS": (gcs.hostname, gcs.port), "raylet": node.raylet_address}
    for name, address in addresses.items():
        with suppress(OSError):  # Other errors, such as a lack of sockets, say nothing about Ray.
            try:
                socket.create_connection(address, _PAUSE_SECONDS / 4).close()
            except ConnectionRefusedError:
                return f"Ray's {name} has died"
    return None
