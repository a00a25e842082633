"""On a real server's PYTHONPATH, this lets a test slow its engines down or hang one.

In the folder that BRAKES names, a file `slow` delays every step, and a file named for a replica's
process id stops that engine in its next step for good. The rest of the process runs on.

Every process of Ray runs this module, and few need torch, so it waits for the engine's import.
"""

import os
import sys
import threading
import time
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path


class _BrakingImporter(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != "lorafleet.worker.engine.engine":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        step, folder = module.Engine.step, Path(os.environ["BRAKES"])

        def braked_step(engine):
            if (folder / str(os.getpid())).exists():
                threading.Event().wait()
            if (folder / "slow").exists():
                time.sleep(0.05)
            return step(engine)

        module.Engine.step = braked_step


sys.meta_path.insert(0, _BrakingImporter)
