"""Makes sure that what the server starts ends with it."""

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
    """A command that ends with the thread that runs it, even if we are killed. Only Linux can."""
    if sys.platform != "linux":
        return list(command)
    return [sys.executable, "-I", "-S", "-c", _ARM, str(os.getpid()), *command]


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


@contextmanager
def reaped_if_killed(folder: Path) -> Iterator[None]:
    """Should we be killed, a small process ends our present descendants and removes `folder`."""
    pids = (str(process.pid) for process in descendants())
    command = [sys.executable, "-P", "-m", __name__, str(folder), *pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def _reap(folder: str, *pids: str) -> None:
    wanted = set(map(int, pids))
    doomed = [process for process in psutil.process_iter() if process.pid in wanted]
    sys.stdin.read()  # The pipe closes when our parent dies.
    kill(doomed)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(*sys.argv[1:])
