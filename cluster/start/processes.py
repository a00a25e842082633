"""Ends the processes that a server has started, however the server itself ends.

| The server | Redis | A private Ray |
|---|---|---|
| stops in order | is stopped by its thread | is shut down, and `kill` ends what is left |
| is killed | gets SIGKILL, by `dying_with_us` | is ended by the reaper of `reaped_if_killed` |

Ray needs the reaper because we do not write its processes' command lines. Replicas and their ranks
are Ray's processes. A replica's sandboxes end by themselves when their sockets close.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Not a `preexec_fn`, which is unsafe once there are threads. The call is PR_SET_PDEATHSIG, SIGKILL.
_ARM = """import ctypes, os, sys
ctypes.CDLL(None).prctl(1, 9)
if os.getppid() == int(sys.argv[1]): os.execv(sys.argv[2], sys.argv[2:])"""


def dying_with_us(*command: str) -> list[str]:
    """Wrap a command so that the kernel kills it when the thread that started it ends."""
    return [sys.executable, "-I", "-S", "-c", _ARM, str(os.getpid()), *command]


def descendants() -> set[psutil.Process]:
    """This process's children, and theirs."""
    return set(psutil.Process().children(recursive=True))


def kill(processes: Iterable[psutil.Process]) -> None:
    """Send SIGKILL to each process, and wait up to five seconds for all of them to be gone."""
    left = list(processes)
    for process in left:
        with suppress(psutil.Error):  # psutil also notices an id that has been reused.
            process.kill()
    for _ in range(100):
        _, waited_for = psutil.wait_procs(left, timeout=0.05)
        left = [process for process in waited_for if _is_alive(process)]
        if not left:
            break


def _is_alive(process: psutil.Process) -> bool:
    """Whether a process still runs. A zombie does not, though its parent has yet to collect it."""
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def reaped_if_killed(folder: Path) -> Iterator[None]:
    """Run a reaper process during the block, which cleans up if this process is killed.

    The reaper kills the descendants that existed when the block began, and removes `folder`.
    """
    pids = (str(process.pid) for process in descendants())
    command = [sys.executable, "-P", "-m", __name__, str(folder), *pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def _reap(folder: str, *pids: str) -> None:
    """The reaper's main function: wait for the parent to die, kill `pids`, and remove `folder`."""
    wanted = set(map(int, pids))
    doomed = [process for process in psutil.process_iter() if process.pid in wanted]
    sys.stdin.read()  # The pipe closes when our parent dies.
    kill(doomed)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(*sys.argv[1:])
