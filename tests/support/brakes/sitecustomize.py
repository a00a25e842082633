"""On a server's PYTHONPATH, this lets a test slow its engines down or hang one.

In the folder that BRAKES names, a file `slow` delays every step, and a file named for a replica's
process id stops that engine in its next step for good. The rest of the process runs on.
"""

import os
import threading
import time
from pathlib import Path

_start = threading.Thread.start


def _start_with_brakes(thread):
    if thread.name == "engine":
        from lorafleet.worker.engine.engine import Engine

        step, folder = Engine.step, Path(os.environ["BRAKES"])

        def braked_step(engine):
            if (folder / str(os.getpid())).exists():
                threading.Event().wait()
            if (folder / "slow").exists():
                time.sleep(0.05)
            return step(engine)

        Engine.step = braked_step
    _start(thread)


threading.Thread.start = _start_with_brakes
