"""Makes sure that what the server starts ends with it."""

import ctypes
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> Callable[[], None] | None:
    """A `preexec_fn` by which a child dies even if we are killed. Only Linux can."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl

    def arm() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    return arm


def descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def kill(processes: Iterable[psutil.Process]) -> None:
    def alive(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    left = list(processes)
    for process in left:
        with suppress(psutil.Error):  # psutil also notices an id that has been reused.
            process.kill()
    for _ in range(100):
        if not (left := list(filter(alive, psutil.wait_procs(left, timeout=0.05)[1]))):
            break
