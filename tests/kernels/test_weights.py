"""The memory that is counted for an adapter, against what each back end really holds."""

import ctypes
import gc

import numpy as np
import pytest
import torch
from kernel_cases import low_rank

from lorafleet.kernels.select import Sizes, choose_backend
from lorafleet.kernels.weights import AdapterWeights, stack_updates

SITES, HIDDEN = 20_000, 1024
KERNELS = ["cpu", pytest.param("triton", marks=pytest.mark.triton)]


def held_bytes(root):
    """The bytes of every tensor, array and C struct that `root` keeps alive."""
    sizes, seen, pending = {}, set(), [root]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            sizes[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        elif isinstance(value, np.ndarray):
            sizes[id(value)] = (value if value.base is None else np.asarray(value.base)).nbytes
        elif isinstance(value, ctypes.Array | ctypes.Structure):
            sizes[id(value)] = ctypes.sizeof(value)
        else:
            pending += gc.get_referents(value)
    return sum(sizes.values())


def pair():
    return low_rank(HIDDEN, HIDDEN, 4)


ADAPTERS = {
    "a few sites": lambda: AdapterWeights({site: pair() for site in (1, 7, SITES - 1)}, 1),
    "the last expert": lambda: AdapterWeights(
        {}, 1, expert_updates={9: stack_updates({511: pair()})}
    ),
    "many experts": lambda: AdapterWeights(
        {}, 1, expert_updates={9: stack_updates({expert: pair() for expert in range(64)})}
    ),
}


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_packed_adapter_takes_its_footprint_however_many_sites_the_base_has(kernels, name):
    backend = choose_backend(kernels, "auto", "float16", Sizes(1, SITES, 1, 1, 1))
    weights = ADAPTERS[name]()
    packed = backend.pack_adapter(weights)
    backend.install(0, packed)
    counted = weights.footprint("float16").own_bytes
    assert counted <= held_bytes(packed) <= 1.03 * counted
    backend.close()
