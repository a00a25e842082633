"""Starts a script that will handle untrusted input, in a process that knows no secrets."""

import os
import subprocess
import sys
from pathlib import Path

_KEPT_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "TZ")  # The others may hold keys.


def start_isolated(script: str | Path, stdin: int, stdout: int) -> subprocess.Popen[bytes]:
    environment = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-S", "-P", script],
        stdin=stdin,
        stdout=stdout,
        stderr=subprocess.DEVNULL,  # A crash would print the caller's input.
        env=environment,
        process_group=0,  # With its forks, and out of the reach of Ctrl-C.
    )
