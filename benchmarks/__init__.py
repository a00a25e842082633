"""One workload and one measure for several multi-LoRA systems. Run `python -m benchmarks`."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path

if not find_spec("lorafleet"):  # The GPU's benchmark and tests run in a bare checkout too.
    _spec = ModuleSpec("lorafleet", None, is_package=True)
    _spec.submodule_search_locations = [str(Path(__file__).resolve().parents[1])]
    sys.modules["lorafleet"] = module_from_spec(_spec)
