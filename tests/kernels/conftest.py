"""Fixtures that give a test each instruction set, or each back end beside the reference."""

import pytest
import torch
from kernel_cases import TRITON_DTYPES, Pair

from lorafleet.kernels.cpu.library import usable_instruction_sets


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=usable_instruction_sets())
def isa(request):
    return request.param


def pairs(kinds):
    @pytest.fixture(params=kinds, ids="-".join)
    def fixture(request):
        pair = Pair(*request.param)
        yield pair
        pair.backend.close()

    return fixture


ON_CPU = [(isa, dtype) for isa in usable_instruction_sets() for dtype in ("float32", "auto")]
ON_TRITON = [pytest.param(("triton", dtype), marks=pytest.mark.triton) for dtype in TRITON_DTYPES]
pair, cpu_pair, triton_pair = pairs(ON_CPU + ON_TRITON), pairs(ON_CPU), pairs(ON_TRITON)
