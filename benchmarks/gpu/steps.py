"""Count what each kind of step asks of a GPU: launches, transfers, and programs with no work.

No GPU is needed. Launches and transfers are counted for the whole model on tensors without memory.
Programs are counted by running one layer in Triton's interpreter, with a GPU's tiles and graphs.
"""

import argparse
import os
from collections import Counter
from contextlib import contextmanager
from math import prod
from typing import NamedTuple
from unittest.mock import patch

if __name__ == "__main__":  # Triton decides at import whether to interpret.
    os.environ["TRITON_INTERPRET"] = "1"

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import interpreter_builder

from lorafleet.kernels.interface import Download
from lorafleet.kernels.triton.backend import TritonBackend
from lorafleet.kernels.triton.device import Device

from .. import report
from ..random_model import MODELS, RandomBase
from .workload import ALL_LINEAR, ATTENTION, Load, Model

STEPS = {
    "1 decoding, base": (Load(1), ()),
    "32 decoding, base": (Load(32), ()),
    "32 decoding, adapters on attention": (Load(32, adapters=32), ATTENTION),
    "32 decoding, 32 adapters": (Load(32, adapters=32), ALL_LINEAR),
    "120 decoding, 1 adapter": (Load(120, adapters=1), ALL_LINEAR),
    "120 decoding and a prompt, 32 adapters": (Load(120, (100,), adapters=32), ALL_LINEAR),
}
SERVER = {"slots": 128, "tokens": 8192, "sequences": 512}
"""The limits of a server on a large GPU, which set the room in its graphs."""


class Counting(Device):
    """An H100 without memory, which counts what it is asked to do. Every download gives ones.

    A torch op on the device counts as a launch, while `watching`.
    """

    architecture = "hopper"
    place = torch.device("meta")
    fast_dtype = torch.bfloat16

    def __init__(self):
        self.counts, self._kind = Counter(), "eager launches"

    def launch(self, kernel=None, grid=None, *arguments, **named):
        self.counts[self._kind] += 1

    def capture(self, work):
        def replay():
            self.counts["replays"] += 1
            self._kind = "launches in graphs"
            work()
            self._kind = "eager launches"

        self.counts["captures"] += 1
        return replay

    def download_later(self, values):
        self.counts["downloads"] += 1
        return Download(torch.ones(values.shape, dtype=values.dtype))

    @contextmanager
    def watching(self):
        """Count afresh, torch's ops included."""
        self.counts = Counter()
        with _TorchOps(self):
            yield self.counts


class _TorchOps(TorchDispatchMode):
    """Counts each torch op that a GPU would run: as an upload, or as a launch."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        on_device = [t.is_meta for t in tree_leaves((args, kwargs, result)) if torch.is_tensor(t)]
        if any(on_device) and not op.is_view and "empty" not in op.__name__:
            if all(on_device):
                self._device.launch()
            else:
                self._device.counts["uploads"] += 1
        return result


class Launch(NamedTuple):
    kernel: str
    programs: int
    empty: int
    """The number of programs that stored nothing."""


class Interpreting(Device):
    """The interpreter with an H100's tiles, which counts the programs that store nothing."""

    architecture = "hopper"

    def __init__(self):
        super().__init__()
        self.launches = []

    def launch(self, kernel, grid, *arguments, **named):
        busy, store = set(), interpreter_builder.create_masked_store

        def watched(pointers, values, mask, *options):
            if mask.data.any():
                busy.add(interpreter_builder.grid_idx)
            return store(pointers, values, mask, *options)

        with patch.object(interpreter_builder, "create_masked_store", watched):
            super().launch(kernel, grid, *arguments, **named)
        self.launches.append(Launch(kernel.fn.__name__, prod(grid), prod(grid) - len(busy)))


def prepare(device, base, load, roles, limits=SERVER):
    """A function that runs the load's greedy step as the engine does, on a server's graphs."""
    backend = TritonBackend(device, "auto", sites=len(base.site_map.sites), **limits)
    model = Model(backend, base, [load, Load(prompts=(limits["tokens"],))])
    adapter = backend.pack_adapter(base.adapter(16, roles))
    for slot in range(load.adapters):
        backend.install(slot, adapter)
    return lambda: backend.download(backend.likeliest(model.step(model.batch(load))))


def count_launches(config, load, roles):
    device = Counting()
    step = prepare(device, RandomBase(config, hollow=True), load, roles)
    with device.watching() as counts:
        step()
    return counts


def count_programs(config, load, roles, limits=SERVER):
    """The `Launch`es of a step of one layer of each kind."""
    device = Interpreting()
    prepare(device, RandomBase(config, layers=1), load, roles, limits)()
    return device.launches


def empty_share(launches):
    return sum(launch.empty for launch in launches) / sum(launch.programs for launch in launches)


def narrowed(config, factor):
    """The config with its widths, heads and vocabulary divided by `factor`."""
    names = "hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"
    names += "num_attention_heads", "num_key_value_heads"
    names += "linear_num_key_heads", "linear_num_value_heads"
    return config | {name: max(1, config[name] // factor) for name in names if name in config}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.steps", description=__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="mistral-7b", help="default: %(default)s")
    add("--narrow", type=int, default=4, help="divides the interpreted layer's widths; default: 4")
    add("--kernels", action="store_true", help="also print each kernel's empty programs")
    args = parser.parse_args()
    config, rows = MODELS[args.model], []
    kinds = "eager launches", "replays", "launches in graphs", "uploads", "downloads"
    for name, (load, roles) in STEPS.items():
        counts = count_launches(config, load, roles)
        launches = count_programs(narrowed(config, args.narrow), load, roles)
        share = f"{empty_share(launches):.0%}"
        rows.append([name, *(str(counts[kind]) for kind in kinds), share])
        if args.kernels:
            print(
                name,
                *(f"{kernel} {empty}/{count}" for kernel, count, empty in launches),
                sep="\n  ",
            )
    header = ["Step", *map(str.capitalize, kinds), "Empty programs"]
    report.table(f"A greedy step of {args.model} on an H100", header, rows)


if __name__ == "__main__":
    main()
