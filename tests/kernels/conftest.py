import pytest
import torch
from kernel_cases import Pair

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


@pytest.fixture(params=["float32", "auto"])
def pair(request, isa):
    pair = Pair(isa, request.param)
    yield pair
    pair.native.close()
