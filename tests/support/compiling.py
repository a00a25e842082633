"""Compiles what a replica launches, for a GPU that is not here, and prints each kernel's counts.

This is a program of its own, since Triton decides at import whether to interpret. Its arguments are
a target, and any number of MODEL/FORMAT/DTYPE/EXTENT. An extent of `start` compiles all that a
replica prepares, `steps` only what two steps launch, `recurrent` only those steps' recurrent ops,
`wholes` only their products with adapters' whole matrices, and `product` only a decoding step's
product.
"""

import json
import re
import sys

import torch
import triton

from benchmarks.gpu.counts.__main__ import counts_of
from benchmarks.gpu.counts.compiler import Compiler
from benchmarks.gpu.workload import Load, Model, open_backend
from benchmarks.random_model import MODELS, RandomBase
from lorafleet.kernels.weights import AdapterWeights, StackedUpdate, Update

LOADS = [Load(8, adapters=8, context=2048), Load(3, (509,), adapters=2)]
HOT = "multiply", "multiply_experts", "shrink", "attend_pages"
"""The kernels that read nearly all bytes. Only these are disassembled, which is slow."""
ONLY = {
    "product": "multiply",
    "recurrent": "convolve_chunks|update_states|solve_blocks|scan_blocks",
    "wholes": "whole",
}
SMALL = {"vocab_size": 1024}  # No kernel is compiled for this size.


def compile_model(device, base, dtype, loads):
    """Start as a replica does, and run the steps. Returns the kernels that the start compiled."""
    model = Model(open_backend(device, base, loads, dtype), base, loads)
    at_start = set(device.kernels)
    for adapted in ("all", "heads"):
        model.install(16, adapted)
        for load in loads:
            model.backend.likeliest(model.step(model.batch(load)))
    return at_start


def compile_wholes(device, base, dtype, loads):
    """Run the steps with an adapter that has a whole matrix for the keys and for one expert."""
    model = Model(open_backend(device, base, loads, dtype), base, loads)
    updates, stacks = {}, {}
    for site in base.site_map.sites.values():
        if site.spec.role == "k":
            updates[site.number] = Update(whole=torch.zeros(site.spec.shape))
        elif site.spec.experts:
            stacks[site.number] = [StackedUpdate((0,), whole=torch.zeros(1, *site.spec.shape))]
    weights = AdapterWeights(updates, base.spec.vocab_size, expert_updates=stacks)
    model.backend.install(0, model.backend.pack_adapter(weights))
    for load in loads:
        model.step(model.batch(load))
    return set()


if __name__ == "__main__":
    torch.set_num_threads(1)
    target, *cases = sys.argv[1:]
    counted = {}
    for case in cases:
        model, form, dtype, extent = case.split("/")
        loads, wanted = (
            LOADS[:1] if extent == "product" else LOADS,
            re.compile(ONLY.get(extent, "")),
        )
        device = Compiler(target, extent != "start", wanted.search)
        base = RandomBase(MODELS[model] | SMALL, form, hollow=True, layers=1)
        at_start = (compile_wholes if extent == "wholes" else compile_model)(
            device, base, dtype, loads
        )
        about = {"model": model, "format": form, "dtype": dtype, "extent": extent}
        about |= {"triton": triton.__version__}
        for key, launch in device.kernels.items():
            if key not in counted:
                counted[key] = counts_of(launch, target == "sm_90" and launch.compiled.name in HOT)
            facts = {
                "at_start": key in at_start,
                "has_dot": "tt.dot" in launch.compiled.asm["ttir"],
            }
            print(json.dumps(about | counted[key] | facts))
