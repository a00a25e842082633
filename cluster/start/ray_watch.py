"""Stops the server when the Ray under it has died, so that a supervisor can start both again.

Nothing restarts a raylet or the GCS, and without them no replica is ever replaced. Calls into a
dead Ray block for a minute or for good, its own shutdown and exit hook included. So a thread does
the watching, and a server that has lost Ray leaves without another word to it.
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
_SILENT_PROBES = 5  # Counted and not timed, so that a stall of the whole machine is only one.


class RayWatch:
    """Notices the loss of Ray, and turns it into a stop signal for the main thread.

    Enter it before all that the server opens. If Ray was lost, leaving it ends the process.
    """

    def __init__(self) -> None:
        self.fault: str | None = None
        """How Ray was lost, once it is."""
        self.descendants: set[psutil.Process] = set()
        """Our descendants as seen lately. A dead raylet's workers can no longer be traced to us."""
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
        # In case the main thread is caught in a call to Ray. Its processes end as after `kill -9`.
        last_resort = threading.Timer(
            self._alive_at + LIMITS.shutdown.lost_ray_exit_seconds - time.monotonic(), self._exit
        )
        last_resort.daemon = True
        last_resort.start()

    def _exit(self) -> NoReturn:
        os._exit(self._exit_status)


def _stopped_process(node: LocalNode) -> str | None:
    """The fault if the GCS or the raylet has closed its port. Ray's own checks take far longer."""
    gcs = urlsplit(f"//{node.gcs_address}")
    addresses = {"GCS": (gcs.hostname, gcs.port), "raylet": node.raylet_address}
    for name, address in addresses.items():
        with suppress(OSError):  # Other errors, such as a lack of sockets, say nothing about Ray.
            try:
                socket.create_connection(address, _PAUSE_SECONDS / 4).close()
            except ConnectionRefusedError:
                return f"Ray's {name} has died"
    return None
